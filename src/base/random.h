// Counter-based random numbers: a draw is a pure function of a key and an index, so it does not depend on the batch,
// the thread or the device.
#pragma once

#include <cstdint>

#include "base/numeric.h"

namespace onefit {

/// A new key from a key and a counter (the SplitMix64 finaliser).
ONEFIT_SHARED uint64_t derive_key(uint64_t key, uint64_t counter) {
  uint64_t x = (key ^ (key >> 32)) * 0xD6E8FEB86659FD93ULL + (counter + 1) * 0x9E3779B97F4A7C15ULL;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31);
}

/// The purposes that share a user's seed, kept apart.
enum class Stream : uint64_t { weights, adapter, order, dropout, requests, rollouts, unseeded, served, noise };

ONEFIT_SHARED uint64_t derive_key(uint64_t seed, Stream stream) {
  return derive_key(seed, static_cast<uint64_t>(stream));
}

/// The MurmurHash3 finaliser.
ONEFIT_SHARED uint32_t scramble(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6BU;
  x = (x ^ (x >> 13)) * 0xC2B2AE35U;
  return x ^ (x >> 16);
}

/// 32-bit arithmetic only, so that a loop over indices vectorises.
ONEFIT_SHARED uint32_t random_bits(uint64_t key, uint32_t index) {
  return scramble(scramble(index + static_cast<uint32_t>(key)) ^ static_cast<uint32_t>(key >> 32));
}

/// Strictly between 0 and 1, with fine steps near 0.
ONEFIT_SHARED float random_unit(uint64_t key, uint32_t index) {
  const float unit = (static_cast<float>(static_cast<int32_t>(random_bits(key, index) >> 1)) + 0.5F) * 0x1p-31F;
  return unit < 1 ? unit : 1 - 0x1p-24F;
}

}  // namespace onefit
