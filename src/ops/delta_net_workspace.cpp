#include "ops/delta_net_workspace.h"

#include <algorithm>
#include <utility>

#include "ops/shapes.h"

namespace onefit {
namespace {

/// Returns the offset of so many bytes at the `end` of a workspace.
int64_t append_to(int64_t& end, int64_t bytes) { return std::exchange(end, end + round_up(bytes, 256)); }

}  // namespace

GenericDeltaWorkspace::GenericDeltaWorkspace(const GatedDeltaNet& op, const Target& target, bool backward) {
  const DeltaHeads& heads = op.heads;
  const SequenceLimits& limits = op.sequences.limits;
  const auto append = [this](int64_t floats) { return append_to(bytes, floats * shapes::kFloat); };
  workers = int64_t{target.processors} * (target.is_gpu() ? kWarpsPerSm : 1);
  // A state and a parent's. Backward: their gradients, an interval's states, and a parent's and a child's checkpoints.
  const int64_t states = backward ? 4 + (kInterval + 1) + (limits.length / kInterval + 2) : 2;
  worker_floats = round_up(states * heads.key_dim, 16);
  scratch = append(workers * worker_floats);
  qkv = append(limits.rows * heads.channels());
  gates = append(limits.rows * heads.value * 2);
  if (!backward) return;
  d_qkv = append(limits.rows * heads.channels());
  d_gates = append(limits.rows * heads.value * 2);
  d_readout = append(limits.rows * heads.value_cols());
  norm_terms = append(limits.rows * heads.value_cols());
}

ChunkedDeltaWorkspace::ChunkedDeltaWorkspace(const GatedDeltaNet& op, bool backward) {
  constexpr int64_t kPassBytes = 512 * kMiB;
  constexpr int64_t kState = int64_t{kDim} * kDim;
  const SequenceLimits& limits = op.sequences.limits;
  const int64_t slots = chunk_slots(limits.rows, limits.sequences);
  const int64_t parent_bytes = op.sequences.parents ? limits.sequences / 2 * kState * shapes::kFloat : 0;
  qkv = append_to(bytes, 2 * limits.rows * op.heads.channels());
  const auto lay_out_pass = [&](int64_t key_heads) {
    int64_t end = bytes;
    const auto append = [&](int64_t each) { return append_to(end, each * key_heads * op.heads.group()); };
    factors = append(slots * kFactorBytes);
    parents = append(parent_bytes);
    if (!backward) return end - bytes;
    gates = append(slots * kGateBytes);
    states = append(2 * slots * kState);
    d_states = append(2 * slots * kState);
    updates = append(2 * limits.rows * kDim);
    d_parents = append(parent_bytes);
    return end - bytes;
  };
  const int64_t each = lay_out_pass(1);
  // Not rounded down to whole heads, so that more rows never take less.
  const int64_t room = std::clamp(kPassBytes, each, each * op.heads.key);
  pass_key_heads = static_cast<int>(ceil_div(op.heads.key, ceil_div(op.heads.key, room / each)));
  lay_out_pass(pass_key_heads);
  bytes += room;
}

}  // namespace onefit
