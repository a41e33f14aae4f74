#include "model/host_experts.h"

#include <algorithm>

#include "ops/ops.h"

namespace onefit {
namespace {

/// The same matrices within a copy of their bytes.
void move_to(ExpertMatrices& matrices, const Tensor& from, const Tensor& to) {
  auto& [codebook, nested_codebook, nested_scales, offset] = matrices.codebooks;
  for (Tensor* part : {&matrices.values, &matrices.scales, &codebook, &nested_codebook, &nested_scales, &offset}) {
    if (*part) part->data = to.data + (part->data - from.data);
  }
}

bool lies_in(const ExpertMatrices& matrices, const Tensor& bytes) {
  return matrices.values.data >= bytes.data && matrices.values.data < bytes.data + bytes.cols;
}

}  // namespace

void HostExperts::take_device_memory(Arena& arena, int64_t cached,
                                     const std::function<std::array<ExpertMatrices, 2>(int64_t)>& matrices) {
  std::array<int64_t, 2> most{};
  for (int turn = 0; auto& [block, layer] : layers) {
    layer.buffer = turn++ % 2;
    for (size_t part = 0; part < most.size(); ++part) most[part] = std::max(most[part], layer.bytes[part].cols);
    if (cached == 0) continue;
    const std::array<ExpertMatrices, 2> own = matrices(block);
    const auto slots = [&](const Tensor& t) { return t ? arena.take(Purpose::weights, t.dtype, cached, t.cols) : t; };
    for (size_t part = 0; part < own.size(); ++part)
      layer.cached[part] = {slots(own[part].values), slots(own[part].scales)};
    layer.cache_slots = arena.take(Purpose::weights, DType::i32, own[0].experts(), 1);
    layer.owners = arena.take(Purpose::weights, DType::i32, cached, 2);
  }
  for (size_t turn = 0; turn < std::min(buffers.size(), layers.size()); ++turn) {
    for (size_t part = 0; part < most.size(); ++part)
      buffers[turn][part] = arena.take(Purpose::weights, DType::u8, 1, most[part]);
  }
}

void HostExperts::clear_caches(Device& device) const {
  for (const auto& [block, layer] : layers) {
    if (!layer.owners) continue;
    device.run(Fill{layer.cache_slots, 0xFF});
    device.run(Fill{layer.owners, 0xFF});
  }
}

/// An adapter may have brought experts of its own.
const HostExperts::Layer* ExpertStream::layer_of(int64_t block, const Experts& op) const {
  const auto found = experts_.layers.find(block);
  if (found == experts_.layers.end()) return nullptr;
  const std::array<Tensor, 2>& bytes = found->second.bytes;
  return lies_in(op.gate_up.weight, bytes[0]) && lies_in(op.down.weight, bytes[1]) ? &found->second : nullptr;
}

void ExpertStream::send(const HostExperts::Layer& layer) {
  if (std::exchange(held_[layer.buffer], &layer) == &layer) return;
  if (awaited_ == &layer) awaited_ = nullptr;
  for (size_t part = 0; part < layer.bytes.size(); ++part) {
    const int64_t size = experts_.are_blank ? std::min(kMiB, layer.bytes[part].cols) : layer.bytes[part].cols;
    device_.run(Transfer{experts_.buffers[layer.buffer][part].view(0, 1, size), layer.bytes[part].view(0, 1, size)});
  }
}

void ExpertStream::bring(int64_t block, Experts& op, Direction direction) {
  if (const HostExperts::Layer* layer = layer_of(block, op)) {
    send(*layer);
    if (std::exchange(awaited_, layer) != layer) device_.run(AwaitTransfers{});
    move_to(op.gate_up.weight, layer->bytes[0], experts_.buffers[layer->buffer][0]);
    move_to(op.down.weight, layer->bytes[1], experts_.buffers[layer->buffer][1]);
  }
  const auto& layers = experts_.layers;
  if (direction == Direction::forward) {
    if (const auto next = layers.upper_bound(block); next != layers.end()) send(next->second);
  } else if (const auto own = layers.lower_bound(block); own != layers.begin()) {
    send(std::prev(own)->second);
  }
}

void ExpertStream::bring_chosen(int64_t block, Experts& op) const {
  const HostExperts::Layer* layer = layer_of(block, op);
  if (layer == nullptr || !layer->owners) return;
  op.gate_up.weight.cached = layer->cached[0];
  op.down.weight.cached = layer->cached[1];
  op.cache_slots = layer->cache_slots;
  device_.run(
      CacheExperts{layer->cache_slots, layer->owners, op.choices, op.gate_up.weight, op.down.weight, op.first_expert});
}

}  // namespace onefit
