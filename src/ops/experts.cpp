#include "ops/experts.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/expert_formulas.h"
#include "ops/experts_workspace.h"
#include "ops/shapes.h"

namespace onefit {

using namespace shapes;

namespace {

bool valid_bnb4(const ExpertMatrices& m) {
  const int64_t count = m.rows * m.cols;
  const ExpertCodebooks& books = m.codebooks;
  return is(m.values, DType::u8, m.experts(), count / 2) && m.block_cols >= 32 &&
         std::has_single_bit(static_cast<unsigned>(m.block_cols)) && count % m.block_cols == 0 &&
         is(m.scales, books.nested_scales ? DType::u8 : DType::f32, m.experts(), count / m.block_cols) &&
         is(books.codebook, DType::f32, 1, 16) && (!books.nested_scales || (books.nested_codebook && books.offset));
}

bool valid_format(const ExpertMatrices& m) {
  const int64_t count = m.rows * m.cols;
  if (m.format == ExpertFormat::dense) return is_float(m.values.dtype) && m.values.cols == count;
  if (m.block_rows < 1 || m.block_cols < 1) return false;
  if (m.format == ExpertFormat::bnb4) return valid_bnb4(m);
  const auto holds = [&](DType values, int64_t per_element, DType scales) {
    return m.cols % per_element == 0 && is(m.values, values, m.experts(), count / per_element) &&
           is(m.scales, scales, m.experts(), ceil_div(m.rows, m.block_rows) * ceil_div(m.cols, m.block_cols));
  };
  if (m.format == ExpertFormat::fp8) return holds(DType::e4m3, 1, DType::f32);
  return m.format == ExpertFormat::int4 ? holds(DType::i32, 8, DType::i32) : holds(DType::u8, 2, DType::u8);
}

bool valid_matrices(const ExpertMatrices& m) {
  return m.experts() >= 1 && m.experts() <= kMaxExperts && m.rows * m.cols < INT32_MAX && valid_format(m);
}

bool valid_cache(const ExpertMatrices& m, int64_t slots) {
  return is(m.cached.values, m.values.dtype, slots, m.values.cols) &&
         (!m.scales || is(m.cached.scales, m.scales.dtype, slots, m.scales.cols));
}

bool valid_lora(const ExpertLora& lora, DType dtype, const ExpertLinear& linear) {
  const ExpertMatrices& m = linear.weight;
  if (!lora.a) return !lora.b;
  return linear.rank() % 8 == 0 && is_dense(lora.a, dtype, m.experts() * linear.rank(), m.cols) &&
         is_dense(lora.b, dtype, m.experts() * linear.rank(), m.rows);
}

bool valid_linear(const Experts& op, const ExpertLinear& linear, int64_t rows, int64_t cols, const Target& target) {
  const ExpertMatrices& m = linear.weight;
  const DType dtype = op.in.dtype;
  return valid_matrices(m) && m.experts() == op.experts() && m.rows == rows && m.cols == cols &&
         (m.format != ExpertFormat::dense || !target.is_gpu() || m.values.dtype == dtype) &&
         (!linear.bias || is(linear.bias, dtype, m.experts(), rows)) && valid_lora(linear.lora, dtype, linear) &&
         linear.rank() % op.adapter_slots == 0 && (!op.cache_slots || valid_cache(m, m.cached.values.rows));
}

/// All but `out` and `addend`.
bool valid_inputs(const Experts& op, const Target& target) {
  const int64_t tokens = op.in.rows;
  return is_float(op.in.dtype) && op.adapter_slots >= 1 && op.choices.cols <= kMaxTopK &&
         is_dense(op.choices, DType::i32, tokens, op.choices.cols) &&
         is_dense(op.weights, DType::f32, tokens, op.choices.cols) &&
         valid_linear(op, op.gate_up, 2 * op.width(), op.in.cols, target) &&
         valid_linear(op, op.down, op.in.cols, op.width(), target) &&
         (!op.saved || is_dense(op.saved, op.in.dtype, tokens, op.saved_cols())) &&
         (!op.adapters || indexes(op.adapters, tokens)) && (!op.cache_slots || indexes(op.cache_slots, op.experts()));
}

bool valid_gradients(const ExpertGradients& gradients, const ExpertLinear& linear) {
  const ExpertMatrices& m = linear.weight;
  return (!gradients.weight || is_dense(gradients.weight, DType::f32, m.experts() * m.rows, m.cols)) &&
         (!gradients.bias || is_dense(gradients.bias, DType::f32, m.experts(), m.rows)) &&
         valid_lora(gradients.lora, DType::f32, linear);
}

/// Of one grouped GEMM, if the routing is spread.
Cost cost_of(const Experts& op, const ExpertLinear& linear, const Target& target) {
  const ExpertMatrices& m = linear.weight;
  const int64_t rows = op.choices.count();
  const auto experts = static_cast<double>(m.experts());
  const double unchosen = std::max(0.0, 1 - static_cast<double>(op.choices.cols) / experts);
  const int64_t used = std::llround(experts * (1 - std::pow(unchosen, op.in.rows)));
  const int64_t element = size_of(op.in.dtype);
  int64_t weights = (m.values.bytes() + m.scales.bytes() + linear.lora.a.bytes() + linear.lora.b.bytes()) / m.experts();
  const ExpertKernel kernel = select_kernel(op, target);
  if (m.format != ExpertFormat::dense && kernel == ExpertKernel::sm90a) weights += 2 * m.rows * m.cols * element;
  // An expert's last tile is half empty, on average.
  const int64_t padded = rows + (target.is_gpu() && kernel != ExpertKernel::gemv ? 32 * used : 0);
  return {.bytes = used * weights + 2 * rows * (m.rows + m.cols) * element,
          .flops = 2 * static_cast<double>(padded) * static_cast<double>(m.rows * m.cols),
          .dtype = op.in.dtype};
}

void add_cost(Cost& sum, const Cost& more) { sum = {sum.bytes + more.bytes, sum.flops + more.flops, more.dtype}; }

}  // namespace

GluFormula::GluFormula(const Experts& op) : width(static_cast<int>(op.width())) {
  if (op.glu.function == ExpertActivation::geglu) {
    linear = 1.59576912F;
    cubic = 0.044715F * linear;
  } else if (op.glu.function == ExpertActivation::clamped_swiglu) {
    linear = 1.702F;
    offset = 1;
    limit = op.glu.limit;
    interleaved = true;
  }
}

ExpertView::ExpertView(const ExpertMatrices& matrices, const Tensor& slots)
    : values(matrices.values.data),
      scales(matrices.scales.data),
      cached_values(matrices.cached.values.data),
      cached_scales(matrices.cached.scales.data),
      value_stride(matrices.values.stride * size_of(matrices.values.dtype)),
      scale_stride(matrices.scales.stride * size_of(matrices.scales.dtype)),
      cached_value_stride(matrices.cached.values.stride * size_of(matrices.values.dtype)),
      cached_scale_stride(matrices.cached.scales.stride * size_of(matrices.scales.dtype)),
      cache_slots(slots.row<int32_t>()),
      codebook(matrices.codebooks.codebook.row<float>()),
      nested_codebook(matrices.codebooks.nested_codebook.row<float>()),
      nested_scales(matrices.codebooks.nested_scales.row<float>()),
      offset(matrices.codebooks.offset.row<float>()),
      rows(static_cast<int>(matrices.rows)),
      cols(static_cast<int>(matrices.cols)),
      block_rows(matrices.block_rows),
      block_cols(matrices.format == ExpertFormat::dense ? cols : matrices.block_cols),
      blocks_per_row(static_cast<int>(ceil_div(cols, block_cols))),
      blocks(static_cast<int>(matrices.scales.cols)),
      inverse_block_cols(UINT32_MAX / block_cols + 1),
      format(matrices.format),
      dtype(matrices.values.dtype),
      has_byte_scales(matrices.scales.dtype == DType::u8) {}

ExpertCachePolicy::ExpertCachePolicy(const CacheExperts& op)
    : choices(op.choices.row<int32_t>()),
      slots(op.cache_slots.row<int32_t>()),
      owners(op.owners.row<Owner>()),
      count(static_cast<int>(op.choices.count())),
      experts(static_cast<int>(op.cache_slots.rows)),
      capacity(static_cast<int>(op.owners.rows)),
      first_expert(op.first_expert) {}

OpInfo op_info(const Experts& op, const Target& target) {
  const bool valid_out = same_shape(op.out, op.in) && (op.out.dtype == op.in.dtype || op.out.dtype == DType::f32) &&
                         (!op.addend || alike(op.addend, op.out));
  if (!valid_inputs(op, target) || !(op.out ? valid_out : static_cast<bool>(op.saved)))
    return {false, kNoWorkspace, kLaunchOnly};
  Cost cost = cost_of(op, op.gate_up, target);
  if (op.out) add_cost(cost, cost_of(op, op.down, target));
  return {true, ExpertsWorkspace(op, target, false).bytes, cost};
}

OpInfo op_info(const ExpertsBackward& op, const Target& target) {
  const Experts& forward = op.forward;
  const bool valid = valid_inputs(forward, target) && forward.saved && !forward.adapters && !forward.cache_slots &&
                     alike(op.d_out, forward.in) && (!op.d_in || alike(op.d_in, forward.in)) &&
                     is_dense(op.d_weights, DType::f32, forward.choices.rows, forward.choices.cols) &&
                     valid_gradients(op.gate_up, forward.gate_up) && valid_gradients(op.down, forward.down);
  if (!valid) return {false, kNoWorkspace, kLaunchOnly};
  Cost cost = cost_of(forward, forward.down, target);
  if (op.d_in) add_cost(cost, cost_of(forward, forward.gate_up, target));
  if (op.down.weight) add_cost(cost, cost_of(forward, forward.down, target));
  if (op.gate_up.weight) add_cost(cost, cost_of(forward, forward.gate_up, target));
  for (const ExpertGradients& each : {op.gate_up, op.down})
    cost.bytes += 2 * (each.weight.bytes() + each.lora.a.bytes() + each.lora.b.bytes());
  return {true, ExpertsWorkspace(forward, target, true).bytes, cost};
}

OpInfo op_info(const CacheExperts& op, const Target& /*target*/) {
  const int64_t slots = op.owners.rows;
  const bool valid = slots >= 1 && is_dense(op.owners, DType::i32, slots, kWords<ExpertCachePolicy::Owner>) &&
                     is_dense(op.choices, DType::i32, op.choices.rows, op.choices.cols) &&
                     indexes(op.cache_slots, op.gate_up.experts()) && op.down.experts() == op.gate_up.experts() &&
                     valid_cache(op.gate_up, slots) && valid_cache(op.down, slots);
  return {valid, slots * size_of(DType::i32), kLaunchOnly};
}

OpInfo op_info(const DequantizeExperts& op, const Target& /*target*/) {
  const bool valid = valid_matrices(op.in) && is_float(op.out.dtype) && op.out.cols == op.in.cols &&
                     op.first_row >= 0 && op.first_row + op.out.rows <= op.in.experts() * op.in.rows;
  return {valid, kNoWorkspace, {op.out.bytes() + op.out.count()}};
}

}  // namespace onefit
