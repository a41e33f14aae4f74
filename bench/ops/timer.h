// Times single ops on the first GPU.
#pragma once

#include <chrono>
#include <vector>

#include "backends/cuda/cuda.h"
#include "ops/device.h"
#include "ops/ops.h"

namespace onefit::bench {

class Timer {
 public:
  explicit Timer(int64_t bytes = 8 * kGiB) : device_(open(bytes)) {
    require(device_.commit(bytes), "The GPU has too little free memory.");
  }

  Device& device() { return device_; }

  /// Uniform within ± `radius`.
  Tensor random(DType dtype, int64_t rows, int64_t cols, float radius = 1) {
    const Tensor tensor = device_.arena().take(Purpose::activations, dtype, rows, cols);
    device_.run(FillRandom{.out = tensor, .key = ++key_, .radius = radius});
    return tensor;
  }

  template <class Record>
  Tensor records(const std::vector<Record>& values) {
    const DType dtype = std::is_same_v<Record, float> ? DType::f32 : DType::i32;
    const Tensor tensor = device_.arena().take(Purpose::activations, dtype, std::ssize(values), kWords<Record>);
    device_.upload(tensor, values);
    return tensor;
  }

  /// The mean time of one of `ops`, which run in turn for at least 30 ms, as a CUDA graph.
  double seconds(const std::vector<Op>& ops) {
    const int64_t graph = ++graphs_;
    const auto time = [&](int64_t repeats) {
      device_.wait();
      const auto start = std::chrono::steady_clock::now();
      for (int64_t i = 0; i < repeats; ++i) {
        device_.replay(graph, [&] {
          for (const Op& op : ops) device_.run(op);
        });
      }
      device_.wait();
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
             static_cast<double>(repeats);
    };
    time(1);
    return time(1 + static_cast<int64_t>(0.03 / time(1))) / static_cast<double>(ops.size());
  }

 private:
  static Device open(int64_t bytes) {
    cuda::require_device(0);
    return {cuda::make_backend(0), cuda::probe(0).target, bytes};
  }

  Device device_;
  uint64_t key_ = 0;
  int64_t graphs_ = 0;
};

}  // namespace onefit::bench
