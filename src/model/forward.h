#pragma once

#include "model/branch.h"

namespace onefit {

/// Ways to hold less at a time. None changes a result.
struct RecomputePolicy {
  int64_t recomputed_layers = 0;  ///< A recording tape keeps nothing of the first so many but their inputs,
  int64_t offloaded_layers = 0;   ///< and of so many, at least two fewer, keeps even those on the host.
  int64_t mlp_tile = 0;           ///< The rows that go through a recomputed layer's MLP at once. Zero is all.
  /// Selective recomputation: of so many layers after those, it keeps all but the mixer. That suits a layer whose
  /// experts take longer to run again than its attention, for the same bytes.
  int64_t recomputed_mixers = 0;

  bool recomputes() const { return recomputed_layers + recomputed_mixers > 0; }
};

/// The host memory that one offloaded layer input takes.
int64_t offloaded_layer_bytes(const Model& model, int64_t capacity);

/// The one forward pass, of training, scoring, prefill and decoding: from tokens to what a head reads.
class ForwardPass {
 public:
  /// Runs it. The model and the batch must outlive it. `offload` is host memory for the policy's offloaded layers.
  ForwardPass(const Model& model, const Batch& batch, bool recording, const RecomputePolicy& recompute = {},
              std::byte* offload = nullptr);

  const Model& model() const { return model_; }

  /// [wanted rows, the head's inputs]
  Value& hidden() const { return *hidden_; }
  const LoraRows& wanted_rows() const { return wanted_.rows; }

  /// From the gradient that a head has given `hidden`.
  void backward() { tape_.backward(); }

 private:
  void take_exports();
  Value& embed();
  bool decodes_a_batch() const;
  void take_normed_stream(const Tensor& stream);
  Value& widened(Value& stream);
  Value& keep_wanted_rows(Value& stream);
  Value& run_layer(const Layer& layer, Value& stream, int64_t tile, bool recomputes_mixer);
  void mark_layer(int layer);

  const Model& model_;
  const Batch& batch_;
  Tape tape_;
  NnContext all_, wanted_;  // for those rows
  SharedActivations shared_;
  ExpertStream expert_stream_{model_.device(), model_.host_experts()};
  std::optional<Batch> wanted_batch_;  // once the layers run on the wanted rows alone
  Value* hidden_ = nullptr;
};

}  // namespace onefit
