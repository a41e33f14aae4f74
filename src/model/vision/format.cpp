#include "model/vision/format.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/numeric.h"
#include "base/random.h"

namespace onefit {
namespace {

/// Whether the image's positions all hold the id that its first one has.
bool is_whole(std::span<const int32_t> ids, const ImageSpan& span) {
  return span.end() <= std::ssize(ids) &&
         std::ranges::count(ids.subspan(span.first, span.image->tokens), ids[span.first]) == span.image->tokens;
}

}  // namespace

std::vector<int32_t> ImageTable::add_row(const Images& images) {
  constexpr uint64_t kIds = uint64_t{1} << 30;
  std::vector<int32_t> ids;
  ImageLoad load;
  for (const std::shared_ptr<const Image>& image : images) {
    require(image && image->tokens > 0 && !image->digest.empty(), "An image needs its tokens and its digest.");
    uint64_t key = 0;
    for (const char byte : image->digest) key = derive_key(key, static_cast<uint8_t>(byte));
    const auto id_of = [](uint64_t each) {
      return static_cast<int32_t>(-1 - static_cast<int64_t>(kIds + each % kIds));
    };
    while (images_.try_emplace(id_of(key), image).first->second->digest != image->digest) ++key;
    ids.push_back(id_of(key));
    load = load + ImageLoad{image->tokens, 1};
  }
  most_ = {std::max(most_.tokens, load.tokens), std::max(most_.count, load.count)};
  total_ = total_ + load;
  rows_ += images.empty() ? 0 : 1;
  return ids;
}

const std::shared_ptr<const Image>& ImageTable::at(int32_t id) const {
  const auto found = images_.find(id);
  require(found != images_.end(), "The data holds the token id ", id, ", which is that of no image.");
  return found->second;
}

ImageLoad ImageTable::mean_of_rows() const {
  return rows_ == 0 ? ImageLoad{} : ImageLoad{ceil_div(total_.tokens, rows_), ceil_div(total_.count, rows_)};
}

void ImageFormat::check(const std::string& what, const Image& image) const {
  const auto [rows, cols] = patches_of(image);
  const std::string size = concat(what, " has an image of ", image.width, " x ", image.height, " pixels");
  require(fixed_side == 0 || (rows == fixed_side && cols == fixed_side), size, ", but the tower takes ", fixed_side,
          " patches of ", patch, " on each side. Use the settings of the model's own processor.");
  require(std::min(rows, cols) > 0 && std::max(rows, cols) <= longest_side && rows % merge == 0 && cols % merge == 0,
          size, ", but each side must be a multiple of ", patch * merge, ", up to ", patch * longest_side, ".");
  require(image.tokens == tokens_of(image).count(), size, ", which is ", tokens_of(image).count(), " tokens and not ",
          image.tokens, ". Use the settings of the model's own processor.");
  require(image.pixels && !image.digest.empty(), size, " that lacks its pixels or its digest.");
}

Images ImageFormat::blanks(int64_t tokens, const ImageLimits& limits) const {
  tokens = std::clamp<int64_t>(tokens, 1, limits.load.tokens);
  const int64_t each = std::min(tokens, limits.largest);
  const int64_t rows = fixed_side > 0 ? fixed_side / merge : static_cast<int64_t>(std::sqrt(each));
  const int64_t cols = fixed_side > 0 ? rows : each / rows;
  const Image blank{rows * merge * patch, cols * merge * patch, rows * cols};
  return Images(std::clamp<int64_t>(tokens / blank.tokens, 1, limits.load.count), std::make_shared<const Image>(blank));
}

std::vector<ImageSpan> find_images(std::span<const int32_t> ids, const ImageTable& table) {
  std::vector<ImageSpan> spans;
  for (auto at = ids.begin(); (at = std::find_if(at, ids.end(), is_image_id)) != ids.end();) {
    const ImageSpan& span = spans.emplace_back(ImageSpan{table.at(*at).get(), at - ids.begin()});
    require(is_whole(ids, span), "A row has only a part of an image's ", span.image->tokens,
            " tokens. Raise max_length, or make the image smaller.");
    at += span.image->tokens;
  }
  return spans;
}

std::vector<ImageSpan> place_images(const std::string& what, std::span<const int32_t> prompt, const Images& images,
                                    int32_t token) {
  std::vector<ImageSpan> spans;
  auto at = prompt.begin();
  for (const std::shared_ptr<const Image>& image : images) {
    at = std::find(at, prompt.end(), token);
    require(is_whole(prompt, spans.emplace_back(ImageSpan{image.get(), at - prompt.begin()})), what, " has no run of ",
            image->tokens, " image tokens for image ", spans.size() - 1, ".");
    at += image->tokens;
  }
  // Further on the token is text, as in a prompt with no images: a rollout's earlier turn may have sampled it.
  require(images.empty() || at == prompt.end() || *at != token, what, " has more image tokens than its images take.");
  return spans;
}

}  // namespace onefit
