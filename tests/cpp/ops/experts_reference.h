// A mixture of experts from its definition, one choice of one token at a time.
#pragma once

#include <numeric>

#include "formulas.h"

namespace onefit::test {

/// Each table is stacked by expert, as the op has it. Those that are absent have no rows.
struct ReferenceLinear {
  Table weight, bias, a, b;

  using Vector = std::vector<double>;

  ReferenceLinear zeros() const {
    return {{weight.rows, weight.cols}, {bias.rows, bias.cols}, {a.rows, a.cols}, {b.rows, b.cols}};
  }

  /// That expert's `count` rows of `m`, times x.
  static Vector times(const Table& m, int expert, int64_t count, const Vector& x) {
    Vector y(count);
    for (int64_t i = 0; i < count; ++i) {
      const double* row = &m.values[(expert * count + i) * m.cols];
      y[i] = std::inner_product(row, row + m.cols, x.data(), 0.0);
    }
    return y;
  }

  /// x += yᵀ times that expert's rows of `m`.
  static void add_transposed(Vector& x, const Table& m, int expert, const Vector& y) {
    for (int64_t i = 0; i < std::ssize(y); ++i) {
      for (int64_t j = 0; j < m.cols; ++j) x[j] += y[i] * m(expert * std::ssize(y) + i, j);
    }
  }

  static void add_outer(Table& m, int expert, const Vector& left, const Vector& right) {
    for (int64_t i = 0; i < std::ssize(left); ++i) {
      for (int64_t j = 0; j < m.cols; ++j) m(expert * std::ssize(left) + i, j) += left[i] * right[j];
    }
  }

  Vector forward(int experts, int expert, const Vector& x, int slot, int64_t slots) const {
    Vector y = times(weight, expert, weight.rows / experts, x);
    Vector ranks = times(a, expert, a.rows / experts, x);
    for (int64_t i = 0; i < std::ssize(ranks); ++i) ranks[i] *= i * slots / std::ssize(ranks) == slot ? 1 : 0;
    add_transposed(y, b, expert, ranks);
    for (int64_t i = 0; i < bias.cols; ++i) y[i] += bias(expert, i);
    return y;
  }

  Vector backward(int experts, int expert, const Vector& x, const Vector& dy, ReferenceLinear& gradients) const {
    const Vector d_ranks = times(b, expert, b.rows / experts, dy);
    add_outer(gradients.weight, expert, dy, x);
    add_outer(gradients.bias, expert, {1}, dy);
    add_outer(gradients.a, expert, d_ranks, x);
    add_outer(gradients.b, expert, times(a, expert, a.rows / experts, x), dy);
    Vector dx(x.size());
    add_transposed(dx, weight, expert, dy);
    add_transposed(dx, a, expert, d_ranks);
    return dx;
  }
};

struct ReferenceExperts {
  using Vector = std::vector<double>;

  Experts op;  ///< For its settings.
  ReferenceLinear gate_up, down;
  Table in, weights;
  std::vector<int> choices, adapters;

  struct Results {
    Table out, d_in, d_weights;
    ReferenceLinear gate_up, down;
  };

  double glu(double gate, double up) const {
    if (op.glu.function != ExpertActivation::clamped_swiglu)
      return activation_of(gate,
                           op.glu.function == ExpertActivation::geglu ? Activation::gelu_tanh : Activation::silu) *
             up;
    const double limit = op.glu.limit, capped = std::min(gate, limit);
    return (std::clamp(up, -limit, limit) + 1) * capped / (1 + std::exp(-1.702 * capped));
  }

  /// With a `d_out` that has rows, also the gradients.
  Results compute(const Table& d_out) const {
    Results results{{in.rows, in.cols}, {in.rows, in.cols}, {in.rows, weights.cols}, gate_up.zeros(), down.zeros()};
    for (int64_t pair = 0; pair < std::ssize(choices); ++pair) {
      const int expert = choices[pair] - op.first_expert;
      if (expert >= 0 && expert < op.experts()) add_pair(results, d_out, pair, expert);
    }
    return results;
  }

  void add_pair(Results& results, const Table& d_out, int64_t pair, int expert) const {
    constexpr double kStep = 1e-6;
    const auto experts = static_cast<int>(op.experts());
    const int64_t token = pair / weights.cols, width = op.width();
    const int slot = adapters.empty() ? 0 : adapters[token];
    const bool interleaved = op.glu.function == ExpertActivation::clamped_swiglu;
    const int64_t step = interleaved ? 2 : 1, distance = interleaved ? 1 : width;
    const Vector x(in.values.begin() + token * in.cols, in.values.begin() + (token + 1) * in.cols);
    Vector both = gate_up.forward(experts, expert, x, slot, op.adapter_slots);
    Vector hidden(width);
    for (int64_t i = 0; i < width; ++i) hidden[i] = glu(both[i * step], both[i * step + distance]);
    const Vector y = down.forward(experts, expert, hidden, slot, op.adapter_slots);
    for (int64_t i = 0; i < in.cols; ++i) results.out(token, i) += weights.values[pair] * y[i];
    if (d_out.rows == 0) return;

    Vector dy(in.cols);
    for (int64_t i = 0; i < in.cols; ++i) {
      dy[i] = weights.values[pair] * d_out(token, i);
      results.d_weights.values[pair] += y[i] * d_out(token, i);
    }
    const Vector d_hidden = down.backward(experts, expert, hidden, dy, results.down);
    for (int64_t i = 0; i < width; ++i) {
      const double gate = both[i * step], up = both[i * step + distance];
      both[i * step] = d_hidden[i] * (glu(gate + kStep, up) - glu(gate - kStep, up)) / (2 * kStep);
      both[i * step + distance] = d_hidden[i] * (glu(gate, up + kStep) - glu(gate, up - kStep)) / (2 * kStep);
    }
    const Vector dx = gate_up.backward(experts, expert, x, both, results.gate_up);
    for (int64_t i = 0; i < in.cols; ++i) results.d_in(token, i) += dx[i];
  }
};

}  // namespace onefit::test
