#pragma once

#include "autograd/tape.h"

namespace onefit {

/// What LoRA does differently for each row of its input.
struct LoraRows {
  Tensor dropout_keys{};  ///< i32 [rows, 1]. Absent turns dropout off.
  float dropout = 0;
  Tensor adapters{};             ///< i32 [rows, 1]: each row's slot, if the model has `AdapterSlots`.
  int64_t capacity = 0;          ///< The rows of scratch matrices.
  bool may_fuse = false;         ///< Into decoding kernels, which have no backward pass and round in their own way.
  bool batch_invariant = false;  ///< For the forward pass. See `MatMul`.

  LoraRows part(int64_t first, int64_t rows, int64_t new_capacity) const {
    LoraRows own = *this;
    own.dropout_keys = dropout_keys.row_range(first, rows);
    own.adapters = adapters.row_range(first, rows);
    own.capacity = new_capacity;
    return own;
  }
};

/// What a module needs to run on some rows. It must outlive the backward pass.
struct NnContext {
  Device& device;
  Tape& tape;
  LoraRows rows;
  Tensor rounded_stream{};  ///< Room for `Value::rounded` of the residual stream, while that is in fp32.
  Tensor normed_stream{};   ///< Or else for its `Value::normed`. With this, no GEMM takes over a norm.

  /// For a value of all those rows, or of the tape's present tile.
  LoraRows rows_of(const Value& x) const { return rows.part(tape.first_row(), x.data.rows, tape.capacity()); }
};

}  // namespace onefit
