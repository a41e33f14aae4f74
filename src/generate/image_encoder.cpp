#include "generate/image_encoder.h"

#include <algorithm>
#include <numeric>

#include "model/vision/pass.h"
#include "ops/ops.h"

namespace onefit {
namespace {

/// With more small images at a time, the tower gets no faster.
constexpr int64_t kAmplePatches = 16384;
constexpr int64_t kMostImagesAtOnce = 64;

ImageLimits limits_of(const ImageFormat& format, const GenerationSettings& settings) {
  const int64_t tokens =
      std::max(settings.image_tokens, std::min(settings.tokens, kAmplePatches / format.patches_per_token()));
  return {{tokens, std::min(tokens, kMostImagesAtOnce)}, settings.image_tokens};
}

}  // namespace

ImageEncoder::ImageEncoder(const Model& model, const GenerationSettings& settings)
    : model_(model), limits_(limits_of(model.spec().vision->format, settings)) {
  const auto take = [&model](int64_t rows) {
    return model.device().arena().take(Purpose::activations, model.config().compute_dtype, rows,
                                       feature_cols(model.spec()));
  };
  encoded_ = take(limits_.load.tokens);
  features_ = take(settings.tokens);
}

const ImageEncoder::Entry* ImageEncoder::find(const Image& image, int64_t adapter) const {
  const auto found = std::ranges::find_if(
      entries_, [&](const Entry& entry) { return entry.adapter == adapter && entry.digest == image.digest; });
  return found == entries_.end() ? nullptr : &*found;
}

void ImageEncoder::encode(const StepImages& images, const Model& model) {
  const std::vector<ImageUse>& uses = images.layout.uses;
  const auto copy_if_encoded = [&](size_t index) {
    const ImageUse& use = uses[index];
    const Entry* entry = find(*use.image, images.owners[index].adapter);
    if (entry == nullptr) return false;
    model.device().run(Copy{features_.row_range(images.layout.sources[use.row], use.tokens),
                            encoded_.row_range(entry->first_row + use.first_token, use.tokens)});
    return true;
  };
  std::vector<size_t> wanted(uses.size());
  std::iota(wanted.begin(), wanted.end(), 0);
  std::erase_if(wanted, copy_if_encoded);
  for (const size_t index : wanted) {
    if (uses[index].image->prefetch) uses[index].image->prefetch();
  }
  for (; !wanted.empty(); std::erase_if(wanted, copy_if_encoded)) run_tower(images, wanted, model);
}

/// On the first of those uses, and as many after it as fit.
void ImageEncoder::run_tower(const StepImages& images, std::span<const size_t> wanted, const Model& model) {
  std::vector<TowerInput> inputs;
  std::vector<Entry> entries;
  ImageLoad load;
  entries_.clear();
  for (const size_t index : wanted) {
    const Image& image = *images.layout.uses[index].image;
    const auto [adapter, slot] = images.owners[index];
    if (find(image, adapter) != nullptr) continue;
    if (!(load + ImageLoad{image.tokens, 1}).is_within(limits_.load)) break;
    inputs.push_back({.image = &image, .slot = slot});
    entries_.push_back({image.digest, adapter, load.tokens});
    load = load + ImageLoad{image.tokens, 1};
  }
  expect(!inputs.empty(), "an image within the plan");
  entries.swap(entries_);  // they are not there if the pass throws
  const TowerPass pass(model, inputs, encoded_.head(load.tokens), {limits_});
  entries.swap(entries_);
}

void ImageEncoder::stage(const StepImages& images, StagingBuffer& staging, Batch& batch) const {
  const Tensor sources = images.layout.stage(model_.spec().vision->format, staging, batch);
  if (!images.layout.uses.empty()) batch.images = ImageFeatures{features_, sources};
}

void ImageEncoder::run_dummy(int64_t tokens) {
  const Images blanks = model_.spec().vision->format.blanks(tokens, limits_);
  const std::vector<TowerInput> inputs(blanks.size(), {blanks.front().get()});
  entries_.clear();
  const TowerPass pass(model_, inputs, encoded_.head(std::ssize(blanks) * blanks.front()->tokens), {limits_});
}

void make_room_for_images(GenerationSettings& settings, const ModelSpec& spec) {
  if (!spec.vision) return;
  const VisionTower& tower = *spec.vision;
  settings.image_tokens = std::max(tower.format.fixed_tokens(), std::min(tower.max_image_tokens, settings.length));
  // Each of the other sequences may have a token in the step.
  const int64_t whole = std::min(settings.image_tokens + settings.sequences, settings.sequences * settings.length);
  if (tower.format.is_bidirectional) settings.tokens = std::max(settings.tokens, whole);
}

}  // namespace onefit
