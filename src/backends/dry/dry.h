#pragma once

#include <fstream>

#include "ops/backend.h"
#include "ops/cards.h"

namespace onefit {

/// Computes nothing. A step run on it leaves its memory needs in the arena and an estimate of its time here.
/// With `ONEFIT_OP_TRACE=FILE` it appends a line to that file for each op and each copy to or from the host.
class DryBackend final : public Backend {
 public:
  /// An arena size that no plan reaches.
  static constexpr int64_t kUnbounded = int64_t{1} << 60;

  explicit DryBackend(const Target& target);

  /// The estimated time of all that ran so far.
  double seconds() const { return seconds_; }

  std::byte* reserve(int64_t bytes) override;
  bool commit(int64_t /*bytes*/) override { return true; }
  void run(const Op& op, std::span<std::byte> workspace) override;
  void replay(int64_t key, const std::function<void()>& ops) override;
  void upload(std::byte* to, std::span<const std::byte> from) override;
  std::future<Bytes> download(const std::byte* from, int64_t bytes) override;
  HostMemory host_memory(int64_t bytes) override;

 private:
  Target target_;
  Speeds speeds_;
  double launch_seconds_;
  double seconds_ = 0;
  double transfers_end_ = 0;
  std::ofstream trace_;
};

}  // namespace onefit
