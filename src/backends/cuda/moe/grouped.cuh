// What the grouped kernels share: their arguments, and which rows a block takes.
#pragma once

#include "backends/cuda/device.cuh"
#include "backends/cuda/moe/moe.h"

namespace onefit::cuda {

template <class T>
struct RowSource {
  Matrix<T> matrix;
  bool by_token;
  int cols;

  explicit RowSource(const Rows& rows) : matrix(rows.tensor), by_token(rows.by_token), cols(narrow(rows.tensor.cols)) {}

  __device__ __forceinline__ int index(const Permutation& order, int row) const {
    return by_token ? order.token(row) : row;
  }
  __device__ __forceinline__ const T* find(const Permutation& order, int row) const {
    return matrix[index(order, row)];
  }
};

template <class T>
struct GroupedArguments {
  Permutation order;
  Matrix<T> out, bias, ranks, lora;
  RowSource<T> a;
  ExpertView b;
  int size_n, size_k, rank;

  explicit GroupedArguments(const GroupedGemm& op)
      : order(op.order),
        out(op.out),
        bias(op.bias),
        ranks(op.ranks),
        lora(op.lora),
        a(op.a),
        b(op.b, op.cache_slots),
        size_n(narrow(op.n())),
        size_k(a.cols),
        rank(narrow(op.ranks.cols)) {}
};

template <class T>
struct OuterArguments {
  Permutation order;
  Matrix<float> out;
  RowSource<T> left, right;
  float scale;
  bool add;

  explicit OuterArguments(const GroupedOuterProduct& op)
      : order(op.order), out(op.out), left(op.left), right(op.right), scale(op.scale), add(op.add) {}
};

/// Some rows of one expert. There are none if `end` is not above `begin`.
struct RowTile {
  int expert, begin, end;

  __device__ int rows() const { return end - begin; }
};

/// Enough blocks for any routing: expert e's tiles start at slot offsets[e] / rows + e, and some slots stay empty.
inline unsigned tile_slots(const Permutation& order, int rows) { return order.count / rows + order.experts; }

/// By all threads of a block.
template <int kRows>
__device__ __forceinline__ RowTile tile_in_slot(const Permutation& order, int slot) {
  int expert = -1;
  for (int first = 0; first < order.experts; first += blockDim.x) {
    const int other = first + threadIdx.x;
    expert += __syncthreads_count(other < order.experts && order.offsets[other] / kRows + other <= slot);
  }
  const int start = order.offsets[expert], begin = start + (slot - start / kRows - expert) * kRows;
  return {expert, begin, min(begin + kRows, order.offsets[expert + 1])};
}

}  // namespace onefit::cuda
