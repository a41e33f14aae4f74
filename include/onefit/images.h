// Images, for a model that is opened with its vision tower.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace onefit {

/// A picture, or one tile of it, at the size that the model's processor gives it.
struct Image {
  int64_t height = 0;
  int64_t width = 0;
  int64_t tokens = 0;  ///< That it takes of a sequence.
  std::string digest;  ///< A cryptographic hash: images with the same one count as the same.
  /// [height, width, RGB]. It is called each time that the tower runs on the image, on any thread.
  std::function<std::vector<uint8_t>()> pixels{};
  std::function<void()> prefetch{};  ///< Optional: says that `pixels` will be called soon. It must not wait.
};

using Images = std::vector<std::shared_ptr<const Image>>;

/// What images take of a row or a batch.
struct ImageLoad {
  int64_t tokens = 0;
  int64_t count = 0;

  ImageLoad operator+(const ImageLoad& other) const { return {tokens + other.tokens, count + other.count}; }
  bool is_within(const ImageLoad& most) const { return tokens <= most.tokens && count <= most.count; }
};

/// In training data each image has a negative id of its own, which stands in all the positions that it takes.
constexpr bool is_image_id(int32_t id) { return id < -(1 << 30); }

/// The images of a trainer's data.
class ImageTable {
 public:
  /// Takes all the images of one row, pair or prompt, and returns their ids. An id follows from the image's digest.
  std::vector<int32_t> add_row(const Images& images);

  /// Throws if no image has that id.
  const std::shared_ptr<const Image>& at(int32_t id) const;

  const std::map<int32_t, std::shared_ptr<const Image>>& all() const { return images_; }
  ImageLoad most_in_a_row() const { return most_; }
  ImageLoad mean_of_rows() const;  ///< Of those that have any, rounded up.

 private:
  std::map<int32_t, std::shared_ptr<const Image>> images_;
  ImageLoad most_, total_;
  int64_t rows_ = 0;
};

struct VisionOptions {
  /// For each colour, the tower reads byte * scale + shift.
  std::array<float, 3> pixel_scale{2.F / 255, 2.F / 255, 2.F / 255}, pixel_shift{-1, -1, -1};
  int64_t max_image_tokens = 1024;   ///< Of an image in a request.
  bool freeze_vision_tower = false;  ///< Neither its weights nor LoRA on them are trained.
  bool freeze_multi_modal_projector = false;
  std::shared_ptr<const ImageTable> table{};  ///< For a trainer. It may grow while the trainer reads its data.
};

}  // namespace onefit
