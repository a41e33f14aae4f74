#include "train/image_pass.h"

#include <algorithm>
#include <numeric>

namespace onefit {
namespace {

int64_t tokens_of(const std::vector<TowerInput>& inputs) {
  return std::transform_reduce(inputs.begin(), inputs.end(), int64_t{0}, std::plus(),
                               [](const TowerInput& input) { return input.image->tokens; });
}

}  // namespace

ImagePass::ImagePass(const Model& model, const StepSettings& settings, const ImageTable& table, MicroBatch& micro)
    : model_(model), settings_(settings), format_(model.spec().vision->format) {
  const auto& [starts, parents] = micro.segments;
  const auto append_segment = [&](Tokens& ids, int32_t segment) {
    ids.insert(ids.end(), micro.tokens.begin() + starts[segment], micro.tokens.begin() + starts[segment + 1]);
  };
  for (int32_t segment = 0; segment < size32(parents); ++segment) {
    Tokens ids;
    if (parents[segment] != Segments::kNoParent) append_segment(ids, parents[segment]);
    const int64_t begin = std::ssize(ids);
    append_segment(ids, segment);
    layout_.add(format_, find_images(ids, table), begin, std::ssize(ids));
  }
  for (const ImageUse& use : layout_.uses) {
    format_.check("A row", *use.image);
    expect(use.tokens == use.image->tokens, "an image within one segment");
    inputs_.push_back({use.image, micro.dropout_keys[use.row]});
  }
  const auto is_too_large = [&](const TowerInput& input) { return input.image->tokens > settings.images.largest; };
  require(ImageLoad{tokens_of(inputs_), std::ssize(inputs_)}.is_within(settings.images.load) &&
              std::ranges::none_of(inputs_, is_too_large),
          "A row has more images, or a larger one, than this plan was made for. Give the rows to the trainer as "
          "eval_dataset.");
  layout_.replace_tokens(format_, micro.tokens);
  std::ranges::replace_if(micro.targets, is_image_id, format_.token);
}

void ImagePass::add_blanks() {
  if (settings_.images.load.count == 0) return;
  blanks_ =
      format_.blanks(settings_.images.load.tokens * std::ssize(layout_.sources) / settings_.tokens, settings_.images);
  for (const std::shared_ptr<const Image>& blank : blanks_) {
    inputs_.push_back({blank.get()});
    layout_.uses.push_back({blank.get()});
  }
}

void ImagePass::stage(StagingBuffer& staging, Batch& batch) {
  features_.sources = layout_.stage(format_, staging, batch);
  std::vector<int32_t> rows;
  for (const ImageUse& use : layout_.uses) {
    rows.resize(rows.size() + use.tokens);
    std::iota(rows.end() - use.tokens, rows.end(), static_cast<int32_t>(use.row));
  }
  rows.resize(tokens_of(inputs_), -1);
  features_.rows = staging.add(rows, settings_.images.load.tokens);
}

void ImagePass::forward(Batch& batch, bool learns, bool drops) {
  if (inputs_.empty()) return;
  const ModelSpec& spec = model_.spec();
  features_.values =
      model_.device()
          .arena()
          .take(Purpose::activations, model_.config().compute_dtype, settings_.images.load.tokens, feature_cols(spec))
          .head(features_.rows.rows);
  const double recomputed =
      static_cast<double>(settings_.recompute.recomputed_layers) / static_cast<double>(spec.layers.size());
  tower_.emplace(model_, inputs_, features_.values, TowerPass::Options{settings_.images, learns, drops, recomputed});
  if (!tower_->wants_gradient()) features_.rows = {};
  batch.images = features_;
}

void ImagePass::backward() {
  if (tower_) tower_->backward();
}

void prefetch_images(const ImageTable& table, const Row& row) {
  for (const ImageSpan& span : find_images(row.input_ids, table)) {
    if (span.image->prefetch) span.image->prefetch();
  }
}

}  // namespace onefit
