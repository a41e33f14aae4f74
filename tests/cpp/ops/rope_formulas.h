// RoPE from its definition, for the tests of the ops that apply it.
#pragma once

#include <cmath>

#include "harness.h"

namespace onefit::test {

inline std::vector<float> frequencies_of(int pairs) {
  std::vector<float> frequencies(pairs);
  for (int i = 0; i < pairs; ++i) frequencies[i] = std::ldexp(1.F, -(i % 12));
  return frequencies;
}

/// With the first `pairs` pairs of each head rotated, up to column `end`.
inline Table rotated(const Table& x, const std::vector<int>& positions, int dim, int pairs, int64_t end,
                     double amplitude = 1) {
  const std::vector<float> frequencies = frequencies_of(pairs);
  return {x.rows, x.cols, [&](int64_t i, int64_t j) {
            const int64_t at = j % dim;
            if (j >= end || at >= int64_t{2} * pairs) return x(i, j);
            const double angle = positions[i] * static_cast<double>(frequencies[at % pairs]);
            const double partner = at < pairs ? -x(i, j + pairs) : x(i, j - pairs);
            return amplitude * (x(i, j) * std::cos(angle) + partner * std::sin(angle));
          }};
}

/// [axes, pairs], where the pairs follow the axes in turn.
inline Table frequencies_by_axis(int axes, int pairs) {
  const std::vector<float> frequencies = frequencies_of(pairs);
  return {axes, pairs, [&](int64_t axis, int64_t pair) { return pair % axes == axis ? frequencies[pair] : 0; }};
}

/// `frequencies` is a column.
inline Rope in_place(const Tensor& qkv, const Tensor& positions, const Tensor& frequencies, const Heads& heads) {
  const int64_t kv = heads.kv_cols();
  return {qkv,
          qkv.col_range(0, heads.query_cols()),
          qkv.col_range(qkv.cols - 2 * kv, kv),
          qkv.col_range(qkv.cols - kv, kv),
          positions,
          frequencies.view(0, 1, frequencies.rows),
          heads};
}

}  // namespace onefit::test
