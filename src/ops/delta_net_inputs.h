// What every kernel of Gated DeltaNet reads: segments, the paged state, the convolution's inputs and the gates.
#pragma once

#include <cmath>

#include "ops/delta_net.h"

namespace onefit {

/// Added to the sum of squares of a query or a key.
constexpr float kL2Epsilon = 1e-6F;

/// A run of rows.
struct Segment {
  int index, begin, length;
};

/// `Sequences` for device code.
class SegmentTable {
 public:
  explicit SegmentTable(const GatedDeltaNet& op)
      : starts_(op.sequences.starts.row<int32_t>()),
        parents_(op.sequences.parents.row<int32_t>()),
        count_(static_cast<int>(op.segments())) {}

  ONEFIT_SHARED int count() const { return count_; }

  ONEFIT_SHARED Segment operator[](int index) const {
    if (starts_ == nullptr) return {index, index, 1};
    return {index, starts_[index], starts_[index + 1] - starts_[index]};
  }

  /// -1 if it has none, and for an index past the last.
  ONEFIT_SHARED int parent_of(int index) const { return parents_ != nullptr && index < count_ ? parents_[index] : -1; }

  /// The last segment whose `key`, which must not fall, is at most `value`.
  template <class Key>
  ONEFIT_SHARED Segment search(int value, const Key& key) const {
    int low = 0;
    for (int high = count_; high - low > 1;) {
      const int middle = (low + high) / 2;
      (key((*this)[middle]) <= value ? low : high) = middle;
    }
    return (*this)[low];
  }

  ONEFIT_SHARED Segment of_row(int row) const {
    return search(row, [](const Segment& segment) { return segment.begin; });
  }

 private:
  const int32_t *starts_, *parents_;
  int count_;
};

/// Each segment's state in the page pool. See `DeltaHeads::state_floats`.
class DeltaStatePages {
 public:
  explicit DeltaStatePages(const GatedDeltaNet& op)
      : pool_(op.state.pool.data),
        read_(op.state.read.row<int32_t>()),
        write_(op.state.write.row<int32_t>()),
        positions_(op.positions.row<int32_t>()),
        pages_(op.state.read.cols),
        page_bytes_(op.state.pool.cols * size_of(op.in.dtype)),
        matrices_(op.state.offset * size_of(op.in.dtype)),
        tail_(matrices_ + round_up(op.heads.state_floats() * int64_t{sizeof(float)}, kDeltaStateAlignment)),
        heads_(op.heads) {}

  ONEFIT_SHARED bool exists() const { return pool_ != nullptr; }
  ONEFIT_SHARED int first_position(const Segment& segment) const { return positions_[segment.begin]; }
  ONEFIT_SHARED bool is_read(const Segment& segment) const { return exists() && first_position(segment) > 0; }
  /// See `PagedState`.
  ONEFIT_SHARED bool is_draft(const Segment& segment) const {
    return is_read(segment) && read_[segment.index * pages_] < 0;
  }
  ONEFIT_SHARED bool is_written(const Segment& segment) const {
    return exists() && write_[segment.index * pages_] >= 0;
  }

  /// Element `d` of the state's row for one column of the values.
  ONEFIT_SHARED float* matrix(const Segment& segment, bool written, int value_col, int d) const {
    return at<float>(segment, written, matrices_, value_col * heads_.key_dim + d);
  }

  template <class T>
  ONEFIT_SHARED T* tail(const Segment& segment, bool written, int position, int channel) const {
    return at<T>(segment, written, tail_, position % heads_.taps * heads_.channels() + channel);
  }

 private:
  template <class T>
  ONEFIT_SHARED T* at(const Segment& segment, bool written, uint32_t part, uint32_t element) const {
    const uint32_t byte = part + element * uint32_t{sizeof(T)};
    const int64_t page = (written ? write_ : read_)[segment.index * pages_ + byte / page_bytes_];
    return reinterpret_cast<T*>(pool_ + page * page_bytes_ + byte % page_bytes_);
  }

  std::byte* pool_;
  const int32_t *read_, *write_, *positions_;
  int64_t pages_;
  uint32_t page_bytes_, matrices_, tail_;
  DeltaHeads heads_;
};

/// A value head's parameters.
struct DeltaDecay {
  float a_log, dt_bias;
};

struct DeltaGates {
  float log_decay;  ///< g
  float a_slope;    ///< dg / da
  float beta;
};

template <class T>
struct DeltaNetInputs {
  explicit DeltaNetInputs(const GatedDeltaNet& op)
      : heads(op.heads),
        segments(op),
        state(op),
        in(op.in.row<T>()),
        filter(op.weights.filter.row<T>()),
        norm(op.weights.norm.row<T>()),
        a_log(op.weights.a_log.row<float>()),
        dt_bias(op.weights.dt_bias.row<float>()),
        stride(op.in.stride),
        rows(static_cast<int>(op.in.rows)),
        norm_epsilon(op.epsilon * static_cast<float>(op.heads.key_dim)) {}

  ONEFIT_SHARED const T* at(int row, int col) const { return in + row * stride + col; }

  /// Moves on to the next segment, if that is a draft.
  ONEFIT_SHARED bool next_draft(Segment& segment) const {
    if (segment.index + 1 == segments.count()) return false;
    segment = segments[segment.index + 1];
    return state.is_draft(segment);
  }

  /// The convolution's input for a segment's token, or for a negative one, which precedes it. Null stands for zero.
  ONEFIT_SHARED const T* find(const Segment& segment, int token, int channel) const {
    if (token >= 0) return at(segment.begin + token, channel);
    if (state.exists()) {
      Segment first = segment;
      for (; state.is_draft(first); --first.index, --first.begin) {
        if (++token == 0) return at(first.begin - 1, channel);
      }
      const int position = state.first_position(first) + token;
      return position >= 0 ? state.tail<T>(first, false, position, channel) : nullptr;
    }
    const int index = segments.parent_of(segment.index);
    if (index < 0) return nullptr;
    const Segment parent = segments[index];
    return parent.length + token >= 0 ? at(parent.begin + parent.length + token, channel) : nullptr;
  }

  /// Writes the inputs that the next token's convolution reads, for the channels of one `Pack`.
  template <class Pack>
  ONEFIT_SHARED void keep_tail(const Segment& segment, int channel) const {
    if (!state.is_written(segment)) return;
    for (int token = segment.length - heads.taps + 1; token < segment.length; ++token) {
      const T* from = find(segment, token, channel);
      if (from == nullptr) continue;
      T* to = state.tail<T>(segment, true, state.first_position(segment) + token, channel);
      if (to != from) *reinterpret_cast<Pack*>(to) = *reinterpret_cast<const Pack*>(from);
    }
  }

  ONEFIT_SHARED DeltaDecay decay(int head) const { return {a_log[head], dt_bias[head]}; }
  ONEFIT_SHARED DeltaGates gates(int row, int head) const { return gates(row, head, decay(head)); }

  ONEFIT_SHARED DeltaGates gates(int row, int head, const DeltaDecay& decay) const {
    const float a = static_cast<float>(*at(row, heads.a_col(head))) + decay.dt_bias;
    const float rate = -expf(decay.a_log);
    return {rate * (a > 20 ? a : log1pf(expf(a))), rate / (1 + expf(-a)),
            1 / (1 + expf(-static_cast<float>(*at(row, heads.b_col(head)))))};
  }

  DeltaHeads heads;
  SegmentTable segments;
  DeltaStatePages state;
  const T *in, *filter, *norm;
  const float *a_log, *dt_bias;
  int64_t stride;
  int rows;
  /// For a readout with q of length 1. The norm undoes the scale of q, which so need only enter here.
  float norm_epsilon;
};

}  // namespace onefit
