#include "model/heads/language.h"

#include <algorithm>

#include "nn/projection.h"
#include "nn/token_adapters.h"
#include "ops/ops.h"

namespace onefit {
namespace {

/// For this shard's tokens.
void compute_own_logits(const Model& model, const Tensor& logits, const Tensor& hidden, const LoraRows& rows) {
  project(model.device(), model.head(), logits, hidden, {}, rows);
  if (const float cap = model.spec().logit_cap; cap > 0) model.device().run(SoftCap{logits, cap});
}

/// Shards exchange five numbers a row, and no logits.
void score_logits(const Model& model, const ScoreLogits& op, int64_t capacity) {
  Device& device = model.device();
  const int shards = model.spec().shards;
  if (shards == 1) return device.run(op);
  const Arena::Scope scope(device.arena());
  const int64_t rows = op.logits.rows;
  const Tensor room = device.arena().take(Purpose::logits, DType::i32, (shards + 1) * capacity, kWords<ShardScore>);
  const Tensor all = room.row_range(rows, shards * rows);
  ScoreLogits summary = op;
  summary.scores = room.head(rows);
  device.for_shards([&](int shard) {
    const int64_t first = model.spec().head().first_row(shard);
    device.run(SummarizeShard{summary, first});
    device.run(Collective{.kind = CollectiveKind::all_gather, .data = all, .in = summary.scores});
    device.run(ScoreShard{{op, first}, all});
  });
}

/// Completes the op with the teacher's logits for the wanted rows from `first` on, and runs it.
void score_divergence(const ForwardPass& teacher, ScoreDivergence op, int64_t first, int64_t chunk) {
  const Model& model = teacher.model();
  Device& device = model.device();
  const Arena::Scope scope(device.arena());
  const auto take = [&](DType dtype) {
    return device.arena().take(Purpose::logits, dtype, chunk, logit_cols(model)).head(op.logits.rows);
  };
  const Tensor hidden = teacher.hidden().data.row_range(first, op.logits.rows);
  const Tensor logits = take(hidden.dtype);
  compute_own_logits(model, logits, hidden, {.capacity = chunk});
  op.teacher_logits = logits.dtype == op.logits.dtype ? logits : take(op.logits.dtype);
  if (op.teacher_logits.data != logits.data) device.run(Copy{op.teacher_logits, logits});
  op.vocabulary = std::min(op.vocabulary, model.spec().vocabulary);
  device.run(op);
}

}  // namespace

int64_t logit_cols(const Model& model) { return model.spec().head().padded_rows() * model.spec().shards; }

void compute_logits(const ForwardPass& pass, const Tensor& logits, int64_t first) {
  compute_logits(pass.model(), logits, pass.hidden().data.row_range(first, logits.rows),
                 pass.wanted_rows().adapters.row_range(first, logits.rows));
}

void compute_logits(const Model& model, const Tensor& logits, const Tensor& hidden, const Tensor& adapters) {
  Device& device = model.device();
  const LoraRows rows{.adapters = adapters, .may_fuse = true};
  const int shards = model.spec().shards;
  if (shards == 1) return compute_own_logits(model, logits, hidden, rows);
  const Arena::Scope scope(device.arena());
  const Tensor own = device.arena().take(Purpose::logits, logits.dtype, logits.rows, logits.cols / shards);
  const Tensor all = device.arena().take(Purpose::logits, logits.dtype, shards * own.rows, own.cols);
  compute_own_logits(model, own, hidden, rows);
  device.run(Collective{.kind = CollectiveKind::all_gather, .data = all, .in = own});
  for (int shard = 0; shard < shards; ++shard) {
    device.run(Copy{logits.col_range(shard * own.cols, own.cols), all.row_range(shard * own.rows, own.rows)});
  }
}

void score_targets(const ForwardPass& pass, const Scoring& scoring, Distribution distribution, int64_t chunk) {
  const Model& model = pass.model();
  Device& device = model.device();
  const Module& head = model.head();
  Value& hidden = pass.hidden();
  const Arena::Scope scope(device.arena());
  const Tensor buffer = device.arena().take(Purpose::logits, hidden.data.dtype, chunk, head.spec->padded_rows(),
                                            head.lora ? model.spare_cols() : 0);
  if (scoring.weights && hidden.wants_grad) Tape::gradient_over(hidden);
  for (int64_t first = 0; first < hidden.data.rows; first += chunk) {
    const Tensor logits = buffer.head(std::min(chunk, hidden.data.rows - first));
    const auto part = [&](const Tensor& t) { return t.row_range(first, logits.rows); };
    const LoraRows rows = pass.wanted_rows().part(first, logits.rows, chunk);
    compute_own_logits(model, logits, part(hidden.data), rows);
    if (scoring.teacher != nullptr) {
      score_divergence(*scoring.teacher,
                       {part(scoring.scores),
                        logits,
                        {},
                        part(scoring.weights),
                        distribution.vocabulary,
                        distribution.temperature,
                        model.spec().logit_cap,
                        distribution.beta},
                       first, chunk);
    } else {
      score_logits(model,
                   {part(scoring.scores), logits, part(scoring.targets), part(scoring.weights), distribution.vocabulary,
                    distribution.temperature, model.spec().logit_cap, part(scoring.entropy_weights),
                    distribution.label_smoothing},
                   pass.wanted_rows().capacity);
    }
    if (!scoring.weights) continue;
    add_head_row_gradients(device, head, logits, part(hidden.data));
    project_backward(device, head, {part(hidden.grad)}, logits, part(hidden.data), rows);
  }
}

std::vector<int32_t> likeliest_tokens(const ForwardPass& pass, int64_t vocabulary, int64_t chunk) {
  const Model& model = pass.model();
  Device& device = model.device();
  const Tensor& hidden = pass.hidden().data;
  // Gathering holds a shard's logits, and twice those of all.
  if (const int shards = model.spec().shards; shards > 1) chunk = std::max<int64_t>(1, chunk / (2 * shards + 1));
  const Arena::Scope scope(device.arena());
  const Tensor tops = device.arena().take(Purpose::logits, DType::i32, hidden.rows, kWords<TopToken>);
  const Tensor buffer = device.arena().take(Purpose::logits, hidden.dtype, chunk, logit_cols(model));
  for (int64_t first = 0; first < hidden.rows; first += chunk) {
    const Tensor logits = buffer.head(std::min(chunk, hidden.rows - first));
    compute_logits(pass, logits, first);
    device.run(TopLogits{tops.row_range(first, logits.rows), logits.col_range(0, vocabulary)});
  }
  std::vector<int32_t> tokens(hidden.rows);
  std::ranges::transform(device.download<TopToken>(tops).get(), tokens.begin(), &TopToken::token);
  return tokens;
}

}  // namespace onefit
