#include <array>
#include <cmath>

#include "formulas.h"
#include "ops/kernel_selection.h"

namespace onefit::test {

TEST_P(OpTest, MatMulInEveryForm) {
  const DType weights = GetParam().gpu ? dtype() : DType::bf16;
  for (const auto& [m, n, k] : {std::array{1, 70, 50}, {7, 3, 5}, {16, 64, 128}, {21, 24, 9280}, {40, 1100, 400}}) {
    for (const Form form : {Form::nt, Form::nn, Form::tn}) {
      for (const auto& [b_type, out_type] : {std::pair{weights, dtype()}, {dtype(), DType::f32}}) {
        const Arena::Scope scope(device().arena());
        const Tensor a = form == Form::tn ? random(k, m) : random(m, k);
        const Tensor b = form == Form::nt ? random(n, k, 1, b_type) : random(k, n, 1, b_type);
        const Tensor out = blank(m, n, out_type);
        Table expected = matmul(get(a), get(b), form);
        run(MatMul{.out = out, .a = a, .b = b, .form = form, .b_is_ready = true});
        EXPECT_TRUE(matches(out, expected));

        const Tensor bias = form == Form::nt && out_type == dtype() ? random(1, n, 10) : Tensor{};
        for (double& value : expected.values) value /= 2;
        add(expected, get(out));
        if (bias) add(expected, get(bias));
        run(MatMul{out, a, b, form, out, bias, 0.5F});
        EXPECT_TRUE(matches(out, expected, 2));
      }
    }
  }
}

TEST_P(OpTest, EachRowKeepsTheRanksOfItsOwnAdapter) {
  const std::vector slots{2, -1, 0, 2, 1};
  const RowAdapters adapters{records(slots), 16};
  const auto kept = [&slots](const Table& ranks) {
    return Table(5, 48, [&](int64_t i, int64_t j) { return j / 16 == slots[i] ? ranks(i, j) : 0; });
  };
  const Tensor ranks = random(5, 48);
  const Table expected = kept(get(ranks));
  run(KeepRanks{ranks, adapters});
  EXPECT_TRUE(matches(ranks, expected));

  const FusedLinear op{.out = blank(5, 32),
                       .in = random(5, 64),
                       .weight = random(32, 64, 0.1),
                       .lora_a = random(48, 64, 0.1),
                       .lora_b = random(32, 48, 0.2),
                       .adapters = adapters};
  if (!fuses(op)) return;
  Table y = matmul(get(op.in), get(op.weight));
  add(y, matmul(kept(matmul(get(op.in), get(op.lora_a))), get(op.lora_b)));
  run(op);
  EXPECT_TRUE(matches(op.out, y, 2));
}

TEST_P(OpTest, FusedLinearEqualsItsParts) {
  for (const auto& [rows, outputs, size_k, ranks] :
       {std::array{1, 32, 64, 0}, {3, 96, 896, 24}, {8, 48, 2560, 16}, {5, 8192, 192, 8}, {2, 64, 1088, 48}}) {
    for (const bool gated : {false, true}) {
      const Arena::Scope scope(device().arena());
      const double small = 1 / std::sqrt(size_k);
      FusedLinear op{random(rows, gated ? outputs / 2 : outputs), random(rows, size_k, 3),
                     random(outputs, size_k, small)};
      if (!fuses(op)) continue;
      (gated ? op.norm_weight : op.addend) = gated ? random(1, size_k) : op.out;
      op.epsilon = 1e-3F;
      op.gain_offset = static_cast<float>(rows % 2);
      op.function = rows > 2 ? Activation::gelu_tanh : Activation::silu;
      Table gain = gated ? get(op.norm_weight) : Table(1, 1);
      for (double& each : gain.values) each += op.gain_offset;
      const Table x = gated ? normalised(get(op.in), gain, false) : get(op.in);
      Table y = matmul(x, get(op.weight));
      if (ranks > 0) {
        op.lora_a = random(ranks, size_k, small);
        op.lora_b = random(outputs, ranks, 0.2);
        op.bias = random(1, outputs);
        add(y, matmul(matmul(x, get(op.lora_a)), get(op.lora_b)));
        add(y, get(op.bias));
      }
      if (op.addend) add(y, get(op.addend));
      run(op);
      EXPECT_TRUE(matches(op.out, gated ? activated(y, op.function, true) : y, gated ? 6 : 2));
    }
  }
}

// Hopper's kernels: each width of tile, ragged edges, from one split of K to eight, and more rows and a longer K than a
// block takes at once.
TEST_P(OpTest, FusedLinearOfABatch) {
  enum Kind : uint8_t { kNormed, kGated, kAdded, kUnrounded };
  for (const auto& [rows, outputs, size_k, ranks] : {std::array{9, 48, 64, 0},
                                                     {16, 208, 1088, 48},
                                                     {3, 64, 256, 8},
                                                     {1, 9008, 3136, 16},
                                                     {7, 144, 1600, 48},
                                                     {13, 9008, 320, 0},
                                                     {24, 96, 2560, 0},
                                                     {40, 8272, 192, 24},
                                                     {64, 80, 448, 64},
                                                     {50, 8576, 448, 32}}) {
    for (const Kind kind : {kNormed, kGated, kAdded, kUnrounded}) {
      const Arena::Scope scope(device().arena());
      const double small = 1 / std::sqrt(size_k);
      FusedLinear op{.out = random(rows, kind == kGated ? outputs / 2 : outputs),
                     .in = random(rows, size_k, 3),
                     .weight = random(outputs, size_k, small),
                     .epsilon = 1e-3F,
                     .function = rows > 16 ? Activation::gelu_tanh : Activation::silu};
      if (GetParam().gpu ? !fits_sm90a_decoding(device().target(), op) : rows > kFusedRows) continue;
      Table x = get(op.in);
      if (kind == kNormed || (kind == kGated && ranks != 32)) {
        op.norm_weight = random(1, size_k);
        op.gain_offset = ranks > 24 ? 1 : 0;
        Table gain = get(op.norm_weight);
        for (double& each : gain.values) each += op.gain_offset;
        x = normalised(x, gain, false);
      }
      Table y = matmul(x, get(op.weight));
      if (ranks > 0) {
        op.lora_a = random(ranks, size_k, small);
        op.lora_b = random(outputs, ranks, 0.2);
        op.bias = random(1, outputs);
        Table own = matmul(x, get(op.lora_a));
        if (ranks == 48) {
          std::vector<int> slots(rows);
          for (int i = 0; i < rows; ++i) slots[i] = i % 4 - 1;
          op.adapters = {records(slots), 16};
          own = {rows, 48, [&](int64_t i, int64_t j) { return j / 16 == slots[i] ? own(i, j) : 0; }};
        }
        add(y, matmul(own, get(op.lora_b)));
        add(y, get(op.bias));
      }
      if (kind == kAdded) add(y, get(op.addend = op.out));
      if (kind == kUnrounded) add(y, get(op.unrounded = random(rows, outputs, 1, DType::f32)));
      run(op);
      EXPECT_TRUE(matches(op.out, kind == kGated ? activated(y, op.function, true) : y, kind == kGated ? 10 : 3))
          << rows << " rows, kind " << int{kind};
      if (kind != kUnrounded) continue;
      EXPECT_TRUE(matches(op.out, get(op.unrounded)));
    }
  }
}

TEST_P(OpTest, GemmAsWideAsTheHead) {
  const int rows = dtype() == DType::bf16 ? 2300 : 9;  // enough for the sm_90a kernel
  const Tensor x = random(rows, 72), weight = random(4088, 72), out = blank(rows, 4088);
  run(MatMul{out, x, weight});
  EXPECT_TRUE(matches(out, matmul(get(x), get(weight))));
}

TEST_P(OpTest, GemmWithGluEpilogues) {
  // The second is large enough for the sm_90a kernel, and no multiple of its tiles.
  const auto [rows, cols] = dtype() == DType::bf16 ? std::pair{2300, 4088} : std::pair{40, 24};
  constexpr int kSizeK = 328;
  const auto some = [](Tensor t) {
    constexpr int kEvery = 19;
    return Tensor{t.data, t.dtype, ceil_div(t.rows, kEvery), t.cols, t.stride * kEvery};
  };
  const Tensor x = random(rows, kSizeK), forward = random(2 * cols, kSizeK, 0.1), back = random(kSizeK, cols, 0.1);
  const Tensor gate_up = blank(rows, 2 * cols), out = blank(rows, cols);
  const Table product = matmul(get(some(x)), get(forward));
  for (const Activation function : {Activation::silu, Activation::gelu_tanh}) {
    run(GemmEpilogue<Activate>{{gate_up, x, forward}, {out, gate_up, function}, true});
    EXPECT_TRUE(matches(some(gate_up), product));
    const Table in = get(some(gate_up));
    EXPECT_TRUE(matches(some(out), activated(in, function, true)));

    const bool adds = function == Activation::silu;
    Table d_out = matmul(get(some(x)), get(back), Form::nn);
    if (adds) add(d_out, get(some(out)));
    run(GemmEpilogue<ActivateBackward>{{out, x, back, Form::nn, adds ? out : Tensor{}}, {gate_up, out, function}});
    const Table expected(in.rows, in.cols, [&, cols = cols](int64_t i, int64_t j) {
      constexpr double kStep = 1e-6;
      const auto f = [&](double shift) { return activation_of(in(i, j % cols) + shift, function); };
      return d_out(i, j % cols) * (j < cols ? in(i, j + cols) * (f(kStep) - f(-kStep)) / (2 * kStep) : f(0));
    });
    EXPECT_TRUE(matches(some(gate_up), expected, 2));
  }
}

// Real models have a few activations of 10,000, and embeddings of 0.01 under gains of 0.001.
TEST_P(OpTest, AFusedNormNeedsNoMoreRangeThanItsResult) {
  for (const auto& [size, gain] : {std::pair{8000.0, 20.0}, {0.004, 0.002}}) {
    const FusedLinear op{.out = blank(2, 32),
                         .in = random(2, 64, size),
                         .weight = random(32, 64),
                         .norm_weight = random(1, 64, gain),
                         .epsilon = 1e-3F};
    if (!fuses(op)) return;
    run(op);
    EXPECT_TRUE(matches(op.out, matmul(normalised(get(op.in), get(op.norm_weight), false), get(op.weight)), 2));
  }
}

}  // namespace onefit::test
