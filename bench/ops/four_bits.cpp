// The four linear modules of a layer of Llama 3.1 8B in decoding, with NF4 and with grouped integers.
//
//   bench_four_bits [ROWS...]
#include <array>
#include <cstdio>
#include <string>

#include "ops/codebooks.h"
#include "timer.h"

namespace onefit::bench {
namespace {

constexpr int64_t kHidden = 4096;
constexpr int64_t kInner = 14336;
constexpr int64_t kGroup = 128;
constexpr int kLayers = 8;  // so that no module's weights stay in the L2 cache

struct Shape {
  int64_t outputs, inputs;
  bool is_normed;
};

constexpr std::array<Shape, 4> kModules{
    {{6144, kHidden, true}, {kHidden, kHidden, false}, {2 * kInner, kHidden, true}, {kHidden, kInner, false}}};

QuantizedMatrix quantize(Timer& timer, const Shape& shape, bool is_nf4) {
  Device& device = timer.device();
  const auto take = [&device](DType dtype, int64_t rows, int64_t cols) {
    return device.arena().take(Purpose::weights, dtype, rows, cols);
  };
  const auto [rows, cols, is_normed] = shape;
  if (!is_nf4) {
    const Int4Matrix out{rows, cols, kGroup, take(DType::i32, rows, cols / 8), take(DType::i32, rows, cols / kGroup)};
    const Arena::Scope scope(device.arena());
    device.run(Int4Quantize{out.codes, out.scales, timer.random(DType::bf16, rows, cols, 0.02F), kGroup});
    return out;
  }
  const int64_t blocks = rows * cols / 64;
  const Bnb4Matrix out{.rows = rows,
                       .cols = cols,
                       .codes = take(DType::u8, 1, rows * cols / 2),
                       .codebook = take(DType::f32, 1, 16),
                       .scales = take(DType::u8, 1, blocks),
                       .nested_codebook = take(DType::f32, 1, 256),
                       .nested_scales = take(DType::f32, 1, ceil_div(blocks, kNestedBlock)),
                       .offset = take(DType::f32, 1, 1)};
  device.upload(out.codebook, nf4_codebook());
  device.upload(out.nested_codebook, dynamic_codebook(true));
  const Arena::Scope scope(device.arena());
  const Tensor scales = take(DType::f32, 1, blocks);
  device.run(Bnb4Quantize{out.codes, scales, timer.random(DType::bf16, rows, cols, 0.02F), out.codebook});
  device.run(Bnb4QuantizeScales{out, scales});
  return out;
}

/// Microseconds for the whole layer, and for each module when it follows its like.
void time_layer(Timer& timer, const std::vector<QuantizedMatrix>& weights, int64_t rows) {
  const Arena::Scope scope(timer.device().arena());
  std::vector<Op> all;
  std::array<std::vector<Op>, kModules.size()> alone;
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto [outputs, inputs, is_normed] = kModules[i % kModules.size()];
    FusedLinear op{.out = timer.random(DType::bf16, rows, std::min(outputs, kInner)),
                   .in = timer.random(DType::bf16, rows, inputs),
                   .weight = {nullptr, DType::bf16, outputs, inputs, inputs},
                   .epsilon = 1e-5F,
                   .quantized = {weights[i]}};
    (is_normed ? op.norm_weight : op.addend) = timer.random(DType::bf16, is_normed ? 1 : rows, kHidden);
    all.emplace_back(op);
    alone[i % kModules.size()].emplace_back(op);
  }
  std::printf("%4d rows %7.1f  ", static_cast<int>(rows), 1e6 * timer.seconds(all) * kModules.size());
  for (const std::vector<Op>& ops : alone) std::printf(" %6.1f", 1e6 * timer.seconds(ops));
  std::printf("\n");
}

}  // namespace
}  // namespace onefit::bench

int main(int count, char** arguments) {
  using namespace onefit;
  using namespace onefit::bench;
  std::vector<std::string> rows(arguments + 1, arguments + count);
  if (rows.empty()) rows = {"1", "2", "4", "8", "16", "32", "64", "128"};
  Timer timer;
  for (const bool is_nf4 : {true, false}) {
    const Arena::Scope scope(timer.device().arena());
    std::vector<QuantizedMatrix> weights;
    for (int layer = 0; layer < kLayers; ++layer) {
      for (const Shape& shape : kModules) weights.push_back(quantize(timer, shape, is_nf4));
    }
    std::printf("%-9s   layer      qkv      o   gate   down\n", is_nf4 ? "NF4" : "int4");
    for (const std::string& each : rows) time_layer(timer, weights, std::stoi(each));
  }
}
