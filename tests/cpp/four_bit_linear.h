// `FusedLinear` with four-bit weights of any format, on shapes that reach each of its kernels.
#pragma once

#include "formulas.h"

namespace onefit::test {

struct FourBitShape {
  int rows, width, size_k, ranks;
};

/// A matrix on the device, and the values that it stands for.
struct FourBitSlice {
  QuantizedMatrix matrix;
  Table values;
};

class FourBitTest : public OpTest {
 protected:
  /// `make(shape, gated, rows)` gives each of the stacked slices.
  template <class Make>
  void check_fused_linear(const Make& make) {
    for (const FourBitShape& shape : {FourBitShape{1, 16, 64, 0},
                                      {1, 48, 9280, 0},
                                      {2, 32, 1344, 0},
                                      {3, 32, 4352, 264},
                                      {4, 1600, 576, 16},
                                      {7, 16, 832, 0},
                                      {8, 48, 2624, 24},
                                      {13, 16, 320, 8},
                                      {16, 160, 1088, 0},
                                      {20, 400, 4160, 16},
                                      {46, 48, 192, 0},
                                      {70, 80, 2112, 48}}) {
      for (const bool gated : {false, true}) {
        const Arena::Scope scope(device().arena());
        std::vector<QuantizedMatrix> slices;
        Table weights(0, shape.size_k);
        for (int i = 0; i < (gated ? 2 : 3); ++i) {
          const FourBitSlice slice = make(shape, gated, i == 2 ? 16 : shape.width);
          slices.push_back(slice.matrix);
          weights.values.insert(weights.values.end(), slice.values.values.begin(), slice.values.values.end());
          weights.rows += slice.values.rows;
        }
        check(shape, gated, slices, weights);
      }
    }
  }

 private:
  void check(const FourBitShape& shape, bool gated, const std::vector<QuantizedMatrix>& slices, const Table& weights) {
    const auto [rows, width, size_k, ranks] = shape;
    FusedLinear op{.out = random(rows, weights.rows / (gated ? 2 : 1)),
                   .in = random(rows, size_k, 3),
                   .weight = {nullptr, dtype(), weights.rows, size_k, size_k},
                   .epsilon = 1e-3F,
                   .quantized = slices};
    if (!fuses(op)) return;
    op.function = rows % 2 == 0 ? Activation::silu : Activation::gelu_tanh;
    op.gain_offset = static_cast<float>(rows % 2);
    (gated ? op.norm_weight : op.addend) = gated ? random(1, size_k, 0.7) : op.out;
    Table x = get(op.in);
    if (gated) {
      Table gain = get(op.norm_weight);
      for (double& value : gain.values) value += op.gain_offset;
      x = normalised(x, gain, false);
    }
    Table y = matmul(x, weights);
    if (ranks > 0) {
      op.lora_a = random(ranks, size_k, 1 / std::sqrt(size_k));
      op.lora_b = random(weights.rows, ranks, 1 / std::sqrt(ranks));
      op.bias = random(1, weights.rows);
      add(y, matmul(matmul(x, get(op.lora_a)), get(op.lora_b)));
      add(y, get(op.bias));
    }
    if (op.addend) add(y, get(op.addend));
    run(op);
    EXPECT_TRUE(matches(op.out, gated ? activated(y, op.function, true) : y, gated ? 8 : 3))
        << rows << " rows of " << size_k << (gated ? ", gated" : "");
  }
};

}  // namespace onefit::test
