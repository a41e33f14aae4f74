#include "train/step.h"

#include <atomic>
#include <cmath>
#include <memory>
#include <mutex>
#include <numeric>

#include "base/parallel.h"
#include "model/heads/scalar.h"
#include "model/state_dict.h"
#include "ops/ops.h"
#include "train/image_pass.h"
#include "train/micro_batch.h"
#include "train/routing.h"

namespace onefit {
namespace {

/// The loss scale for weights up to that size.
using ScaleFor = std::function<double(double)>;

/// One replica's run through some of the groups of a batch. It writes their scores and no others.
class Pass {
 public:
  Pass(const Replica& replica, const StepSettings& settings, Scorer scorer,
       const std::vector<TrainingSequence>& sequences, Distribution distribution, SequenceScores& scores)
      : device_(replica.device),
        settings_(settings),
        offload_(replica.offload),
        images_(replica.images),
        model_(model_of(replica, scorer)),
        teacher_(replica.teacher),
        sequences_(sequences),
        distribution_(distribution),
        scores_(scores),
        is_policy_(scorer == Scorer::policy) {}

  /// Has the policy's routing counted, and its balancing loss added to the gradient.
  Pass& count_routing(const Learner& learner) {
    routing_ = learner.routing;
    if (routing_ != nullptr)
      balancing_weight_ = routing_->coefficient() * learner.step_share / static_cast<double>(sequences_.size());
    return *this;
  }

  /// It ends early if `goes_on` says so.
  void score(std::span<const Group> groups, const std::function<bool()>& goes_on = {}) {
    const std::vector<std::vector<Part>> micro_batches = split_groups(groups, settings_);
    for (const std::vector<Part>& parts : micro_batches) {
      if (goes_on && !goes_on()) return;
      prefetch({&parts, &micro_batches.back() + 1});
      run(MicroBatch(sequences_, parts, settings_.gather_targets, dropout_key_), nullptr);
    }
  }

  /// `on_gradients` hears of the last micro-batch, after which they change no more.
  void learn(std::span<const Group> groups, uint64_t dropout_key, const LossHook& loss_hook = {},
             const ScaleFor& scale_for = {}, const std::function<void(int)>& on_gradients = {}) {
    const std::optional<AdapterSpec>& adapter = model_.config().adapter;
    learning_ = true;
    drops_ = settings_.dropout && adapter && adapter->options.lora_dropout > 0;
    dropout_key_ = dropout_key;
    loss_hook_ = loss_hook;
    scale_for_ = scale_for;
    const std::vector<std::vector<Part>> micro_batches = split_groups(groups, settings_);
    for (const std::vector<Part>& parts : micro_batches) {
      prefetch({&parts, &micro_batches.back() + 1});
      run(MicroBatch(sequences_, parts, settings_.gather_targets, dropout_key_),
          &parts == &micro_batches.back() ? on_gradients : nullptr);
    }
  }

  /// For sequences in no group, and settings that gather no targets.
  std::vector<Tokens> predict(const std::function<void()>& poll) {
    std::vector<Tokens> predictions(sequences_.size());
    const std::vector<Group> groups = find_groups(sequences_, images_);
    for (const std::vector<Part>& parts : split_groups(groups, settings_)) {
      if (poll) poll();
      prefetch({&parts, 1});
      MicroBatch micro(sequences_, parts, false, dropout_key_);
      const std::unique_ptr<ImagePass> images = take_images(micro);
      const Arena::Scope scope(device_.arena());
      StagingBuffer staging(device_);
      Batch batch = pack(staging, micro);
      if (images) images->stage(staging, batch);
      staging.send();
      if (images) images->forward(batch, false, false);
      const ForwardPass forward(model_, batch, false, settings_.recompute, offload_);
      const Tokens all = likeliest_tokens(forward, distribution_.vocabulary, settings_.head_rows);
      for (auto next = all.begin(); const Part& part : parts) {
        predictions[part.group->first].assign(next, next + part.group->rows[0]);
        next += part.group->rows[0];
      }
    }
    return predictions;
  }

 private:
  static const Model& model_of(const Replica& replica, Scorer scorer) {
    expect(scorer == Scorer::policy || replica.reference != nullptr, "the reference that the workload asked for");
    return scorer == Scorer::policy ? replica.model : *replica.reference;
  }

  /// The images of the first few.
  void prefetch(std::span<const std::vector<Part>> micro_batches) const {
    constexpr size_t kAhead = 3;
    if (images_ == nullptr) return;
    for (const std::vector<Part>& parts : micro_batches.first(std::min(kAhead, micro_batches.size()))) {
      for (const Part& part : parts) prefetch_images(*images_, *sequences_[part.group->first + part.begin].row);
    }
  }

  /// Null for a model with no tower. No image's id is left in `micro`.
  std::unique_ptr<ImagePass> take_images(MicroBatch& micro) const {
    static const ImageTable none;
    if (!model_.spec().vision) {
      require(std::ranges::none_of(micro.tokens, is_image_id),
              "The data holds the id of an image, and the model is opened for text alone.");
      return nullptr;
    }
    auto images = std::make_unique<ImagePass>(model_, settings_, images_ != nullptr ? *images_ : none, micro);
    if (images_ == nullptr) images->add_blanks();
    return images;
  }

  void run(MicroBatch micro, const std::function<void(int)>& on_gradients) {
    const std::unique_ptr<ImagePass> images = take_images(micro);
    Arena& arena = device_.arena();
    const Arena::Scope scope(arena);
    const Tensor scores =
        arena.take(Purpose::logits, DType::i32, settings_.tokens, kWords<TokenScore>).head(std::ssize(micro.targets));
    RoutedBatch routed(model_, settings_);
    StagingBuffer staging(device_);
    Batch batch = pack(staging, micro);
    Batch plain = batch;  // for the teacher
    plain.dropout_keys = plain.wanted_dropout_keys = {};
    batch.on_gradients = on_gradients;
    const Tensor targets = staging.add(micro.targets, settings_.tokens);
    const Tensor weights = staging.add(scaled(micro.weights), settings_.tokens);
    routed.stage(staging, micro, learning_ || (is_policy_ && routing_ != nullptr && routing_->counts_scoring()), batch);
    const Tensor bonuses = staging.add(scaled(micro.entropy_weights), settings_.tokens);
    if (images) images->stage(staging, batch);
    staging.send();
    routed.begin(micro, is_policy_);
    if (images) images->forward(batch, learning_, drops_);

    std::optional<ForwardPass> taught;
    if (teacher_ != nullptr)
      taught.emplace(*teacher_, plain, false, RecomputePolicy{0, 0, settings_.recompute.mlp_tile});
    Scoring scoring{.scores = scores, .targets = targets, .teacher = taught ? &*taught : nullptr};
    ForwardPass forward(model_, batch, learning_, settings_.recompute, offload_);
    if (loss_hook_) {
      run_head(forward, scoring);
      keep(micro, device_.download<TokenScore>(scores));
      device_.upload(weights, scaled(weigh(micro)));
    }
    if (learning_) scoring.weights = weights;
    if (learning_ && bonuses.rows > 0) scoring.entropy_weights = bonuses;
    run_head(forward, scoring);
    // Asked for before the backward pass, so that the host prepares what follows while that runs.
    Download<TokenScore> coming = loss_hook_ ? Download<TokenScore>() : device_.download<TokenScore>(scores);
    routed.balance(micro, balancing_weight_ > 0 ? scaled({static_cast<float>(balancing_weight_)})[0] : 0, batch);
    if (learning_) forward.backward();
    routed.report(micro, routing_);
    if (learning_ && images) images->backward();
    if (coming) keep(micro, std::move(coming));
  }

  void run_head(const ForwardPass& forward, const Scoring& scoring) const {
    if (model_.spec().task == Task::reward) return score_values(forward, scoring, settings_.head_rows);
    score_targets(forward, scoring, distribution_, settings_.head_rows);
  }

  Batch pack(StagingBuffer& staging, const MicroBatch& micro) const {
    Batch batch;
    batch.capacity = settings_.tokens;
    batch.tokens = staging.add(micro.tokens, settings_.tokens);
    batch.positions = staging.add(micro.positions, settings_.tokens);
    batch.sequences = micro.segments.stage(staging, settings_.limits(), settings_.share_prompts);
    if (settings_.gather_targets) batch.wanted = staging.add(micro.wanted, settings_.tokens);
    batch.noises = micro.noises;
    if (drops_) {
      batch.dropout_keys = staging.add(micro.dropout_keys, settings_.tokens);
      batch.wanted_dropout_keys = staging.add(micro.wanted_dropout_keys, settings_.tokens);
    }
    return batch;
  }

  void keep(const MicroBatch& micro, Download<TokenScore> coming) {
    const std::vector<TokenScore> rows = coming.get();
    for (size_t row = 0; row < rows.size(); ++row) {
      if (micro.owners[row] != MicroBatch::kNoSequence) scores_[micro.owners[row]].push_back(rows[row]);
    }
  }

  std::vector<float> weigh(const MicroBatch& micro) const {
    std::vector<float> weights(micro.owners.size());
    int64_t sequence = MicroBatch::kNoSequence;
    std::vector<double> own;
    for (size_t row = 0, target = 0; row < weights.size(); ++row) {
      if (micro.owners[row] == MicroBatch::kNoSequence) continue;
      if (micro.owners[row] != sequence) {
        sequence = micro.owners[row];
        own = loss_hook_(sequence, scores_);
        target = 0;
      }
      weights[row] = static_cast<float>(own.at(target++));
    }
    return weights;
  }

  std::vector<float> scaled(std::vector<float> weights) const {
    if (!scale_for_) return weights;
    float largest = 0;
    for (const float weight : weights) largest = std::max(largest, std::abs(weight));
    const auto scale = static_cast<float>(scale_for_(largest));
    for (float& weight : weights) weight *= scale;
    return weights;
  }

  Device& device_;
  const StepSettings& settings_;
  std::byte* offload_;
  const ImageTable* images_;  // null for made-up rows
  const Model& model_;
  const Model* teacher_;
  const std::vector<TrainingSequence>& sequences_;
  Distribution distribution_;
  SequenceScores& scores_;
  bool is_policy_;
  RoutingMeter* routing_ = nullptr;
  double balancing_weight_ = 0;  // of each sequence
  bool learning_ = false;
  bool drops_ = false;
  uint64_t dropout_key_ = 0;
  LossHook loss_hook_;
  ScaleFor scale_for_;
};

/// The largest first, each to the replica that has the fewest rows.
std::vector<std::vector<Group>> share_groups(const std::vector<TrainingSequence>& sequences, const Learner& learner) {
  const size_t replicas = learner.replicas.size();
  std::vector<Group> groups = find_groups(sequences, learner.replicas.front().images);
  if (replicas == 1) return {std::move(groups)};
  const auto rows_of = [](const Group& group) { return std::reduce(group.rows.begin(), group.rows.end()); };
  std::ranges::stable_sort(groups, std::greater(), rows_of);
  std::vector<std::vector<Group>> shares(replicas);
  std::vector<int64_t> rows(replicas);
  for (Group& group : groups) {
    const auto least = std::ranges::min_element(rows);
    *least += rows_of(group);
    shares[least - rows.begin()].push_back(std::move(group));
  }
  return shares;
}

bool are_finite(const SequenceScores& scores) {
  return std::ranges::all_of(scores, [](const std::vector<TokenScore>& sequence) {
    return std::ranges::all_of(sequence, [](const TokenScore& score) { return std::isfinite(score.logprob); });
  });
}

}  // namespace

void Learner::on_each(const std::function<void(const Replica&)>& body) const {
  in_parallel(replicas.size(), [&](size_t index) { body(replicas[index]); });
}

void Learner::prefetch(const Row& row) const {
  if (const ImageTable* images = replicas.front().images) prefetch_images(*images, row);
}

MasterWeights Learner::masters() const {
  MasterWeights all;
  for (const Replica& replica : replicas) std::ranges::move(replica.optimizer.masters(), std::back_inserter(all));
  return all;
}

double Learner::update(const TrainOptions& options, double learning_rate, int64_t step) const {
  const double scale = loss_scale != nullptr ? loss_scale->value() : 1;
  std::vector<double> norms(replicas.size());
  in_parallel(replicas.size(), [&](size_t index) {
    norms[index] = replicas[index].optimizer.update(options, learning_rate, step, scale);
  });
  return norms[0];
}

void Learner::sync_reference(double share) const {
  on_each([share](const Replica& replica) {
    const std::vector<NamedTensor> reference = base_tensors(*replica.reference);
    const std::vector<NamedTensor> policy = base_tensors(replica.model);
    for (size_t i = 0; i < policy.size(); ++i) {
      const Tensor& own = reference[i].tensor;
      if (own.data == policy[i].tensor.data) continue;  // shared, since it is not trained
      replica.device.run(Copy{.out = own, .in = own, .scale = static_cast<float>(1 - share)});
      replica.device.run(Copy{.out = own, .in = policy[i].tensor, .scale = static_cast<float>(share), .add = true});
    }
  });
}

SequenceScores add_gradients(const Learner& learner, const std::vector<TrainingSequence>& sequences,
                             Distribution distribution, uint64_t dropout_key, const LossHook& loss_hook) {
  std::mutex mutex;
  const LossHook in_turn = [&](int64_t sequence, const SequenceScores& scores) {
    const std::scoped_lock lock(mutex);
    return loss_hook(sequence, scores);
  };
  ScaleFor scale_for;
  if (learner.loss_scale != nullptr) {
    scale_for = [&](double weight) {
      const std::scoped_lock lock(mutex);
      return learner.loss_scale->scale_for(weight);
    };
    // The whole batch chooses the first scale, if its weights are known.
    double largest = 0;
    for (const TrainingSequence& sequence : sequences) largest = std::max(largest, std::abs(sequence.weight));
    scale_for(largest);
  }
  SequenceScores scores(sequences.size());
  const std::vector<std::vector<Group>> shares = share_groups(sequences, learner);
  in_parallel(shares.size(), [&](size_t index) {
    const Replica& replica = learner.replicas[index];
    Pass(replica, learner.settings, Scorer::policy, sequences, distribution, scores)
        .count_routing(learner)
        .learn(shares[index], dropout_key, loss_hook ? in_turn : nullptr, scale_for,
               [&replica](int layer) { replica.optimizer.send_gradients(layer); });
    replica.optimizer.finish_sending();
  });
  if (learner.loss_scale != nullptr && !are_finite(scores)) learner.loss_scale->note_forward_overflow();
  return scores;
}

SequenceScores score_sequences(const Learner& learner, Scorer scorer, const std::vector<TrainingSequence>& sequences,
                               Distribution distribution) {
  SequenceScores scores(sequences.size());
  const std::vector<std::vector<Group>> shares = share_groups(sequences, learner);
  std::atomic<bool> interrupted = false;
  in_parallel(shares.size(), [&](size_t index) {
    const auto goes_on = [&] {
      if (index == 0 && learner.poll) learner.poll();  // on the caller's thread, which is the one that hears signals
      return !interrupted;
    };
    try {
      Pass(learner.replicas[index], learner.settings, scorer, sequences, distribution, scores)
          .count_routing(learner)
          .score(shares[index], goes_on);
    } catch (...) {
      interrupted = true;
      throw;
    }
  });
  // There is no step to skip, and a mean of metrics would pass over the NaN.
  require(learner.loss_scale == nullptr || are_finite(scores),
          "The forward pass gave log-probabilities that are not finite. ", kOverflowAdvice);
  return scores;
}

std::vector<Tokens> predict_tokens(const Learner& learner, const Rows& rows, int64_t vocabulary) {
  std::vector<TrainingSequence> sequences(rows.size());
  std::ranges::transform(rows, sequences.begin(), [](const Row& row) { return TrainingSequence{&row}; });
  StepSettings settings = learner.settings;
  settings.gather_targets = false;
  SequenceScores unused;
  return Pass(learner.replicas.front(), settings, Scorer::policy, sequences, {vocabulary}, unused)
      .predict(learner.poll);
}

ScoreTotals& ScoreTotals::add(const ScoreTotals& other) {
  return *this = {targets + other.targets, logprob + other.logprob, entropy + other.entropy, correct + other.correct};
}

ScoreTotals& ScoreTotals::add(const std::vector<TokenScore>& scores) {
  for (const TokenScore& score : scores) add(ScoreTotals{1, score.logprob, score.entropy, score.rank == 1 ? 1.0 : 0.0});
  return *this;
}

void run_dummy_micro_batch(const Replica& replica, const StepSettings& settings, int64_t tokens, double target_share,
                           bool learning) {
  Rows rows;
  for (int64_t left = tokens; left > 1 && std::ssize(rows) < settings.sequences; left -= settings.length) {
    const int64_t length = std::min(settings.length, left);
    const auto unlabelled = static_cast<int64_t>((1 - target_share) * static_cast<double>(length - 1));
    std::fill_n(rows.emplace_back(Row{Tokens(length), Tokens(length)}).labels.begin(), unlabelled, kNoLabel);
  }
  std::vector<TrainingSequence> sequences(rows.size());
  std::ranges::transform(rows, sequences.begin(), [](const Row& row) { return TrainingSequence{&row, 1}; });
  const std::vector<Group> groups = find_groups(sequences);
  SequenceScores scores(sequences.size());
  const auto pass = [&](Scorer scorer) {
    return Pass(replica, settings, scorer, sequences, {replica.model.spec().vocabulary}, scores);
  };
  if (learning) return pass(Scorer::policy).learn(groups, 0);
  pass(Scorer::policy).score(groups);
  if (replica.reference != nullptr) pass(Scorer::reference).score(groups);
}

}  // namespace onefit
