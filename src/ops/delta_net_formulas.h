// Gated DeltaNet token by token, for any dtype and head size, written once for every back end.
#pragma once

#include "ops/delta_net_inputs.h"
#include "ops/delta_net_workspace.h"

namespace onefit {

/// The stages around the recurrence. Each has independent items, by an outer and an inner index.
enum class DeltaStage : uint8_t {
  convolve,             ///< rows x the heads of q, k and v
  open_gates,           ///< rows x value heads
  keep_tail,            ///< segments x channels
  gate_output,          ///< rows x value heads
  gate_output_back,     ///< rows x value heads
  activation_back,      ///< rows x the heads of q, k and v
  convolve_back,        ///< rows x channels
  gates_back,           ///< rows x value heads
  filter_gradient,      ///< taps x channels
  decay_gradient,       ///< 1 x value heads
  norm_gradient_terms,  ///< value heads x value size
  norm_gradient,        ///< 1 x value size
};

/// Each column of the values has its own row of the state, which no other touches. So the recurrence runs on one such
/// row at a time, spread over `Lanes`, which has static `each(count, body)`, `sum(count, term)`, `is_first()` and
/// `add(to, value)`. That last one adds to what the other columns of the key head add to.
template <class T, class Lanes>
class DeltaNetFormulas {
 public:
  /// With no `d_in` it is for the forward pass.
  DeltaNetFormulas(const GatedDeltaNetBackward& op, const GenericDeltaWorkspace& layout, std::byte* workspace)
      : inputs_(op.forward),
        heads_(op.forward.heads),
        out_(op.forward.out),
        readout_(op.forward.readout),
        d_in_(op.d_in),
        d_out_(op.d_out),
        d_filter_(op.d_weights.filter.row<float>()),
        d_a_log_(op.d_weights.a_log.row<float>()),
        d_dt_bias_(op.d_weights.dt_bias.row<float>()),
        d_norm_(op.d_weights.norm.row<float>()),
        layout_(layout),
        workspace_(workspace) {}

  /// Calls `stage(stage, outer, inner)` and `recurrence()` in the order of the pass.
  template <class Stage, class Recurrence>
  void for_stages(const Stage& stage, const Recurrence& recurrence) const {
    using enum DeltaStage;
    const int rows = inputs_.rows, all_heads = 2 * heads_.key + heads_.value;
    stage(convolve, rows, all_heads);
    stage(open_gates, rows, heads_.value);
    if (inputs_.state.exists()) stage(keep_tail, inputs_.segments.count(), heads_.channels());
    if (is_backward()) stage(gate_output_back, rows, heads_.value);
    recurrence();
    if (!is_backward()) return stage(gate_output, rows, heads_.value);
    stage(activation_back, rows, all_heads);
    stage(convolve_back, rows, heads_.channels());
    stage(gates_back, rows, heads_.value);
    if (d_filter_ != nullptr) stage(filter_gradient, heads_.taps, heads_.channels());
    if (d_a_log_ != nullptr || d_dt_bias_ != nullptr) stage(decay_gradient, 1, heads_.value);
    if (d_norm_ == nullptr) return;
    stage(norm_gradient_terms, heads_.value, heads_.value_dim);
    stage(norm_gradient, 1, heads_.value_dim);
  }

  ONEFIT_SHARED void run(DeltaStage stage, int outer, int inner) const {
    switch (stage) {
      case DeltaStage::convolve:
        return convolve(outer, head_at(inner));
      case DeltaStage::open_gates:
        return open_gates(outer, inner);
      case DeltaStage::keep_tail:
        return inputs_.template keep_tail<T>(inputs_.segments[outer], inner);
      case DeltaStage::gate_output:
        return gate_output(outer, inner);
      case DeltaStage::gate_output_back:
        return gate_output_back(outer, inner);
      case DeltaStage::activation_back:
        return activation_back(outer, head_at(inner));
      case DeltaStage::convolve_back:
        return convolve_back(outer, inner);
      case DeltaStage::gates_back:
        return gates_back(outer, inner);
      case DeltaStage::filter_gradient:
        return filter_gradient(outer, inner);
      case DeltaStage::decay_gradient:
        return decay_gradient(inner);
      case DeltaStage::norm_gradient_terms:
        return norm_gradient_terms(outer, inner);
      case DeltaStage::norm_gradient:
        return norm_gradient(inner);
    }
  }

  /// For a segment and its children. The call for a child does nothing.
  ONEFIT_SHARED void recur(int index, int value_col, int worker) const {
    if (inputs_.segments.parent_of(index) >= 0) return;
    const Column column{value_col / heads_.value_dim, value_col % heads_.value_dim};
    float* scratch = floats(layout_.scratch) + worker * layout_.worker_floats;
    is_backward() ? recur_back(inputs_.segments[index], column, scratch)
                  : recur_forward(inputs_.segments[index], column, scratch);
  }

 private:
  static constexpr int kInterval = GenericDeltaWorkspace::kInterval;

  struct Rows {
    T* data;
    int64_t stride;

    explicit Rows(const Tensor& t) : data(t.row<T>()), stride(t.stride) {}
    ONEFIT_SHARED float get(int row, int col) const { return static_cast<float>(data[row * stride + col]); }
    ONEFIT_SHARED void set(int row, int col, float value) const { data[row * stride + col] = static_cast<T>(value); }
  };

  /// Of q, k or v.
  struct Head {
    int channel, dim;
    bool is_normed;
  };

  /// Of the values.
  struct Column {
    int head, index;
  };

  ONEFIT_SHARED static float sigmoid(float x) { return 1 / (1 + expf(-x)); }
  ONEFIT_SHARED static float silu(float x) { return x * sigmoid(x); }
  ONEFIT_SHARED static float silu_slope(float x) { return sigmoid(x) * (1 + x * (1 - sigmoid(x))); }

  ONEFIT_SHARED bool is_backward() const { return d_in_.data != nullptr; }
  ONEFIT_SHARED float* floats(int64_t offset) const { return reinterpret_cast<float*>(workspace_ + offset); }

  ONEFIT_SHARED Head head_at(int index) const {
    if (index < 2 * heads_.key) return {index * heads_.key_dim, heads_.key_dim, true};
    return {heads_.v_col(index - 2 * heads_.key), heads_.value_dim, false};
  }
  ONEFIT_SHARED Head q_of(int head) const { return head_at(head / heads_.group()); }
  ONEFIT_SHARED Head k_of(int head) const { return head_at(heads_.key + head / heads_.group()); }
  ONEFIT_SHARED Head v_of(int head) const { return head_at(2 * heads_.key + head); }

  /// A head's vector in `qkv` or `d_qkv`.
  ONEFIT_SHARED float* vector(int64_t offset, int row, const Head& head) const {
    return floats(offset) + int64_t{head.channel} * inputs_.rows + int64_t{row} * head.dim;
  }

  /// A value head's `size` numbers in a buffer of [value heads, rows, size].
  ONEFIT_SHARED float* of_head(int64_t offset, int row, int head, int size) const {
    return floats(offset) + (int64_t{head} * inputs_.rows + row) * size;
  }

  ONEFIT_SHARED float tap(int channel, int index) const {
    return static_cast<float>(inputs_.filter[channel * heads_.taps + index]);
  }

  ONEFIT_SHARED float under_tap(const Segment& segment, int row, int channel, int index) const {
    const T* input = inputs_.find(segment, row - segment.begin - (heads_.taps - 1 - index), channel);
    return input != nullptr ? static_cast<float>(*input) : 0;
  }

  ONEFIT_SHARED float convolved(const Segment& segment, int row, int channel) const {
    float sum = 0;
    for (int index = 0; index < heads_.taps; ++index)
      sum += tap(channel, index) * under_tap(segment, row, channel, index);
    return sum;
  }

  ONEFIT_SHARED void convolve(int row, const Head& head) const {
    const Segment segment = inputs_.segments.of_row(row);
    float* x = vector(layout_.qkv, row, head);
    float squares = kL2Epsilon;
    for (int i = 0; i < head.dim; ++i) {
      x[i] = silu(convolved(segment, row, head.channel + i));
      squares += x[i] * x[i];
    }
    const float scale = head.is_normed ? 1 / sqrtf(squares) : 1;
    for (int i = 0; i < head.dim; ++i) x[i] *= scale;
    if (!is_backward()) return;
    for (int i = 0; i < head.dim; ++i) vector(layout_.d_qkv, row, head)[i] = 0;
  }

  /// `gates` holds the decay and beta, and `d_gates` the gradients of the decay's logarithm and of beta.
  ONEFIT_SHARED void open_gates(int row, int head) const {
    const DeltaGates gates = inputs_.gates(row, head);
    float* to = of_head(layout_.gates, row, head, 2);
    to[0] = expf(gates.log_decay), to[1] = gates.beta;
    if (!is_backward()) return;
    to = of_head(layout_.d_gates, row, head, 2);
    to[0] = to[1] = 0;
  }

  ONEFIT_SHARED void copy(float* to, const float* from) const {
    Lanes::each(heads_.key_dim, [=](int d) { to[d] = from[d]; });
  }

  ONEFIT_SHARED void clear(float* to) const {
    Lanes::each(heads_.key_dim, [=](int d) { to[d] = 0; });
  }

  ONEFIT_SHARED float dot(const float* a, const float* b) const {
    return Lanes::sum(heads_.key_dim, [=](int d) { return a[d] * b[d]; });
  }

  /// The delta rule for one token. `after` may be `before`.
  ONEFIT_SHARED void step(float* after, const float* before, int row, const Column& column) const {
    const float* k = vector(layout_.qkv, row, k_of(column.head));
    const float* gates = of_head(layout_.gates, row, column.head, 2);
    const float decay = gates[0], v = vector(layout_.qkv, row, v_of(column.head))[column.index];
    const float update = gates[1] * (v - decay * dot(before, k));
    Lanes::each(heads_.key_dim, [=](int d) { after[d] = decay * before[d] + update * k[d]; });
  }

  /// Takes `d_state` from the gradient of the state after the token, without its readout, to that of the one before.
  ONEFIT_SHARED void step_back(float* d_state, const float* after, const float* before, int row,
                               const Column& column) const {
    const Head q_head = q_of(column.head), k_head = k_of(column.head), v_head = v_of(column.head);
    const float *q = vector(layout_.qkv, row, q_head), *k = vector(layout_.qkv, row, k_head);
    float *d_q = vector(layout_.d_qkv, row, q_head), *d_k = vector(layout_.d_qkv, row, k_head);
    const float* gates = of_head(layout_.gates, row, column.head, 2);
    const float decay = gates[0], beta = gates[1];
    const float error = vector(layout_.qkv, row, v_head)[column.index] - decay * dot(before, k);
    const float d_readout = of_head(layout_.d_readout, row, column.head, heads_.value_dim)[column.index];
    Lanes::each(heads_.key_dim, [=](int d) {
      d_state[d] += d_readout * q[d];
      Lanes::add(d_q + d, d_readout * after[d]);
    });
    const float d_update = dot(d_state, k), d_v = beta * d_update;
    Lanes::each(heads_.key_dim, [=](int d) {
      Lanes::add(d_k + d, beta * error * d_state[d] - d_v * decay * before[d]);
      d_state[d] = decay * (d_state[d] - d_v * k[d]);
    });
    const float d_log_decay = dot(d_state, before);
    if (!Lanes::is_first()) return;
    vector(layout_.d_qkv, row, v_head)[column.index] = d_v;
    float* d_gates = of_head(layout_.d_gates, row, column.head, 2);
    Lanes::add(d_gates, d_log_decay);
    Lanes::add(d_gates + 1, d_update * error);
  }

  ONEFIT_SHARED void read_out(float* state, const Segment& segment, const Column& column) const {
    for (int row = segment.begin; row < segment.begin + segment.length; ++row) {
      step(state, state, row, column);
      const float value = dot(state, vector(layout_.qkv, row, q_of(column.head)));
      if (Lanes::is_first()) readout_.set(row, column.head * heads_.value_dim + column.index, value);
    }
  }

  ONEFIT_SHARED void recur_forward(const Segment& root, const Column& column, float* scratch) const {
    const DeltaStatePages& pages = inputs_.state;
    const int value_col = column.head * heads_.value_dim + column.index;
    float *state = scratch, *child_state = scratch + heads_.key_dim;
    if (pages.is_draft(root)) return;
    const bool is_read = pages.is_read(root);
    Lanes::each(heads_.key_dim, [&](int d) { state[d] = is_read ? *pages.matrix(root, false, value_col, d) : 0; });
    Segment segment = root;
    do {
      read_out(state, segment, column);
      if (pages.is_written(segment))
        Lanes::each(heads_.key_dim, [&](int d) { *pages.matrix(segment, true, value_col, d) = state[d]; });
    } while (inputs_.next_draft(segment));
    for (int child = root.index + 1; inputs_.segments.parent_of(child) == root.index; ++child) {
      copy(child_state, state);
      read_out(child_state, inputs_.segments[child], column);
    }
  }

  /// Takes `state` to the segment's end, and keeps it at the start of each interval. Returns the checkpoints' end.
  ONEFIT_SHARED float* checkpoint(float* checkpoints, float* state, const Segment& segment,
                                  const Column& column) const {
    for (int token = 0; token < segment.length; ++token) {
      if (token % kInterval == 0) copy(checkpoints, state), checkpoints += heads_.key_dim;
      step(state, state, segment.begin + token, column);
    }
    return checkpoints;
  }

  /// Takes `d_state` from the segment's end to its start. `states` has room for an interval's.
  ONEFIT_SHARED void unwind(float* d_state, float* states, const float* checkpoints, const Segment& segment,
                            const Column& column) const {
    const int dim = heads_.key_dim;
    for (int interval = static_cast<int>(ceil_div(segment.length, kInterval)) - 1; interval >= 0; --interval) {
      const int first = segment.begin + interval * kInterval, left = segment.length - interval * kInterval;
      const int count = left < kInterval ? left : kInterval;
      copy(states, checkpoints + interval * dim);
      for (int i = 0; i < count; ++i) step(states + (i + 1) * dim, states + i * dim, first + i, column);
      for (int i = count - 1; i >= 0; --i)
        step_back(d_state, states + (i + 1) * dim, states + i * dim, first + i, column);
    }
  }

  ONEFIT_SHARED void recur_back(const Segment& root, const Column& column, float* scratch) const {
    const int dim = heads_.key_dim;
    float *state = scratch, *child_state = state + dim, *d_state = child_state + dim, *d_child = d_state + dim;
    float *states = d_child + dim, *checkpoints = states + (kInterval + 1) * dim;
    clear(state), clear(d_state);
    float* child_checkpoints = checkpoint(checkpoints, state, root, column);
    for (int child = root.index + 1; inputs_.segments.parent_of(child) == root.index; ++child) {
      copy(child_state, state), clear(d_child);
      checkpoint(child_checkpoints, child_state, inputs_.segments[child], column);
      unwind(d_child, states, child_checkpoints, inputs_.segments[child], column);
      Lanes::each(dim, [=](int d) { d_state[d] += d_child[d]; });
    }
    unwind(d_state, states, checkpoints, root, column);
  }

  ONEFIT_SHARED float inverse_deviation(int row, int first) const {
    float squares = 0;
    for (int i = 0; i < heads_.value_dim; ++i) squares += readout_.get(row, first + i) * readout_.get(row, first + i);
    return 1 / sqrtf(squares / static_cast<float>(heads_.value_dim) + inputs_.norm_epsilon);
  }

  ONEFIT_SHARED float z_at(int row, int head, int i) const {
    return static_cast<float>(*inputs_.at(row, heads_.z_col(head) + i));
  }

  ONEFIT_SHARED void gate_output(int row, int head) const {
    const int first = head * heads_.value_dim;
    const float scale = inverse_deviation(row, first);
    for (int i = 0; i < heads_.value_dim; ++i) {
      const float normed = readout_.get(row, first + i) * scale * static_cast<float>(inputs_.norm[i]);
      out_.set(row, first + i, normed * silu(z_at(row, head, i)));
    }
  }

  ONEFIT_SHARED void gate_output_back(int row, int head) const {
    const int dim = heads_.value_dim, first = head * dim;
    const float scale = inverse_deviation(row, first);
    float* d_readout = of_head(layout_.d_readout, row, head, dim);
    float along = 0;
    for (int i = 0; i < dim; ++i) {
      const float unit = readout_.get(row, first + i) * scale, z = z_at(row, head, i);
      const float d_out = d_out_.get(row, first + i), gain = static_cast<float>(inputs_.norm[i]);
      d_in_.set(row, heads_.z_col(head) + i, d_out * unit * gain * silu_slope(z));
      of_head(layout_.norm_terms, row, head, dim)[i] = d_out * silu(z) * unit;
      d_readout[i] = d_out * silu(z) * gain;
      along += d_readout[i] * unit / static_cast<float>(dim);
    }
    for (int i = 0; i < dim; ++i) d_readout[i] = scale * (d_readout[i] - along * readout_.get(row, first + i) * scale);
  }

  /// Makes `d_qkv` the gradient of the convolution's output, and spends `qkv`.
  ONEFIT_SHARED void activation_back(int row, const Head& head) const {
    const Segment segment = inputs_.segments.of_row(row);
    float *x = vector(layout_.qkv, row, head), *d = vector(layout_.d_qkv, row, head);
    float along = 0;
    for (int i = 0; i < head.dim && head.is_normed; ++i) along += x[i] * d[i];
    float squares = kL2Epsilon;
    for (int i = 0; i < head.dim; ++i) {
      const float sum = convolved(segment, row, head.channel + i);
      squares += silu(sum) * silu(sum);
      d[i] = (d[i] - along * x[i]) * silu_slope(sum);
    }
    for (int i = 0; i < head.dim && head.is_normed; ++i) d[i] /= sqrtf(squares);
  }

  ONEFIT_SHARED float d_convolved(int row, int channel) const {
    const int values = channel - heads_.v_col(0);
    const Head head = values < 0 ? head_at(channel / heads_.key_dim) : v_of(values / heads_.value_dim);
    return vector(layout_.d_qkv, row, head)[channel - head.channel];
  }

  ONEFIT_SHARED void convolve_back(int row, int channel) const {
    const Segment segment = inputs_.segments.of_row(row);
    float sum = 0;
    for (int ahead = 0; ahead < heads_.taps; ++ahead) {
      const float weight = tap(channel, heads_.taps - 1 - ahead);
      const int past_end = row + ahead - (segment.begin + segment.length);
      if (past_end < 0) {
        sum += weight * d_convolved(row + ahead, channel);
        continue;
      }
      for (int index = segment.index + 1; inputs_.segments.parent_of(index) == segment.index; ++index) {
        const Segment child = inputs_.segments[index];
        if (past_end < child.length) sum += weight * d_convolved(child.begin + past_end, channel);
      }
    }
    d_in_.set(row, channel, sum);
  }

  ONEFIT_SHARED void gates_back(int row, int head) const {
    const DeltaGates gates = inputs_.gates(row, head);
    const float* d_gates = of_head(layout_.d_gates, row, head, 2);
    d_in_.set(row, heads_.a_col(head), d_gates[0] * gates.a_slope);
    d_in_.set(row, heads_.b_col(head), d_gates[1] * gates.beta * (1 - gates.beta));
  }

  ONEFIT_SHARED void filter_gradient(int index, int channel) const {
    float sum = 0;
    for (int each = 0; each < inputs_.segments.count(); ++each) {
      const Segment segment = inputs_.segments[each];
      for (int row = segment.begin; row < segment.begin + segment.length; ++row)
        sum += d_convolved(row, channel) * under_tap(segment, row, channel, index);
    }
    d_filter_[channel * heads_.taps + index] += sum;
  }

  ONEFIT_SHARED void decay_gradient(int head) const {
    float d_a_log = 0, d_dt_bias = 0;
    for (int row = 0; row < inputs_.rows; ++row) {
      const DeltaGates gates = inputs_.gates(row, head);
      const float d_log_decay = *of_head(layout_.d_gates, row, head, 2);
      d_a_log += d_log_decay * gates.log_decay;
      d_dt_bias += d_log_decay * gates.a_slope;
    }
    if (d_a_log_ != nullptr) d_a_log_[head] += d_a_log;
    if (d_dt_bias_ != nullptr) d_dt_bias_[head] += d_dt_bias;
  }

  /// Sums a head's terms into those of its first row.
  ONEFIT_SHARED void norm_gradient_terms(int head, int i) const {
    float* terms = of_head(layout_.norm_terms, 0, head, heads_.value_dim) + i;
    float sum = 0;
    for (int64_t row = 0; row < inputs_.rows; ++row) sum += terms[row * heads_.value_dim];
    *terms = sum;
  }

  ONEFIT_SHARED void norm_gradient(int i) const {
    for (int head = 0; head < heads_.value; ++head)
      d_norm_[i] += of_head(layout_.norm_terms, 0, head, heads_.value_dim)[i];
  }

  DeltaNetInputs<T> inputs_;
  DeltaHeads heads_;
  Rows out_, readout_, d_in_, d_out_;
  float *d_filter_, *d_a_log_, *d_dt_bias_, *d_norm_;
  GenericDeltaWorkspace layout_;
  std::byte* workspace_;
};

}  // namespace onefit
