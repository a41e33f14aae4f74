#include "weights/loader.h"

#include <algorithm>

#include "ops/ops.h"
#include "weights/dense.h"
#include "weights/formats.h"

namespace onefit {
namespace {

int64_t row_step(const Quantized& quantized) {
  return quantized.visit([](const auto& own) { return own.row_step(); });
}

/// What is quantised comes in whole blocks, and in the same chunks from a file of any dtype.
void for_chunks(const Destination& to, DType dtype, const std::function<void(const ShardBlock&)>& body) {
  const Quantized* quantized = to.named.quantized;
  quantized == nullptr ? for_row_chunks(to, dtype, 1, body)
                       : for_row_chunks(to, DType::f32, row_step(*quantized), body);
}

}  // namespace

void check_stored(const TensorIndex& index, const NamedTensor& named) {
  const auto check = [&](const auto& own) { return own.check_stored(index, named); };
  if (named.quantized == nullptr || !named.quantized->visit(check)) check_dense(index.at(named.name), named);
}

Loader::Loader(Device& device, const std::vector<NamedTensor>& tensors)
    : device_(device), tensors_(tensors), scope_(device.arena()) {
  int64_t elements = 0;
  int64_t scratch = 0;
  for (const NamedTensor& named : tensors) {
    if (named.quantized == nullptr) continue;
    const int64_t rows = chunk_rows(device.target(), named.tensor.cols, DType::f32, row_step(*named.quantized));
    elements = std::max(elements, std::min(named.tensor.rows, rows) * named.tensor.cols);
    scratch = std::max(scratch, named.quantized->visit([&named](const auto& own) { return own.scratch_bytes(named); }));
  }
  rows_ = device.arena().take(Purpose::staging, DType::f32, 1, elements);
  scratch_ = device.arena().take(Purpose::staging, DType::u8, 1, scratch);
  if (std::ranges::none_of(tensors, [](const NamedTensor& named) { return named.tensor.dtype == DType::f16; })) return;
  overflowed_ = device.arena().take(Purpose::staging, DType::i32, 1, 1);
  device.run(Fill{overflowed_});
}

void Loader::require_no_overflow() const {
  if (!overflowed_) return;
  int32_t mark = 0;
  device_.for_shards([&](int /*shard*/) { mark = std::max(mark, device_.download<int32_t>(overflowed_).get()[0]); });
  if (mark == 0) return;
  fail(tensors_[mark - 1].name, " has a value that float16 cannot hold: NaN, or one past 65,504. Set ",
       "dtype=\"bfloat16\" or, on a card with no bfloat16, dtype=\"float32\".");
}

void Loader::store(const Destination& to, const ShardBlock& chunk,
                   const std::function<void(const Tensor&)>& write) const {
  const Tensor& tensor = to.named.tensor;
  if (to.named.quantized == nullptr)
    return write(tensor.row_range(chunk.rows.own, chunk.rows.size).col_range(chunk.cols.own, chunk.cols.size));
  // In the dtype of the dense matrices, to which transformers too converts first.
  const Tensor rows{rows_.data, tensor.dtype, chunk.rows.size, tensor.cols, tensor.cols};
  write(rows);
  to.named.quantized->visit([&](const auto& own) { own.quantize(to, rows, chunk.rows.own); });
}

void Loader::add_chunks(const TensorIndex& index, const NamedTensor& named, int shard,
                        std::vector<Chunk>& chunks) const {
  const Destination to{device_, named, shard, scratch_};
  const auto add_quantized = [&](const auto& own) { return own.add_chunks(to, index, chunks); };
  if (named.quantized != nullptr && named.quantized->visit(add_quantized)) return;
  const StoredTensor& stored = index.at(named.name);
  const DType dtype = stored.dtype.value();
  const bool may_overflow = named.tensor.dtype == DType::f16 && (dtype != DType::f16 || named.scale != 1);
  const auto mark = static_cast<int32_t>(&named - tensors_.data() + 1);
  for_chunks(to, dtype, [&](const ShardBlock& chunk) {
    const int64_t rows = chunk.rows.size;
    const int64_t cols = chunk.cols.size;
    const auto convert = [=, this](std::byte* bytes) {
      store(to, chunk, [&](const Tensor& out) {
        device_.run(Copy{out, {bytes, dtype, rows, cols, cols}, to.named.scale});
        if (may_overflow) device_.run(FlagOverflow{overflowed_, out, mark});
      });
    };
    chunks.push_back(
        {stored.region(named.is_transposed).part(chunk.rows.whole, rows, chunk.cols.whole, cols), convert});
  });
}

void Loader::fill_random(const NamedTensor& named, int shard, uint64_t key, float mean, float radius) const {
  const Destination to{device_, named, shard, scratch_};
  const auto fill = [&](const ShardBlock& chunk) {
    store(to, chunk, [&](const Tensor& out) {
      device_.run(FillRandom{out, key, mean, radius, chunk.rows.whole, chunk.cols.whole});
    });
  };
  if (named.quantized != nullptr) return for_chunks(to, DType::f32, fill);
  std::ranges::for_each(named.blocks(shard), fill);
}

}  // namespace onefit
