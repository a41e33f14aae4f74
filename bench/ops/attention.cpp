// The attention ops on real models' heads:  bench_attention [float16]
#include <array>
#include <cstdio>
#include <numeric>
#include <string_view>

#include "timer.h"

namespace onefit::bench {
namespace {

struct Named {
  const char* name;
  Heads heads;
};

constexpr std::array kModels{
    Named{"llama-3.2-1b", {32, 8, 64}},
    Named{"qwen2-0.5b", {14, 2, 64}},
    Named{"phi-3-mini", {32, 32, 96}},
    Named{"llama-3.1-8b", {32, 8, 128}},
    Named{"qwen3-0.6b", {16, 8, 128}},
    Named{"gemma-2-2b", {8, 4, 256, 4096, 0, 50}},
    Named{"gemma-4-e4b, sliding", {8, 2, 256, 512}},
    Named{"gemma-4-e4b, global", {8, 2, 512}},
};

std::vector<int> steps_of(int count, int step, int first = 0) {
  std::vector<int> values(count);
  for (int i = 0; i < count; ++i) values[i] = first + i * step;
  return values;
}

/// Eight rows of 2,048 tokens.
void time_training(Timer& timer, DType dtype, const Heads& heads) {
  constexpr int kRows = 8;
  constexpr int kLength = 2048;
  constexpr int kTokens = kRows * kLength;
  const auto random = [&](int64_t cols) { return timer.random(dtype, kTokens, cols, 2); };
  const Attention forward{.out = random(heads.query_cols()),
                          .lse = timer.random(DType::f32, kTokens, heads.query),
                          .q = random(heads.query_cols()),
                          .k = random(heads.kv_cols()),
                          .v = random(heads.kv_cols()),
                          .sequences = {timer.records(steps_of(kRows + 1, kLength)), {}, {kRows, kTokens, kLength}},
                          .heads = heads};
  const AttentionBackward backward{random(heads.query_cols()), random(heads.kv_cols()), random(heads.kv_cols()),
                                   random(heads.query_cols()), forward};
  double scores = 0;
  for (int position = 0; position < kLength; ++position) scores += position + 1 - heads.first_visible(position);
  const double teraflops = 4e-12 * kRows * scores * static_cast<double>(heads.query_cols());
  const double there = timer.seconds({forward});
  const double back = timer.seconds({backward});
  std::printf(" forward %.2f ms (%3.0f TFLOP/s), backward %.2f ms (%3.0f);", 1e3 * there, teraflops / there, 1e3 * back,
              2.5 * teraflops / back);
}

/// Rows of `length` tokens, of which each eight share `shared` tokens. The layers' caches exceed the L2 cache.
void time_decoding(Timer& timer, DType dtype, const Heads& heads, int rows, int length, int shared) {
  const Arena::Scope scope(timer.device().arena());
  const int each = length / kPageTokens;
  std::vector<int> pages = steps_of(rows * each, 1);
  std::vector<SharedPrefix> prefixes;
  for (int row = 0; row < rows; ++row) {
    prefixes.push_back({row / 8 * 8, 8, shared / kPageTokens});
    std::iota(&pages[row * each], &pages[row * each + shared / kPageTokens], row / 8 * 8 * each);
  }
  PagedAttention op{.out = timer.random(dtype, rows, heads.query_cols()),
                    .q = timer.random(dtype, rows, heads.query_cols()),
                    .positions = timer.records(steps_of(rows, 0, length - 1)),
                    .page_starts = timer.records(steps_of(rows, each)),
                    .pages = timer.records(pages),
                    .heads = heads,
                    .max_length = length,
                    .shared = shared > 0 && heads.window == 0 ? timer.records(prefixes) : Tensor{}};
  std::vector<Op> layers;
  for (int64_t bytes = 0; bytes < 2 * kGiB && layers.size() < 64; bytes += op.cache.bytes()) {
    op.cache = timer.random(dtype, std::ssize(pages), heads.page_size());
    layers.emplace_back(op);
  }
  std::printf(" %.1f", 1e6 * timer.seconds(layers));
}

}  // namespace
}  // namespace onefit::bench

int main(int count, char** arguments) try {
  using namespace onefit;
  const DType dtype = count > 1 && std::string_view(arguments[1]) == "float16" ? DType::f16 : DType::bf16;
  bench::Timer timer;
  std::puts(
      "Training is on 8 x 2,048 tokens. Decoding is of 1 x 1,024, 64 x 384, and 64 x 2,176 with 2,048 shared by 8.");
  for (const auto& [name, heads] : bench::kModels) {
    const Arena::Scope scope(timer.device().arena());
    std::printf("%-21s", name);
    bench::time_training(timer, dtype, heads);
    std::printf(" decoding");
    bench::time_decoding(timer, dtype, heads, 1, 1024, 0);
    bench::time_decoding(timer, dtype, heads, 64, 384, 0);
    bench::time_decoding(timer, dtype, heads, 64, 2176, 2048);
    std::puts(" us");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
