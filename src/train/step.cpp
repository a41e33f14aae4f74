#include "train/step.h"

#include "train/micro_batch.h"

namespace onefit {
namespace {

/// One run of some passages through a model.
class Pass {
 public:
  Pass(const Learner& learner, const Model& model, const std::vector<Passage>& passages, Distribution distribution)
      : device_(learner.device),
        settings_(learner.settings),
        parking_(learner.parking),
        model_(model),
        passages_(passages),
        distribution_(distribution),
        scores_(passages.size()) {}

  PassageScores score() && { return run(); }

  PassageScores learn(uint64_t dropout_key, const Weigher& weigher) && {
    const std::optional<AdapterSpec>& adapter = model_.blueprint().adapter;
    learning_ = true;
    if (settings_.dropout && adapter && adapter->options.lora_dropout > 0) dropout_key_ = dropout_key;
    weigher_ = weigher;
    return run();
  }

 private:
  PassageScores run() {
    const std::vector<Group> groups = find_groups(passages_);
    for (const std::vector<Part>& parts : split_groups(groups, settings_)) {
      run(MicroBatch(passages_, parts, settings_.gather_targets, dropout_key_.value_or(0)));
    }
    return std::move(scores_);
  }

  void run(const MicroBatch& micro) {
    Arena& arena = device_.arena();
    const Arena::Scope scope(arena);
    const Tensor scores =
        arena.take(Purpose::logits, DType::i32, settings_.tokens, kWords<TokenScore>).head(std::ssize(micro.targets));
    Parcel parcel(arena.take(Purpose::activations, DType::i32, 1, MicroBatch::most_words(settings_)));
    const Batch batch = pack(parcel, micro);
    const Tensor targets = parcel.add(micro.targets);
    const Tensor weights = parcel.add(micro.weights);
    parcel.send(device_);

    Tape tape(device_, model_, batch, learning_);
    Value& hidden = forward(tape, settings_.economies, parking_);
    if (weigher_) {
      Value unrecorded{hidden.data, {}, hidden.dropout_keys};
      Tape(device_, model_, batch, false).score(unrecorded, scores, targets, {}, distribution_, settings_.head_rows);
      keep(micro, device_.download<TokenScore>(scores));
      device_.upload(weights, weigh(micro));
    }
    tape.score(hidden, scores, targets, weights, distribution_, settings_.head_rows);
    // Asked for before the way back, so that the host prepares what follows while that runs.
    Download<TokenScore> coming = weigher_ ? Download<TokenScore>() : device_.download<TokenScore>(scores);
    if (learning_) tape.backward();
    if (coming) keep(micro, std::move(coming));
  }

  Batch pack(Parcel& parcel, const MicroBatch& micro) const {
    Batch batch;
    batch.capacity = settings_.tokens;
    batch.tokens = parcel.add(micro.tokens);
    batch.positions = parcel.add(micro.positions);
    const Tensor starts = parcel.add(micro.query_starts);
    batch.sequences = {starts, settings_.share_prompts ? parcel.add(micro.key_starts) : starts, settings_.limits()};
    if (settings_.share_prompts) batch.key_sources = parcel.add(micro.key_sources);
    if (settings_.gather_targets) batch.wanted = parcel.add(micro.wanted);
    if (dropout_key_) {
      batch.dropout_keys = parcel.add(micro.dropout_keys);
      batch.wanted_dropout_keys = parcel.add(micro.wanted_dropout_keys);
    }
    return batch;
  }

  void keep(const MicroBatch& micro, Download<TokenScore> coming) {
    const std::vector<TokenScore> rows = coming.get();
    for (size_t row = 0; row < rows.size(); ++row) {
      if (micro.owners[row] != MicroBatch::kNoPassage) scores_[micro.owners[row]].push_back(rows[row]);
    }
  }

  std::vector<float> weigh(const MicroBatch& micro) const {
    std::vector<float> weights(micro.owners.size());
    int64_t passage = MicroBatch::kNoPassage;
    std::vector<double> own;
    for (size_t row = 0, target = 0; row < weights.size(); ++row) {
      if (micro.owners[row] == MicroBatch::kNoPassage) continue;
      if (micro.owners[row] != passage) {
        passage = micro.owners[row];
        own = weigher_(passage, scores_);
        target = 0;
      }
      weights[row] = static_cast<float>(own.at(target++));
    }
    return weights;
  }

  Device& device_;
  const StepSettings& settings_;
  std::byte* parking_;
  const Model& model_;
  const std::vector<Passage>& passages_;
  Distribution distribution_;
  PassageScores scores_;
  bool learning_ = false;
  std::optional<uint64_t> dropout_key_;
  Weigher weigher_;
};

}  // namespace

PassageScores add_gradients(const Learner& learner, const std::vector<Passage>& passages, Distribution distribution,
                            uint64_t dropout_key, const Weigher& weigher) {
  return Pass(learner, learner.model, passages, distribution).learn(dropout_key, weigher);
}

PassageScores score_passages(const Learner& learner, const Model& model, const std::vector<Passage>& passages,
                             Distribution distribution) {
  return Pass(learner, model, passages, distribution).score();
}

ScoreTotals& ScoreTotals::add(const ScoreTotals& other) {
  return *this = {targets + other.targets, logprob + other.logprob, entropy + other.entropy, correct + other.correct};
}

ScoreTotals& ScoreTotals::add(const std::vector<TokenScore>& scores) {
  for (const TokenScore& score : scores) add(ScoreTotals{1, score.logprob, score.entropy, score.rank == 1 ? 1.0 : 0.0});
  return *this;
}

void rehearse_micro_batch(const Learner& learner, int64_t tokens, double target_share, bool learning) {
  const StepSettings& settings = learner.settings;
  Rows rows;
  for (int64_t left = tokens; left > 1 && std::ssize(rows) < settings.sequences; left -= settings.length) {
    const int64_t length = std::min(settings.length, left);
    const auto unlabelled = static_cast<int64_t>((1 - target_share) * static_cast<double>(length - 1));
    std::fill_n(rows.emplace_back(Row{Tokens(length), Tokens(length)}).labels.begin(), unlabelled, kNoLabel);
  }
  std::vector<Passage> passages(rows.size());
  std::ranges::transform(rows, passages.begin(), [](const Row& row) { return Passage{&row, 1}; });
  const Distribution distribution{learner.model.spec().vocabulary};
  if (learning) {
    add_gradients(learner, passages, distribution, 0);
    return;
  }
  for (const Model* model : {static_cast<const Model*>(&learner.model), learner.reference}) {
    if (model != nullptr) score_passages(learner, *model, passages, distribution);
  }
}

}  // namespace onefit
