#include "checkpoint/stream.h"

#include <fcntl.h>

#include <algorithm>

#include "base/half.h"
#include "io/staged_path.h"
#include "model/state_dict.h"
#include "nn/lora.h"
#include "ops/ops.h"

namespace onefit {
namespace {

/// Two buffers of the arena, and the chunks of a tensor that fit in them.
class ChunkBuffers {
 public:
  ChunkBuffers(Device& device, const Tensor& tensor)
      : device_(device),
        scope_(device.arena()),
        tensor_(tensor),
        rows_(std::clamp<int64_t>(kStreamBytes / 2 / (tensor.cols * size_of(DType::f32)), 1, tensor.rows)),
        as_stored_(take()),
        as_f32_(take()) {}

  /// Of a quantised tensor, only the shape.
  Tensor chunk(int64_t first, int64_t end) const {
    Tensor part = tensor_;
    part.rows = std::min(rows_, end - first);
    return part ? tensor_.row_range(first, part.rows) : part;
  }

  /// Calls `body(first row, chunk)`.
  template <class Body>
  void for_chunks(const Body& body) const {
    for (int64_t first = 0; first < tensor_.rows; first += rows_) body(first, chunk(first, tensor_.rows));
  }

  /// A place for the chunk's bytes as a file has them.
  Tensor stored(const Tensor& chunk, DType dtype) const {
    return {as_stored_.data, dtype, chunk.rows, chunk.cols, chunk.cols};
  }

  void receive(const Tensor& chunk, Device& sender, const Tensor& sent) const {
    const Tensor landing = chunk.dtype == sent.dtype && chunk.contiguous() ? chunk : stored(chunk, sent.dtype);
    device_.fetch(landing, sender, sent);
    if (landing.data != chunk.data) device_.run(Copy{chunk, landing});
  }

  /// The chunk, merged and converted, as contiguous bytes.
  Tensor prepare(const SavedTensor& saved, int64_t first, Tensor chunk) const {
    const LoraSlice* fold = saved.fold;
    if (fold != nullptr || saved.source.quantized != nullptr) {
      chunk = as_f32_.head(chunk.rows);
      merge_rows(device_, chunk, saved.source, fold, first);
      if (fold != nullptr && fold->gains) device_.run(Multiply{chunk, chunk, fold->gains.view(first, chunk.rows, 1)});
    }
    if (chunk.dtype == saved.dtype && chunk.contiguous()) return chunk;
    device_.run(Copy{stored(chunk, saved.dtype), chunk});
    return stored(chunk, saved.dtype);
  }

 private:
  Tensor take() { return device_.arena().take(Purpose::staging, DType::f32, rows_, tensor_.cols); }

  Device& device_;
  Arena::Scope scope_;
  Tensor tensor_;
  int64_t rows_;
  Tensor as_stored_, as_f32_;
};

Bytes download_master(Device& device, const Tensor& high, const Tensor& low) {
  const std::vector<uint16_t> highs = device.download<uint16_t>(high).get();
  const std::vector<int16_t> lows = device.download<int16_t>(low).get();
  Bytes bytes(highs.size() * sizeof(float));
  for (size_t i = 0; i < highs.size(); ++i) {
    const float value = join_float({highs[i], lows[i]}, high.dtype);
    std::memcpy(&bytes[i * sizeof(float)], &value, sizeof(float));
  }
  return bytes;
}

/// Calls `sink(block, first row, rows)` for the chunks that one shard is the first to hold, until it returns false.
/// They are as a file has them, but for a master's.
void stream_out(Device& device, const SavedTensor& saved, int shard,
                const std::function<bool(const ShardBlock&, int64_t, const Tensor&)>& sink) {
  const ChunkBuffers buffers(device, saved.source.tensor);
  for (const ShardBlock& block : saved.source.blocks(shard)) {
    const int64_t end = block.rows.own + block.rows.size;
    for (int64_t first = block.rows.own; block.is_first_copy && first < end;) {
      const Tensor chunk = buffers.chunk(first, end);
      if (!sink(block, first, saved.low ? chunk : buffers.prepare(saved, first, chunk))) return;
      first += chunk.rows;
    }
  }
}

/// The tensor lies at `whole` in the file.
void write_shard(Device& device, const SavedTensor& saved, int shard, const File& file, const FileRegion& whole) {
  stream_out(device, saved, shard, [&](const ShardBlock& block, int64_t first, const Tensor& rows) {
    const Bytes bytes = saved.low ? download_master(device, rows, saved.low.row_range(first, rows.rows))
                                  : device.download<std::byte>(rows).get();
    // Only a vector has blocks side by side.
    whole.part(block.rows.whole + first - block.rows.own, rows.rows, block.cols.whole, block.cols.size)
        .write(file, &bytes[block.cols.own * whole.size]);
    return true;
  });
}

}  // namespace

std::vector<SavedTensor> as_they_are(const std::vector<NamedTensor>& tensors) {
  std::vector<SavedTensor> saved;
  saved.reserve(tensors.size());
  for (const NamedTensor& named : tensors) saved.push_back({named, named.tensor.dtype});
  return saved;
}

SavedTensor merged(const Module& module, const NamedTensor& slice, DType dtype) {
  return {slice, dtype, lora_of(module, slice)};
}

void save_tensors(Device& device, const fs::path& path, const std::vector<SavedTensor>& tensors,
                  const std::vector<RawTensor>& raw, const std::vector<FileTensor>& copied) {
  std::vector<HeaderEntry> entries;
  entries.reserve(tensors.size() + raw.size() + copied.size());
  for (const SavedTensor& saved : tensors)
    entries.push_back({saved.source.name, saved.dtype, saved.source.stored_shape()});
  for (const RawTensor& each : raw) entries.push_back(each.entry);
  for (const auto& [stored, from] : copied) entries.push_back({stored.name, stored.dtype.value(), stored.shape});
  const std::string header = make_header(entries);

  StagedPath staged(path);
  const File file(staged.path(), O_WRONLY | O_CREAT);
  file.write(0, std::as_bytes(std::span(header)));
  int64_t offset = std::ssize(header);
  for (const SavedTensor& saved : tensors) {
    const int64_t rows = saved.source.whole_rows();
    const int64_t cols = saved.source.whole_cols();
    const bool transposed = saved.source.is_transposed;
    const FileRegion whole{{}, offset, size_of(saved.dtype), rows, cols, transposed ? 1 : cols, transposed ? rows : 1};
    Device& holder = saved.holder != nullptr ? *saved.holder : device;
    holder.for_shards([&](int shard) { write_shard(holder, saved, shard, file, whole); });
    offset += whole.bytes();
  }
  for (const auto& [entry, data, text] : raw) {
    file.write(offset, std::as_bytes(std::span(text)));
    for (int64_t first = 0; first < data.bytes(); first += kStreamBytes) {
      const int64_t size = std::min(kStreamBytes, data.bytes() - first);
      file.write(offset + first, device.download<std::byte>({data.data + first, DType::u8, 1, size, size}).get());
    }
    offset += std::ssize(text) + data.bytes();
  }
  Bytes buffer;
  for (const auto& [stored, from] : copied) {
    for (int64_t first = 0; first < stored.bytes(); first += kStreamBytes) {
      buffer.resize(std::min(kStreamBytes, stored.bytes() - first));
      from->read(stored.offset + first, buffer);
      file.write(offset + first, buffer);
    }
    offset += stored.bytes();
  }
  staged.publish();
}

void copy_tensors(Device& to, const std::vector<NamedTensor>& targets, Device& from,
                  const std::vector<NamedTensor>& sources) {
  for (size_t i = 0; i < targets.size(); ++i) {
    const SavedTensor source{sources[i], sources[i].tensor.dtype};
    const ChunkBuffers sending(from, source.source.tensor);
    const ChunkBuffers receiving(to, targets[i].tensor);
    sending.for_chunks([&](int64_t first, const Tensor& chunk) {
      receiving.receive(targets[i].tensor.row_range(first, chunk.rows), from, sending.prepare(source, first, chunk));
    });
  }
}

void run_dummy_save(const Model& model, const std::vector<NamedTensor>& state) {
  const auto save = [&model](const SavedTensor& saved) {
    stream_out(model.device(), saved, 0, [](const auto&... /*chunk*/) { return false; });
  };
  std::ranges::for_each(as_they_are(state), save);
  std::ranges::for_each(as_they_are(adapter_tensors(model)), save);
  const DType dtype = model.config().saved_dtype.value_or(model.config().weight_dtype);
  for (const Module& module : model.modules()) {
    for (const NamedTensor& named : module.named_weights()) save(merged(module, named, dtype));
  }
}

}  // namespace onefit
