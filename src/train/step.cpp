#include "train/step.h"

#include <algorithm>

#include "model/forward.h"

namespace onefit {
namespace {

/// A micro-batch as the arrays that the device reads.
struct MicroBatch {
  static constexpr int64_t kArrays = 8;
  static constexpr int64_t kNoPassage = -1;

  // One a token.
  std::vector<int32_t> tokens, positions;
  std::vector<uint32_t> dropout_keys;
  std::vector<int32_t> starts{0};
  // One for each row that reaches the head.
  std::vector<int32_t> wanted, targets;
  std::vector<uint32_t> wanted_dropout_keys;
  std::vector<float> weights;
  std::vector<int64_t> owners;  // stays on the host

  void add(const Passage& passage, int64_t index, uint64_t key, bool gather_targets) {
    const Row& row = *passage.row;
    const uint64_t row_key = derive_key(key, index);
    for (int32_t position = 0; position < length_of(row); ++position) {
      const int32_t label = position + 1 < length_of(row) ? label_at(row, position + 1) : kNoLabel;
      const bool counts = label != kNoLabel;
      dropout_keys.push_back(random_bits(row_key, position));
      if (counts || !gather_targets) {
        wanted.push_back(static_cast<int32_t>(tokens.size()));
        targets.push_back(counts ? label : 0);
        wanted_dropout_keys.push_back(dropout_keys.back());
        weights.push_back(counts ? static_cast<float>(passage.weight) : 0);
        owners.push_back(counts ? index : kNoPassage);
      }
      tokens.push_back(row.input_ids[position]);
      positions.push_back(position);
    }
    starts.push_back(static_cast<int32_t>(tokens.size()));
  }
};

/// Queues the micro-batch, and returns a score for each row that reaches the head.
Download<TokenScore> launch(const Learner& learner, const MicroBatch& micro, Distribution distribution, bool learning) {
  const StepSettings& settings = learner.settings;
  const std::optional<AdapterSpec>& adapter = learner.model.blueprint().adapter;
  Arena& arena = learner.device.arena();
  const Arena::Scope scope(arena);
  const Tensor scores = arena.take(Purpose::logits, DType::i32, settings.tokens, kWords<TokenScore>);
  Parcel parcel(arena.take(Purpose::activations, DType::i32, MicroBatch::kArrays, settings.tokens + Parcel::kSlack));

  Batch batch;
  batch.capacity = settings.tokens;
  batch.tokens = parcel.add(micro.tokens);
  batch.positions = parcel.add(micro.positions);
  const Tensor starts = parcel.add(micro.starts);
  batch.sequences = {starts, starts, {settings.sequences, settings.tokens, settings.tokens, settings.length}};
  if (settings.gather_targets) batch.wanted = parcel.add(micro.wanted);
  if (learning && adapter && adapter->options.lora_dropout > 0) {
    batch.dropout_keys = parcel.add(micro.dropout_keys);
    batch.wanted_dropout_keys = parcel.add(micro.wanted_dropout_keys);
  }
  const Tensor targets = parcel.add(micro.targets);
  const Tensor weights = parcel.add(micro.weights);
  parcel.send(learner.device);

  Tape tape(learner.device, learner.model, batch, learning);
  tape.score(forward(tape, settings.recomputed_layers), scores, targets, weights, distribution, settings.head_rows);
  // Asked for before the way back, so that the host prepares what follows while that runs.
  Download<TokenScore> download = learner.device.download<TokenScore>(scores.head(targets.rows));
  if (learning) tape.backward();
  return download;
}

PassageScores run(const Learner& learner, const std::vector<Passage>& passages, Distribution distribution,
                  std::optional<uint64_t> learning_key) {
  const StepSettings& settings = learner.settings;
  std::vector<int64_t> lengths(passages.size());
  std::ranges::transform(passages, lengths.begin(), [](const Passage& passage) { return length_of(*passage.row); });

  PassageScores scores(passages.size());
  for (const Bin& bin : fill_bins(lengths, settings.tokens, settings.sequences)) {
    MicroBatch micro;
    for (const int64_t index : bin)
      micro.add(passages[index], index, learning_key.value_or(0), settings.gather_targets);
    const std::vector<TokenScore> rows = launch(learner, micro, distribution, learning_key.has_value()).get();
    for (size_t row = 0; row < rows.size(); ++row) {
      if (micro.owners[row] != MicroBatch::kNoPassage) scores[micro.owners[row]].push_back(rows[row]);
    }
  }
  return scores;
}

}  // namespace

PassageScores add_gradients(const Learner& learner, const std::vector<Passage>& passages, Distribution distribution,
                            uint64_t key) {
  return run(learner, passages, distribution, key);
}

PassageScores score_passages(const Learner& learner, const std::vector<Passage>& passages, Distribution distribution) {
  return run(learner, passages, distribution, std::nullopt);
}

ScoreTotals::ScoreTotals(const PassageScores& scores) {
  for (const std::vector<TokenScore>& passage : scores) {
    for (const TokenScore& score : passage) {
      targets += 1;
      logprob += score.logprob;
      entropy += score.entropy;
      correct += score.rank == 1 ? 1 : 0;
    }
  }
}

void rehearse_micro_batch(const Learner& learner, int64_t tokens, double target_share, bool learning) {
  const StepSettings& settings = learner.settings;
  MicroBatch micro;
  for (int64_t index = 0; index < settings.sequences && index * settings.length < tokens; ++index) {
    const int64_t length = std::min(settings.length, tokens - index * settings.length);
    Row row{Tokens(length), Tokens(length)};
    const auto unlabelled = static_cast<int64_t>((1 - target_share) * static_cast<double>(length - 1));
    std::fill_n(row.labels.begin(), unlabelled, kNoLabel);
    micro.add({&row, 1}, index, 0, settings.gather_targets);
  }
  launch(learner, micro, {learner.model.spec().vocabulary}, learning).get();
}

}  // namespace onefit
