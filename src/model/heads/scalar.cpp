#include "model/heads/scalar.h"

#include <algorithm>

#include "base/json.h"
#include "nn/projection.h"
#include "ops/ops.h"

namespace onefit {

void use_scalar_head(const JsonFile& config, ModelSpec& spec) {
  const size_t labels = config.has("id2label") ? config.object()["id2label"].size() : config.get("num_labels", 2);
  require(labels == 1, config.origin(), " has ", labels, " labels, but a reward model must give one value.");
  spec.table.back().slices = {{"score", 1}};
  spec.tied = false;
  spec.task = Task::reward;
}

std::vector<float> compute_values(const ForwardPass& pass, int64_t capacity) {
  Device& device = pass.model().device();
  const Tensor& head = pass.model().head().weight.matrix();
  const Tensor& hidden = pass.hidden().data;
  const Arena::Scope scope(device.arena());
  const Tensor out = device.arena().take(Purpose::logits, DType::f32, capacity, head.rows).head(hidden.rows);
  device.run(MatMul{out, hidden, head});
  const std::vector<float> padded = device.download<float>(out).get();
  std::vector<float> values(out.rows);
  for (int64_t row = 0; row < out.rows; ++row) values[row] = padded[row * out.cols];
  return values;
}

void score_values(const ForwardPass& pass, const Scoring& scoring, int64_t chunk) {
  Device& device = pass.model().device();
  const Module& head = pass.model().head();
  Value& hidden = pass.hidden();
  const Arena::Scope scope(device.arena());
  const Tensor values = device.arena().take(Purpose::logits, DType::f32, chunk, head.spec->padded_rows());
  const Tensor d_values = device.arena().take(Purpose::logits, hidden.data.dtype, chunk, values.cols);
  device.run(Fill{scoring.scores});
  device.run(Fill{d_values});
  Tensor logprobs = scoring.scores.col_range(0, 1);
  logprobs.dtype = DType::f32;
  if (scoring.weights && hidden.wants_grad) Tape::gradient_over(hidden);
  for (int64_t first = 0; first < hidden.data.rows; first += chunk) {
    const int64_t rows = std::min(chunk, hidden.data.rows - first);
    const auto part = [&](const Tensor& t) { return t.row_range(first, rows); };
    device.run(MatMul{values.head(rows), part(hidden.data), head.weight.matrix()});
    device.run(Copy{part(logprobs), values.head(rows).col_range(0, 1)});
    if (!scoring.weights) continue;
    device.run(Copy{d_values.head(rows).col_range(0, 1), part(scoring.weights), -1});
    project_backward(device, head, {part(hidden.grad)}, d_values.head(rows), part(hidden.data),
                     pass.wanted_rows().part(first, rows, chunk));
  }
}

}  // namespace onefit
