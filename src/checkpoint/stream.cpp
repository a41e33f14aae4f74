#include "checkpoint/stream.h"

#include <fcntl.h>

#include <algorithm>

namespace onefit {
namespace {

Shape shape_of(const NamedTensor& named) {
  return named.is_vector ? Shape{named.tensor.cols} : Shape{named.tensor.rows, named.tensor.cols};
}

/// Two buffers of the arena, and the pieces of a tensor that fit in them.
class Staging {
 public:
  Staging(Device& device, const Tensor& tensor)
      : device_(device),
        scope_(device.arena()),
        tensor_(tensor),
        rows_(std::clamp<int64_t>(kStreamBytes / 2 / (tensor.cols * size_of(DType::f32)), 1, tensor.rows)),
        as_stored_(take()),
        as_f32_(take()) {}

  int64_t rows() const { return rows_; }

  /// Calls `body(first row, piece)`.
  template <class Body>
  void for_pieces(const Body& body) const {
    for (int64_t first = 0; first < tensor_.rows; first += rows_)
      body(first, tensor_.row_range(first, std::min(rows_, tensor_.rows - first)));
  }

  /// A place for the piece's bytes as a file has them.
  Tensor stored(const Tensor& piece, DType dtype) const {
    return {as_stored_.data, dtype, piece.rows, piece.cols, piece.cols};
  }

  void receive(const Tensor& piece, DType dtype, const Bytes& bytes) const {
    const Tensor landing = piece.dtype == dtype && piece.contiguous() ? piece : stored(piece, dtype);
    device_.upload(landing, bytes);
    if (landing.data != piece.data) device_.run(Copy{piece, landing});
  }

  /// The piece, merged and converted, as contiguous bytes.
  Tensor prepare(const SavedTensor& saved, int64_t first, Tensor piece) const {
    if (saved.fold != nullptr) {
      const Tensor sum = as_f32_.head(piece.rows);
      device_.run(Copy{sum, piece});
      device_.run(MatMul{
          sum, saved.fold->b.value.row_range(first, piece.rows), saved.fold->a.value, Form::nn, sum, {}, saved.scale});
      piece = sum;
    }
    if (piece.dtype == saved.dtype && piece.contiguous()) return piece;
    device_.run(Copy{stored(piece, saved.dtype), piece});
    return stored(piece, saved.dtype);
  }

 private:
  Tensor take() { return device_.arena().take(Purpose::staging, DType::f32, rows_, tensor_.cols); }

  Device& device_;
  Arena::Scope scope_;
  Tensor tensor_;
  int64_t rows_;
  Tensor as_stored_, as_f32_;
};

}  // namespace

void check_tensors(const TensorIndex& index, const std::vector<NamedTensor>& tensors) {
  for (const NamedTensor& named : tensors) {
    const StoredTensor* stored = index.find(named.name);
    require(stored != nullptr, index.origin, " lacks the tensor ", named.name, ", which its config calls for.");
    const std::string where = concat(stored->file.string(), ": tensor ", named.name);
    require(stored->shape == shape_of(named), where, " has the shape [", join(stored->shape),
            "], but the config calls for [", join(shape_of(named)), "].");
    require(stored->dtype && (stored->dtype == DType::i16) == (named.tensor.dtype == DType::i16), where, " is ",
            stored->type, "; weights are read from F32, BF16 and F16.");
  }
}

void load_tensors(Device& device, const TensorIndex& index, const std::vector<NamedTensor>& tensors) {
  check_tensors(index, tensors);
  Bytes buffer;
  for (const NamedTensor& named : tensors) {
    const StoredTensor& stored = *index.find(named.name);
    const DType dtype = stored.dtype.value();
    const File file(stored.file, O_RDONLY);
    const Staging staging(device, named.tensor);
    staging.for_pieces([&](int64_t first, const Tensor& piece) {
      buffer.resize(piece.count() * size_of(dtype));
      file.read(stored.offset + first * piece.cols * size_of(dtype), buffer);
      staging.receive(piece, dtype, buffer);
    });
  }
}

std::vector<SavedTensor> as_they_are(const std::vector<NamedTensor>& tensors) {
  std::vector<SavedTensor> saved;
  saved.reserve(tensors.size());
  for (const NamedTensor& named : tensors) saved.push_back({named, named.tensor.dtype});
  return saved;
}

SavedTensor merged(const Module& module, const NamedTensor& slice, DType dtype) {
  if (!module.lora) return {slice, dtype};
  for (const LoraSlice& adapted : module.lora->slices) {
    if (slice.name == adapted.name + ".weight") return {slice, dtype, &adapted, module.lora->scale};
  }
  return {slice, dtype};
}

void save_tensors(Device& device, const fs::path& path, const std::vector<SavedTensor>& tensors) {
  std::vector<HeaderEntry> entries;
  entries.reserve(tensors.size());
  for (const SavedTensor& saved : tensors) entries.push_back({saved.source.name, saved.dtype, shape_of(saved.source)});
  const std::string header = make_header(entries);

  Draft draft(path);
  const File file(draft.path(), O_WRONLY | O_CREAT);
  file.write(std::as_bytes(std::span(header)));
  for (const SavedTensor& saved : tensors) {
    const Staging staging(device, saved.source.tensor);
    staging.for_pieces([&](int64_t first, const Tensor& piece) {
      file.write(device.download<std::byte>(staging.prepare(saved, first, piece)).get());
    });
  }
  draft.publish();
}

void copy_tensors(Device& to, const std::vector<NamedTensor>& targets, Device& from,
                  const std::vector<NamedTensor>& sources) {
  for (size_t i = 0; i < targets.size(); ++i) {
    const SavedTensor source{sources[i], sources[i].tensor.dtype};
    const Staging sending(from, source.source.tensor);
    const Staging receiving(to, targets[i].tensor);
    sending.for_pieces([&](int64_t first, const Tensor& piece) {
      const Bytes bytes = from.download<std::byte>(sending.prepare(source, first, piece)).get();
      receiving.receive(targets[i].tensor.row_range(first, piece.rows), source.dtype, bytes);
    });
  }
}

void rehearse_streaming(Device& device, const Model& model) {
  for (const NamedTensor& named : model.adapter_tensors()) const Staging staging(device, named.tensor);
  for (const Module& module : model.modules()) {
    for (const NamedTensor& named : named_slices(module, false)) {
      const Staging staging(device, named.tensor);
      staging.prepare(merged(module, named, model.blueprint().storage), 0, named.tensor.head(staging.rows()));
    }
  }
}

}  // namespace onefit
