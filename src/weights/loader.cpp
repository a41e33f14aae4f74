#include "weights/loader.h"

#include <algorithm>
#include <memory>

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

/// One expert's projection in quantised files, and the rows of a stack that it fills.
struct ExpertPart {
  ExpertPart(const NamedTensor& stack, const std::vector<std::string>& names, int64_t part)
      : named(part_of(stack, names[part], std::ssize(names))), rows(view_of(stack, part * named.tensor.rows)) {
    named.quantized = &rows;
  }

  NamedTensor named;
  Quantized rows;

 private:
  Quantized view_of(const NamedTensor& stack, int64_t whole_row) const {
    return stack.quantized->visit([&](const auto& own) -> Quantized {
      if constexpr (requires { own.row_range(0, 0); })
        return Quantized(own.row_range(whole_row % stack.tensor.rows, named.tensor.rows));
      fail(named.name, " is quantised in a format that is not read for single experts. Open the 16-bit files, with a ",
           "quantization_config.");
    });
  }
};

/// None unless the files hold the stack so.
std::vector<std::string> quantized_expert_names(const TensorIndex& index, const NamedTensor& named) {
  if (named.quantized == nullptr || named.stacked_matrices() == 0) return {};
  const bool is_so = is_stored_quantized(index, per_expert_names(named.name, 1)[0]);
  return is_so ? per_expert_names(named.name, named.experts) : std::vector<std::string>();
}

/// Whether its format has something to say of the files: of a stack in one tensor only MXFP4 does.
bool may_be_stored_quantized(const TensorIndex& index, const NamedTensor& named) {
  return named.quantized != nullptr && (named.stacked_matrices() == 0 || is_stored_quantized(index, named.name));
}

}  // namespace

void check_stored(const TensorIndex& index, const NamedTensor& named) {
  const std::vector<std::string> names = quantized_expert_names(index, named);
  for (int64_t each = 0; each < std::ssize(names); ++each) {
    require(is_stored_quantized(index, names[each]), index.origin, " lacks ", names[each],
            " in the format of the experts beside it.");
    check_stored(index, ExpertPart(named, names, each).named);
  }
  if (!names.empty()) return;
  const auto check = [&](const auto& own) { return own.check_stored(index, named); };
  if (!may_be_stored_quantized(index, named) || !named.quantized->visit(check)) find_rows(index, named);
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

Tensor Loader::rows_of(const Destination& to, const ShardBlock& chunk) const {
  const Tensor& tensor = to.named.tensor;
  if (to.named.quantized == nullptr)
    return tensor.row_range(chunk.rows.own, chunk.rows.size).col_range(chunk.cols.own, chunk.cols.size);
  // In the dtype of the dense matrices, to which transformers too converts first.
  return {rows_.data, tensor.dtype, chunk.rows.size, tensor.cols, tensor.cols};
}

void Loader::finish(const Destination& to, const ShardBlock& chunk) const {
  if (to.named.quantized == nullptr) return;
  to.named.quantized->visit([&](const auto& own) { own.quantize(to, rows_of(to, chunk), chunk.rows.own); });
}

void Loader::convert(const NamedTensor& named, const Tensor& out, std::byte* bytes, DType dtype) const {
  device_.run(Copy{out, {bytes, dtype, out.rows, out.cols, out.cols}, named.scale});
  if (out.dtype == DType::f16 && (dtype != DType::f16 || named.scale != 1))
    device_.run(FlagOverflow{overflowed_, out, static_cast<int32_t>(&named - tensors_.data() + 1)});
}

void Loader::add_lora_b_chunks(const Destination& to, const StoredRows& stored, std::vector<Chunk>& chunks) const {
  for (const LoraBChunk& chunk : lora_b_chunks(stored.region, chunk_bytes(device_.target()) / stored.region.size)) {
    const auto consume = [=, this, dtype = stored.dtype](std::byte* bytes) {
      for (int64_t rank = 0; rank < to.named.rank; ++rank) {
        const int64_t before = LoraBChunk::first_row(to.named, rank, to.shard) * chunk.region.cols;
        convert(to.named, chunk.in_memory(to.named, rank), bytes + before * size_of(dtype), dtype);
      }
    };
    chunks.push_back({chunk.region, consume});
  }
}

void Loader::add_chunks(const TensorIndex& index, const NamedTensor& named, int shard,
                        std::vector<Chunk>& chunks) const {
  const Destination to{device_, named, shard, scratch_};
  if (const std::vector<std::string> names = quantized_expert_names(index, named); !names.empty()) {
    const int64_t own = std::ssize(names) * named.tensor.rows / named.whole_rows();
    for (int64_t each = shard * own; each < (shard + 1) * own; ++each) {
      const auto part = std::make_shared<const ExpertPart>(named, names, each);
      add_chunks(index, part->named, 0, chunks);
      // It must outlive its chunks.
      chunks.back().consume = [part, consume = std::move(chunks.back().consume)](std::byte* bytes) { consume(bytes); };
    }
    return;
  }
  const auto add_quantized = [&](const auto& own) { return own.add_chunks(to, index, chunks); };
  if (may_be_stored_quantized(index, named) && named.quantized->visit(add_quantized)) return;
  const std::vector<StoredRows> runs = find_rows(index, named);
  if (named.stack == ExpertStack::lora_b) return add_lora_b_chunks(to, runs[0], chunks);
  for_chunks(to, runs[0].dtype, [&](const ShardBlock& chunk) {
    for_stored_rows(runs, chunk, [&](const StoredRows& part, int64_t first) {
      const auto consume = [=, this, rows = part.region.rows, dtype = part.dtype](std::byte* bytes) {
        convert(to.named, rows_of(to, chunk).row_range(first, rows), bytes, dtype);
        if (first + rows == chunk.rows.size) finish(to, chunk);
      };
      chunks.push_back({part.region, consume});
    });
  });
}

void Loader::fill_random(const NamedTensor& named, int shard, uint64_t key, float mean, float radius) const {
  const Destination to{device_, named, shard, scratch_};
  const auto fill = [&](const ShardBlock& chunk) {
    device_.run(FillRandom{rows_of(to, chunk), key, mean, radius, chunk.rows.whole, chunk.cols.whole});
    finish(to, chunk);
  };
  if (named.quantized != nullptr) return for_chunks(to, DType::f32, fill);
  std::ranges::for_each(named.blocks(shard), fill);
}

}  // namespace onefit
