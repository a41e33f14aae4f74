// The steps of which experts.cpp makes the experts' two passes. A row is a pair of a token and one of its choices.
#pragma once

#include "backends/cuda/kernels.h"
#include "ops/expert_formulas.h"
#include "ops/experts_workspace.h"

namespace onefit::cuda {

/// The rows in the order of their experts. Those that another shard has are left out, so the last rows may be unused.
/// Without `offsets` nothing is sorted: the rows are the pairs, and each is a group of its own.
struct Permutation {
  const int32_t* choices;
  const float* weights;
  int32_t *offsets, *pairs, *places;  ///< See `ExpertsWorkspace`.
  float* row_weights;
  int count, top_k, experts, first_expert;

  /// Negative if another shard has it.
  ONEFIT_SHARED int expert_of(int pair) const {
    const int expert = choices[pair] - first_expert;
    return expert < experts ? expert : -1;
  }

  ONEFIT_SHARED int token(int row) const { return (offsets == nullptr ? row : pairs[row]) / top_k; }
  ONEFIT_SHARED int place(int pair) const { return offsets == nullptr ? pair : places[pair]; }
  ONEFIT_SHARED float weight(int row) const { return (offsets == nullptr ? weights : row_weights)[row]; }
  ONEFIT_SHARED bool is_used(int row) const {
    return offsets == nullptr ? expert_of(row) >= 0 : row < offsets[experts];
  }
};

/// An operand with a row for each row, or one that has a row for each token and is gathered as it is read.
struct Rows {
  Tensor tensor;
  bool by_token = false;
};

/// out = a · bᵀ (`nt`) or a · b (`nn`), + ranks · lora + bias, with the matrices of each row's expert.
struct GroupedGemm {
  Permutation order;
  Tensor out;  ///< [rows, N]
  Rows a;
  ExpertMatrices b;
  Form form = Form::nt;
  Tensor bias{};   ///< [experts, N], optional
  Tensor ranks{};  ///< [rows, rank], optional
  Tensor lora{};   ///< [experts x rank, N]
  Tensor cache_slots{};
  bool order_is_ready = false;  ///< The kernel before this one writes neither `order` nor `b`.

  int64_t n() const { return form == Form::nt ? b.rows : b.cols; }
};

/// hidden = the row's weight * glu(gate_up).
struct GroupedGlu {
  Tensor hidden;   ///< [rows, width]
  Tensor gate_up;  ///< [rows, 2 x width]. As an epilogue's output it is optional.
  GluFormula formula;
};

/// Given the gradient of `hidden`, it replaces `gate_up` with its gradient, adds to that of the routing weights, and
/// computes `hidden` again, if there is one.
struct GroupedGluBackward {
  GroupedGlu forward;
  float* d_weights;
};

/// out = scale * leftᵀ · right over each expert's rows, or += with `add`.
struct GroupedOuterProduct {
  Permutation order;
  Tensor out;  ///< fp32 [experts x M, N]
  Rows left, right;
  float scale = 1;
  bool add = true;
};

// permute.cu
void sort_rows(const Context& context, const Permutation& order);

/// out = addend + the sum of each token's rows, and of its experts' biases times their weights.
void combine_rows(const Context& context, const Permutation& order, const Tensor& out, const Tensor& rows,
                  const Tensor& addend, const Tensor& bias);

/// d_weights = what that gives them through the biases.
void start_weight_gradients(const Context& context, const Permutation& order, float* d_weights, const Tensor& d_out,
                            const Tensor& bias);

/// out += the sum of each expert's rows. Those of tokens are multiplied by their weights.
void sum_by_expert(const Context& context, const Permutation& order, const Tensor& out, const Rows& rows);

/// Zeroes the ranks of all adapters but that of the row's token.
void keep_own_ranks(const Context& context, const Permutation& order, const Tensor& ranks, const RowAdapters& adapters);

// glu.cu
void run_glu(const Context& context, const Permutation& order, const GroupedGlu& op);
void run_glu(const Context& context, const Permutation& order, const GroupedGluBackward& op, const Tensor& d_hidden);

// weights.cu
/// Fills each row of `panel` with a matrix, from that of `first_expert` on. It skips experts that have no rows.
void dequantize_panel(const Context& context, const GroupedGemm& op, const Tensor& panel, int first_expert);

// The kernels of `ExpertKernel`. With an epilogue, the GEMM's `out` is not used.
void run_generic(const Context& context, const GroupedGemm& op);
void run_generic(const Context& context, const GroupedOuterProduct& op);
void run_gemv(const Context& context, const GroupedGemm& op, const GroupedGlu* epilogue = nullptr);
void run_mma(const Context& context, const GroupedGemm& op);
void run_mma(const Context& context, const GroupedOuterProduct& op);

/// For a dense `b` with few rows, in `nt`, and nothing optional: LoRA's ranks.
void run_narrow(const Context& context, const GroupedGemm& op);

/// `panel` is scratch memory for at least one matrix, if they are quantised.
void run_sm90a(const Context& context, const GroupedGemm& op, const Tensor& panel);
void run_sm90a(const Context& context, const GroupedGemm& op, const Tensor& panel, const GroupedGlu& epilogue);
void run_sm90a(const Context& context, const GroupedGemm& op, const Tensor& panel, const GroupedGluBackward& epilogue);

}  // namespace onefit::cuda
