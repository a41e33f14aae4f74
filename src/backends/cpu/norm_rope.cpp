// QK-norm with RoPE.
#include <array>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kv_cache.h"
#include "backends/cpu/vector.h"

namespace onefit::cpu {
namespace {

using HeadVector = std::array<float, kMaxHeadDim>;

/// The heads of one row, numbered as in the output.
class RowOfHeads {
 public:
  RowOfHeads(const NormRope& op, int64_t row)
      : op_(op), heads_(op.rope.heads), row_(row), position_(*op.rope.positions.row<int32_t>(row)) {
    for (int i = 0; i < op.rope.frequencies.cols; ++i) {
      const float angle = rope_angle(op.rope, row, i);
      cos_[i] = op.rope.amplitude * std::cos(angle);
      sin_[i] = op.rope.amplitude * std::sin(angle);
    }
  }

  float* input(int head) const {
    if (head < heads_.query) return op_.rope.q.row<float>(row_) + int64_t{head} * op_.query_pitch();
    const Tensor& part = is_value(head) ? op_.rope.v : op_.rope.k;
    return part.row<float>(row_) + int64_t{(head - heads_.query) % heads_.kv} * heads_.dim;
  }

  float inverse_rms(int head) const {
    if (!is_normed(head)) return 1;
    const float* x = input(head);
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int i = 0; i < heads_.dim; ++i) squares += x[i] * x[i];
    return 1 / std::sqrt(squares / static_cast<float>(heads_.dim) + op_.epsilon);
  }

  /// `out` may be the input.
  void forward(int head, float* out) const {
    const float* x = input(head);
    const float factor = inverse_rms(head);
    for (int i = 0; i < heads_.dim; ++i) out[i] = x[i] * factor;
    apply_gain(head, out);
    rotate(head, out, 1);
  }

  /// The gradient of the norm's output.
  HeadVector before_rotation(int head, const Tensor& d_out) const {
    HeadVector d;
    std::copy_n(d_out.row<float>(row_) + int64_t{head} * heads_.dim, heads_.dim, d.data());
    rotate(head, d.data(), -1);
    return d;
  }

  HeadVector input_gradient(int head, const Tensor& d_out) const {
    HeadVector d = before_rotation(head, d_out);
    if (!is_normed(head)) return d;
    apply_gain(head, d.data());
    const float* x = input(head);
    const float factor = inverse_rms(head);
    float dot = 0;
    for (int i = 0; i < heads_.dim; ++i) dot += d[i] * x[i];
    const float slope = dot * factor * factor / static_cast<float>(heads_.dim);
    for (int i = 0; i < heads_.dim; ++i) d[i] = factor * (d[i] - x[i] * slope);
    return d;
  }

 private:
  bool is_value(int head) const { return head >= heads_.query + heads_.kv; }
  bool is_normed(int head) const { return is_value(head) ? op_.norms_values : weight(head) != nullptr; }

  const float* weight(int head) const {
    return is_value(head) ? nullptr : (head < heads_.query ? op_.query_weight : op_.key_weight).row<float>();
  }

  void apply_gain(int head, float* x) const {
    const float* gain = weight(head);
    for (int i = 0; gain != nullptr && i < heads_.dim; ++i) x[i] *= gain[i] + op_.gain_offset;
  }

  /// With the queries' temperature.
  void rotate(int head, float* x, float direction) const {
    const int64_t pairs = is_value(head) ? 0 : op_.rope.frequencies.cols;
    for (int64_t i = 0; i < pairs; ++i) {
      const float first = x[i];
      x[i] = first * cos_[i] - x[pairs + i] * direction * sin_[i];
      x[pairs + i] = x[pairs + i] * cos_[i] + first * direction * sin_[i];
    }
    const float factor = head < heads_.query ? op_.temperature.factor(position_) : 1;
    for (int i = 0; factor != 1 && i < heads_.dim; ++i) x[i] *= factor;
  }

  const NormRope& op_;
  const Heads& heads_;
  int64_t row_;
  int32_t position_;
  std::array<float, kMaxHeadDim / 2> cos_{}, sin_{};
};

/// On one thread, for a fixed order of summation.
void add_weight_gradients(const NormRopeBackward& op) {
  const Heads& heads = op.forward.rope.heads;
  for (int64_t index = 0; index < op.d_out.rows; ++index) {
    const RowOfHeads row(op.forward, index);
    for (int head = 0; head < heads.query + heads.kv; ++head) {
      float* d_weight = (head < heads.query ? op.d_query_weight : op.d_key_weight).row<float>();
      if (d_weight == nullptr) continue;
      const HeadVector d = row.before_rotation(head, op.d_out);
      const float* x = row.input(head);
      const float factor = row.inverse_rms(head);
      for (int i = 0; i < heads.dim; ++i) d_weight[i] += d[i] * x[i] * factor;
    }
  }
}

}  // namespace

void run(const Context& context, const NormRope& op) {
  const Rope& rope = op.rope;
  const Heads& heads = rope.heads;
  context.for_rows(rope.out, [&](int64_t index) {
    const RowOfHeads row(op, index);
    const int32_t slot = rope.cache ? *rope.slots.row<int32_t>(index) : -1;
    float* out = rope.out.row<float>(index);
    for (int head = 0; head < heads.query + 2 * heads.kv; ++head, out += heads.dim) {
      row.forward(head, out);
      if (slot >= 0 && head >= heads.query) write_cached(rope.cache, heads, slot, head - heads.query, out);
    }
  });
}

void run(const Context& context, const NormRopeBackward& op) {
  if (op.d_query_weight || op.d_key_weight) add_weight_gradients(op);
  const Rope& rope = op.forward.rope;
  const Heads& heads = rope.heads;
  const bool has_one_source = rope.v.data == rope.k.data;
  context.for_rows(op.d_out, [&](int64_t index) {
    const RowOfHeads row(op.forward, index);
    for (int head = 0; head < heads.query + (has_one_source ? 1 : 2) * heads.kv; ++head) {
      HeadVector d = row.input_gradient(head, op.d_out);
      if (has_one_source && head >= heads.query) {
        const HeadVector as_value = row.input_gradient(head + heads.kv, op.d_out);
        for (int i = 0; i < heads.dim; ++i) d[i] += as_value[i];
      }
      std::copy_n(d.data(), heads.dim, row.input(head));
    }
  });
}

}  // namespace onefit::cpu
