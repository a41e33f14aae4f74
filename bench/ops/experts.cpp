// One layer's experts, in training and in decoding:  bench_experts [float16] [training] [decoding] [MODEL]
#include <algorithm>
#include <array>
#include <cstdio>
#include <numeric>
#include <random>
#include <set>
#include <string_view>

#include "timer.h"

namespace onefit::bench {
namespace {

struct Shape {
  const char* name;
  int experts, top_k, hidden, width;
  ExpertFormat format;
  bool is_gpt_oss = false;
};

constexpr std::array kModels{
    Shape{"qwen3-30b-a3b", 128, 8, 2048, 768, ExpertFormat::dense},
    Shape{"qwen3-30b-a3b-nf4", 128, 8, 2048, 768, ExpertFormat::bnb4},
    Shape{"qwen3-30b-a3b-fp8", 128, 8, 2048, 768, ExpertFormat::fp8},
    Shape{"qwen3-30b-a3b-int4", 128, 8, 2048, 768, ExpertFormat::int4},
    Shape{"gpt-oss-20b", 32, 4, 2880, 2880, ExpertFormat::mxfp4, true},
    Shape{"gpt-oss-120b", 128, 4, 2880, 2880, ExpertFormat::mxfp4, true},
};

class Layer {
 public:
  Layer(Timer& timer, DType dtype, const Shape& shape) : timer_(timer), dtype_(dtype), shape_(shape) {}

  void time_training(int tokens, int rank) {
    const Arena::Scope scope(timer_.device().arena());
    Experts op = make_op(tokens);
    ExpertsBackward backward{.d_in = timer_.random(dtype_, tokens, shape_.hidden),
                             .d_weights = timer_.random(DType::f32, tokens, shape_.top_k),
                             .d_out = timer_.random(dtype_, tokens, shape_.hidden)};
    if (rank > 0) {
      op.gate_up.lora = make_lora(op.gate_up.weight, dtype_, rank);
      op.down.lora = make_lora(op.down.weight, dtype_, rank);
      backward.gate_up.lora = make_lora(op.gate_up.weight, DType::f32, rank);
      backward.down.lora = make_lora(op.down.weight, DType::f32, rank);
    }
    op.saved = timer_.random(dtype_, tokens, op.saved_cols());
    backward.forward = op;
    const double there = timer_.seconds({op});
    const double back = 2 * timer_.seconds({op, backward}) - there;
    const double flops = 6.0 * tokens * shape_.top_k * shape_.hidden * shape_.width;
    std::printf("  %d tokens, rank %d: forward %.2f ms (%.0f TFLOP/s), backward %.2f ms (%.0f)\n", tokens, rank,
                1e3 * there, 1e-12 * flops / there, 1e3 * back, 1e-12 * flops / back);
  }

  /// The steps choose other experts, so that the L2 cache does not hold them.
  void time_decoding(int tokens) {
    constexpr int kSteps = 16;
    const Arena::Scope scope(timer_.device().arena());
    Experts op = make_op(tokens);
    std::vector<Op> steps;
    double used = 0;
    for (int step = 0; step < kSteps; ++step) {
      const std::vector choices = choose(tokens);
      used += static_cast<double>(std::set(choices.begin(), choices.end()).size()) / kSteps / shape_.experts;
      op.choices = timer_.records(choices).view(0, tokens, shape_.top_k);
      steps.emplace_back(op);
    }
    int64_t bytes = 0;
    for (const ExpertMatrices& each : {op.gate_up.weight, op.down.weight})
      bytes += each.values.bytes() + each.scales.bytes();
    const double seconds = timer_.seconds(steps);
    std::printf("  a step of %d rows: %.1f us (%.2f TB/s)\n", tokens, 1e6 * seconds,
                1e-12 * used * static_cast<double>(bytes) / seconds);
  }

  void time_router() {
    const Arena::Scope scope(timer_.device().arena());
    const FusedRouter op{
        .route = {timer_.records(choose(1)).view(0, 1, shape_.top_k), timer_.random(DType::f32, 1, shape_.top_k),
                  timer_.random(dtype_, 1, shape_.experts), true},
        .normed = timer_.random(dtype_, 1, shape_.hidden),
        .in = timer_.random(dtype_, 1, shape_.hidden),
        .weight = timer_.random(dtype_, shape_.experts, shape_.hidden, 0.05F),
        .norm_weight = timer_.random(dtype_, 1, shape_.hidden)};
    std::printf("  the router of a row: %.1f us\n", 1e6 * timer_.seconds(std::vector<Op>(32, op)));
  }

 private:
  std::vector<int> choose(int tokens) {
    std::vector<int> all(shape_.experts);
    std::iota(all.begin(), all.end(), 0);
    std::vector<int> choices;
    for (int token = 0; token < tokens; ++token)
      std::ranges::sample(all, std::back_inserter(choices), shape_.top_k, generator_);
    return choices;
  }

  /// The bits of random fp16 numbers serve as codes.
  Tensor codes(DType dtype, int64_t cols) {
    return {timer_.random(DType::f16, shape_.experts, cols * size_of(dtype) / 2, 0.1F).data, dtype, shape_.experts,
            cols, cols};
  }

  Tensor scales(DType dtype, int64_t cols) {
    const Tensor t = timer_.device().arena().take(Purpose::activations, dtype, shape_.experts, cols);
    timer_.device().run(Fill{t, static_cast<uint8_t>(dtype == DType::u8 ? 120 : 0x3B)});
    return t;
  }

  ExpertMatrices make_matrices(int64_t rows, int64_t cols) {
    const int64_t count = rows * cols;
    const ExpertFormat format = shape_.format;
    switch (format) {
      case ExpertFormat::fp8:
        return {rows, cols, scales(DType::e4m3, count), format, scales(DType::f32, count / 128 / 128), 128, 128};
      case ExpertFormat::bnb4:
        return {rows, cols, codes(DType::u8, count / 2),       format, scales(DType::f32, count / 64),
                1,    64,   {timer_.random(DType::f32, 1, 16)}};
      case ExpertFormat::int4:
        return {rows, cols, codes(DType::i32, count / 8), format, scales(DType::i32, count / 128), 1, 128};
      case ExpertFormat::mxfp4:
        return {rows, cols, codes(DType::u8, count / 2), format, scales(DType::u8, count / 32), 1, 32};
      default:
        return {rows, cols, timer_.random(dtype_, shape_.experts, count, 0.03F)};
    }
  }

  ExpertLinear make_linear(int rows, int cols) {
    return {make_matrices(rows, cols), shape_.is_gpt_oss ? timer_.random(dtype_, shape_.experts, rows) : Tensor{}};
  }

  ExpertLora make_lora(const ExpertMatrices& m, DType dtype, int rank) {
    return {timer_.random(dtype, m.experts() * rank, m.cols, 0.03F),
            timer_.random(dtype, m.experts() * rank, m.rows, 0.03F)};
  }

  Experts make_op(int tokens) {
    return {.out = timer_.random(dtype_, tokens, shape_.hidden),
            .in = timer_.random(dtype_, tokens, shape_.hidden),
            .choices = timer_.records(choose(tokens)).view(0, tokens, shape_.top_k),
            .weights = timer_.random(DType::f32, tokens, shape_.top_k),
            .gate_up = make_linear(2 * shape_.width, shape_.hidden),
            .down = make_linear(shape_.hidden, shape_.width),
            .glu = {shape_.is_gpt_oss ? ExpertActivation::clamped_swiglu : ExpertActivation::swiglu}};
  }

  Timer& timer_;
  DType dtype_;
  Shape shape_;
  std::mt19937 generator_{1};
};

}  // namespace
}  // namespace onefit::bench

int main(int count, char** arguments) try {
  using namespace onefit;
  std::set<std::string_view> words(arguments + 1, arguments + count);
  const DType dtype = words.erase("float16") > 0 ? DType::f16 : DType::bf16;
  const bool only_training = words.erase("training") > 0;
  const bool only_decoding = words.erase("decoding") > 0;
  bench::Timer timer;
  for (const bench::Shape& shape : bench::kModels) {
    if (!words.empty() && !words.contains(shape.name)) continue;
    std::printf("%s\n", shape.name);
    bench::Layer layer(timer, dtype, shape);
    for (const auto& [tokens, rank] : {std::pair{16384, 16}, {16384, 0}, {4096, 0}, {1024, 0}}) {
      if (!only_decoding) layer.time_training(tokens, rank);
    }
    if (only_training) continue;
    layer.time_router();
    for (const int tokens : {1, 2, 8, 64, 256}) layer.time_decoding(tokens);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
