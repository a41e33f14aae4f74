#include "checkpoint/stream.h"

#include <fcntl.h>

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "base/half.h"
#include "checkpoint/load.h"
#include "checkpoint/passthrough.h"
#include "checkpoint/tiled_writer.h"
#include "io/staged_path.h"
#include "model/state_dict.h"
#include "nn/lora.h"
#include "ops/ops.h"
#include "weights/loader.h"
#include "weights/stored_rows.h"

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

/// Goes by rows of the file, which cut across the experts and the ranks.
void write_lora_b(Device& device, const SavedTensor& saved, int shard, const File& file, const FileRegion& whole) {
  const NamedTensor& named = saved.source;
  const ChunkBuffers buffers(device, named.tensor);
  const int64_t experts = named.tensor.rows;
  for (const LoraBChunk& chunk : lora_b_chunks(whole, buffers.chunk(0, experts).count())) {
    const int64_t outputs = chunk.region.cols;
    const Tensor staged = buffers.stored({.rows = named.rank * experts, .cols = outputs}, saved.dtype);
    for (int64_t rank = 0; rank < named.rank; ++rank)
      device.run(Copy{staged.row_range(rank * experts, experts), chunk.in_memory(named, rank)});
    const Bytes bytes = device.download<std::byte>(staged).get();
    const int64_t together = named.is_sharded() ? 1 : named.rank;
    for (int64_t rank = 0; rank < named.rank; rank += together) {
      chunk.region.part(LoraBChunk::first_row(named, rank, shard), together * experts, 0, outputs)
          .write(file, &bytes[rank * experts * outputs * whole.size]);
    }
  }
}

/// `writers` are those of the equal runs that make up the tensor.
void write_shard(Device& device, const SavedTensor& saved, int shard, const std::vector<TiledWriter>& writers) {
  const int64_t each = saved.source.whole_rows() / std::ssize(writers);
  stream_out(device, saved, shard, [&](const ShardBlock& block, int64_t first, const Tensor& rows) {
    const Bytes bytes = saved.low ? download_master(device, rows, saved.low.row_range(first, rows.rows))
                                  : device.download<std::byte>(rows).get();
    for (int64_t done = 0; done < rows.rows;) {
      const int64_t row = block.rows.whole + first - block.rows.own + done;
      const int64_t count = std::min(rows.rows - done, each - row % each);
      // Only a vector has blocks side by side.
      writers[row / each].write(row % each, count, block.cols.whole, block.cols.size,
                                &bytes[(done * rows.cols + block.cols.own) * size_of(saved.dtype)]);
      done += count;
    }
    return true;
  });
}

/// The tensor lies at `runs` in the file.
void write_tensor(Device& device, const SavedTensor& saved, const File& file, const std::vector<StoredRows>& runs) {
  if (saved.source.stack == ExpertStack::lora_b)
    return device.for_shards([&](int shard) { write_lora_b(device, saved, shard, file, runs[0].region); });
  std::vector<TiledWriter> writers;
  writers.reserve(runs.size());
  for (const StoredRows& run : runs) writers.emplace_back(file, run.region, kStreamBytes / 2);
  device.for_shards([&](int shard) { write_shard(device, saved, shard, writers); });
  for (const TiledWriter& writer : writers) writer.finish();
}

/// Calls `body` with the tensor in memory. A dummy run makes up what it would read from files.
void with_loaded(Device& device, const SavedTensor& saved, bool is_dummy,
                 const std::function<void(const SavedTensor&)>& body) {
  const FileMatrix* matrix = saved.unloaded;
  if (matrix == nullptr) return body(saved);
  const Arena::Scope scope(device.arena());
  const Quantized quantized(device.arena(), matrix->format, matrix->rows, matrix->cols, 1);
  quantized.visit([&device](const auto& own) { own.set_constants(device); });
  SavedTensor loaded = saved;
  loaded.source.quantized = &quantized;
  const std::vector tensors{loaded.source};
  is_dummy ? Loader(device, tensors).fill_random(tensors[0], 0, 0, 0, 1)
           : load_tensors(device, *matrix->index, tensors, nullptr);
  body(loaded);
}

void add_entries(std::vector<HeaderEntry>& entries, const SavedTensor& saved) {
  const NamedTensor& named = saved.source;
  if (!saved.per_expert) return entries.push_back({named.name, saved.dtype, named.stored_shape()});
  const std::vector<std::string> names = per_expert_names(named.name, named.experts);
  for (const std::string& name : names)
    entries.push_back({name, saved.dtype, part_of(named, name, std::ssize(names)).stored_shape()});
}

}  // namespace

std::vector<FileTensor> hold_open(const std::vector<StoredTensor>& tensors) {
  std::map<fs::path, std::shared_ptr<const File>> files;
  std::vector<FileTensor> held;
  held.reserve(tensors.size());
  for (const StoredTensor& stored : tensors) {
    std::shared_ptr<const File>& file = files[stored.file];
    if (!file) file = std::make_shared<const File>(stored.file, O_RDONLY);
    held.push_back({stored, file});
  }
  return held;
}

std::vector<SavedTensor> as_they_are(const std::vector<NamedTensor>& tensors) {
  std::vector<SavedTensor> saved;
  saved.reserve(tensors.size());
  for (const NamedTensor& named : tensors) saved.push_back({named, named.tensor.dtype});
  return saved;
}

SavedTensor merged(const Module& module, const NamedTensor& slice, DType dtype) {
  return {slice, dtype, lora_of(module, slice)};
}

SavedTensor dequantized(const FileMatrix& matrix, DType dtype) {
  const Tensor shape{nullptr, DType::f32, matrix.rows, matrix.cols, matrix.cols};
  return {.source = {matrix.name, shape}, .dtype = dtype, .unloaded = &matrix};
}

int64_t write_raw(Device& device, const RawTensor& raw, const File& file, int64_t offset) {
  const auto& [entry, data, text] = raw;
  file.write(offset, std::as_bytes(std::span(text)));
  for (int64_t first = 0; first < data.bytes(); first += kStreamBytes) {
    const int64_t size = std::min(kStreamBytes, data.bytes() - first);
    file.write(offset + first, device.download<std::byte>({data.data + first, DType::u8, 1, size, size}).get());
  }
  return std::ssize(text) + data.bytes();
}

void save_tensors(Device& device, const fs::path& path, const std::vector<SavedTensor>& tensors,
                  const std::vector<RawTensor>& raw, const std::vector<FileTensor>& copied) {
  std::vector<HeaderEntry> entries;
  entries.reserve(tensors.size() + raw.size() + copied.size());
  for (const SavedTensor& saved : tensors) add_entries(entries, saved);
  for (const RawTensor& each : raw) entries.push_back(each.entry);
  for (const auto& [stored, from] : copied) entries.push_back({stored.name, stored.dtype.value(), stored.shape});
  const std::string header = make_header(entries);

  StagedPath staged(path);
  const File file(staged.path(), O_RDWR | O_CREAT);
  file.write(0, std::as_bytes(std::span(header)));
  int64_t offset = std::ssize(header);
  for (const SavedTensor& saved : tensors) {
    const Shape shape = saved.source.stored_shape();
    const StoredTensor whole({saved.source.name, type_of(saved.dtype), shape, dense_strides(shape), {}, offset},
                             std::numeric_limits<int64_t>::max());
    const std::vector<StoredRows> runs = rows_of(saved.source, whole);
    Device& holder = saved.holder != nullptr ? *saved.holder : device;
    with_loaded(holder, saved, false, [&](const SavedTensor& loaded) { write_tensor(holder, loaded, file, runs); });
    offset += whole.bytes();
  }
  for (const RawTensor& each : raw) offset += write_raw(device, each, file, offset);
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
  if (!model.spec().passthrough) return;
  std::set<std::tuple<size_t, int64_t, int64_t>> seen;
  for (const FileMatrix& matrix : model.spec().passthrough->quantized) {
    if (seen.emplace(matrix.format.index(), matrix.rows, matrix.cols).second)
      with_loaded(model.device(), dequantized(matrix, dtype), true, save);
  }
}

}  // namespace onefit
