// The images of a micro-batch, through the vision tower and back.
#pragma once

#include "model/vision/layout.h"
#include "model/vision/pass.h"
#include "train/micro_batch.h"

namespace onefit {

class ImagePass {
 public:
  /// Finds the images by their ids, and puts the model's own tokens in the place of those.
  ImagePass(const Model& model, const StepSettings& settings, const ImageTable& table, MicroBatch& micro);

  /// For a made-up micro-batch: as many images as a real one of its size may have, though no row reads them.
  void add_blanks();

  /// Before `staging` is sent.
  void stage(StagingBuffer& staging, Batch& batch);

  /// After it is sent. Gives the batch its `images`, if it has any.
  void forward(Batch& batch, bool learns, bool drops);

  /// After the text model's backward pass.
  void backward();

 private:
  const Model& model_;
  const StepSettings& settings_;
  const ImageFormat& format_;
  ImageLayout layout_;
  Images blanks_;
  std::vector<TowerInput> inputs_;
  ImageFeatures features_;
  std::optional<TowerPass> tower_;
};

/// Has the pixels of the row's images prepared, ahead of their use.
void prefetch_images(const ImageTable& table, const Row& row);

}  // namespace onefit
