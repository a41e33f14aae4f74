#include "weights/weight.h"

#include <algorithm>

#include "ops/ops.h"

namespace onefit {
namespace {

void read_rows(Device& device, const Tensor& out, const Tensor& dense, const Quantized* quantized, int64_t first_row) {
  if (quantized == nullptr) return device.run(Copy{out, dense.row_range(first_row, out.rows)});
  quantized->visit([&](const auto& own) { own.dequantize(device, out, first_row); });
}

const Quantized* quantized_of(const Weight::Slice& slice) { return slice.quantized ? &*slice.quantized : nullptr; }

}  // namespace

Weight::Weight(std::vector<Slice> slices, int64_t rows) : matrix_(slices.at(0).tensor), slices_(std::move(slices)) {
  matrix_.data = nullptr;
  matrix_.rows = rows;
}

NamedTensor Weight::named(std::string name, int64_t first_row, int64_t rows) const {
  if (is_dense()) return {std::move(name), matrix_.row_range(first_row, rows)};
  auto slice = slices_.begin();
  for (; first_row > 0; ++slice) first_row -= slice->tensor.rows;
  expect(first_row == 0 && slice->tensor.rows == rows, "the rows of one slice");
  return {std::move(name), slice->tensor, quantized_of(*slice)};
}

void Weight::set_constants(Device& device) const {
  for (const Slice& slice : slices_) {
    if (slice.quantized) slice.quantized->visit([&device](const auto& own) { own.set_constants(device); });
  }
}

void Weight::dequantize(Device& device, const Tensor& out, int64_t first_row) const {
  if (is_dense()) return read_rows(device, out, matrix_, nullptr, first_row);
  const int64_t end = first_row + out.rows;
  int64_t begin = 0;
  for (const Slice& slice : slices_) {
    const int64_t from = std::max(first_row, begin);
    if (const int64_t rows = std::min(end, begin + slice.tensor.rows) - from; rows > 0)
      read_rows(device, out.row_range(from - first_row, rows), slice.tensor, quantized_of(slice), from - begin);
    begin += slice.tensor.rows;
  }
  if (begin < end) device.run(Fill{with_spare_cols(out.row_range(begin - first_row, end - begin))});
}

std::vector<Fp8Matrix> Weight::leading_fp8_slices() const {
  std::vector<Fp8Matrix> leading;
  for (const Slice& slice : slices_) {
    const Fp8Weight* own = slice.quantized ? std::get_if<Fp8Weight>(&*slice.quantized) : nullptr;
    if (own == nullptr || leading.size() == FusedLinear::kMaxSlices) break;
    if (!suits_fp8_gemm(own->matrix(), leading.empty() ? own->matrix() : leading[0])) break;
    leading.push_back(own->matrix());
  }
  return leading;
}

void Weight::attach(FusedLinear& op) const {
  op.weight = matrix_;
  for (const Slice& slice : slices_) {
    if (slice.quantized) slice.quantized->visit([&op](const auto& own) { own.attach(op); });
  }
}

ExpertMatrices Weight::as_experts(int64_t experts) const {
  if (is_dense()) return {matrix_.rows / experts, matrix_.cols, by_expert(matrix_, experts)};
  return slices_[0].quantized->visit([experts](const auto& own) -> ExpertMatrices {
    if constexpr (requires { own.as_experts(experts); }) return own.as_experts(experts);
    fail("Experts cannot be quantised in this format.");
  });
}

void read_rows(Device& device, const Tensor& out, const NamedTensor& named, int64_t first_row) {
  read_rows(device, out, named.tensor, named.quantized, first_row);
}

std::vector<RawTensor> to_stored(Device& device, const NamedTensor& named, DType dtype) {
  return named.quantized->visit([&](const auto& own) {
    if constexpr (requires { own.to_stored(named); }) {
      return own.to_stored(named);
    } else {
      return own.to_stored(device, named.name, dtype);
    }
  });
}

}  // namespace onefit
