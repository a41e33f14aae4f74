// The short convolution for one pack of neighbouring channels, written once for every back end.
#pragma once

#include "ops/short_conv.h"

namespace onefit {

/// `Packs` has the element `Type`, `kSize`, the indexable `Floats`, and static `read` and `write`.
template <class Packs>
class ShortConvFormulas {
 public:
  using T = typename Packs::Type;
  using Floats = typename Packs::Floats;
  static constexpr int N = Packs::kSize;

  explicit ShortConvFormulas(const ShortConv& op, const Tensor& d_out = {}, const Tensor& d_in = {})
      : out_(op.out),
        in_(op.in),
        weight_(op.weight),
        bias_(op.bias),
        pool_(op.state.pool),
        d_out_(d_out),
        d_in_(d_in),
        reads_(op.state.read),
        writes_(op.state.write),
        positions_(op.positions.row<int32_t>()),
        starts_(op.starts.row<int32_t>()),
        parents_(op.parents.row<int32_t>()),
        state_offset_(op.state.offset),
        page_elements_(op.state.pool.cols),
        channels_(op.weight.rows),
        taps_(static_cast<int>(op.weight.cols)),
        segments_(op.starts ? op.starts.rows - 1 : op.in.rows) {}

  /// The call for a segment's first row also does the other rows that read its state, and then updates that. So all
  /// calls may run at once.
  ONEFIT_SHARED void forward(int64_t row, int64_t col) const {
    const Segment segment = segment_of(row);
    const bool has_state = pool_.data != nullptr;
    if (has_state && starts_ == nullptr) return decode(row, col);
    if (!has_state || row - segment.begin >= taps_ - 1) return write_output(segment, row, col);
    if (row != segment.begin) return;
    for (; row < segment.end && row - segment.begin < taps_ - 1; ++row) write_output(segment, row, col);
    keep_state(segment, segment.end - 1, segment.index, col);
  }

  ONEFIT_SHARED void input_gradient(int64_t row, int64_t col) const {
    const Segment segment = segment_of(row);
    Floats d_product{};
    for (int back = 0; back < taps_; ++back) {
      if (row + back < segment.end) {
        add_tap(d_product, back, col, d_convolved(row + back, col));
        continue;
      }
      for (int64_t child = segment.index + 1; is_child(child, segment); ++child) {
        const int64_t later = starts_[child] + row + back - segment.end;
        if (later < starts_[child + 1]) add_tap(d_product, back, col, d_convolved(later, col));
      }
    }
    Packs::write(d_in_.at(row, col), times(d_product, Packs::read(in_.at(row, 2 * channels_ + col))));
    Packs::write(d_in_.at(row, channels_ + col), times(Packs::read(d_out_.at(row, col)), convolved(segment, row, col)));
    Packs::write(d_in_.at(row, 2 * channels_ + col), times(d_product, Packs::read(in_.at(row, col))));
  }

  /// The part of one tap's gradient that comes from the rows from `begin` to `end`. Tap `taps` is the bias.
  ONEFIT_SHARED Floats weight_gradient(int tap, int64_t begin, int64_t end, int64_t col) const {
    Floats sum{};
    Segment segment = segment_of(begin);
    for (int64_t row = begin; row < end; ++row) {
      if (row >= segment.end) segment = segment_of(row);
      Floats term = d_convolved(row, col);
      if (tap < taps_) term = times(term, earlier(segment, row, taps_ - 1 - tap, col));
      for (int i = 0; i < N; ++i) sum[i] += term[i];
    }
    return sum;
  }

 private:
  template <class Element>
  struct Rows {
    Element* data;
    int64_t stride;

    explicit Rows(const Tensor& t) : data(t.row<Element>()), stride(t.stride) {}
    ONEFIT_SHARED Element* at(int64_t row, int64_t col) const { return data + row * stride + col; }
  };

  struct Segment {
    int64_t index, begin, end;
  };

  ONEFIT_SHARED static Floats times(Floats a, const Floats& b) {
    for (int i = 0; i < N; ++i) a[i] *= b[i];
    return a;
  }

  ONEFIT_SHARED Segment segment_of(int64_t row) const {
    if (starts_ == nullptr) return {row, row, row + 1};
    int64_t low = 0;
    for (int64_t high = segments_; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (starts_[middle] <= row ? low : high) = middle;
    }
    return {low, starts_[low], starts_[low + 1]};
  }

  ONEFIT_SHARED bool is_child(int64_t index, const Segment& parent) const {
    return parents_ != nullptr && index < segments_ && parents_[index] == parent.index;
  }

  ONEFIT_SHARED T* state(const Rows<int32_t>& table, int64_t index, int64_t slot, int64_t col) const {
    const int64_t element = state_offset_ + slot * channels_ + col;
    return pool_.at(*table.at(index, element / page_elements_), element % page_elements_);
  }

  /// B * x, rounded as the state would hold it, so that where a chunk ends changes nothing.
  ONEFIT_SHARED Floats product(int64_t row, int64_t col) const {
    Floats values = times(Packs::read(in_.at(row, col)), Packs::read(in_.at(row, 2 * channels_ + col)));
    for (int i = 0; i < N; ++i) values[i] = static_cast<float>(static_cast<T>(values[i]));
    return values;
  }

  /// That of the token `back` positions before the row's.
  ONEFIT_SHARED Floats earlier(const Segment& segment, int64_t row, int back, int64_t col) const {
    if (back > positions_[row]) return {};
    const int64_t before = segment.begin - (row - back);
    if (before <= 0) return product(row - back, col);
    if (pool_.data != nullptr) return Packs::read(state(reads_, segment.index, taps_ - 1 - before, col));
    return product(starts_[parents_[segment.index] + 1] - before, col);
  }

  ONEFIT_SHARED void add_tap(Floats& sum, int back, int64_t col, const Floats& values) const {
    for (int i = 0; i < N; ++i) sum[i] += static_cast<float>(*weight_.at(col + i, taps_ - 1 - back)) * values[i];
  }

  ONEFIT_SHARED Floats convolved(const Segment& segment, int64_t row, int64_t col) const {
    Floats sum = bias_.data != nullptr ? Packs::read(bias_.at(0, col)) : Floats{};
    for (int back = 0; back < taps_; ++back) add_tap(sum, back, col, earlier(segment, row, back, col));
    return sum;
  }

  ONEFIT_SHARED Floats gate(int64_t row, int64_t col) const { return Packs::read(in_.at(row, channels_ + col)); }

  ONEFIT_SHARED Floats d_convolved(int64_t row, int64_t col) const {
    return times(Packs::read(d_out_.at(row, col)), gate(row, col));
  }

  ONEFIT_SHARED void write_output(const Segment& segment, int64_t row, int64_t col) const {
    Packs::write(out_.at(row, col), times(gate(row, col), convolved(segment, row, col)));
  }

  /// Writes the state after `row` to the pages of segment `index`.
  ONEFIT_SHARED void keep_state(const Segment& segment, int64_t row, int64_t index, int64_t col) const {
    if (*writes_.at(index, 0) < 0) return;
    // Oldest first, so that a shift in place reads each slot before it writes it.
    for (int slot = 0; slot < taps_ - 1; ++slot)
      Packs::write(state(writes_, index, slot, col), earlier(segment, row, taps_ - 2 - slot, col));
  }

  /// See `PagedState`.
  ONEFIT_SHARED bool is_draft(int64_t row) const { return positions_[row] > 0 && *reads_.at(row, 0) < 0; }

  /// A row and its drafts. They go last to first, since the first may overwrite the state that all of them read.
  ONEFIT_SHARED void decode(int64_t first, int64_t col) const {
    if (is_draft(first)) return;
    Segment segment{first, first, first + 1};
    while (segment.end < segments_ && is_draft(segment.end)) ++segment.end;
    for (int64_t row = segment.end - 1; row >= first; --row) {
      write_output(segment, row, col);
      keep_state(segment, row, row, col);
    }
  }

  Rows<T> out_, in_, weight_, bias_, pool_, d_out_, d_in_;
  Rows<int32_t> reads_, writes_;
  const int32_t *positions_, *starts_, *parents_;
  int64_t state_offset_, page_elements_, channels_;
  int taps_;
  int64_t segments_;
};

}  // namespace onefit
