#include "backends/dry/dry.h"

#include <algorithm>
#include <cstdlib>

#include "backends/dry/timing.h"
#include "ops/ops.h"

namespace onefit {
namespace {

constexpr double kLaunchSeconds = 6e-6;
constexpr double kGraphLaunchSeconds = 3e-6;

/// Above every arena. Never read, like their addresses.
std::byte* host_address() { return reinterpret_cast<std::byte*>(2 * DryBackend::kUnbounded); }

}  // namespace

DryBackend::DryBackend(const Target& target)
    : target_(target), speeds_(speeds_of(target)), launch_seconds_(kLaunchSeconds) {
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
    transfers_end_ =
        std::max(transfers_end_, seconds_) + static_cast<double>(transfer->in.bytes()) / speeds_.link_bytes;
  }
  if (std::holds_alternative<AwaitTransfers>(op)) seconds_ = std::max(seconds_, transfers_end_);
  if (const auto* update = std::get_if<AdamW>(&op); update != nullptr && update->mean.data >= host_address()) {
    seconds_ += static_cast<double>(2 * update->mean.bytes() + update->low.bytes()) / speeds_.link_bytes;
  }
  if (const auto* collective = std::get_if<Collective>(&op);
      collective != nullptr && collective->process_group == ProcessGroup::tensor_parallel) {
    seconds_ += static_cast<double>(collective->data.bytes()) / speeds_.link_bytes;
  }
  if (const auto* experts = std::get_if<Experts>(&op); experts != nullptr) {
    const ExpertMatrices& weight = experts->down.weight;
    const double missed = 1 - static_cast<double>(weight.cached.values.rows) / static_cast<double>(weight.experts());
    if (weight.values.data >= host_address())
      seconds_ += missed * static_cast<double>(info_of(op, target_).cost.bytes) / speeds_.link_bytes;
  }
  seconds_ += op_seconds(op, target_, speeds_, launch_seconds_);
}

void DryBackend::replay(int64_t /*key*/, const std::function<void()>& ops) {
  if (target_.is_gpu()) launch_seconds_ = kGraphLaunchSeconds;
  ops();
  launch_seconds_ = kLaunchSeconds;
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
