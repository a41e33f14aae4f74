#include "weights/dense.h"

#include <algorithm>

#include "ops/ops.h"

namespace onefit {

void check_dense(const StoredTensor& stored, const NamedTensor& named) {
  require(stored.shape == named.stored_shape(), stored.where(), " has the shape [", join(stored.shape),
          "], but the config calls for [", join(named.stored_shape()), "].");
  require(!named.shape || stored.is_dense(), stored.where(), " is not contiguous. Save the model as safetensors.");
  const DType wanted = named.tensor.dtype;
  require(stored.dtype && (!is_float(wanted) ? stored.dtype == wanted : is_float(*stored.dtype)), stored.where(),
          " is ", stored.type, "; weights are read from F32, BF16 and F16.");
}

int64_t chunk_rows(const Target& target, int64_t cols, DType dtype, int64_t row_step) {
  return std::max<int64_t>(1, chunk_bytes(target) / (cols * size_of(dtype)) / row_step) * row_step;
}

void for_row_chunks(const Destination& to, DType dtype, int64_t row_step,
                    const std::function<void(const ShardBlock&)>& body) {
  const int64_t each = chunk_rows(to.device.target(), to.named.tensor.cols, dtype, row_step);
  for (const ShardBlock& block : to.named.blocks(to.shard)) {
    const auto [own, whole, size, is_first_copy] = block.rows;
    for (int64_t done = 0; done < size; done += each)
      body({{own + done, whole + done, std::min(each, size - done)}, block.cols});
  }
}

Chunk raw_chunk(Device& device, const FileRegion& region, std::byte* to) {
  const auto row = [size = region.bytes()](std::byte* data) { return Tensor{data, DType::u8, 1, size, size}; };
  return {region, [&device, row, to](std::byte* bytes) { device.run(Copy{row(to), row(bytes)}); }};
}

void add_raw_chunks(Device& device, const StoredTensor& stored, const Tensor& to, std::vector<Chunk>& chunks) {
  const int64_t each = chunk_bytes(device.target());
  for (int64_t first = 0; first < to.bytes(); first += each) {
    const FileRegion region{
        .path = stored.file, .offset = stored.offset + first, .cols = std::min(each, to.bytes() - first)};
    chunks.push_back(raw_chunk(device, region, to.data + first));
  }
}

}  // namespace onefit
