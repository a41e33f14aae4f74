#include "train/methods/group_method.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "train/methods/grpo_metrics.h"
#include "train/options.h"

namespace onefit {
namespace {

constexpr int64_t kMostStaleness = 64;

std::vector<float> logprobs_of(const std::vector<TokenScore>& scores) {
  std::vector<float> logprobs(scores.size());
  std::ranges::transform(scores, logprobs.begin(), &TokenScore::logprob);
  return logprobs;
}

double tokens_of(std::span<const RolloutSample> samples) {
  int64_t tokens = 0;
  for (const RolloutSample& sample : samples) tokens += sample.masked ? 0 : count_targets(sample.row);
  return static_cast<double>(tokens);
}

int64_t tool_tokens(const Row& row) {
  const auto first = std::ranges::find_if(row.labels, [](int32_t label) { return label != kNoLabel; });
  return std::count(first, row.labels.end(), kNoLabel);
}

/// Returns each sample's log-ratio of policy to reference, whose scores the samples then no longer need.
std::vector<double> take_kl(std::span<RolloutSample> samples, Averages& metrics) {
  std::vector<double> kl(samples.size());
  double sum = 0;
  for (size_t i = 0; i < samples.size(); ++i) {
    const std::vector<float> reference = std::exchange(samples[i].reference, {});
    for (size_t at = 0; at < reference.size(); ++at) kl[i] += samples[i].old[at] - reference[at];
    sum += kl[i];
  }
  metrics.add("kl", sum / std::max(1.0, tokens_of(samples)));
  return kl;
}

}  // namespace

void settle_group_options(const char* method, GroupOptions& options) {
  require(!options.reward_names.empty(), method, " needs at least one reward function.");
  require(options.num_generations >= 2, "num_generations must be at least 2, not ", options.num_generations, ": ",
          method, " compares the completions of a prompt with each other.");
  check_count("num_generations_eval", options.num_generations_eval.value_or(1));
  check_count("steps_per_generation", options.steps_per_generation.value_or(1));
  check_count("num_iterations", options.num_iterations);
  check_amount("max_tool_calling_iterations", static_cast<double>(options.max_tool_calling_iterations.value_or(0)));
  require(options.max_staleness >= 0 && options.max_staleness <= kMostStaleness, "max_staleness must be from 0 to ",
          kMostStaleness, ", not ", options.max_staleness, ".");
  require(options.max_staleness == 0 || !options.given_rollouts,
          "max_staleness needs the engine's own rollouts, and rollout_func makes them in its place. Leave one out.");
  check_amount("epsilon", options.epsilon);
  check_amount("epsilon_high", options.epsilon_high.value_or(0));
  check_amount("beta", options.beta);
  options.sampling.n = options.num_generations;
  options.sampling.logprobs = 0;
}

/// Some batches of one experience, as the step takes them.
struct GroupMethod::LossTerms {
  struct Entry {
    RolloutSample* sample;
    size_t batch;
    double normaliser;
  };

  /// Batch i is the `size` samples from `starts[i]` on. A step's loss is the mean of `step_batches` such losses.
  LossTerms(const GroupMethod& method, std::span<RolloutSample> samples, const std::vector<int64_t>& starts,
            int64_t size, int64_t group, int64_t step_batches)
      : batches(starts.size()),
        step_batches(step_batches),
        batch_size(static_cast<double>(size)),
        step_share(static_cast<double>(batches) / static_cast<double>(step_batches)) {
    PolicyCounts counts{.batch_completions = batch_size,
                        .mean_batch_tokens = tokens_of(samples) * batch_size / static_cast<double>(samples.size())};
    for (size_t batch = 0; batch < batches; ++batch) {
      counts.batch_tokens = tokens_of(samples.subspan(starts[batch], size));
      for (int64_t index = starts[batch]; index < starts[batch] + size; ++index) {
        RolloutSample& sample = samples[index];
        if (sample.masked) {
          masked_loss += method.masked_loss(sample.advantage) / (batch_size * static_cast<double>(step_batches));
          continue;
        }
        counts.completion_tokens = tokens_of({&sample, 1});
        sequences.push_back({&sample.row, 0, index / group});
        entries.push_back({&sample, batch, method.normaliser(counts) * static_cast<double>(step_batches)});
      }
    }
  }

  size_t batches;
  int64_t step_batches;
  double batch_size;
  double step_share;
  double masked_loss = 0;
  EntropyTotals entropy;  // which `report` adds to
  std::vector<TrainingSequence> sequences;
  std::vector<Entry> entries;  // one for each sequence
};

GroupMethod::GroupMethod(const ModelLimits& model, const TrainOptions& train, const GroupOptions& options,
                         KlTerm kl_term, Feed<Tokens> prompts, std::vector<Tokens> eval_prompts,
                         std::vector<std::string>& notes, const EntropyOptions& entropy)
    : options_(options),
      kl_term_(kl_term),
      vocabulary_(model.vocabulary.size),
      rollouts_(model, options_, "max_completion_length", options_.max_completion_length,
                prompt_limit(model, options_.max_prompt_length, options_.max_completion_length), std::move(prompts),
                std::move(eval_prompts), notes),
      batch_size_(train.per_device_train_batch_size),
      slices_(options_.steps_per_generation.value_or(train.gradient_accumulation_steps)),
      batching_{rollouts_.prompts(), batch_size_ * slices_ / options_.num_generations,
                train.gradient_accumulation_steps, true, slices_ * options_.num_iterations},
      entropy_(entropy) {
  require(options_.max_staleness == 0 || kl_term == KlTerm::loss, "max_staleness is built for GRPO alone.");
  require(options_.max_staleness == 0 || !options_.given_rollouts, "max_staleness does not go with rollout_func.");
  const char* factor = options_.steps_per_generation ? "steps_per_generation" : "gradient_accumulation_steps";
  require(batch_size_ * slices_ % options_.num_generations == 0, "per_device_train_batch_size times ", factor, " (",
          batch_size_ * slices_, " on all devices together) must be a multiple of num_generations (",
          options_.num_generations, ").");
  require(batching_.batches() > 0, "A step takes ", batching_.batch_size, " prompts, but train_dataset has ",
          batching_.examples, ". Add prompts, or lower per_device_train_batch_size or ", factor, ".");
}

Workload GroupMethod::workload() const {
  const int64_t trained = batch_size_ * std::min(batching_.accumulation, batching_.repeats);
  Workload workload = rollouts_.workload(batch_size_ * slices_, trained, options_.num_generations);
  workload.training->steps_per_rollout =
      static_cast<double>(batch_size_ * slices_ * options_.num_iterations) / static_cast<double>(trained);
  workload.training->reference = options_.beta != 0;
  workload.training->dropout = !options_.disable_dropout;
  if (options_.max_staleness > 0) workload.generation.lookahead = kLookahead;
  return workload;
}

void GroupMethod::begin(TrainContext& /*context*/, const std::filesystem::path& checkpoint) {
  experience_.reset();
  pending_ = checkpoint.empty() ? PendingRollouts() : load_pending(checkpoint, vocabulary_, options_.max_staleness);
  entropy_.begin(checkpoint);
  if (checkpoint.empty()) return;
  experience_ = load_experience(
      checkpoint, {batch_size_ * slices_, workload().training->length, vocabulary_, has_kl_in(KlTerm::loss)});
}

void GroupMethod::save(const std::filesystem::path& checkpoint) const {
  entropy_.save(checkpoint);
  if (experience_ && outlives_its_step()) save_experience(checkpoint, *experience_);
  save_pending(checkpoint, pending_, options_.max_staleness);
}

StepResult GroupMethod::add_step(TrainContext& context, const Hooks& hooks, const Assignment& assignment,
                                 Averages& metrics) {
  StepResult result{.has_signal = false};
  EntropyTotals entropy;
  const int64_t count = std::ssize(assignment.batches);
  // A step that fails leaves both as they were, for the checkpoint that is then saved.
  std::optional<Experience> experience = experience_;
  PendingRollouts pending = pending_;
  for (int64_t done = 0; done < count;) {
    const int64_t serial = (assignment.first_batch + done) / batching_.repeats;
    if (!experience || experience->serial != serial) {
      experience.reset();
      const std::span examples = assignment.batches[done];
      const RolloutBatch asked = rollouts_.for_training({examples.begin(), examples.end()}, options_.num_generations);
      experience = {serial, assignment.step,
                    options_.max_staleness == 0
                        ? gather(context, hooks, asked, assignment, metrics)
                        : gather_ahead(context, hooks, asked, serial, assignment, pending, metrics)};
      for (const RolloutSample& sample : experience->samples) {
        result.tokens += length_of(sample.row) - tool_tokens(sample.row);
      }
    }
    std::vector<int64_t> starts;
    for (; done < count && (assignment.first_batch + done) / batching_.repeats == serial; ++done) {
      starts.push_back((assignment.first_batch + done) % slices_ * batch_size_);
    }
    LossTerms work(*this, experience->samples, starts, batch_size_, options_.num_generations, count);
    const uint64_t key = derive_key(assignment.key(Stream::dropout), serial);
    work.entropy = entropy;
    result.loss += learn(context, work, experience->step == assignment.step, key, metrics);
    entropy = work.entropy;
    for (const LossTerms::Entry& entry : work.entries) result.has_signal |= entry.sample->advantage != 0;
  }
  result.loss = entropy_.add_bonus(result.loss, entropy, metrics);
  entropy_.end_step(entropy, metrics);
  if (outlives_its_step()) experience_ = std::move(experience);
  pending_ = std::move(pending);
  return result;
}

std::vector<std::string> GroupMethod::evaluation_metrics() const {
  if (!rollouts_.can_evaluate()) return {};
  Averages blank;
  for (const char* own : {"loss", "frac_reward_zero_std"}) blank.add(own, 0);
  add_length_metrics(std::vector<Episode>(1), blank);
  add_reward_metrics(options_, Rewards(options_.reward_names.size()), {}, blank);
  if (has_kl_in(KlTerm::reward)) blank.add("kl", 0);
  add_batch_metrics({}, 1, blank);
  entropy_.add_bonus(0, {}, blank);
  return blank.names();
}

Metrics GroupMethod::evaluate(TrainContext& context, const Hooks& hooks, const Assignment& assignment,
                              std::optional<Data> data) {
  const RolloutBatch asked =
      rollouts_.for_evaluation(data, options_.num_generations_eval.value_or(options_.num_generations));
  Averages metrics;
  std::vector<RolloutSample> samples = gather(context, hooks, asked, assignment, metrics);
  LossTerms work(*this, samples, {0}, std::ssize(samples), asked.completions, 1);
  weigh_entropy(context, work);
  const double loss =
      report(work, score(context, work.sequences, Scorer::policy, rollouts_.distribution()), true, metrics);
  metrics.add("loss", entropy_.add_bonus(loss, work.entropy, metrics));
  return metrics.take();
}

/// Samples, rewards, and scores under whatever other policy the advantages or the loss will need.
std::vector<RolloutSample> GroupMethod::gather(TrainContext& context, const Hooks& hooks, RolloutBatch asked,
                                               const Assignment& assignment, Averages& metrics) const {
  asked.tool_turns = options_.max_tool_calling_iterations.value_or(std::numeric_limits<int64_t>::max());
  std::vector<Episode> episodes = rollouts_.sample(context, hooks, asked, assignment);
  const Rewards rewards = rollouts_.reward(hooks, episodes);
  const std::vector<double> sums = rollouts_.weighted_sums(rewards);
  add_length_metrics(episodes, metrics);
  add_reward_metrics(options_, rewards, sums, metrics);

  std::vector<RolloutSample> samples;
  samples.reserve(episodes.size());
  for (Episode& episode : episodes) {
    const bool masked = (options_.mask_truncated_completions && episode.truncated) || count_targets(episode.row) == 0;
    samples.push_back({.row = std::move(episode.row), .masked = masked, .sampled = std::move(episode.logprobs)});
  }
  score_rollouts(context, asked, samples, metrics);
  const std::vector<double> kl =
      has_kl_in(KlTerm::reward) ? take_kl(samples, metrics) : std::vector<double>(samples.size());
  const Advantages advantages = advantages_of(rewards, sums, kl, asked.completions);
  for (size_t i = 0; i < samples.size(); ++i) samples[i].advantage = advantages.values[i];
  if (hooks.on_advantages) hooks.on_advantages(advantages.values);
  metrics.add("frac_reward_zero_std", advantages.flat_share);
  return samples;
}

/// The same, beside every later generation batch that is done with within `max_staleness` updates from now.
std::vector<RolloutSample> GroupMethod::gather_ahead(TrainContext& context, const Hooks& hooks,
                                                     const RolloutBatch& asked, int64_t serial,
                                                     const Assignment& assignment, PendingRollouts& pending,
                                                     Averages& metrics) const {
  std::vector<Request> requests = rollouts_.requests_for(asked, assignment);
  for (int64_t first = (serial + 1) * batching_.repeats;; first += batching_.repeats) {
    LaterBatch later = assignment.look_ahead(first);
    const int64_t last_step = assignment.look_ahead(first + batching_.repeats - 1).step;
    if (later.examples.empty() || last_step > assignment.step + options_.max_staleness) break;
    const RolloutBatch batch = rollouts_.for_training(std::move(later.examples), asked.completions);
    std::ranges::move(rollouts_.requests_for(batch, {.step = later.step, .seed = assignment.seed}),
                      std::back_inserter(requests));
  }
  Lookahead lookahead(context, hooks, rollouts_.distribution(), assignment.step, std::move(requests), pending,
                      rollouts_.length());
  std::vector<RolloutSample> samples = gather(lookahead, lookahead.hooks(), asked, assignment, metrics);
  for (const int64_t updates : lookahead.staleness()) metrics.add("staleness", static_cast<double>(updates));
  pending = lookahead.take_pending();
  return samples;
}

void GroupMethod::score_rollouts(TrainContext& context, const RolloutBatch& asked, std::span<RolloutSample> samples,
                                 Averages& metrics) const {
  const LossTerms all(*this, samples, {0}, std::ssize(samples), asked.completions, 1);
  const auto fill = [&](Scorer scorer, std::vector<float> RolloutSample::*field) {
    const SequenceScores scores = score(context, all.sequences, scorer, rollouts_.distribution());
    for (size_t i = 0; i < scores.size(); ++i) all.entries[i].sample->*field = logprobs_of(scores[i]);
  };
  if (options_.beta != 0) fill(Scorer::reference, &RolloutSample::reference);
  if (options_.max_staleness > 0 && !asked.evaluating) {
    for (const LossTerms::Entry& entry : all.entries) entry.sample->stale = std::exchange(entry.sample->sampled, {});
  }
  if (has_kl_in(KlTerm::reward) || (outlives_its_step() && !asked.evaluating)) {
    fill(Scorer::policy, &RolloutSample::old);
    SamplerGap gap;
    for (const LossTerms::Entry& entry : all.entries)
      gap.add(std::exchange(entry.sample->sampled, {}), entry.sample->old);
    gap.report(metrics);
  }
}

/// A batch's quantile must be known before any gradient, so it takes a pass of its own.
void GroupMethod::weigh_entropy(TrainContext& context, LossTerms& work) const {
  if (!entropy_.is_on()) return;
  const SequenceScores scores = entropy_.selects()
                                    ? score(context, work.sequences, Scorer::policy, rollouts_.distribution())
                                    : SequenceScores(work.sequences.size());
  for (size_t batch = 0, first = 0; batch < work.batches; ++batch) {
    std::vector<RolloutSample*> samples;
    for (const LossTerms::Entry& entry : work.entries) {
      if (entry.batch == batch) samples.push_back(entry.sample);
    }
    entropy_.weigh(samples, std::span(scores).subspan(first, samples.size()), work.step_batches);
    first += samples.size();
  }
  for (size_t i = 0; i < work.entries.size(); ++i)
    work.sequences[i].entropy_weights = work.entries[i].sample->entropy_weights;
}

/// If the weights are still those that sampled (`fresh`), every ratio is one, with dropout too.
PolicyLoss GroupMethod::sample_loss(const RolloutSample& sample, const std::vector<float>& now, bool fresh) const {
  return loss_of(sample.advantage, {now, fresh ? now : sample.old, sample.reference, sample.kept, sample.stale});
}

double GroupMethod::learn(TrainContext& context, LossTerms& work, bool fresh, uint64_t dropout_key,
                          Averages& metrics) const {
  weigh_entropy(context, work);
  LossHook loss_hook = [&](int64_t index, const SequenceScores& scores) {
    std::vector<double> weights = sample_loss(*work.entries[index].sample, logprobs_of(scores[index]), fresh).weights;
    for (double& weight : weights) weight /= work.entries[index].normaliser;
    return weights;
  };
  if (fresh && options_.max_staleness == 0 && !has_kl_in(KlTerm::loss) && !entropy_.is_on()) {
    // The weight is then the same for every token, whatever its log-probability, and one pass will do.
    for (size_t i = 0; i < work.entries.size(); ++i) {
      work.sequences[i].weight =
          sample_loss(*work.entries[i].sample, {0}, true).weights[0] / work.entries[i].normaliser;
    }
    loss_hook = nullptr;
  } else {
    // With no advantage, the KL's rounding errors would choose the first loss scale.
    for (size_t i = 0; i < work.entries.size(); ++i)
      work.sequences[i].weight =
          std::max(1.0, std::abs(work.entries[i].sample->advantage)) / work.entries[i].normaliser;
  }
  SequenceScores scores;
  context.with_learner([&](Learner learner) {
    learner.step_share = work.step_share;
    scores = add_gradients(learner, work.sequences, rollouts_.distribution(), dropout_key, loss_hook);
  });
  return report(work, scores, fresh, metrics);
}

/// Returns the batches' part of the step's loss.
double GroupMethod::report(LossTerms& work, const SequenceScores& scores, bool fresh, Averages& metrics) const {
  double total = work.masked_loss;
  SamplerGap gap;
  std::vector<std::vector<Scored>> batches(work.batches);
  for (size_t i = 0; i < scores.size(); ++i) {
    const LossTerms::Entry& entry = work.entries[i];
    const std::vector<float> now = logprobs_of(scores[i]);
    batches[entry.batch].push_back({&scores[i], sample_loss(*entry.sample, now, fresh)});
    total += batches[entry.batch].back().loss.loss / entry.normaliser;
    gap.add(entry.sample->stale.empty() ? entry.sample->sampled : entry.sample->stale, now);
    work.entropy.add(*entry.sample, scores[i]);
  }
  for (const std::vector<Scored>& batch : batches) add_batch_metrics(batch, work.batch_size, metrics);
  gap.report(metrics);
  return total;
}

}  // namespace onefit
