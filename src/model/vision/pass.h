#pragma once

#include "model/branch.h"
#include "model/vision/patches.h"

namespace onefit {

/// The columns of `ImageFeatures::values`.
int64_t feature_cols(const ModelSpec& spec);

/// The vision tower and its projectors on some whole images. Patches and tokens each have a tape of their own, since
/// their activations have different numbers of rows.
class TowerPass {
 public:
  struct Options {
    ImageLimits limits;
    bool learns = false;  ///< It records if something of the tower is trained, and else gives its memory back at once.
    bool drops = false;
    double recomputed_share = 0;  ///< Of its layers.
  };

  /// Runs it into `out`, which is [the images' tokens, `feature_cols`]. The model must outlive it.
  TowerPass(const Model& model, std::span<const TowerInput> inputs, const Tensor& out, const Options& options);

  bool wants_gradient() const { return tokens_.is_recording(); }

  /// From the gradient that has replaced `out`.
  void backward();

 private:
  Value& embed(std::span<const TowerInput> inputs, int64_t rows);
  Value& run_layer(const TowerLayer& layer, Value& stream);
  void project(const Projector& projector, Value& stream, const Tensor& out);
  Value& join(const Projector& projector, Value& stream);
  void pool(const Projector& projector, const Tensor& out, const Tensor& patches) const;

  const Model& model_;
  const VisionTower& tower_;
  std::optional<Arena::Scope> scope_;  // while a pass that does not record runs
  Tape patches_, tokens_;
  std::optional<PatchBatch> batch_;
  NnContext of_patches_, of_tokens_;
  SharedActivations shared_;
  Module plain_norm_;
};

}  // namespace onefit
