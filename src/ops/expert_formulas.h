// The experts' activation, how their weights are read, and their cache's policy, written once for every back end.
#pragma once

#include "base/e4m3.h"
#include "ops/bnb4_codes.h"
#include "ops/experts.h"

namespace onefit {

/// Every `ExpertGlu` is (u + offset) g sigmoid(linear g + cubic g³), of g and u after the clamp.
struct GluFormula {
  float linear = 1, cubic = 0, offset = 0, limit = INFINITY;
  int width = 0;
  bool interleaved = false;

  GluFormula() = default;
  explicit GluFormula(const Experts& op);

  ONEFIT_SHARED int gate_col(int col) const { return interleaved ? 2 * col : col; }
  ONEFIT_SHARED int up_col(int col) const { return interleaved ? 2 * col + 1 : width + col; }

  template <class Sigmoid>
  ONEFIT_SHARED float value(float gate, float up, const Sigmoid& sigmoid) const {
    const float g = capped(gate);
    return (clamped(up) + offset) * g * sigmoid(g * (linear + cubic * g * g));
  }

  /// Replaces `gate` and `up` with their gradients, and returns the value.
  template <class Sigmoid>
  ONEFIT_SHARED float backward(float& gate, float& up, float d_value, const Sigmoid& sigmoid) const {
    const float g = capped(gate);
    const float u = clamped(up) + offset;
    const float square = cubic * g * g;
    const float factor = sigmoid(g * (linear + square));
    gate = gate > limit ? 0 : d_value * u * factor * (1 + g * (1 - factor) * (linear + 3 * square));
    up = fabsf(up) > limit ? 0 : d_value * g * factor;
    return u * g * factor;
  }

  // Unlike fminf and fmaxf, these keep a NaN.
  ONEFIT_SHARED float capped(float x) const { return x > limit ? limit : x; }
  ONEFIT_SHARED float clamped(float x) const { return fabsf(x) > limit ? copysignf(limit, x) : x; }
};

/// Where one expert's matrix lies.
struct ExpertBytes {
  const std::byte *values, *scales;
  uint32_t first_block;  ///< Among those of all experts.
};

/// What a kernel needs of `ExpertMatrices`.
struct ExpertView {
  const std::byte *values, *scales, *cached_values, *cached_scales;
  int64_t value_stride, scale_stride, cached_value_stride, cached_scale_stride;  ///< In bytes.
  const int32_t* cache_slots;
  const float *codebook, *nested_codebook, *nested_scales, *offset;
  int rows, cols, block_rows, block_cols, blocks_per_row, blocks;
  uint32_t inverse_block_cols;  ///< Times 2^32 and rounded up, so that a multiplication divides.
  ExpertFormat format;
  DType dtype;
  bool has_byte_scales;

  explicit ExpertView(const ExpertMatrices& matrices, const Tensor& slots = {});

  ONEFIT_SHARED ExpertBytes find(int expert) const {
    const int slot = cache_slots == nullptr ? -1 : cache_slots[expert];
    const uint32_t first_block = static_cast<uint32_t>(expert) * blocks;
    if (slot < 0) return {values + expert * value_stride, scales + expert * scale_stride, first_block};
    return {cached_values + slot * cached_value_stride, cached_scales + slot * cached_scale_stride, first_block};
  }

  /// The block of a row's column `col` is `first + (skipped + col) / block_cols`.
  struct RowBlocks {
    int first, skipped;
  };

  ONEFIT_SHARED RowBlocks blocks_of(int row) const {
    if (format == ExpertFormat::bnb4) return {0, row * cols};
    return {block_rows == 1 ? row * blocks_per_row : row / block_rows * blocks_per_row, 0};
  }

  /// A scale as it lies in memory, so that a kernel can read it well before it is needed.
  ONEFIT_SHARED uint32_t stored_scale(const ExpertBytes& expert, int block) const {
    if (has_byte_scales) return reinterpret_cast<const uint8_t*>(expert.scales)[block];
    return reinterpret_cast<const uint32_t*>(expert.scales)[block];
  }

  /// `known` is `format`, which a kernel may have as a constant.
  ONEFIT_SHARED float scale(ExpertFormat known, uint32_t stored, const ExpertBytes& expert, int block) const {
    if (known == ExpertFormat::mxfp4) return same_bits<float>(stored == 0 ? 1U << 22 : stored << 23);
    if (known == ExpertFormat::int4) return same_bits<float>(stored & ~15U);
    if (known != ExpertFormat::bnb4 || !has_byte_scales) return same_bits<float>(stored);
    return unfused_multiply_add(nested_codebook[stored], nested_scales[(expert.first_block + block) / kNestedBlock],
                                *offset);
  }

  /// The number before its scale, by its index in the matrix.
  ONEFIT_SHARED float unscaled(const ExpertBytes& expert, int index, uint32_t stored) const {
    const auto* bytes = reinterpret_cast<const uint8_t*>(expert.values);
    if (format == ExpertFormat::fp8) return widen_e4m3(bytes[index]);
    if (format == ExpertFormat::bnb4) return codebook[bytes[index / 2] >> (index % 2 == 0 ? 4 : 0) & 15];
    if (format == ExpertFormat::int4) {
      const int nibble = index % 8 / 2 + index % 2 * 4;
      const int code = bytes[index / 8 * 4 + nibble / 2] >> nibble % 2 * 4 & 15;
      return static_cast<float>(code - static_cast<int>(stored & 15));
    }
    constexpr uint32_t kTwiceE2m1 = 0xC8643210;
    const int code = bytes[index / 2] >> index % 2 * 4 & 15;
    return static_cast<float>(kTwiceE2m1 >> code % 8 * 4 & 15) * (code < 8 ? 0.5F : -0.5F);
  }

  ONEFIT_SHARED float value(const ExpertBytes& expert, int row, int col) const {
    const int index = row * cols + col;
    if (format == ExpertFormat::dense) {
      if (dtype == DType::f32) return reinterpret_cast<const float*>(expert.values)[index];
      const uint16_t bits = reinterpret_cast<const uint16_t*>(expert.values)[index];
      return dtype == DType::f16 ? widen_f16(bits) : same_bits<float>(uint32_t{bits} << 16);
    }
    const RowBlocks own = blocks_of(row);
    const int block = own.first + (own.skipped + col) / block_cols;
    const uint32_t stored = stored_scale(expert, block);
    return unscaled(expert, index, stored) * scale(format, stored, expert, block);
  }
};

/// The bookkeeping of `CacheExperts`, for one thread.
struct ExpertCachePolicy {
  struct Owner {
    int32_t expert;
    uint32_t age;
  };

  const int32_t* choices;
  int32_t* slots;
  Owner* owners;
  int count, experts, capacity, first_expert;

  explicit ExpertCachePolicy(const CacheExperts& op);

  /// Sets `incoming` to the expert that each slot is to be filled with, or -1.
  ONEFIT_SHARED void assign(int32_t* incoming) const {
    for (int slot = 0; slot < capacity; ++slot) {
      incoming[slot] = -1;
      if (owners[slot].age < UINT32_MAX) ++owners[slot].age;
    }
    for (int i = 0; i < count; ++i) {
      const int expert = choices[i] - first_expert;
      if (expert >= 0 && expert < experts && slots[expert] >= 0) owners[slots[expert]].age = 0;
    }
    for (int i = 0; i < count; ++i) {
      const int expert = choices[i] - first_expert;
      if (expert < 0 || expert >= experts || slots[expert] >= 0) continue;
      const int slot = oldest();
      if (owners[slot].age == 0) return;
      if (owners[slot].expert >= 0) slots[owners[slot].expert] = -1;
      owners[slot] = {expert, 0};
      slots[expert] = slot;
      incoming[slot] = expert;
    }
  }

  ONEFIT_SHARED int oldest() const {
    int found = 0;
    uint32_t age = 0;
    for (int slot = 0; slot < capacity; ++slot) {
      if (owners[slot].age <= age) continue;
      found = slot;
      age = owners[slot].age;
    }
    return found;
  }
};

}  // namespace onefit
