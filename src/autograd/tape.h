// Reverse-mode autograd over activations in the arena, with recomputation and offload.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "ops/device.h"
#include "ops/elementwise.h"

namespace onefit {

/// An activation on the tape.
struct Value {
  Tensor data;  ///< [rows, cols], with the tape's spare columns on its right.
  Tensor grad{};
  bool wants_grad = false;
  bool is_saved = false;  ///< The backward pass of the op that made it reads `data`.
  int readers = 0;        ///< The recorded ops that read it, and whose backward pass has yet to start.
  int64_t serial = 0;
  const void* spare_cols_owner = nullptr;  ///< Who last wrote the spare columns.
  /// The backward pass of the activation function that made it, for its last reader to take as an epilogue.
  std::optional<ActivateBackward> pending_backward{};
  Tensor rounded{};  ///< Optional, where `data` is wider than the compute dtype: a copy in that.
  /// Optional: its norm by the module `normed_by`, which the op that made it has computed too.
  Value* normed = nullptr;
  const void* normed_by = nullptr;
  bool has_unfused_norm = false;  ///< Its norm is not fused into a GEMM, which would round it differently.
};

/// Where an op puts its part of a value's gradient.
struct GradientOut {
  Tensor tensor;     ///< Absent if none is wanted.
  bool add = false;  ///< Another reader's part is there.
};

/// While recording, ops keep their inputs and note their backward pass. The last reader of a value may write the
/// gradient over it, so the backward pass needs almost no memory of its own. When not recording, ops may update their
/// input in place, and a block gives back all that it took.
class Tape {
 public:
  using Block = std::function<Value&(Value&)>;

  /// What every activation has in common, so that addresses and the peak do not depend on the batch.
  struct Layout {
    DType dtype = DType::f32;
    int64_t capacity = 0;    ///< The rows that it has room for.
    int64_t spare_cols = 0;  ///< For LoRA's ranks.
  };

  Tape(Device& device, const Layout& layout, bool recording)
      : device_(device), layout_(layout), recording_(recording) {}
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape() = default;

  bool is_recording() const { return recording_; }
  bool is_recomputing() const { return recomputing_; }

  /// Within a tile these are the tile's, and its place in the batch.
  int64_t capacity() const { return layout_.capacity; }
  int64_t first_row() const { return first_row_; }

  /// Memory for an activation.
  Tensor take(int64_t rows, int64_t cols);

  /// `wants_grad` is whether an input does, or a parameter of the op is trained.
  Value& make(const Tensor& data, bool wants_grad);

  /// Notes the backward pass of the op that made `out` from `inputs`, if `out` wants a gradient.
  void record(const Value& out, std::initializer_list<Value*> inputs, std::function<void()> backward);

  /// Has the backward pass call `hook` when it gets here.
  void add_hook(std::function<void()> hook);

  // In its backward pass an op gives each input its gradient in one of these ways.

  /// Memory to set or add to. Unless `spares_data`, that may be `x.data`, which the op must then read first.
  GradientOut gradient_of(Value& x, bool spares_data = false);

  /// For an op that can work in place: as `gradient_of`, but the first part goes into `spent`.
  static GradientOut gradient_in(Value& x, const Tensor& spent);

  /// `part` is finished, and becomes the gradient or is added to it.
  void accumulate(Value& x, const Tensor& part);

  /// For an op that destroys its input, and so must be its only reader: the gradient is `x.data`.
  static const Tensor& gradient_over(Value& x);

  /// Runs `body` on the residual stream. What its backward pass takes is released at its end.
  Value& block(Value& x, const Block& body);

  /// The same with activation checkpointing: only its input is kept, and the backward pass runs it again. With
  /// `offload`, which is host memory, not even that stays on the device; the next two blocks must then be recomputed
  /// too.
  Value& recomputed(Value& x, std::byte* offload, const Block& body);

  /// For a block that treats each row alone, and ends the one around it. Where activations are not being kept, it runs
  /// on `tile` rows at a time, unless that is zero.
  Value& tiled(Value& x, int64_t tile, const Block& body);

  /// From the gradient of the last value to all that is trained.
  void backward();

 private:
  struct Step {
    std::vector<Value*> inputs;
    std::function<void()> backward;
  };

  /// Those of a block, which made the values from `first_serial` on.
  struct Steps {
    std::vector<Step> list;
    int64_t first_serial = 0;
  };

  struct Offloaded {
    Tensor place, host;
  };

  Value& record_apart(Steps& steps, Value& x, const Block& body);
  void unwind(const Steps& steps);
  void replay_and_unwind(Value& x, const Tensor& grad, const Block& body);
  void for_tiles(const Value& x, int64_t tile, const std::function<void(Value&)>& body);

  Device& device_;
  Layout layout_;
  bool recording_;
  bool recomputing_ = false;
  int64_t first_row_ = 0;
  int64_t first_serial_ = 0;  // of the block whose backward pass is running
  Offloaded offloaded_;       // the input of the last block
  std::deque<Value> values_;
  std::vector<Step> steps_;
};

}  // namespace onefit
