// How grouped four-bit codes are packed, chosen and read, written once for every back end.
#pragma once

#include <cmath>

#include "ops/int4.h"

namespace onefit {

/// The zero point of a symmetric group.
constexpr uint32_t kInt4Middle = 8;

/// Where number i of eight lies in an interleaved word.
ONEFIT_SHARED constexpr int interleaved_shift(int i) { return i / 2 * 4 + i % 2 * 16; }

/// An entry of `Int4Matrix::scales`. A 16-bit scale stays exact, and one of fp32 is rounded to 20 bits.
ONEFIT_SHARED uint32_t int4_scale_word(float scale, uint32_t zero) {
  return ((same_bits<uint32_t>(scale) + 8) & ~15U) | zero;
}

/// What a kernel needs of `Nibbles`.
struct NibbleView {
  const uint32_t* words;
  int64_t row_stride, col_stride, first_row;
  NibbleLayout layout;

  explicit NibbleView(const Nibbles& in)
      : words(in.words.row<uint32_t>()),
        row_stride(in.layout.is_transposed ? 1 : in.words.stride),
        col_stride(in.layout.is_transposed ? in.words.stride : 1),
        first_row(in.first_row),
        layout(in.layout) {}

  ONEFIT_SHARED uint32_t at(int64_t row, int64_t col) const {
    row += first_row;
    const int64_t word =
        layout.packs_rows ? row / 8 * row_stride + col * col_stride : row * row_stride + col / 8 * col_stride;
    const auto index = static_cast<int>((layout.packs_rows ? row : col) % 8);
    return (words[word] + layout.addend) >> (layout.is_interleaved ? interleaved_shift(index) : 4 * index) & 15;
  }

  /// That word of a row of `Int4Matrix::codes`. `order` may be null.
  ONEFIT_SHARED uint32_t repacked(int64_t row, int64_t word, const int32_t* order) const {
    uint32_t codes = 0;
    for (int i = 0; i < 8; ++i)
      codes |= at(row, order != nullptr ? order[8 * word + i] : 8 * word + i) << interleaved_shift(i);
    return codes;
  }
};

/// What a kernel needs of an `Int4Matrix`.
struct Int4View {
  const uint32_t *codes, *scales;
  const int32_t *positions, *groups;
  int row_words, row_scales, group;

  Int4View() = default;
  explicit Int4View(const Int4Matrix& matrix);

  ONEFIT_SHARED static float scale_of(uint32_t word) { return same_bits<float>(word & ~15U); }
  ONEFIT_SHARED static int zero_of(uint32_t word) { return static_cast<int>(word & 15); }

  /// Of number i in a word of codes.
  ONEFIT_SHARED static float value_of(uint32_t word, int i, uint32_t scale) {
    return static_cast<float>(static_cast<int>(word >> interleaved_shift(i) & 15) - zero_of(scale)) * scale_of(scale);
  }

  ONEFIT_SHARED bool is_in_order() const { return positions == nullptr && groups == nullptr; }

  ONEFIT_SHARED float value(int64_t row, int col) const {
    const int at = positions != nullptr ? positions[col] : col;
    const uint32_t scale = scales[row * row_scales + (groups != nullptr ? groups[col] : at / group)];
    return value_of(codes[row * row_words + at / 8], at % 8, scale);
  }
};

/// Fills the words of a group of so many numbers, which `element(i)` gives, and returns its entry of the scales.
template <class Element>
ONEFIT_SHARED uint32_t quantize_int4_group(uint32_t* words, int64_t count, const Element& element) {
  float low = 0;
  float high = 0;
  for (int64_t i = 0; i < count; ++i) {
    low = fminf(low, element(i));
    high = fmaxf(high, element(i));
  }
  const float scale = Int4View::scale_of(int4_scale_word(fmaxf((high - low) / 15, 1e-30F), 0));
  const float zero = fminf(rintf(-low / scale), 15);
  for (int64_t word = 0; word < count / 8; ++word) {
    uint32_t codes = 0;
    for (int i = 0; i < 8; ++i) {
      const float code = fminf(fmaxf(rintf(element(8 * word + i) / scale) + zero, 0), 15);
      codes |= static_cast<uint32_t>(code) << interleaved_shift(i);
    }
    words[word] = codes;
  }
  return int4_scale_word(scale, static_cast<uint32_t>(zero));
}

}  // namespace onefit
