#include "backends/dry/dry.h"

#include <algorithm>
#include <cstdlib>

#include "ops/ops.h"

namespace onefit {
namespace {

constexpr double kLinkBytesPerSecond = 2.4e10;  // PCIe 4

/// Above every arena. Never read, like their addresses.
std::byte* host_address() { return reinterpret_cast<std::byte*>(2 * DryBackend::kUnbounded); }

/// Of one processor, a second.
struct Speeds {
  double tensor_flops, f32_flops, bytes;
};

/// Round figures for each generation. They are fixed so that a plan does not depend on the day.
Speeds speeds_of(const Target& target) {
  if (!target.is_gpu()) return {5e10, 5e10, 4e9};
  if (target.sm < 80) return {7e11, 2e11, 7e9};
  if (target.sm == 80) return {2.4e12, 2e11, 1.3e10};
  if (target.sm == 90) return {5.3e12, 2e11, 2.2e10};
  if (target.sm / 10 == 10) return {1e13, 2e11, 4.5e10};
  return {1.1e12, 2e11, target.sm < 90 ? 7e9 : 9e9};
}

}  // namespace

DryBackend::DryBackend(const Target& target)
    : target_(target),
      tensor_flops_(target.processors * speeds_of(target).tensor_flops),
      f32_flops_(target.processors * speeds_of(target).f32_flops),
      bytes_per_second_(target.processors * speeds_of(target).bytes),
      launch_seconds_(6e-6) {
  if (const char* path = std::getenv("ONEFIT_OP_TRACE")) {
    trace_.open(path, std::ios::app);
    require(trace_.is_open(), "Cannot write to ONEFIT_OP_TRACE=", path, ".");
    trace_ << std::unitbuf;  // Several dry back ends may live at once.
  }
}

std::byte* DryBackend::reserve(int64_t /*bytes*/) {
  return reinterpret_cast<std::byte*>(kMiB);  // NOLINT(performance-no-int-to-ptr): never read, only not null
}

HostMemory DryBackend::host_memory(int64_t /*bytes*/) { return {HostMemory(), host_address()}; }

void DryBackend::run(const Op& op, std::span<std::byte> workspace) {
  if (trace_.is_open()) trace_ << concat(format_op(op), " workspace=", workspace.size(), "\n");
  if (const auto* transfer = std::get_if<Transfer>(&op)) {
    const double rate = target_.is_gpu() ? kLinkBytesPerSecond : bytes_per_second_;
    transfers_end_ = std::max(transfers_end_, seconds_) + static_cast<double>(transfer->in.bytes()) / rate;
  }
  if (std::holds_alternative<AwaitTransfers>(op)) seconds_ = std::max(seconds_, transfers_end_);
  if (const auto* update = std::get_if<AdamW>(&op); update != nullptr && update->mean.data >= host_address()) {
    seconds_ += static_cast<double>(2 * update->mean.bytes() + update->low.bytes()) / kLinkBytesPerSecond;
  }
  if (const auto* collective = std::get_if<Collective>(&op);
      collective != nullptr && collective->process_group == ProcessGroup::tensor_parallel) {
    seconds_ += static_cast<double>(collective->data.bytes()) / kLinkBytesPerSecond;
  }
  const Cost cost = info_of(op, target_).cost;
  const double computing = cost.flops / (is_half_precision(cost.dtype) ? tensor_flops_ : f32_flops_);
  const double moving = static_cast<double>(cost.bytes) / bytes_per_second_;
  // A GPU hides most of the shorter behind the longer; BLAS packs its operands first.
  seconds_ +=
      launch_seconds_ + std::max(computing, moving) + (target_.is_gpu() ? 0.3 : 1) * std::min(computing, moving);
}

void DryBackend::upload(std::byte* to, std::span<const std::byte> from) {
  if (trace_.is_open()) trace_ << concat("upload ", from.size(), " bytes to ", to, "\n");
  seconds_ += launch_seconds_;
}

std::future<Bytes> DryBackend::download(const std::byte* from, int64_t bytes) {
  if (trace_.is_open()) trace_ << concat("download ", bytes, " bytes from ", from, "\n");
  seconds_ += launch_seconds_;
  return std::async(std::launch::deferred, [bytes] { return Bytes(bytes); });
}

}  // namespace onefit
