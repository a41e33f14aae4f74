// Grouped four-bit integers (W4A16): the one layout that AWQ's, GPTQ's and compressed-tensors' files are repacked to.
#pragma once

#include "ops/op_info.h"

namespace onefit {

/// Each element is (code - zero point) * scale, where a group of a row's columns shares the last two.
///
/// GPTQ's activation order (`desc_act`) scatters each group over the row. The codes are then sorted by group, and have
/// `order` and `positions`. Where that would leave groups of unequal size, as in a shard of the columns, they have
/// `groups` instead.
struct Int4Matrix {
  int64_t rows = 0;
  int64_t cols = 0;        ///< A multiple of 8.
  int64_t group = 0;       ///< Its columns, likewise.
  Tensor codes;            ///< i32 [rows, cols / 8]: column 2i of a word is nibble i, and column 2i + 1 is nibble i + 4
  Tensor scales;           ///< i32 [rows, groups]: the bits of an fp32 scale, whose lowest four hold the zero point
  Tensor order{};          ///< i32 [1, cols]: the column that each code stands for
  Tensor positions{};      ///< i32 [1, cols]: the inverse of that
  Tensor groups{};         ///< i32 [1, cols]: the group of each column
  uint64_t order_key = 0;  ///< Matrices with the same key have the same `order`.

  bool is_valid() const;
};

/// How a matrix of four-bit numbers lies in i32 words, from their low bits on.
struct NibbleLayout {
  bool packs_rows = false;      ///< A word holds eight rows of a column, and not eight columns of a row.
  bool is_transposed = false;   ///< The words are stored column after column.
  bool is_interleaved = false;  ///< Its nibbles are numbers 0, 2, 4, 6, 1, 3, 5 and 7 of the eight.
  uint32_t addend = 0;          ///< Is added to each word first.
};

/// That of `Int4Matrix::codes`.
constexpr NibbleLayout kInt4Layout{.is_interleaved = true};

struct Nibbles {
  Tensor words;  ///< i32
  NibbleLayout layout;
  int64_t first_row = 0;  ///< So many rows of the first words are left out.
};

/// Repacks a block of codes. With `order`, column j of `out` is column order[j] of `in`.
struct Int4PackCodes {
  Tensor out;  ///< i32 [rows, cols / 8]
  Nibbles in;
  Tensor order{};  ///< i32 [1, cols]
};

/// Sets a block of scales, and makes their zero points 8.
struct Int4PackScales {
  Tensor out;  ///< i32 [rows, groups]
  Tensor in;   ///< Any floating dtype: [rows, groups], or [groups, rows] if it is transposed
  bool is_transposed = false;
};

/// Replaces the zero points of a block of scales.
struct Int4PackZeros {
  Tensor out;  ///< i32 [rows, groups]
  Nibbles in;
};

/// Rounds to the nearest of 16 even steps over each group's range, with the columns in order.
struct Int4Quantize {
  Tensor codes;   ///< i32 [rows, cols / 8]
  Tensor scales;  ///< i32 [rows, groups]
  Tensor in;      ///< Any floating dtype, [rows, cols]
  int64_t group = 0;
};

/// out = the rows of `in` from `first_row` on.
struct Int4Dequantize {
  Tensor out;  ///< [rows, in.cols]
  Int4Matrix in;
  int64_t first_row = 0;
};

OpInfo op_info(const Int4PackCodes& op, const Target& target);
OpInfo op_info(const Int4PackScales& op, const Target& target);
OpInfo op_info(const Int4PackZeros& op, const Target& target);
OpInfo op_info(const Int4Quantize& op, const Target& target);
OpInfo op_info(const Int4Dequantize& op, const Target& target);

}  // namespace onefit
