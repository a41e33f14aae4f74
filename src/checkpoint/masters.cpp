#include "checkpoint/masters.h"

#include <fcntl.h>

#include <algorithm>

#include "base/half.h"
#include "checkpoint/stream.h"
#include "ops/ops.h"
#include "weights/stored_rows.h"

namespace onefit {
namespace {

float widen(uint32_t bits, DType dtype) {
  return dtype == DType::f16 ? widen_f16(bits) : same_bits<float>(dtype == DType::bf16 ? bits << 16 : bits);
}

/// On the host, since the split rounds a tie another way than a device's conversion does.
void load_piece(const MasterWeight& master, const File& file, const FileRegion& region, DType dtype, int64_t row,
                int64_t col) {
  std::vector<std::byte> stored(region.bytes());
  region.read(file, stored.data());
  std::vector<uint16_t> high(region.rows * region.cols);
  std::vector<int16_t> low(high.size());
  for (size_t i = 0; i < high.size(); ++i) {
    uint32_t bits = 0;
    region.size == sizeof(float) ? std::memcpy(&bits, &stored[4 * i], 4) : std::memcpy(&bits, &stored[2 * i], 2);
    const SplitFloat split = split_float(widen(bits, dtype), master.high.tensor.dtype);
    high[i] = split.high;
    low[i] = split.low;
  }
  const auto place = [&](const Tensor& t) { return t.row_range(row, region.rows).col_range(col, region.cols); };
  master.device->upload(place(master.high.tensor), high);
  if (master.low) master.device->upload(place(master.low), low);
}

void load_shard(const MasterWeight& master, const std::vector<StoredRows>& runs, int shard) {
  for (const ShardBlock& block : master.high.blocks(shard)) {
    const int64_t each = std::max<int64_t>(1, kStreamBytes / 2 / (block.cols.size * size_of(DType::f32)));
    for_stored_rows(runs, block, [&](const StoredRows& part, int64_t row) {
      const FileRegion& region = part.region;
      const File file(region.path, O_RDONLY);
      for (int64_t first = 0; first < region.rows; first += each) {
        const FileRegion piece = region.part(first, std::min(each, region.rows - first), 0, region.cols);
        load_piece(master, file, piece, part.dtype, block.rows.own + row + first, block.cols.own);
        master.device->wait();  // or uploads would pile up in host memory
      }
    });
  }
}

}  // namespace

bool stores_masters(const ModelOptions& source) { return source.dtype == "auto"; }

void use_master(SavedTensor& saved, const MasterWeights& masters) {
  const auto owner = std::ranges::find_if(
      masters, [&saved](const MasterWeight& master) { return master.low && master.high.name == saved.source.name; });
  if (owner != masters.end())
    saved = {.source = owner->high, .dtype = DType::f32, .holder = owner->device, .low = owner->low};
}

void load_masters(const TensorIndex& index, const MasterWeights& masters) {
  for (const MasterWeight& master : masters) {
    const std::vector<StoredRows> runs = find_rows(index, master.high);
    if (runs[0].dtype != master.high.tensor.dtype) {
      master.device->for_shards([&](int shard) { load_shard(master, runs, shard); });
    } else if (master.low) {
      master.device->run(Fill{master.low});
    }
  }
}

}  // namespace onefit
