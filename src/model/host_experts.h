// Frozen experts in host memory, and the two ways in which they reach the device.
#pragma once

#include <array>
#include <map>

#include "ops/device.h"
#include "ops/experts.h"

namespace onefit {

/// How much of a mixture of experts lies on the host.
struct ExpertOffload {
  int64_t layers = 0;  ///< Whose experts do. They are spread evenly, so that the others hide their transfers.
  int64_t cached = 0;  ///< Of each such layer's experts, the device keeps copies of so many for decoding.

  /// Whether that is so for one of so many expert blocks.
  bool includes(int64_t block, int64_t blocks) const { return (block + 1) * layers / blocks > block * layers / blocks; }
};

struct HostExperts {
  /// Its arrays are for gate_up and down.
  struct Layer {
    std::array<Tensor, 2> bytes;  ///< u8 [1, size]: all that the weight has
    std::array<CachedExperts, 2> cached{};
    Tensor cache_slots{}, owners{};  ///< See `CacheExperts`.
    int buffer = 0;
  };

  /// Once it has all its layers' bytes. `matrices` gives a layer's weights.
  void take_device_memory(Arena& arena, int64_t cached,
                          const std::function<std::array<ExpertMatrices, 2>(int64_t)>& matrices);
  void clear_caches(Device& device) const;

  std::map<int64_t, Layer> layers;                 ///< By the index of the expert block.
  std::array<std::array<Tensor, 2>, 2> buffers{};  ///< On the device. The layers take turns in the two.
  /// They and the buffers are all zeros, so a transfer need only be started. The warm-up's passes would otherwise send
  /// them over the link some forty times.
  bool are_blank = false;
};

/// What one pass has in the buffers. Its functions leave an op alone whose weights are on the device.
class ExpertStream {
 public:
  enum class Direction : uint8_t { forward, backward };

  ExpertStream(Device& device, const HostExperts& experts) : device_(device), experts_(experts) {}
  ExpertStream(const ExpertStream&) = delete;
  ExpertStream& operator=(const ExpertStream&) = delete;
  ~ExpertStream() = default;

  /// Points the op at a copy of the whole layer, and starts on the next one's, which crosses while this one computes.
  void bring(int64_t block, Experts& op, Direction direction);

  /// For a few rows: brings the chosen experts into the layer's cache. Without one the op reads them over the link.
  void bring_chosen(int64_t block, Experts& op) const;

 private:
  const HostExperts::Layer* layer_of(int64_t block, const Experts& op) const;
  void send(const HostExperts::Layer& layer);

  Device& device_;
  const HostExperts& experts_;
  std::array<const HostExperts::Layer*, 2> held_{};  // or on its way
  const HostExperts::Layer* awaited_ = nullptr;
};

}  // namespace onefit
