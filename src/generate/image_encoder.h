// The vision tower in generation.
#pragma once

#include "generate/settings.h"
#include "model/model.h"
#include "model/vision/layout.h"

namespace onefit {

/// The images of a step's rows.
struct StepImages {
  /// Whose adapter the tower has for an image.
  struct Owner {
    int64_t adapter = 0;
    int32_t slot = -1;
  };

  ImageLayout layout;
  std::vector<Owner> owners;  ///< One for each of the layout's uses.
};

/// Encodes images whole, as many at a time as one pass takes. The last pass's output stays, so that an image whose
/// prefill takes several steps is encoded once.
class ImageEncoder {
 public:
  /// Takes its buffers from the arena.
  ImageEncoder(const Model& model, const GenerationSettings& settings);

  /// Before the step takes any memory. `model` is the encoder's own, or a view of it.
  void encode(const StepImages& images, const Model& model);

  /// Gives the batch what `encode` has made, and its other arrays for images.
  void stage(const StepImages& images, StagingBuffer& staging, Batch& batch) const;

  /// A pass over made-up images of about so many tokens.
  void run_dummy(int64_t tokens);

 private:
  /// An image in `encoded_`.
  struct Entry {
    std::string digest;
    int64_t adapter = 0;
    int64_t first_row = 0;
  };

  const Entry* find(const Image& image, int64_t adapter) const;
  void run_tower(const StepImages& images, std::span<const size_t> wanted, const Model& model);

  const Model& model_;
  ImageLimits limits_;
  Tensor encoded_;   // [the limits' tokens, feature columns]
  Tensor features_;  // [a step's tokens, feature columns]
  std::vector<Entry> entries_;
};

/// Sets `image_tokens` and, if an image must be prefilled in one step, lets steps be that large.
void make_room_for_images(GenerationSettings& settings, const ModelSpec& spec);

}  // namespace onefit
