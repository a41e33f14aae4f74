#include "model/vision/patches.h"

#include <algorithm>
#include <cmath>

#include "base/half.h"
#include "base/random.h"
#include "model/model.h"
#include "ops/ops.h"

namespace onefit {
namespace {

constexpr int64_t kRgb = 3;

/// Calls `body(row, column)` for each patch, in the order of the batch.
template <class Body>
void for_patches(const ImageFormat& format, const Image& image, const Body& body) {
  const ImageGrid tokens = format.tokens_of(image);
  for (int64_t top = 0; top < tokens.rows * format.merge; top += format.merge) {
    for (int64_t left = 0; left < tokens.cols * format.merge; left += format.merge) {
      for (int64_t row = top; row < top + format.merge; ++row) {
        for (int64_t col = left; col < left + format.merge; ++col) body(row, col);
      }
    }
  }
}

/// The two rows of a grid's side that lie around a patch, and their weights. The corners are aligned.
struct Neighbours {
  Neighbours(int64_t index, int64_t count, int64_t side) {
    const float place = static_cast<float>(index * (side - 1)) / static_cast<float>(std::max<int64_t>(count - 1, 1));
    const auto low = static_cast<int64_t>(place);
    indices = {low, std::min(low + 1, side - 1)};
    weights = {1 - (place - static_cast<float>(low)), place - static_cast<float>(low)};
  }

  std::array<int64_t, 2> indices{};
  std::array<float, 2> weights{};
};

struct HostTaps {
  HostTaps(const VisionTower& tower, int64_t table_rows)
      : by_axis(tower.positions == PatchPositions::by_axis),
        side(by_axis ? table_rows / 2 : std::lround(std::sqrt(table_rows))),
        indices(by_axis ? 2 : (tower.format.fixed_side > 0 ? 1 : 4)),
        weights(indices.size() == 4 ? 4 : 0) {}

  void add(int64_t row, int64_t col, const ImageGrid& patches) {
    if (by_axis) {
      indices[0].push_back(static_cast<int32_t>(col));
      indices[1].push_back(static_cast<int32_t>(side + row));
      return;
    }
    if (weights.empty()) return indices[0].push_back(static_cast<int32_t>(row * side + col));
    const Neighbours down(row, patches.rows, side);
    const Neighbours across(col, patches.cols, side);
    for (size_t tap = 0; tap < 4; ++tap) {
      indices[tap].push_back(static_cast<int32_t>(down.indices[tap / 2] * side + across.indices[tap % 2]));
      weights[tap].push_back(down.weights[tap / 2] * across.weights[tap % 2]);
    }
  }

  bool by_axis;
  int64_t side;
  std::vector<std::vector<int32_t>> indices;
  std::vector<std::vector<float>> weights;
};

/// What LoRA reads for each of `rows_per_token` rows of every token.
void stage_lora_rows(const Model& model, std::span<const TowerInput> inputs, int64_t rows_per_token, int64_t capacity,
                     StagingBuffer& staging, Tensor* dropout_keys, Tensor& adapters) {
  std::vector<uint32_t> keys;
  std::vector<int32_t> slots;
  for (const auto& [image, dropout_key, slot] : inputs) {
    const int64_t rows = image->tokens * rows_per_token;
    for (int64_t row = 0; dropout_keys != nullptr && row < rows; ++row) keys.push_back(random_bits(dropout_key, row));
    slots.resize(slots.size() + rows, slot);
  }
  if (dropout_keys != nullptr) *dropout_keys = staging.add(keys, capacity);
  if (model.config().slots.count > 0) adapters = staging.add(slots, capacity);
}

/// [patches, 3 x patch x patch] of one image, as `convert` gives each normalised value.
template <class Convert>
auto cut_patches(const VisionTower& tower, const Image& image, const Convert& convert) {
  using Element = decltype(convert(0.F));
  std::array<std::array<Element, 256>, kRgb> values{};
  for (int colour = 0; colour < kRgb; ++colour) {
    for (int byte = 0; byte < 256; ++byte)
      values[colour][byte] = convert(static_cast<float>(byte) * tower.pixel_scale[colour] + tower.pixel_shift[colour]);
  }
  const std::vector<uint8_t> pixels = image.pixels();
  require(std::ssize(pixels) == image.height * image.width * kRgb, "An image of ", image.width, " x ", image.height,
          " pixels came with ", pixels.size(), " bytes.");
  const int64_t side = tower.format.patch;
  const int64_t colour_step = tower.channels_last ? 1 : side * side;
  const int64_t pixel_step = tower.channels_last ? kRgb : 1;
  std::vector<Element> patches(tower.format.patches_of(image).count() * kRgb * side * side);
  Element* patch = patches.data();
  for_patches(tower.format, image, [&](int64_t row, int64_t col) {
    for (int64_t y = 0; y < side; ++y) {
      const uint8_t* from = &pixels[((row * side + y) * image.width + col * side) * kRgb];
      for (int64_t x = 0; x < side; ++x) {
        for (int64_t colour = 0; colour < kRgb; ++colour)
          patch[colour * colour_step + (y * side + x) * pixel_step] = values[colour][from[x * kRgb + colour]];
      }
    }
    patch += kRgb * side * side;
  });
  return patches;
}

void upload_image(Device& device, const VisionTower& tower, const Image& image, const Tensor& to) {
  if (!image.pixels) return device.run(Fill{to});
  if (to.dtype == DType::f32) return device.upload(to, cut_patches(tower, image, [](float value) { return value; }));
  device.upload(to, cut_patches(tower, image, [&to](float value) { return split_float(value, to.dtype).high; }));
}

}  // namespace

PatchBatch::PatchBatch(const Model& model, std::span<const TowerInput> inputs, const ImageLimits& limits, bool drops) {
  const VisionTower& tower = *model.spec().vision;
  const ImageFormat& format = tower.format;
  HostTaps host_taps(tower, model[tower.position_table].spec->rows());
  std::vector<std::array<int32_t, 2>> positions;
  std::vector<int32_t> lookahead;
  Segments segments;
  for (const TowerInput& input : inputs) {
    const ImageGrid patches = format.patches_of(*input.image);
    segments.add(patches.count());
    for_patches(format, *input.image, [&](int64_t row, int64_t col) {
      positions.push_back({static_cast<int32_t>(row), static_cast<int32_t>(col)});
      lookahead.push_back(segments.starts.back() - 1 - size32(lookahead));
      host_taps.add(row, col, patches);
    });
  }

  const int64_t each = format.patches_per_token();
  const int64_t capacity = batch.capacity = limits.load.tokens * each;
  StagingBuffer staging(model.device());
  batch.rope_positions = staging.add(positions, capacity);
  batch.lookahead = staging.add(lookahead, capacity);
  batch.sequences = segments.stage(staging, {limits.load.count, capacity, limits.largest * each}, false);
  for (size_t tap = 0; tap < host_taps.indices.size(); ++tap) {
    taps.push_back({staging.add(host_taps.indices[tap], capacity)});
    if (!host_taps.weights.empty()) taps.back().weights = staging.add(host_taps.weights[tap], capacity);
  }
  stage_lora_rows(model, inputs, each, capacity, staging, drops ? &batch.dropout_keys : nullptr, batch.adapters);
  stage_lora_rows(model, inputs, 1, limits.load.tokens, staging, drops ? &token_dropout_keys : nullptr, token_adapters);
  staging.send();
}

void upload_pixels(Device& device, const VisionTower& tower, std::span<const TowerInput> inputs, const Tensor& out,
                   int64_t capacity) {
  const Arena::Scope scope(device.arena());
  const Tensor once =
      device.arena().take(Purpose::activations, out.dtype, capacity, out.cols / tower.frames).head(out.rows);
  for (int64_t first = 0; const TowerInput& input : inputs) {
    const int64_t rows = tower.format.patches_of(*input.image).count();
    upload_image(device, tower, *input.image, once.row_range(first, rows));
    first += rows;
  }
  const int64_t area = once.cols / kRgb;
  for (int64_t part = 0; part < kRgb * tower.frames; ++part)
    device.run(Copy{out.col_range(part * area, area), once.col_range(part / tower.frames * area, area)});
}

}  // namespace onefit
