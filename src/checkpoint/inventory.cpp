#include "checkpoint/inventory.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "base/numeric.h"
#include "checkpoint/folders.h"
#include "checkpoint/passthrough.h"
#include "weights/stored_rows.h"

namespace onefit {
namespace {

/// Buffers that old versions of transformers saved, and that all versions compute from the config.
constexpr const char* kBufferEndings[] = {"rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached",
                                          ".attn.bias",          ".attn.masked_bias",     "position_ids",
                                          "decoder.version"};

bool has_no_effect(const std::string& name, Task task) {
  const bool is_other_head = name.starts_with("v_head.") || (task == Task::reward && name.ends_with("lm_head.weight"));
  // Some FP8 files scale attention's inputs, where an FP8 cache here has scales of its own for each token.
  constexpr std::array kAttentionScales{".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"};
  const auto ends_with = [&name](const char* ending) { return name.ends_with(ending); };
  return is_other_head || std::ranges::any_of(kAttentionScales, ends_with) ||
         std::ranges::any_of(kBufferEndings, ends_with);
}

/// A matrix of floats in a file.
class MatrixReader {
 public:
  explicit MatrixReader(const TensorEntry& entry)
      : stored_(entry, static_cast<int64_t>(file_size(entry.file))), file_(entry.file, O_RDONLY) {}

  bool is_readable() const { return stored_.shape.size() == 2 && stored_.dtype && is_float(*stored_.dtype); }

  /// Takes these rows into memory.
  void read(int64_t first, int64_t count) {
    const FileRegion region = stored_.region(false).part(first, count, 0, stored_.shape[1]);
    halves_.resize(region.bytes() / 2);
    region.read(file_, reinterpret_cast<std::byte*>(halves_.data()));
  }

  bool has_bits_of(const MatrixReader& other) const {
    return stored_.dtype == other.stored_.dtype && halves_ == other.halves_;
  }

  float value(int64_t index) const {
    if (stored_.dtype == DType::f32) return same_bits<float>(std::array{halves_[2 * index], halves_[2 * index + 1]});
    const uint32_t bits = halves_[index];
    if (stored_.dtype == DType::bf16) return same_bits<float>(bits << 16);
    return same_bits<float>((bits & 0x8000U) << 16 | (bits & 0x7FFFU) << 13) * 0x1p112F;  // mends the exponent's bias
  }

 private:
  StoredTensor stored_;
  File file_;
  std::vector<uint16_t> halves_;
};

bool is_all_zeros(const StoredTensor& vector) {
  if (!vector.dtype || vector.shape.size() != 1 || !vector.is_dense()) return false;
  std::vector<std::byte> bytes(vector.bytes());
  File(vector.file, O_RDONLY).read(vector.offset, bytes);
  return std::ranges::all_of(bytes, [](std::byte byte) { return byte == std::byte{}; });
}

/// Takes from `names` the stored tensors for which the spec has a place.
void erase_placed(std::set<std::string>& names, const ModelSpec& spec, const TensorIndex& index) {
  std::erase_if(names, [&spec](const std::string& name) { return is_passed_through(spec, name); });
  const Formats quantized = stored_formats(spec, index);
  for (const ModuleSpec& module : spec.table) {
    for (const Slice& slice : module.slices) {
      const bool is_quantized = quantized.contains(slice.name);
      // AutoGPTQ gave every module a bias.
      const StoredTensor* bias = index.find(module.bias_name(slice));
      if (bias != nullptr && (module.bias || (is_quantized && is_all_zeros(*bias)))) names.erase(bias->name);
      for (const std::string& name : stored_names(index, module.weight_name(slice), module.experts)) {
        if (is_quantized) {
          for (const StoredTensor* part : stored_parts(index, name)) names.erase(part->name);
        } else if (const StoredTensor* weight = index.find(name)) {
          names.erase(weight->name);
        }
      }
    }
  }
}

void refuse_unplaced(const ModelOptions& source, Task task, const ModelSpec& spec, const TensorIndex& index) {
  std::set<std::string> names;
  for (const auto& [name, stored] : index.tensors) {
    if (!has_no_effect(name, task)) names.insert(name);
  }
  erase_placed(names, spec, index);
  // Overrides may leave layers out on purpose.
  if (!names.empty() && !source.config_overrides.empty())
    erase_placed(names, read_model_spec({.folder = source.folder, .scalar_head = source.scalar_head}, task), index);
  if (names.empty()) return;
  fail(
      index.origin, " holds the tensor ", *names.begin(),
      names.size() > 1 ? concat(" and ", names.size() - 1, " more") : "",
      ", for which its config has no place. Mend config.json, or save the model again with transformers to drop them.");
}

}  // namespace

bool have_same_values(const TensorEntry& first, const TensorEntry& second, float tolerance) {
  MatrixReader left(first);
  MatrixReader right(second);
  if (first.shape != second.shape || !left.is_readable() || !right.is_readable()) return false;
  // PyTorch's .bin files keep tied tensors once.
  if (first.file == second.file && first.offset == second.offset && first.strides == second.strides) return true;
  const auto is_close = [tolerance](float a, float b) {
    constexpr float kLeastNormalHalf = 0x1p-14F;
    return std::abs(a - b) <= tolerance * std::max(std::abs(a), kLeastNormalHalf);
  };
  const int64_t each = ceil_div(64 * kKiB, std::max<int64_t>(first.shape[1], 1));
  for (int64_t row = 0; row < first.shape[0] && first.shape[1] > 0; row += each) {
    const int64_t count = std::min(each, first.shape[0] - row);
    left.read(row, count);
    right.read(row, count);
    if (left.has_bits_of(right)) continue;
    for (int64_t i = 0; i < count * first.shape[1]; ++i) {
      if (!is_close(left.value(i), right.value(i))) return false;
    }
  }
  return true;
}

std::vector<float> mean_row(const TensorEntry& matrix, int64_t first, int64_t count) {
  MatrixReader reader(matrix);
  require(reader.is_readable(), matrix.file.string(), ": tensor ", matrix.name, " is no matrix of floats.");
  const int64_t cols = matrix.shape[1];
  std::vector<double> sums(cols);
  const int64_t each = ceil_div(64 * kKiB, cols);
  for (int64_t done = 0; done < count; done += each) {
    const int64_t rows = std::min(each, count - done);
    reader.read(first + done, rows);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; ++col) sums[col] += reader.value(row * cols + col);
    }
  }
  std::vector<float> mean(cols);
  std::ranges::transform(sums, mean.begin(), [count](double sum) { return sum / static_cast<double>(count); });
  return mean;
}

ModelSpec read_checked_spec(const ModelOptions& source, Task task, int64_t max_model_len) {
  ModelSpec spec = read_model_spec(source, task, max_model_len);
  const std::optional<TensorIndex> index = find_weights(source);
  if (!index) return spec;
  task = spec.task;
  const std::string embedding_name = spec.embedding().name() + ".weight";
  const StoredTensor& embedding = index->at(embedding_name);
  require(spec.tied || &embedding != index->find("lm_head.weight"), index->origin, " lacks the tensor ", embedding_name,
          ", which its config calls for.");
  const std::string head_name = spec.head().name() + ".weight";
  spec.stored_embedding = embedding;
  spec.has_new_head &= index->find(head_name) == nullptr;
  if (is_stored_quantized(*index, head_name)) {
    spec.tied = false;
  } else if (!spec.has_new_head) {
    const StoredTensor& head = spec.tied && index->find(head_name) == nullptr ? embedding : index->at(head_name);
    if (spec.tied && &head != &embedding) spec.tied = have_same_values(head, embedding);
    spec.stored_head = head;
  }
  refuse_unplaced(source, task, spec, *index);
  if (task == Task::language || source.scalar_head) open_passthrough(spec, source.folder, *index);
  return spec;
}

}  // namespace onefit
