// How the kernels of Gated DeltaNet lay out their workspace. Offsets are in bytes, and depend on a run's limits alone.
#pragma once

#include "ops/delta_net.h"

namespace onefit {

/// Of the token-by-token recurrence. A worker is a CPU thread or a warp, and has one row of a state at a time.
struct GenericDeltaWorkspace {
  /// The tokens between two states that the backward pass keeps. It computes those between them again.
  static constexpr int kInterval = 32;
  static constexpr int kWarpsPerSm = 8;

  GenericDeltaWorkspace(const GatedDeltaNet& op, const Target& target, bool backward);

  int64_t workers = 0;
  int64_t worker_floats = 0;
  int64_t scratch = 0;             ///< [workers, worker floats]
  int64_t qkv = 0, d_qkv = 0;      ///< fp32, each head as [rows, its size]
  int64_t gates = 0, d_gates = 0;  ///< fp32 [value heads, rows, 2]
  int64_t d_readout = 0;           ///< fp32 [value heads, rows, value size]
  int64_t norm_terms = 0;          ///< Likewise: the terms of the norm's gradient.
  int64_t bytes = 0;
};

/// Of the chunked kernels. What they keep for each chunk is large, so they go through a few key heads at a time once
/// that of all would pass a bound. Heads below are the value heads of one such pass.
struct ChunkedDeltaWorkspace {
  static constexpr int kChunk = 64;  ///< Tokens.
  static constexpr int kDim = 128;   ///< Of every head.
  static constexpr int kTaps = 4;
  static constexpr int64_t kFactorBytes = 10752;
  static constexpr int64_t kGateBytes = 1536;

  ChunkedDeltaWorkspace(const GatedDeltaNet& op, bool backward);

  /// Bounds the chunks of a batch, in which each segment has whole ones.
  static int64_t chunk_slots(int64_t rows, int64_t segments) { return rows / kChunk + segments; }

  int pass_key_heads = 0;
  int64_t qkv = 0;                     ///< 16 bits, [rows, channels]
  int64_t factors = 0, gates = 0;      ///< [slots, heads] records
  int64_t states = 0, d_states = 0;    ///< 16 bits, [slots, heads, size x size]
  int64_t updates = 0;                 ///< 16 bits, [rows, heads x size]
  int64_t parents = 0, d_parents = 0;  ///< fp32 [segments / 2, heads, size x size]: the state at a parent's end
  int64_t bytes = 0;
};

}  // namespace onefit
