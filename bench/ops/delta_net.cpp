// One Gated DeltaNet layer of each size of Qwen3.5, with its convolution and norm:  bench_delta_net [float16] [MODEL]
#include <array>
#include <cstdio>
#include <numeric>
#include <set>
#include <string_view>

#include "timer.h"

namespace onefit::bench {
namespace {

struct Named {
  const char* name;
  DeltaHeads heads;
};

constexpr std::array kModels{
    Named{"qwen3.5-9b", {16, 32, 128, 128, 4}},
    Named{"qwen3.5-0.8b", {16, 16, 128, 128, 4}},
    Named{"qwen3.5-27b", {16, 48, 128, 128, 4}},
};

GatedDeltaNet random_layer(Timer& timer, DType dtype, const DeltaHeads& heads, int tokens) {
  return {.out = timer.random(dtype, tokens, heads.value_cols()),
          .readout = timer.random(dtype, tokens, heads.value_cols()),
          .in = timer.random(dtype, tokens, heads.projected_cols(), 2),
          .weights = {timer.random(dtype, heads.channels(), heads.taps), timer.random(DType::f32, 1, heads.value, 4),
                      timer.random(DType::f32, 1, heads.value), timer.random(dtype, 1, heads.value_dim)},
          .heads = heads,
          .epsilon = 1e-6F};
}

void time_training(Timer& timer, DType dtype, const DeltaHeads& heads, int rows, int length) {
  const Arena::Scope scope(timer.device().arena());
  const int tokens = rows * length;
  std::vector<int> starts;
  for (int start = 0; start <= tokens; start += length) starts.push_back(start);
  GatedDeltaNet forward = random_layer(timer, dtype, heads, tokens);
  forward.sequences = {timer.records(starts), {}, {rows, tokens, length}};
  const GatedDeltaNetBackward backward{.d_in = timer.random(dtype, tokens, heads.projected_cols()),
                                       .d_out = timer.random(dtype, tokens, heads.value_cols()),
                                       .forward = forward};
  const Copy restore{backward.d_out, timer.random(dtype, tokens, heads.value_cols())};  // The backward pass spends it.
  const double there = timer.seconds({forward});
  const double back = 2 * timer.seconds({restore, backward}) - timer.seconds({restore});
  std::printf("  %d x %d tokens: forward %.2f ms, backward %.2f ms\n", rows, length, 1e3 * there, 1e3 * back);
}

/// A page has one layer's state of one row. The layers' states exceed the L2 cache.
void time_decoding(Timer& timer, DType dtype, const DeltaHeads& heads, int rows) {
  const Arena::Scope scope(timer.device().arena());
  std::vector<int> pages(rows);
  std::iota(pages.begin(), pages.end(), 0);
  const Tensor table = timer.records(pages);
  const int64_t state_bytes = heads.state_floats() * size_of(DType::f32);
  GatedDeltaNet op = random_layer(timer, dtype, heads, rows);
  op.sequences.limits = {rows, rows, 1};
  op.positions = timer.records(std::vector(rows, 100));
  std::vector<Op> layers;
  for (int64_t bytes = 0; bytes < 2 * kGiB && layers.size() < 64; bytes += op.state.pool.bytes()) {
    op.state = {timer.random(dtype, rows, state_bytes / size_of(dtype) + heads.tail_elements()), table, table};
    layers.emplace_back(op);
  }
  const double seconds = timer.seconds(layers);
  std::printf("  a step of %d rows: %.1f us (%.2f TB/s)\n", rows, 1e6 * seconds,
              2e-12 * static_cast<double>(rows * state_bytes) / seconds);
}

}  // namespace
}  // namespace onefit::bench

int main(int count, char** arguments) try {
  using namespace onefit;
  std::set<std::string_view> words(arguments + 1, arguments + count);
  const DType dtype = words.erase("float16") > 0 ? DType::f16 : DType::bf16;
  bench::Timer timer;
  for (const auto& [name, heads] : bench::kModels) {
    if (!words.empty() && !words.contains(name)) continue;
    std::printf("%s\n", name);
    for (const auto& [rows, length] : {std::pair{8, 2048}, {4, 2048}, {1, 8192}})
      bench::time_training(timer, dtype, heads, rows, length);
    for (const int rows : {1, 8, 64}) bench::time_decoding(timer, dtype, heads, rows);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
