// A layer of a decoding step, with the shapes of real models:  bench_decode
#include <algorithm>
#include <cstdio>
#include <map>
#include <string>

#include "ops/kernel_selection.h"
#include "timer.h"

namespace onefit::bench {
namespace {

struct LayerShape {
  int64_t hidden, inner;
  Heads heads;
};

const std::map<std::string, LayerShape> kLayers{
    {"qwen2-0.5b", {896, 4864, {14, 2, 64}}},      {"qwen3-0.6b", {1024, 3072, {16, 8, 128}}},
    {"llama-3.2-1b", {2048, 8192, {32, 8, 64}}},   {"qwen3-4b", {2560, 9728, {32, 8, 128}}},
    {"llama-3.1-8b", {4096, 14336, {32, 8, 128}}}, {"qwen2.5-32b", {5120, 27648, {40, 8, 128}}},
};

/// Layers of more bytes than the L2 cache holds, for sequences of 384 tokens.
class Step {
 public:
  Step(Timer& timer, const LayerShape& shape, int rows, int64_t rank)
      : timer_(timer),
        rank_(rank),
        stream_(random(rows, shape.hidden)),
        wide_(rows > kFusedRows ? timer.random(DType::f32, rows, shape.hidden) : Tensor{}),
        normed_(random(rows, shape.hidden)),
        product_(random(rows, 2 * shape.inner)),
        gain_(random(1, shape.hidden)) {
    const Tensor qkv = random(rows, shape.heads.query_cols() + 2 * shape.heads.kv_cols());
    const Tensor inner = random(rows, shape.inner);
    PagedAttention attention = attention_of(shape.heads, qkv);
    const int64_t layers = std::clamp<int64_t>(kGiB / (6 * shape.hidden * shape.inner), 3, 24);
    std::vector<Tensor> caches(layers);
    for (Tensor& cache : caches) cache = random(attention.pages.rows, shape.heads.page_size());
    for (const Tensor& cache : caches) {
      add_linear(qkv, stream_, 3);
      attention.rope->rope.cache = attention.cache = cache;
      ops_.emplace_back(attention);
      add_linear(stream_, attention.out, 1);
      add_linear(inner, stream_, 2);
      add_linear(stream_, inner, 1);
    }
    ops_per_layer_ = static_cast<double>(ops_.size()) / static_cast<double>(layers);
  }

  double seconds_a_layer() { return timer_.seconds(ops_) * ops_per_layer_; }

 private:
  Tensor random(int64_t rows, int64_t cols, float radius = 1) { return timer_.random(DType::bf16, rows, cols, radius); }

  PagedAttention attention_of(const Heads& heads, const Tensor& qkv) {
    constexpr int kLength = 384, kPages = kLength / kPageTokens;
    const auto steps = [this](int64_t count, int step, int first = 0) {
      std::vector<int> values(count);
      for (int i = 0; i < count; ++i) values[i] = first + i * step;
      return timer_.records(values);
    };
    const Tensor q = qkv.col_range(0, heads.query_cols()), positions = steps(qkv.rows, 0, kLength - 1);
    Rope rope{qkv,
              q,
              qkv.col_range(q.cols, heads.kv_cols()),
              qkv.col_range(q.cols + heads.kv_cols(), heads.kv_cols()),
              positions,
              timer_.random(DType::f32, 1, heads.dim / 2),
              heads};
    rope.slots = steps(qkv.rows, kLength, kLength - 1);
    return {random(q.rows, q.cols),    q,     {},   positions,     steps(q.rows, kPages),
            steps(q.rows * kPages, 1), heads, 4096, NormRope{rope}};
  }

  /// Of two slices it is gated. It is normed if it reads the stream, and otherwise added to that.
  void add_linear(const Tensor& out, const Tensor& in, int64_t slices) {
    const bool adds = out.data == stream_.data;
    FusedLinear op{.out = out,
                   .in = in,
                   .weight = random((slices == 2 ? 2 : 1) * out.cols, in.cols, 0.02F),
                   .addend = adds && !wide_ ? out : Tensor{},
                   .norm_weight = adds ? Tensor{} : gain_,
                   .epsilon = 1e-6F,
                   .unrounded = adds ? wide_ : Tensor{}};
    if (rank_ > 0) {
      op.lora_a = random(slices * rank_, in.cols, 0.02F);
      op.lora_b = random(op.weight.rows, slices * rank_, 0.02F);
    }
    if (can_fuse(timer_.device().target(), op)) return void(ops_.emplace_back(op));
    require(rank_ == 0, "LoRA is timed only where it is fused, which for 64 rows needs Hopper.");
    if (adds) return void(ops_.emplace_back(MatMul{wide_, in, op.weight, Form::nt, wide_}));
    ops_.emplace_back(Norm{normed_, wide_, gain_, {}, {}, op.epsilon});
    ops_.emplace_back(MatMul{op.gated() ? product_ : out, normed_, op.weight});
    if (op.gated()) ops_.emplace_back(Activate{out, product_});
  }

  Timer& timer_;
  int64_t rank_;
  Tensor stream_, wide_, normed_, product_, gain_;
  std::vector<Op> ops_;
  double ops_per_layer_ = 0;
};

}  // namespace
}  // namespace onefit::bench

int main() try {
  using namespace onefit;
  bench::Timer timer(16 * kGiB);
  std::puts("A layer for 1, 8, 16, 32, 64 and 128 sequences of 384 tokens, and for 1 and 64 with LoRA of rank 16.");
  for (const auto& [name, shape] : bench::kLayers) {
    std::printf("%-13s", name.c_str());
    for (const auto& [rows, rank] : {std::pair{1, 0}, {8, 0}, {16, 0}, {32, 0}, {64, 0}, {128, 0}, {1, 16}, {64, 16}}) {
      const Arena::Scope scope(timer.device().arena());
      std::printf(" %6.1f", 1e6 * bench::Step(timer, shape, rows, rank).seconds_a_layer());
    }
    std::puts(" us");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
