#include "weights/int4.h"

#include <algorithm>
#include <numeric>

#include "base/json.h"
#include "ops/ops.h"
#include "weights/dense.h"
#include "weights/int4_files.h"

namespace onefit {
namespace {

using Order = Int4Format::Order;

/// Repacking reads its input out of order, so each chunk is first copied to so much of the device's memory.
constexpr int64_t kChunkBytes = kMiB;

[[noreturn]] void refuse_to_save(const Int4Format& format) {
  fail("Weights from files in ", format.describe(), " cannot be saved in that form. Copy their folder, or use ",
       "save_merged or export for a model in 16 bits.");
}

/// Of the groups that a shard needs for its columns.
ShardRange groups_of(const Int4Matrix& matrix, const ShardRange& cols) {
  const bool has_all = matrix.groups || matrix.group >= cols.whole + cols.size;
  return {0, has_all ? 0 : cols.whole / matrix.group, matrix.scales.cols};
}

/// Adds chunks that read a block of a part, cut along the axis whose rows lie whole in the file. They call
/// `consume(the shard's block, the file's bytes of it)`.
void add_block(const Destination& to, const Int4Part& part, const ShardBlock& block, std::vector<Chunk>& chunks,
               const std::function<void(const ShardBlock&, const Nibbles&)>& consume) {
  const bool is_transposed = part.layout.is_transposed;
  const auto region_of = [&](const ShardBlock& piece) {
    const int64_t first_row = piece.rows.whole / part.row_step();
    const int64_t first_col = piece.cols.whole / part.col_step();
    const int64_t rows = ceil_div(piece.rows.whole + piece.rows.size, part.row_step()) - first_row;
    const int64_t cols = piece.cols.size / part.col_step();
    const FileRegion whole = part.stored->region(false);
    return is_transposed ? whole.part(first_col, cols, first_row, rows) : whole.part(first_row, rows, first_col, cols);
  };
  const ShardRange& axis = is_transposed ? block.cols : block.rows;
  const FileRegion all = region_of(block);
  const int64_t file_rows = to.scratch.bytes() / (all.cols * all.size) - 1;  // a piece may start within a word
  const int64_t each = file_rows * (is_transposed ? part.col_step() : part.row_step()) / 8 * 8;
  for (int64_t done = 0; done < axis.size; done += each) {
    ShardBlock piece = block;
    const ShardRange range{axis.own + done, axis.whole + done, std::min(each, axis.size - done)};
    (is_transposed ? piece.cols : piece.rows) = range;
    const FileRegion region = region_of(piece);
    const Nibbles staged{{to.scratch.data, *part.stored->dtype, region.rows, region.cols, region.cols},
                         part.layout,
                         piece.rows.whole % part.row_step()};
    chunks.push_back({region, [=, copy = raw_chunk(to.device, region, to.scratch.data).consume](std::byte* bytes) {
                        copy(bytes);
                        consume(piece, staged);
                      }});
  }
}

/// Sorts the codes of each row by their groups, a few rows at a time.
void sort_columns(Device& device, const Int4Matrix& matrix, const std::vector<int32_t>& groups, const Tensor& scratch) {
  std::vector<int32_t> order(groups.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&groups](int32_t col) { return groups[col]; });
  std::vector<int32_t> positions(order.size());
  for (int32_t at = 0; at < std::ssize(order); ++at) positions[order[at]] = at;
  device.upload(matrix.order, order);
  device.upload(matrix.positions, positions);
  const int64_t each = scratch.bytes() / (matrix.cols / 2);
  for (int64_t first = 0; first < matrix.rows; first += each) {
    const Tensor rows = matrix.codes.row_range(first, std::min(each, matrix.rows - first));
    const Tensor before{scratch.data, DType::i32, rows.rows, rows.cols, rows.cols};
    device.run(Copy{before, rows});
    device.run(Int4PackCodes{rows, {before, kInt4Layout}, matrix.order});
  }
}

}  // namespace

std::string Int4Format::describe() const {
  return files == Files::awq ? "AWQ" : files == Files::compressed_tensors ? "W4A16" : "GPTQ";
}

Json Int4Format::to_config(const std::vector<std::string>& /*skipped*/, std::optional<DType> /*compute_dtype*/) const {
  refuse_to_save(*this);
}

void Int4Format::check_shard(const std::string& name, int64_t cols, int shards) const {
  const int64_t step = order == Order::natural && group > 0 ? group : 8;
  require(cols == whole_cols || cols % step == 0, "tensor_parallel_size=", shards,
          " would cut through the four-bit groups of ", name, ": a shard's ", cols, " columns must be a multiple of ",
          step, ".");
}

Int4Weight::Int4Weight(Arena& arena, const Int4Format& format, int64_t rows, int64_t cols, int /*shards*/)
    : format_(format) {
  require(cols % 8 == 0, "A matrix in ", format.describe(), " cannot have ", cols, " inputs, only a multiple of 8.");
  const auto take = [&arena](int64_t count, int64_t words) {
    return arena.take(Purpose::weights, DType::i32, count, words);
  };
  const int64_t whole_cols = std::max(format.whole_cols, cols);
  const int64_t group = format.group > 0 ? format.group : whole_cols;
  const bool is_uneven = format.order == Order::uneven || (format.order == Order::permuted && cols < whole_cols);
  matrix_ = {rows, cols, group, take(rows, cols / 8), take(rows, ceil_div(is_uneven ? whole_cols : cols, group))};
  if (is_uneven) {
    matrix_.groups = take(1, cols);
  } else if (format.order == Order::permuted) {
    matrix_.order = take(1, cols);
    matrix_.positions = take(1, cols);
    matrix_.order_key = format.order_key;
  }
}

Int4Weight Int4Weight::row_range(int64_t first, int64_t rows) const {
  require(format_.order == Order::natural, "Experts with GPTQ's activation order (desc_act) are not built.");
  Int4Weight part = *this;
  part.matrix_.rows = rows;
  part.matrix_.codes = matrix_.codes.row_range(first, rows);
  part.matrix_.scales = matrix_.scales.row_range(first, rows);
  return part;
}

ExpertMatrices Int4Weight::as_experts(int64_t experts) const {
  return {.rows = row_range(0, matrix_.rows / experts).matrix_.rows,
          .cols = matrix_.cols,
          .values = by_expert(matrix_.codes, experts),
          .format = ExpertFormat::int4,
          .scales = by_expert(matrix_.scales, experts),
          .block_cols = static_cast<int>(matrix_.group)};
}

/// Files replace this order.
void Int4Weight::set_constants(Device& device) const {
  if (!matrix_.order) return;
  std::vector<int32_t> in_order(matrix_.cols);
  std::iota(in_order.begin(), in_order.end(), 0);
  device.upload(matrix_.order, in_order);
  device.upload(matrix_.positions, in_order);
}

void Int4Weight::dequantize(Device& device, const Tensor& out, int64_t first_row) const {
  device.run(Int4Dequantize{out, matrix_, first_row});
}

int64_t Int4Weight::scratch_bytes(const NamedTensor& named) {
  // Nine rows of a file at least. None has more than a word for each of the matrix's rows, or a byte for each column.
  const int64_t least = 9 * std::max(4 * (named.tensor.rows + 1), named.whole_cols());
  return std::max(least, std::min(kChunkBytes, named.tensor.count()));
}

void Int4Weight::quantize(const Destination& to, const Tensor& rows, int64_t first_row) const {
  const Tensor scales = matrix_.scales.row_range(first_row, rows.rows);
  to.device.run(Int4Quantize{matrix_.codes.row_range(first_row, rows.rows),
                             scales.col_range(0, ceil_div(rows.cols, matrix_.group)), rows, matrix_.group});
}

bool Int4Weight::check_stored(const TensorIndex& index, const NamedTensor& named) const {
  const Int4Parts parts(index, named.name, format_);
  const int64_t groups = ceil_div(named.whole_cols(), matrix_.group);
  parts.codes.check(named.whole_rows(), named.whole_cols());
  parts.scales.check(named.whole_rows(), groups);
  if (parts.zeros.stored != nullptr) parts.zeros.check(named.whole_rows(), groups);
  require(Int4Format::stored(index, named.name, &format_, nullptr) == format_, parts.codes.stored->where(),
          " is quantised otherwise than the matrices that it is stacked with.");
  return true;
}

bool Int4Weight::add_chunks(const Destination& to, const TensorIndex& index, std::vector<Chunk>& chunks) const {
  const Int4Parts parts(index, to.named.name, format_);
  const auto rows_of = [](const Tensor& t, const ShardBlock& block) {
    return t.row_range(block.rows.own, block.rows.size);
  };
  Device* device = &to.device;
  const Int4Matrix matrix = matrix_;
  const auto codes = [=](const ShardBlock& block, const Nibbles& in) {
    device->run(Int4PackCodes{rows_of(matrix.codes, block).col_range(block.cols.own / 8, block.cols.size / 8), in});
  };
  const auto scales = [=](const ShardBlock& block, const Nibbles& in) {
    const Tensor out = rows_of(matrix.scales, block).col_range(block.cols.own, block.cols.size);
    device->run(Int4PackScales{out, in.words, in.layout.is_transposed});
  };
  const auto zeros = [=](const ShardBlock& block, const Nibbles& in) {
    device->run(Int4PackZeros{rows_of(matrix.scales, block).col_range(block.cols.own, block.cols.size), in});
  };
  const std::vector<ShardBlock> blocks = to.named.blocks(to.shard);
  for (const ShardBlock& block : blocks) {
    const ShardBlock by_group{block.rows, groups_of(matrix, block.cols)};
    add_block(to, parts.codes, block, chunks, codes);
    add_block(to, parts.scales, by_group, chunks, scales);
    if (!format_.is_symmetric) add_block(to, parts.zeros, by_group, chunks, zeros);
  }
  if (format_.order == Order::natural) return true;
  const auto reorder = [=, scratch = to.scratch, first = blocks.at(0).cols.whole,
                        cols = format_.whole_cols](std::byte* /*none*/) {
    const std::vector<int32_t> groups = parts.read_groups(cols, matrix.scales.cols);
    matrix.groups ? device->upload(matrix.groups, std::span(groups).subspan(first, matrix.cols))
                  : sort_columns(*device, matrix, groups, scratch);
  };
  chunks.push_back({chunks.back().region.part(0, 1, 0, 0), reorder});
  return true;
}

std::vector<RawTensor> Int4Weight::to_stored(Device& /*device*/, const std::string& /*name*/, DType /*dtype*/) const {
  refuse_to_save(format_);
}

}  // namespace onefit
