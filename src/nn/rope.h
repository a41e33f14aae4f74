// RoPE's frequencies, with the ways to stretch them for longer sequences.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/json_fwd.h"

namespace onefit {

struct RopeTable {
  std::vector<float> frequencies;  ///< The angle per position of each pair among a head's first dimensions.
  float amplitude = 1;             ///< transformers' attention factor.
  int64_t max_positions = 0;       ///< That it serves.
  std::string note{};              ///< Why, if that is fewer than the model's.
  int axes = 0;                    ///< For images: how many positions a token has,
  std::vector<int> axis_of{};      ///< and by which of them each pair turns.

  /// [1 + axes, pairs]: the frequencies, and then for each axis those of its own pairs, with zeros between them.
  std::vector<float> matrix() const;
};

/// The config's RoPE fields under today's names, with those that earlier versions kept at its top level.
Json rope_parameters(const JsonFile& config);

/// LongRoPE has factors for long sequences, which are taken if `max_model_len` asks for such, and else those for short
/// ones.
RopeTable make_rope_table(const JsonFile& rope, int head_dim, int64_t max_positions, int64_t max_model_len);

}  // namespace onefit
