#include "checkpoint/load.h"

#include <fcntl.h>

#include <algorithm>
#include <numeric>

#include "checkpoint/bitsandbytes.h"
#include "checkpoint/read_ahead.h"
#include "ops/workspace.h"

namespace onefit {
namespace {

/// Calls `body(first row, rows)` for pieces of the tensor that make a chunk each in `dtype`, for as long as it returns
/// true.
template <class Body>
void for_pieces(const Target& target, const NamedTensor& named, DType dtype, const Body& body) {
  const Tensor& whole = named.tensor;
  // What is quantised comes in whole blocks, and in the same pieces from any file.
  const int64_t step =
      named.packed != nullptr ? named.packed->block / std::gcd<int64_t>(named.packed->block, whole.cols) : 1;
  const int64_t row_bytes = whole.cols * size_of(named.packed != nullptr ? DType::f32 : dtype);
  const int64_t each = std::max<int64_t>(1, chunk_bytes(target) / row_bytes / step) * step;
  for (int64_t first = 0; first < whole.rows && body(first, std::min(each, whole.rows - first));) first += each;
}

/// Quantises matrices piece by piece, one after the other, through buffers in the arena.
class Quantizer {
 public:
  Quantizer(Device& device, const std::vector<NamedTensor>& tensors) : device_(device), scope_(device.arena()) {
    int64_t elements = 0;
    int64_t blocks = 0;
    for (const NamedTensor& named : tensors) {
      if (named.packed == nullptr) continue;
      for_pieces(device.target(), named, DType::f32, [&](int64_t /*first*/, int64_t rows) {
        elements = std::max(elements, rows * named.tensor.cols);
        return false;
      });
      if (named.packed->nested_scales) blocks = std::max(blocks, named.packed->blocks());
    }
    piece_ = device.arena().take(Purpose::staging, DType::f32, 1, elements);
    scales_ = device.arena().take(Purpose::staging, DType::f32, 1, blocks);
  }

  /// Where the rows go. It has the dtype of the other matrices, to which transformers too converts first.
  Tensor landing(const NamedTensor& named, int64_t first, int64_t rows) const {
    if (named.packed == nullptr) return named.tensor.row_range(first, rows);
    return {piece_.data, named.tensor.dtype, rows, named.tensor.cols, named.tensor.cols};
  }

  /// Takes the rows from there.
  void landed(const NamedTensor& named, int64_t first, int64_t rows) const {
    if (named.packed == nullptr) return;
    const Packed& out = *named.packed;
    const Tensor in = landing(named, first, rows);
    const Tensor scales = out.nested_scales ? scales_.view(0, 1, out.blocks()) : out.scales;
    const int64_t before = first * out.cols;
    device_.run(Quantize{out.codes.view(before / 2, 1, ceil_div(in.count(), 2)),
                         scales.view(before / out.block, 1, ceil_div(in.count(), out.block)), in, out.book, out.block});
    if (out.nested_scales && first + rows == out.rows) device_.run(QuantizeScales{out, scales});
  }

 private:
  Device& device_;
  Arena::Scope scope_;
  Tensor piece_, scales_;
};

/// Lists the chunks that fill some tensors.
class Loader {
 public:
  Loader(Device& device, const TensorIndex& index, const std::vector<NamedTensor>& tensors)
      : device_(device), quantizer_(device, tensors) {
    for (const NamedTensor& named : tensors) {
      const auto packed = named.packed != nullptr ? find_packed(index, named.name, *named.packed) : std::nullopt;
      if (!packed) {
        add_rows(index.at(named.name), named);
        continue;
      }
      for (const auto& [stored, tensor] : packed->parts) add_bytes(*stored, tensor);
      if (named.packed->offset) device.upload(named.packed->offset, std::array{packed->offset});
    }
  }

  const std::vector<Chunk>& chunks() const { return chunks_; }

 private:
  const File& open(const StoredTensor& stored) {
    return files_.try_emplace(stored.file, stored.file, O_RDONLY).first->second;
  }

  void add_bytes(const StoredTensor& stored, const Tensor& to) {
    const int64_t each = chunk_bytes(device_.target());
    for (int64_t first = 0; first < to.bytes(); first += each) {
      const int64_t size = std::min(each, to.bytes() - first);
      const auto row = [size](std::byte* data) { return Tensor{data, DType::u8, 1, size, size}; };
      chunks_.push_back({size,
                         [&file = open(stored), at = stored.offset + first, size](std::byte* into) {
                           file.read(at, std::span(into, size));
                         },
                         [this, row, place = to.data + first](std::byte* bytes) {
                           device_.run(Copy{row(place), row(bytes)});
                         }});
    }
  }

  void add_rows(const StoredTensor& stored, const NamedTensor& named) {
    const DType dtype = stored.dtype.value();
    const int64_t cols = named.tensor.cols;
    const File& file = open(stored);
    for_pieces(device_.target(), named, dtype, [&](int64_t first, int64_t rows) {
      const auto read = [=, &stored, &named, &file](std::byte* into) {
        stored.read_rows(file, named.transposed, first, rows, into);
      };
      const auto consume = [=, this, &named](std::byte* bytes) {
        device_.run(Copy{quantizer_.landing(named, first, rows), {bytes, dtype, rows, cols, cols}, named.scale});
        quantizer_.landed(named, first, rows);
      };
      chunks_.push_back({rows * cols * size_of(dtype), read, consume});
      return true;
    });
  }

  Device& device_;
  Quantizer quantizer_;
  std::map<fs::path, File> files_;
  std::vector<Chunk> chunks_;
};

}  // namespace

Shape shape_of(const NamedTensor& named) {
  const Tensor& t = named.tensor;
  return named.is_vector ? Shape{t.cols} : named.transposed ? Shape{t.cols, t.rows} : Shape{t.rows, t.cols};
}

void check_tensors(const TensorIndex& index, const std::vector<NamedTensor>& tensors) {
  for (const NamedTensor& named : tensors) {
    if (named.packed != nullptr && find_packed(index, named.name, *named.packed)) continue;
    const StoredTensor& stored = index.at(named.name);
    require(stored.shape == shape_of(named), stored.where(), " has the shape [", join(stored.shape),
            "], but the config calls for [", join(shape_of(named)), "].");
    const DType wanted = named.tensor.dtype;
    require(stored.dtype && (wanted > DType::f16 ? stored.dtype == wanted : stored.dtype <= DType::f16), stored.where(),
            " is ", stored.type, "; weights are read from F32, BF16 and F16.");
  }
}

void load_tensors(Device& device, const TensorIndex& index, const std::vector<NamedTensor>& tensors,
                  const LoadListener& listener) {
  check_tensors(index, tensors);
  read_ahead(device, Loader(device, index, tensors).chunks(), listener);
}

void randomise_base(Device& device, const Model& model, uint64_t seed) {
  constexpr float kRadius = 0.0346F;  // a deviation of 0.02
  const std::vector<NamedTensor> tensors = model.base_tensors();
  const Quantizer quantizer(device, tensors);
  std::map<std::string, uint64_t> keys;  // a head with its own copy of the embedding has the same name
  uint64_t last = derive_key(seed, Stream::weights);
  for (const NamedTensor& named : tensors) {
    last = derive_key(last, 0);
    const uint64_t key = keys.try_emplace(named.name, last).first->second;
    if (named.packed == nullptr) {
      const bool is_gain = named.is_vector && named.name.ends_with(".weight");
      device.run(
          FillRandom{named.tensor, key, is_gain ? 1 - model.spec().gain_offset : 0, named.is_vector ? 0 : kRadius});
      continue;
    }
    for_pieces(device.target(), named, DType::f32, [&](int64_t first, int64_t rows) {
      device.run(FillRandom{quantizer.landing(named, first, rows), key, 0, kRadius, first});
      quantizer.landed(named, first, rows);
      return true;
    });
  }
}

void rehearse_loading(Device& device, const Model& model) {
  const std::vector<NamedTensor> tensors = model.base_tensors();
  const Quantizer quantizer(device, tensors);
  if (model.blueprint().packed.empty()) return;
  device.arena().take(Purpose::workspace, DType::u8, 1, workspace_bytes(QuantizeScales{}, device.target()));
}

}  // namespace onefit
