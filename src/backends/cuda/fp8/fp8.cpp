// Dispatch of the GEMMs on FP8 weights.
#include "backends/cuda/fp8/fp8.h"

namespace onefit::cuda {
namespace {

template <class AnyOp>
Fp8Workspace workspace_of(const Context& context, const AnyOp& op) {
  Arena arena(context.workspace.data(), std::ssize(context.workspace));
  return {op, context.target, arena};
}

}  // namespace

void run(const Context& context, const Fp8MatMul& op) {
  const MatMul& plain = op.gemm;
  expect(
      is_half_precision(plain.a.dtype) && in_packs(8, plain.out, plain.a, plain.addend, plain.bias, op.ranks, op.lora),
      "aligned 16-bit operands");
  const Fp8Workspace workspace = workspace_of(context, op);
  const bool transposes = plain.form == Form::nn;
  if (transposes) transpose_weights(context, workspace, op);
  quantize_input(context, workspace, op);
  const Fp8Gemm gemm{.out = plain.out,
                     .in = workspace.codes,
                     .in_scales = workspace.scales,
                     .partials = workspace.partials,
                     .weights = transposes ? std::vector{workspace.transposed} : op.weights,
                     .bias = plain.bias,
                     .addend = plain.addend,
                     .ranks = op.ranks,
                     .lora_b = transposes ? workspace.transposed_lora : op.lora};
  const bool fuses = fuses_epilogue(op, context.target, context.build);
  if (const Fp8Kernel kernel = select_kernel(op, context.target, context.build); kernel == Fp8Kernel::persistent) {
    run_persistent_sm90a(context, gemm, op, fuses);
  } else {
    (kernel == Fp8Kernel::split ? run_split_sm90a : run_mma)(context, gemm);
  }
  if (op.epilogue && !fuses) std::visit([&context](const auto& next) { run(context, next); }, *op.epilogue);
}

void run_fp8(const Context& context, const FusedLinear& op) {
  const Fp8Workspace workspace = workspace_of(context, op);
  const Fp8Kernel kernel = select_fp8_kernel(op.in.dtype, context.target, context.build);
  FusedLinear rest = op;
  // LoRA's ranks are made before the division by the RMS, for which fp16 lacks the range.
  if (op.norm_weight && (op.in.dtype == DType::f16 || kernel == Fp8Kernel::widening)) {
    run(context, Norm{workspace.normed, op.in, op.norm_weight, {}, {}, op.epsilon, false, op.gain_offset});
    rest.in = workspace.normed;
    rest.norm_weight = {};
  }
  if (kernel != Fp8Kernel::widening || op.lora_a) quantize_input(context, workspace, rest);
  const Fp8Gemm gemm{.out = op.out,
                     .in = kernel == Fp8Kernel::widening ? rest.in : workspace.codes,
                     .in_scales = workspace.scales,
                     .partials = workspace.partials,
                     .weights = fp8_slices(op),
                     .bias = op.bias,
                     .addend = op.addend,
                     .ranks = workspace.ranks,
                     .lora_b = op.lora_b,
                     .squares = rest.norm_weight ? workspace.squares : Tensor{},
                     .epsilon = op.epsilon,
                     .gated = op.gated(),
                     .function = op.function};
  (kernel == Fp8Kernel::split ? run_split_sm90a : run_mma)(context, gemm);
}

}  // namespace onefit::cuda
