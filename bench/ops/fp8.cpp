// Times the FP8 GEMMs of one layer of Llama 3.1 8B with LoRA, beside bf16's: `bench_fp8 [training] [decoding]`.
#include <array>
#include <cstdio>
#include <set>

#include "timer.h"

namespace onefit::bench {
namespace {

struct Linear {
  const char* name;
  int64_t rows, cols, rank;
};

constexpr int64_t kHidden = 4096;
constexpr int64_t kInner = 14336;
constexpr std::array kLayer{Linear{"qkv", 6144, kHidden, 48}, Linear{"o", kHidden, kHidden, 16},
                            Linear{"gate_up", 2 * kInner, kHidden, 32}, Linear{"down", kHidden, kInner, 16}};

Fp8Matrix quantized(Timer& timer, const Linear& linear, bool in_blocks) {
  Arena& arena = timer.device().arena();
  Fp8Matrix matrix{linear.rows, linear.cols, in_blocks ? kFp8Block : 1, in_blocks ? kFp8Block : linear.cols, {}, {}};
  matrix.codes = arena.take(Purpose::weights, DType::e4m3, matrix.rows, matrix.cols);
  matrix.scales =
      arena.take(Purpose::weights, DType::f32, matrix.rows / matrix.block_rows, matrix.cols / matrix.block_cols);
  const Arena::Scope scope(arena);
  timer.device().run(Fp8Quantize{matrix, timer.random(DType::bf16, matrix.rows, matrix.cols, 0.02F)});
  return matrix;
}

Tensor shape_of(const Linear& linear) { return {nullptr, DType::bf16, linear.rows, linear.cols, linear.cols}; }

/// FP8's times include quantising the input, and in the backward pass transposing the weights.
void time_training(Timer& timer, const Linear& linear, int64_t tokens, Form form) {
  const Arena::Scope scope(timer.device().arena());
  const auto random = [&timer](int64_t rows, int64_t cols) { return timer.random(DType::bf16, rows, cols); };
  const bool is_forward = form == Form::nt;
  const int64_t cols = is_forward ? linear.rows : linear.cols;
  MatMul gemm{random(tokens, cols), random(tokens, is_forward ? linear.cols : linear.rows),
              random(linear.rows, linear.cols), form};
  const auto report = [&](const char* what, const Op& op) {
    const double seconds = timer.seconds({op});
    std::printf("  %s %.0f us (%.0f)", what, 1e6 * seconds,
                2e-12 * static_cast<double>(tokens * linear.rows * linear.cols) / seconds);
  };
  std::printf("%8s %s, %ld tokens (TFLOP/s):", linear.name, is_forward ? "forward" : "backward", tokens);
  report("bf16", gemm);
  gemm.b = shape_of(linear);
  report("blocks", Fp8MatMul{gemm, {quantized(timer, linear, true)}});
  Fp8MatMul op{gemm, {quantized(timer, linear, false)}};
  report("rows", op);
  op.ranks = random(tokens, linear.rank);
  op.lora = is_forward ? random(cols, linear.rank) : random(linear.rank, cols);
  if (cols == 2 * kInner) op.epilogue = Activate{random(tokens, kInner), gemm.out, Activation::silu};
  if (cols == kInner) op.epilogue = ActivateBackward{random(tokens, 2 * kInner), gemm.out, Activation::silu};
  if (cols == kHidden && is_forward) op.gemm.addend = random(tokens, cols);
  op.keeps_output = is_forward;
  report("with LoRA and epilogue", op);
  std::printf("\n");
}

/// The four in turn, of more layers than the L2 cache holds.
void time_decoding(Timer& timer, int64_t tokens, bool adapts) {
  const Arena::Scope scope(timer.device().arena());
  const auto random = [&timer](int64_t rows, int64_t cols) { return timer.random(DType::bf16, rows, cols, 0.02F); };
  std::vector<Op> ops;
  int64_t bytes = 0;
  for (size_t i = 0; i < 4 * kLayer.size(); ++i) {
    const Linear& linear = kLayer[i % kLayer.size()];
    FusedLinear op{.out = random(tokens, linear.rows == 2 * kInner ? kInner : linear.rows),
                   .in = random(tokens, linear.cols),
                   .weight = shape_of(linear),
                   .lora_a = adapts ? random(linear.rank, linear.cols) : Tensor{},
                   .lora_b = adapts ? random(linear.rows, linear.rank) : Tensor{},
                   .quantized = {quantized(timer, linear, false)}};
    (i % 2 == 0 ? op.norm_weight : op.addend) = i % 2 == 0 ? random(1, linear.cols) : op.out;
    ops.emplace_back(op);
    bytes += op.weight.count();
  }
  timer.device().wait();
  const double seconds = timer.seconds(ops) * static_cast<double>(ops.size());
  std::printf("  %ld%s: %.1f us (%.2f)", tokens, adapts ? " with LoRA" : "", 1e6 * seconds / 4,
              1e-12 * static_cast<double>(bytes) / seconds);
}

}  // namespace
}  // namespace onefit::bench

int main(int count, char** arguments) try {
  using namespace onefit;
  const std::set<std::string_view> words(arguments + 1, arguments + count);
  bench::Timer timer;
  if (words.empty() || words.contains("training")) {
    for (const int tokens : {256, 8192}) {
      for (const bench::Linear& linear : bench::kLayer) {
        for (const Form form : {Form::nt, Form::nn}) bench::time_training(timer, linear, tokens, form);
      }
    }
  }
  if (words.empty() || words.contains("decoding")) {
    std::printf("a layer's decoding, by rows (TB/s):");
    for (const int tokens : {1, 16, 64, 128}) {
      for (const bool adapts : {false, true}) bench::time_decoding(timer, tokens, adapts);
    }
    std::printf("\n");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
