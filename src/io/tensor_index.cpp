#include "io/tensor_index.h"

#include <algorithm>

namespace onefit {
namespace {

/// The start of one of our names, and what a file may have in its place.
constexpr std::pair<std::string_view, const char*> kOtherPrefixes[] = {
    {"", ""},
    {"model.", ""},
    {"model.", kLanguageModelPrefix},
    {"transformer.", ""},
    {"model.vision_tower.", "vision_tower.vision_model."},
    {"model.vision_tower.", "model.vision_tower.vision_model."},
    {kLanguageModelPrefix, "language_model.model."},
    {kLanguageModelPrefix, "model."},
    {"lm_head.", "language_model.lm_head."}};

/// The end of one of our names, and what files have in its place.
constexpr std::pair<std::string_view, const char*> kSavedEndings[] = {
    {"block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"},
    {"block_sparse_moe.experts.down_proj", "block_sparse_moe.output_linear.weight"},
    {"block_sparse_moe.router.weight", "block_sparse_moe.router.layer.weight"}};

/// Far more elements than any file has, and few enough that their bytes can be counted.
constexpr double kMostElements = 0x1p56;

/// None for a type that is not read.
std::optional<DType> dtype_of(const std::string& type) {
  const auto* found = std::ranges::find(kDTypes, type, &DTypeTraits::safetensors_name);
  return found == kDTypes.end() ? std::nullopt : std::optional(found->dtype);
}

}  // namespace

std::string saved_name(const std::string& name) {
  for (const auto& [ours, theirs] : kSavedEndings) {
    if (name.ends_with(ours)) return name.substr(0, name.size() - ours.size()) + theirs;
  }
  return name;
}

const char* type_of(DType dtype) { return traits_of(dtype).safetensors_name; }

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size());
  double stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = static_cast<int64_t>(stride);
    stride = std::clamp(stride * static_cast<double>(shape[axis]), 0.0, kMostElements);
  }
  return strides;
}

StoredTensor::StoredTensor(TensorEntry entry, int64_t end) : TensorEntry(std::move(entry)), dtype(dtype_of(type)) {
  const auto is_negative = [](int64_t value) { return value < 0; };
  require(offset >= 0 && strides.size() == shape.size() && std::ranges::none_of(shape, is_negative) &&
              std::ranges::none_of(strides, is_negative),
          where(), " has a damaged shape or offset.");
  double count = 1;
  double reach = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    count *= static_cast<double>(std::max<int64_t>(shape[axis], 1));
    reach += static_cast<double>(shape[axis] - 1) * static_cast<double>(strides[axis]);
  }
  require(count < kMostElements, where(), " has a damaged shape.");
  if (!dtype || bytes() == 0) return;
  require(reach * static_cast<double>(size_of(*dtype)) <= static_cast<double>(end - offset), file.string(),
          " is cut short: tensor ", name, " lies past its end. Download or copy it again.");
}

int64_t StoredTensor::bytes() const {
  int64_t total = size_of(dtype.value());
  for (const int64_t extent : shape) total *= extent;
  return total;
}

bool StoredTensor::is_dense() const {
  const Shape dense = dense_strides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != dense[axis]) return false;
  }
  return true;
}

FileRegion StoredTensor::region(bool transposed) const {
  if (shape.empty()) return {file, offset, size_of(dtype.value()), 1, 1, 1, 1};
  if (shape.size() > 3 || (shape.size() == 3 && shape[1] > 1 && !transposed)) {
    const int64_t rows = shape.size() == 3 ? shape[0] * shape[1] : shape[0];
    const int64_t cols = bytes() / size_of(dtype.value()) / rows;
    return {file, offset, size_of(*dtype), rows, cols, cols, 1};
  }
  if (shape.size() == 1) return {file, offset, size_of(dtype.value()), 1, shape[0], shape[0], strides[0]};
  const size_t rows = transposed ? shape.size() - 1 : 0;
  const size_t cols = shape.size() - 1 - rows;
  return {file, offset, size_of(dtype.value()), shape[rows], shape[cols], strides[rows], strides[cols]};
}

void TensorIndex::add(const StoredTensor& stored) {
  const auto [place, is_new] = tensors.try_emplace(stored.name, stored);
  require(is_new, stored.where(), " is also in ", place->second.file.string(),
          ", so the shards are of different saves. Download or save the model again, into an empty folder.");
}

const StoredTensor* TensorIndex::find(const std::string& name) const {
  for (const auto& [ours, theirs] : kOtherPrefixes) {
    const auto found = name.starts_with(ours) ? tensors.find(theirs + name.substr(ours.size())) : tensors.end();
    if (found != tensors.end()) return &found->second;
  }
  if (const std::string saved = saved_name(name); saved != name) return find(saved);
  // Of two tied matrices, safetensors' `save_model` keeps the one whose name sorts first.
  const bool is_embedding = name.ends_with(".embed_tokens.weight") || name.ends_with(".wte.weight");
  return is_embedding ? find("lm_head.weight") : nullptr;
}

const StoredTensor& TensorIndex::at(const std::string& name) const {
  const StoredTensor* stored = find(name);
  require(stored != nullptr, origin, " lacks the tensor ", name, ", which its config calls for.");
  return *stored;
}

TensorIndex index_entries(const fs::path& folder, const std::vector<TensorEntry>& entries) {
  TensorIndex index{folder.string(), {}};
  for (const TensorEntry& entry : entries) index.add({entry, static_cast<int64_t>(file_size(entry.file))});
  return index;
}

}  // namespace onefit
