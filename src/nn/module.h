// A module's description, and its tensors on a device.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "weights/weight.h"

namespace onefit {

enum class ModuleKind : uint8_t {
  embedding,  ///< [entries, width]
  norm,       ///< [1, width]
  linear,     ///< [outputs, inputs]
  matrix,     ///< [outputs, inputs], of no linear module, so that LoRA and quantisation pass over it
  filter,     ///< [channels, taps], of a depthwise convolution
  experts,    ///< [experts x outputs, inputs]. It is one slice, whose name has no ".weight"
  parameter,  ///< fp32 [1, width], which belongs to no module of its own and so has no ".weight" in its name
};

/// A module of the checkpoint. Linear ones that read the same input are stacked into one matrix.
struct Slice {
  std::string name;  ///< Without ".weight" or ".bias".
  int64_t rows = 1;
  AxisSharding row_sharding{};
};

struct NormSpec {
  float epsilon = 0;
  bool layer_norm = false;  ///< Otherwise RMSNorm.
  float gain_offset = 0;    ///< Added to the weights.
  float input_scale = 1;    ///< Its input comes multiplied by this,
  float output_scale = 1;   ///< and it multiplies its output by this. See `Headroom`.
  float dummy_gain = 1;     ///< In a model with random weights.

  float scaled_epsilon() const { return epsilon * input_scale * input_scale; }
};

constexpr int kNoLayer = -1;

/// A row of the parameter table, which drives planning, loading, saving, sharding and LoRA. Its sizes are those of one
/// shard.
struct ModuleSpec {
  ModuleKind kind;
  std::vector<Slice> slices;
  int64_t cols = 0;
  bool bias = false;
  bool is_transposed = false;  ///< Files keep it as [input, output].
  int64_t row_multiple = 1;    ///< In memory it has rows of zeros up to a multiple of this.
  NormSpec norm{};
  int layer = kNoLayer;
  bool follows_layers = false;
  AxisSharding col_sharding{};
  bool has_partial_gradient = false;  ///< It is replicated, but each shard applies it to a part of the activations.
  bool is_buffer = false;             ///< Never trained.
  bool is_frozen = false;             ///< By the user: neither it nor LoRA on it is trained.
  /// PyTorch has it as a plain parameter of another module, and not as a module of its own. Unless it is linear, its
  /// name then has no ".weight".
  bool is_bare = false;
  std::optional<Shape> stored_shape{};  ///< See `NamedTensor::shape`.
  int64_t experts = 0;                  ///< On all shards together. Each shard has some of them whole.
  int64_t expert_rows = 0;              ///< Of each.

  const std::string& name() const { return slices[0].name; }
  std::string weight_name(const Slice& slice) const;
  int64_t rows() const;
  std::string bias_name(const Slice& slice) const { return slice.name + (experts > 0 ? "_bias" : ".bias"); }
  int64_t own_experts() const { return experts > 0 ? rows() / expert_rows : 0; }
  int64_t padded_rows() const { return round_up(rows(), row_multiple); }

  /// Whether it is kept in the weight dtype, and not in the compute dtype.
  bool is_matrix() const { return kind == ModuleKind::matrix || kind == ModuleKind::embedding || is_projection(); }
  bool is_projection() const { return kind == ModuleKind::linear || kind == ModuleKind::experts; }

  /// Megatron's terms, which are for [input, output]: the first splits the outputs, and the second the inputs.
  bool is_column_parallel() const { return !slices[0].row_sharding.empty(); }
  bool is_row_parallel() const { return !col_sharding.empty(); }

  /// Gives the slices the runs in turn. One that joins several projections takes as many.
  void make_column_parallel(const AxisSharding& runs);
  void make_row_parallel(int shards);

  /// Of an axis with a row for each expert.
  AxisSharding expert_sharding() const;

  /// In the whole matrix. The row is that of an embedding or a head.
  int64_t first_row(int shard) const { return is_column_parallel() ? slices[0].row_sharding[0].first(shard) : 0; }
  int64_t first_col(int shard) const { return is_row_parallel() ? col_sharding[0].first(shard) : 0; }
};

/// fp32, and absent if what it belongs to is frozen.
struct Gradient : Tensor {
  /// For one that a GEMM fills, which is not cleared between steps: whether it still holds the last step's.
  std::shared_ptr<bool> is_stale{};

  /// If this is true, the caller must set the gradient instead of adding to it.
  bool take_stale() const { return is_stale && std::exchange(*is_stale, false); }
  void clear_stale(Device& device) const;
};

struct Parameter {
  Tensor value;
  Gradient grad{};
};

/// LoRA's settings for one module of the checkpoint.
struct LoraShape {
  int64_t rank = 0;
  double alpha = 0;
  float scale = 1;  ///< What multiplies B · A.

  /// GEMMs want multiples of 8. The extra ranks start at zero, and their gradient keeps them there.
  int64_t padded_rank() const { return round_up(rank, 8); }

  bool operator==(const LoraShape&) const = default;
};

/// LoRA on one slice of a module: the fp32 master weights.
struct LoraSlice {
  std::string name;
  LoraShape shape;
  int64_t first_row = 0;        ///< In the module's matrix.
  int64_t whole_first_row = 0;  ///< Keys random numbers, however the matrix is sharded.
  int64_t first_rank = 0;       ///< Among the module's ranks.
  AxisSharding row_sharding{};
  Parameter a{};           ///< [padded rank, inputs]
  Parameter b{};           ///< [outputs, padded rank]
  Parameter magnitudes{};  ///< [1, outputs], for DoRA: the trained lengths of the rows of W + B · A.
  Tensor inverse_norms{};  ///< [1, outputs]: one over their real lengths.
  Tensor gains{};          ///< [1, outputs]: the product of the two, within `Lora::gains`.
  /// On experts, this shard's. `a` is then [experts x padded rank, inputs], and `b` [experts x padded rank, outputs].
  int64_t experts = 0;
};

/// LoRA on a module, as GEMMs read it. Where the dtypes allow, A and B lie in the margins of the base matrix, so that
/// the adapter rides in its GEMM:
///
///   | W  B |      forward:  [x, x · Aᵀ] · [W, B]ᵀ
///   | A    |      backward: [dy, dy · B] · [W; A]
///
/// With `AdapterSlots` it has no slices and no masters. Its ranks are then those of every slot in turn, and each row
/// keeps only its own slot's part of x · Aᵀ.
///
/// On experts, `a` and `b` are those of an `ExpertLora`, and lie apart from the weights.
struct Lora {
  std::vector<LoraSlice> slices;
  Parameter stacked_a;  ///< fp32 [ranks, inputs]: the slices' masters.
  Tensor a;             ///< [ranks, inputs]
  Tensor b;             ///< [outputs, ranks]: the slices' scaled Bs on the diagonal.
  Tensor wide, tall;    ///< [W, B] and [W; A]; absent if they lie apart.
  Tensor gains;         ///< fp32 [1, outputs]: with DoRA, what multiplies each output before the bias is added.
  int64_t slot_ranks = 0;
  uint64_t key = 0;  ///< Tells modules apart when drawing random numbers.

  int64_t ranks() const { return a.rows; }
};

/// PEFT's trainable tokens: some rows of an embedding or a head. Their fp32 masters are copied into the matrix after
/// each update, so that whatever reads it needs to know nothing of them.
struct TrainedRows {
  /// Of consecutive tokens.
  struct Run {
    int64_t first_token = 0;
    Parameter rows;
  };

  Parameter all;  ///< [tokens, width], in the order that they were given in
  std::vector<Run> runs;
};

struct Module {
  const ModuleSpec* spec = nullptr;
  Weight weight{};
  Gradient weight_grad{};
  Parameter bias{};  ///< [1, outputs]
  std::optional<Lora> lora{};
  std::optional<TrainedRows> trained_rows{};  ///< A tied head has the embedding's.

  /// Absent without DoRA.
  Tensor gains() const { return lora ? lora->gains : Tensor{}; }
  bool is_trained() const {
    return weight_grad || bias.grad || (lora && lora->stacked_a.grad) || (trained_rows && trained_rows->all.grad);
  }

  /// For an op that makes the bias's gradient only along with the weight's. If the bias alone is trained, it takes
  /// memory that nothing will read.
  Tensor weight_grad_beside_bias(Arena& arena) const;

  /// One for each slice.
  std::vector<NamedTensor> named_weights() const;
  std::vector<NamedTensor> named_biases() const;
};

}  // namespace onefit
