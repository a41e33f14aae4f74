#include "generate/prompt_images.h"

#include <algorithm>
#include <limits>
#include <mutex>

namespace onefit {
namespace {

/// A number below -1 that no other content ever gets. A digest that has long been unused gets a new one, which costs
/// it no more than a miss.
int32_t content_key(const std::string& digest) {
  constexpr size_t kRemembered = 1 << 15;
  static std::mutex mutex;
  static std::map<std::string, int32_t> recent;
  static std::map<std::string, int32_t> older;
  static int32_t last = -1;
  const std::scoped_lock lock(mutex);
  if (const auto found = recent.find(digest); found != recent.end()) return found->second;
  require(last > std::numeric_limits<int32_t>::min(), "This process has seen 2^31 images. Start it again.");
  const int32_t key = older.contains(digest) ? older.at(digest) : --last;
  if (recent.size() == kRemembered) older = std::exchange(recent, {});
  return recent[digest] = key;
}

}  // namespace

PromptImages::PromptImages(const Request& request, const Vocabulary& vocabulary)
    : format_(vocabulary.images ? &*vocabulary.images : nullptr) {
  if (request.images.empty()) return;
  spans_ = place_images("A prompt", request.prompt, request.images, format_->token);
  keys_ = request.prompt;
  for (const ImageSpan& span : spans_)
    std::fill_n(keys_.begin() + span.first, span.image->tokens, content_key(span.image->digest));
}

const Tokens& PromptImages::cache_keys(const Tokens& tokens) const {
  if (spans_.empty()) return tokens;  // NOLINT(bugprone-return-const-ref-from-parameter): they are the sequence's
  keys_.insert(keys_.end(), tokens.begin() + std::ssize(keys_), tokens.end());
  return keys_;
}

int64_t PromptImages::end_before(int64_t end) const {
  for (const ImageSpan& span : spans_) {
    if (format_->is_bidirectional && span.first < end && end < span.end()) return span.first;
  }
  return end;
}

int64_t PromptImages::end_after(int64_t begin) const {
  for (const ImageSpan& span : spans_) {
    if (format_->is_bidirectional && span.first <= begin && begin < span.end()) return span.end();
  }
  return begin + 1;
}

void check_images(const std::string& what, const Request& request, const Vocabulary& vocabulary,
                  const GenerationSettings& settings) {
  if (request.images.empty()) return;
  require(vocabulary.images.has_value(), what, " has images, and the model is opened for text alone.");
  for (const std::shared_ptr<const Image>& image : request.images) {
    require(image != nullptr, what, " has a null image.");
    vocabulary.images->check(what, *image);
    require(image->tokens <= settings.image_tokens, what, " has an image of ", image->tokens, " tokens, but ",
            settings.image_tokens, " were planned for. Make it smaller.");
  }
  place_images(what, request.prompt, request.images, vocabulary.images->token);
}

}  // namespace onefit
