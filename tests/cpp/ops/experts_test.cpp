#include <array>
#include <set>

#include "experts_reference.h"
#include "ops/experts_workspace.h"

namespace onefit::test::mixtures {
namespace {

using enum ExpertFormat;
using enum ExpertActivation;

constexpr std::array kQuantizedFormats{fp8, bnb4, int4, mxfp4};

/// The result of two GEMMs and an activation has several roundings, and a few elements are far larger than most.
constexpr double kSlack = 8;

struct Layer {
  int tokens;
  int experts = 4;
  int top_k = 2;
  int hidden = 96;
  int width = 64;
  ExpertFormat format = dense;
  ExpertGlu glu{};
  int rank = 0;  ///< Of `down`. The other has twice as much.
  bool bias = false;
  int popular = 0;  ///< If not zero, all choices are among so many experts.
  int first_expert = 0;
  bool coarse = false;  ///< Gates and ups are exact in every dtype, and so fall on the same side of a limit.
};

class ExpertsTest : public OpTest {
 protected:
  int below(int end) { return static_cast<int>(generator()() % end); }

  template <class T>
  Tensor by_expert(const std::vector<T>& values, DType type, int64_t experts) {
    const Tensor tensor = blank(experts, std::ssize(values) * sizeof(T) / size_of(type) / experts, type, 0);
    device().upload(tensor, values);
    return tensor;
  }

  Tensor dense_random(int64_t rows, int64_t cols, double deviation, double grid, int64_t spare = 0) {
    std::normal_distribution normal(0.0, deviation);
    const auto element = [&](int64_t, int64_t) {
      return grid == 0 ? normal(generator()) : grid * std::round(normal(generator()) / grid);
    };
    return put({rows, cols, element}, dtype(), spare);
  }

  /// Random scales of about `size`, and in `zeros` their zero points.
  std::vector<double> make_scales(ExpertMatrices& m, int experts, int64_t blocks, double size,
                                  std::vector<int>& zeros) {
    std::vector<double> scales(blocks);
    std::vector<uint32_t> words(blocks);
    std::vector<uint8_t> bytes(blocks);
    const bool nested = m.format == bnb4 && m.rows > m.cols;
    std::vector<float> book(256), outer(ceil_div(blocks, 256));
    for (float& entry : book) entry = static_cast<float>(below(100)) / 100;
    for (float& entry : outer) entry = static_cast<float>(size * (50 + below(50)) / 100);
    for (int64_t i = 0; i < blocks; ++i) {
      zeros.push_back(m.format == int4 ? 6 + below(4) : 0);
      bytes[i] = m.format == mxfp4 ? 127 + std::ilogb(size) + below(2) : below(256);
      words[i] = same_bits<uint32_t>(static_cast<float>(size * (50 + below(100)) / 100)) & ~15U;
      scales[i] = m.format == mxfp4 ? std::ldexp(1, bytes[i] - 127)
                  : nested          ? double{book[bytes[i]]} * outer[i / 256] + 0x1p-4
                                    : same_bits<float>(words[i]);
      words[i] |= zeros[i];
    }
    m.scales = m.format == mxfp4 || nested ? by_expert(bytes, DType::u8, experts)
                                           : by_expert(words, m.format == int4 ? DType::i32 : DType::f32, experts);
    if (nested)
      m.codebooks = {
          {}, by_expert(book, DType::f32, 1), by_expert(outer, DType::f32, 1), records(std::vector{0x1p-4F})};
    return scales;
  }

  /// Random matrices, and their numbers.
  std::pair<ExpertMatrices, Table> make_matrices(const Layer& layer, int rows, int cols) {
    const ExpertFormat format = layer.format;
    const int64_t stacked = layer.experts * rows, count = stacked * cols;
    if (format == dense) {
      const Tensor values = dense_random(stacked, cols, 1 / std::sqrt(cols), layer.coarse ? 0.125 : 0);
      return {{rows, cols, values.view(0, layer.experts, rows * cols)}, get(values)};
    }
    ExpertMatrices m{.rows = rows,
                     .cols = cols,
                     .format = format,
                     .block_rows = format == fp8 ? 48 : 1,
                     .block_cols = format == mxfp4 ? 32 : 64};
    const int64_t across = ceil_div(cols, m.block_cols), own_blocks = ceil_div(rows, m.block_rows) * across;
    std::vector<int> zeros;
    const std::vector scales = make_scales(m, layer.experts, format == bnb4 ? count / 64 : layer.experts * own_blocks,
                                           (format == bnb4 ? 1.5 : 0.25) / std::sqrt(cols), zeros);
    std::vector<float> codebook(16);
    for (int i = 0; i < 16; ++i) codebook[i] = static_cast<float>(std::sin(2 * i));
    m.codebooks.codebook = by_expert(codebook, DType::f32, 1);
    std::vector<uint8_t> bytes(format == fp8 ? count : count / 2);
    const Table numbers(stacked, cols, [&](int64_t row, int64_t col) {
      const int64_t i = row * cols + col;
      const int64_t block =
          format == bnb4 ? i / 64 : row / rows * own_blocks + row % rows / m.block_rows * across + col / m.block_cols;
      const int code = below(16), sign = code < 8 ? 1 : -1;
      if (format == fp8) {
        const int exponent = below(11);
        bytes[i] = code / 8 << 7 | exponent << 3 | code % 8;
        return sign * std::ldexp(code % 8 + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10) * scales[block];
      }
      const int64_t nibble = format == bnb4 ? i ^ 1 : format == int4 ? i / 8 * 8 + i % 8 / 2 + i % 2 * 4 : i;
      bytes[nibble / 2] |= code << nibble % 2 * 4;
      if (format == mxfp4) return sign * std::array<double, 8>{0, 0.5, 1, 1.5, 2, 3, 4, 6}[code % 8] * scales[block];
      return (format == bnb4 ? double{codebook[code]} : code - zeros[block]) * scales[block];
    });
    m.values = by_expert(bytes, format == fp8 ? DType::e4m3 : format == int4 ? DType::i32 : DType::u8, layer.experts);
    return {m, numbers};
  }

  Table get_or_none(const Tensor& t) { return t ? get(t) : Table(0, 0); }

  ReferenceLinear make_linear(ExpertLinear& linear, const Layer& layer, int rows, int cols, int rank) {
    const auto [matrices, numbers] = make_matrices(layer, rows, cols);
    linear.weight = matrices;
    if (layer.bias) linear.bias = dense_random(layer.experts, rows, 0.5, 0.125, 8);
    if (rank > 0) {
      linear.lora = {dense_random(layer.experts * rank, cols, 1 / std::sqrt(cols), 0),
                     dense_random(layer.experts * rank, rows, 0.5 / std::sqrt(rank), 0)};
    }
    return {numbers, get_or_none(linear.bias), get_or_none(linear.lora.a), get_or_none(linear.lora.b)};
  }

  std::vector<int> make_choices(const Layer& layer) {
    std::vector<int> choices, order(layer.popular > 0 ? layer.popular : layer.experts + 2 * layer.first_expert);
    std::iota(order.begin(), order.end(), layer.popular > 0 ? 1 : 0);
    for (int token = 0; token < layer.tokens; ++token) {
      std::ranges::shuffle(order, generator());
      choices.insert(choices.end(), order.begin(), order.begin() + layer.top_k);
    }
    return choices;
  }

  ReferenceExperts make_layer(const Layer& layer) {
    const std::vector choices = make_choices(layer);
    const Table weights(layer.tokens, layer.top_k, [this](int64_t, int64_t) { return (16 + below(16)) / 32.0; });
    Experts op{.out = blank(layer.tokens, layer.hidden),
               .in = dense_random(layer.tokens, layer.hidden, 1, layer.coarse ? 0.5 : 0, 8),
               .choices = by_expert(choices, DType::i32, layer.tokens),
               .weights = put(weights, DType::f32, 0),
               .glu = layer.glu,
               .capacity = layer.tokens + 3,
               .first_expert = layer.first_expert};
    const ReferenceLinear gate_up = make_linear(op.gate_up, layer, 2 * layer.width, layer.hidden, 2 * layer.rank);
    const ReferenceLinear down = make_linear(op.down, layer, layer.hidden, layer.width, layer.rank);
    return {op, gate_up, down, get(op.in), weights, choices, {}};
  }

  void check_forward(const ReferenceExperts& reference) {
    Table expected = reference.compute({0, 0}).out;
    if (reference.op.addend) add(expected, get(reference.op.addend));
    run(reference.op);
    const bool is_wider = reference.op.out.dtype != dtype();
    EXPECT_TRUE(matches(reference.op.out, expected, kSlack * (is_wider ? precision() : 1)));
  }

  void check_forward(const Layer& layer) {
    SCOPED_TRACE(concat(layer.tokens, " tokens, format ", static_cast<int>(layer.format), ", hidden ", layer.hidden));
    const Arena::Scope scope(device().arena());
    check_forward(make_layer(layer));
  }

  /// How much coarser the compute dtype is than what `matches` asks of fp32.
  static double precision() { return dtype() == DType::f32 ? 1 : (dtype() == DType::f16 ? 0x1p-11 : 0x1p-8) / 1e-5; }

  /// What is to be overwritten starts as NaN, and the rest as one.
  ExpertGradients make_gradients(const ReferenceLinear& shapes, bool trains_weight, bool overwrites) {
    const auto ones = [this](const Table& t) {
      return t.rows == 0 ? Tensor{} : put({t.rows, t.cols, [](int64_t, int64_t) { return 1; }}, DType::f32, 0);
    };
    ExpertGradients gradients{{}, ones(shapes.bias), {ones(shapes.a), ones(shapes.b)}, 0.5F, overwrites};
    if (trains_weight)
      gradients.weight =
          overwrites ? blank(shapes.weight.rows, shapes.weight.cols, DType::f32, 0) : ones(shapes.weight);
    return gradients;
  }

  void check_gradients(const ExpertGradients& found, const ReferenceLinear& expected) {
    const auto check = [this](const Tensor& gradient, Table table, double scale, double start, const char* name) {
      if (!gradient) return;
      for (double& value : table.values) value = start + scale * value;
      EXPECT_TRUE(matches(gradient, table, 1.5 * kSlack * precision())) << name;
    };
    check(found.weight, expected.weight, 1, found.overwrites_weight ? 0 : 1, "weight");
    check(found.bias, expected.bias, 1, 1, "bias");
    check(found.lora.a, expected.a, 1, 1, "A");
    check(found.lora.b, expected.b, found.lora_scale, 1, "B");
  }

  void check_training(const Layer& layer) {
    SCOPED_TRACE(concat(layer.tokens, " tokens, format ", static_cast<int>(layer.format), ", hidden ", layer.hidden));
    const Arena::Scope scope(device().arena());
    const ReferenceExperts reference = make_layer(layer);
    Experts op = reference.op;
    op.saved = blank(layer.tokens, op.saved_cols(), dtype(), 0);
    const Tensor d_out = random(layer.tokens, layer.hidden);
    ReferenceExperts::Results expected = reference.compute(get(d_out));
    run(op);
    EXPECT_TRUE(matches(op.out, expected.out, kSlack));
    if (layer.tokens % 2 == 1) {  // as in recomputation
      op.out = {};
      op.saved = blank(layer.tokens, op.saved_cols(), dtype(), 0);
      run(op);
    }
    const ExpertsBackward backward{.d_in = d_out,
                                   .d_weights = blank(layer.tokens, layer.top_k, DType::f32, 0),
                                   .d_out = d_out,
                                   .forward = op,
                                   .gate_up = make_gradients(reference.gate_up, layer.format == dense, true),
                                   .down = make_gradients(reference.down, layer.format == dense, false),
                                   .adds_to_d_in = layer.bias};
    if (backward.adds_to_d_in) add(expected.d_in, get(d_out));
    run(backward);
    EXPECT_TRUE(matches(backward.d_in, expected.d_in, kSlack));
    EXPECT_TRUE(matches(backward.d_weights, expected.d_weights, kSlack * precision()));
    check_gradients(backward.gate_up, expected.gate_up);
    check_gradients(backward.down, expected.down);
  }

  /// Moves the matrices to mapped host memory, and gives them a cache.
  void offload(ExpertMatrices& m, int slots, std::vector<HostMemory>& held) {
    for (const auto& [all, cached] : {std::pair{&m.values, &m.cached.values}, {&m.scales, &m.cached.scales}}) {
      if (!*all) continue;
      Tensor moved = *all;
      moved.data = held.emplace_back(device().host_memory(all->bytes())).get();
      run(Transfer{moved, *all});
      run(AwaitTransfers{});
      *all = moved;
      *cached = blank(slots, all->cols, all->dtype, 0);
    }
  }
};

TEST_P(ExpertsTest, DequantizesEveryFormat) {
  for (const ExpertFormat format : {dense, fp8, bnb4, int4, mxfp4}) {
    for (const int rows : {64, 128}) {
      const auto [matrices, numbers] = make_matrices({.tokens = 0, .format = format}, rows, 96);
      const Tensor out = blank(2 * rows, 96, DType::f32);
      run(DequantizeExperts{out, matrices, 70});
      EXPECT_TRUE(
          matches(out, {out.rows, 96, [&numbers = numbers](int64_t i, int64_t j) { return numbers(70 + i, j); }}));
    }
  }
}

TEST_P(ExpertsTest, DecodesDenseExperts) {
  check_forward({.tokens = 1, .experts = 8, .top_k = 5, .hidden = 712, .width = 40});
  check_forward({.tokens = 2, .glu = {clamped_swiglu, 1.03F}, .bias = true, .coarse = true});
  check_forward({.tokens = 7, .hidden = 72, .width = 24, .glu = {geglu}, .rank = 8});
  check_forward({.tokens = 27, .experts = 8, .rank = 8, .bias = true, .popular = 2});
  check_forward({.tokens = 3, .hidden = 30, .width = 13, .rank = 8, .bias = true});
}

TEST_P(ExpertsTest, DecodesQuantizedExperts) {
  for (const ExpertFormat format : kQuantizedFormats) {
    check_forward({.tokens = 1, .experts = 2, .hidden = 1312, .width = 32, .format = format});
    check_forward(
        {.tokens = 25, .hidden = 160, .width = 96, .format = format, .glu = {clamped_swiglu}, .rank = 8, .bias = true});
  }
}

TEST_P(ExpertsTest, DecodesWithEverySplitOfKWhenAllTokensTakeTheSameExperts) {
  for (const ExpertFormat format : {fp8, mxfp4}) {
    for (const int tokens : {4, 7, 13})
      check_forward({.tokens = tokens, .experts = 3, .hidden = 1312, .width = 32, .format = format, .popular = 2});
  }
}

TEST_P(ExpertsTest, DecodesManyExpertsWithWarpsThatTakeAllOfK) {
  const int tokens = std::min(device().target().processors, 128);
  for (const int hidden : {1024, 2048})
    check_forward({.tokens = tokens, .experts = tokens + 8, .hidden = hidden, .width = 8});
}

TEST_P(ExpertsTest, AddsToAWideResidualStreamWithEachTokensAdapter) {
  for (const int tokens : {2, 9, 70}) {
    ReferenceExperts reference = make_layer({.tokens = tokens, .rank = 24});
    for (int token = 0; token < tokens; ++token) reference.adapters.push_back((token + 2) % 4 - 1);
    reference.op.adapters = records(reference.adapters);
    reference.op.adapter_slots = 3;
    reference.op.out = reference.op.addend = random(tokens, 96, 1, DType::f32);
    check_forward(reference);
  }
}

TEST_P(ExpertsTest, AShardTakesOnlyItsOwnExperts) {
  for (const int tokens : {2, 9})
    check_forward({.tokens = tokens, .top_k = 4, .rank = 8, .bias = true, .first_expert = 1});
  check_training({.tokens = 90, .top_k = 3, .rank = 8, .bias = true, .first_expert = 2});
}

TEST_P(ExpertsTest, TrainsDenseExperts) {
  check_training({.tokens = 1});
  check_training({.tokens = 33, .hidden = 30, .width = 13, .glu = {clamped_swiglu}, .rank = 8, .bias = true});
  check_training({.tokens = 150, .hidden = 72, .width = 136, .glu = {geglu}, .rank = 8});
  check_training({.tokens = 131, .width = 88, .glu = {clamped_swiglu, 1.03F}, .bias = true, .coarse = true});
  check_training({.tokens = 80, .experts = 3, .hidden = 328, .width = 264, .rank = 40});
}

TEST_P(ExpertsTest, TrainsWhenEveryTokenTakesTheSameExperts) {
  check_training({.tokens = 300, .experts = 5, .rank = 16, .popular = 2});
}

TEST_P(ExpertsTest, TrainsOnQuantizedExperts) {
  for (const ExpertFormat format : kQuantizedFormats) {
    check_forward({.tokens = 70, .format = format, .bias = true});
    check_training({.tokens = 41, .hidden = 160, .width = 96, .format = format, .rank = 8});
    check_training({.tokens = 200, .experts = 3, .width = 32, .format = format, .glu = {clamped_swiglu}, .bias = true});
  }
}

TEST_P(ExpertsTest, TrainsWithSeveralTilesForEachSm) {
  check_training(
      {.tokens = 70 * device().target().processors, .experts = 3, .top_k = 3, .hidden = 72, .width = 40, .rank = 8});
}

TEST_P(ExpertsTest, CacheKeepsTheExpertsUsedLast) {
  for (const ExpertFormat format : {dense, bnb4, mxfp4}) {
    std::vector<HostMemory> held;
    ReferenceExperts reference = make_layer({.tokens = 2, .experts = 6, .format = format});
    Experts& op = reference.op;
    offload(op.gate_up.weight, 3, held);
    offload(op.down.weight, 3, held);
    op.cache_slots = blank(6, 1, DType::i32, 0);
    const CacheExperts cache{op.cache_slots, blank(3, 2, DType::i32, 0), op.choices, op.gate_up.weight, op.down.weight};
    using Step = std::pair<std::vector<int>, std::set<int>>;
    for (const auto& [choices, expected] : {Step{{0, 1, 1, 0}, {0, 1}},
                                            {{2, 1, 1, 2}, {0, 1, 2}},
                                            {{5, 2, 2, 5}, {1, 2, 5}},
                                            {{0, 3, 4, 1}, {0, 1, 3}}}) {
      device().upload(op.choices, reference.choices = choices);
      run(cache);
      std::set<int> cached;
      const std::vector slots = read<int>(op.cache_slots);
      for (int expert = 0; expert < 6; ++expert) {
        if (slots[expert] >= 0) cached.insert(expert);
      }
      EXPECT_EQ(cached, expected);
      check_forward(reference);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, ExpertsTest, testing::ValuesIn(settings()), name_of_setting);

TEST(ExpertKernels, FollowTheRowsOfAnExpertAndTheCard) {
  const auto kernel = [](int64_t tokens, ExpertFormat format, int sm, DType dtype = DType::bf16) {
    const auto matrices = [&](int64_t rows) {
      return ExpertMatrices{
          .rows = rows, .cols = 2880, .values = {nullptr, dtype, 32, 64, 64}, .format = format, .block_cols = 32};
    };
    const Experts op{.in = {nullptr, dtype, tokens, 2880, 2880},
                     .choices = {nullptr, DType::i32, tokens, 4, 4},
                     .gate_up = {matrices(5760)},
                     .down = {matrices(2880)}};
    return select_kernel(op, {.sm = sm});
  };
  EXPECT_EQ(kernel(64, mxfp4, 90), ExpertKernel::gemv);
  EXPECT_EQ(kernel(512, mxfp4, 90), ExpertKernel::mma);
  EXPECT_EQ(kernel(512, dense, 90), ExpertKernel::sm90a);
  EXPECT_EQ(kernel(8192, mxfp4, 90), ExpertKernel::sm90a);
  EXPECT_EQ(kernel(8192, dense, 89), ExpertKernel::mma);
  EXPECT_EQ(kernel(8192, dense, 90, DType::f16), ExpertKernel::mma);
  EXPECT_EQ(kernel(1, dense, 90, DType::f32), ExpertKernel::generic);
}

}  // namespace
}  // namespace onefit::test::mixtures
