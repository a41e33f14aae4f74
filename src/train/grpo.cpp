#include <algorithm>
#include <cmath>

#include "generate/request.h"
#include "train/methods.h"
#include "train/objectives.h"

namespace onefit {
namespace {

bool is_truncated(const Completion& completion) { return completion.finish_reason == "length"; }

void add_length_metrics(const std::vector<Completion>& completions, Averages& metrics) {
  std::vector<double> all;
  std::vector<double> terminated;
  for (const Completion& completion : completions) {
    all.push_back(static_cast<double>(completion.tokens.size()));
    if (!is_truncated(completion)) terminated.push_back(all.back());
  }
  metrics.add("completions/clipped_ratio",
              1 - static_cast<double>(terminated.size()) / static_cast<double>(all.size()));
  if (terminated.empty()) terminated.push_back(0);
  for (const auto& [name, lengths] : {std::pair{"length", all}, {"terminated_length", terminated}}) {
    metrics.add(concat("completions/mean_", name), moments_of(lengths).mean);
    metrics.add(concat("completions/min_", name), std::ranges::min(lengths));
    metrics.add(concat("completions/max_", name), std::ranges::max(lengths));
  }
}

/// What the trainer's scores say of the completions that the sampler made.
void add_policy_metrics(const std::vector<const Completion*>& completions, const PassageScores& scores,
                        Averages& metrics) {
  const ScoreTotals totals(scores);
  double sum = 0;
  double largest = 0;
  for (size_t i = 0; i < scores.size(); ++i) {
    for (size_t at = 0; at < scores[i].size(); ++at) {
      const double difference = std::abs(scores[i][at].logprob - completions[i]->logprobs[at][0].logprob);
      sum += difference;
      largest = std::max(largest, difference);
    }
  }
  metrics.add("entropy", totals.entropy / totals.targets);
  metrics.add("sampling/sampling_logp_difference/mean", sum / totals.targets);
  metrics.add("sampling/sampling_logp_difference/max", largest);
  // On policy nothing is clipped; dashboards made for TRL still look for these.
  for (const char* name : {"low_mean", "high_mean", "region_mean", "low_min", "high_max"}) {
    metrics.add(concat("clip_ratio/", name), 0);
  }
}

/// The prompt and the completion, with only the completion labelled.
Row as_row(const Tokens& prompt, const Tokens& completion) {
  Row row{prompt, Tokens(prompt.size(), kNoLabel)};
  for (Tokens* tokens : {&row.input_ids, &row.labels})
    tokens->insert(tokens->end(), completion.begin(), completion.end());
  return row;
}

class Grpo final : public Method {
 public:
  Grpo(const ModelLimits& model, int64_t prompts_per_step, GrpoOptions options, std::vector<Tokens> prompts,
       std::vector<std::string>& notes)
      : options_(std::move(options)),
        prompts_(std::move(prompts)),
        batching_{std::ssize(prompts_), prompts_per_step, 1, true},
        distribution_{model.vocabulary.sampled, static_cast<float>(options_.sampling.temperature)} {
    const int64_t limit = model.max_model_len.value_or(model.max_positions);
    for (size_t i = 0; i < prompts_.size(); ++i) {
      check_prompt(concat("Prompt ", i, " of train_dataset"), prompts_[i], model.vocabulary.size, limit);
      longest_prompt_ = std::max(longest_prompt_, std::ssize(prompts_[i]));
    }
    const int64_t room = limit - longest_prompt_;
    length_ = longest_prompt_ + std::min(room, options_.max_completion_length);
    max_model_len_ = model.max_model_len.value_or(length_);
    if (room < options_.max_completion_length) {
      notes.push_back(concat("Sequences end at ", limit, " tokens, which leaves the longest prompt ", room,
                             " new ones and not max_completion_length=", options_.max_completion_length, "."));
    }
  }

  Batching batching() const override { return batching_; }

  Demand demand() const override {
    int64_t prompt_tokens = 0;
    for (const Tokens& prompt : prompts_) prompt_tokens += std::ssize(prompt);
    const int64_t rollouts = batching_.batch_size * options_.num_generations;
    const int64_t prompt = prompt_tokens / batching_.examples;
    const int64_t typical = prompt + std::min(length_ - prompt, options_.max_completion_length);
    return {.training = TrainingDemand{length_, rollouts * length_, rollouts, std::vector(rollouts, typical),
                                       1 - static_cast<double>(prompt) / static_cast<double>(typical)},
            .generation = {.least_length = max_model_len_,
                           .most_length = max_model_len_,
                           .sequences = rollouts,
                           .typical_length = length_,
                           .group = options_.num_generations,
                           .shared_prompt = longest_prompt_},
            .host_bytes = (prompt_tokens + 2 * rollouts * length_) * int64_t{sizeof(int32_t)},
            .length_floor = longest_prompt_ + 1};
  }

  StepResult add_step(Host& host, const Hooks& hooks, const Assignment& assignment, Averages& metrics) override {
    require(static_cast<bool>(hooks.reward), "GRPO needs a reward hook.");
    const std::vector<Completion> completions = sample(host, assignment);
    std::vector<Rollout> rollouts;
    rollouts.reserve(completions.size());
    for (size_t i = 0; i < completions.size(); ++i) {
      rollouts.push_back({.row = assignment.examples[i / options_.num_generations], .tokens = completions[i].tokens});
    }
    const std::vector<double> rewards = combine(hooks.reward(rollouts), rollouts.size(), metrics);
    const Advantages advantages = group_advantages(rewards, options_.num_generations, options_.scale_rewards);
    metrics.add("frac_reward_zero_std", advantages.flat_share);
    add_length_metrics(completions, metrics);

    StepResult result;
    Rows rows;
    std::vector<const Completion*> learned;
    int64_t step_tokens = 0;
    for (size_t i = 0; i < completions.size(); ++i) {
      result.tokens += length_of(rows.emplace_back(as_row(prompts_[rollouts[i].row], rollouts[i].tokens)));
      if (options_.mask_truncated_completions && is_truncated(completions[i])) continue;
      learned.push_back(&completions[i]);
      step_tokens += std::ssize(completions[i].tokens);
    }
    std::vector<Passage> passages;
    for (const Completion* completion : learned) {
      const int64_t i = completion - completions.data();
      const CompletionLoss share = dapo_on_policy(advantages.values[i], std::ssize(completion->tokens), step_tokens);
      result.loss += share.loss;
      passages.push_back({&rows[i], share.weight});
    }
    host.with_learner([&](const Learner& learner) {
      add_policy_metrics(learned, add_gradients(learner, passages, distribution_, assignment.key(Stream::dropout)),
                         metrics);
    });
    return result;
  }

  std::vector<std::string> evaluation_metrics() const override { return {}; }

  Metrics evaluate(Host& /*host*/, std::optional<Rows> /*rows*/) override {
    fail("GRPO has no evaluation. Generate with the trainer's engine, and score the results.");
  }

 private:
  /// A group of completions for each prompt, one group after another.
  std::vector<Completion> sample(Host& host, Assignment assignment) const {
    if (options_.sampling.seed) assignment.seed = *options_.sampling.seed;
    std::vector<Request> requests;
    for (const int64_t index : assignment.examples) {
      Request& request = requests.emplace_back(Request{prompts_[index], options_.sampling});
      request.params.seed = static_cast<int64_t>(derive_key(assignment.key(Stream::rollouts), index));
    }
    std::vector<Completion> completions;
    for (Result& result : host.roll_out(requests, distribution_)) {
      std::ranges::move(result.completions, std::back_inserter(completions));
    }
    return completions;
  }

  /// Checks the functions' values, and returns their weighted sums: NaN where no function had an opinion.
  std::vector<double> combine(const Rewards& rewards, size_t count, Averages& metrics) const {
    const std::vector<std::string>& names = options_.reward_names;
    require(rewards.size() == names.size(), "The reward hook gave ", rewards.size(), " lists for ", names.size(),
            " reward functions.");
    std::vector<double> sums(count, std::nan(""));
    for (size_t function = 0; function < names.size(); ++function) {
      const std::vector<double>& values = rewards[function];
      require(values.size() == count, "The reward function ", names[function], " returned ", values.size(),
              " values for ", count, " completions. It must return one for each.");
      for (size_t i = 0; i < count; ++i) {
        require(!std::isinf(static_cast<float>(values[i])), "The reward function ", names[function], " returned ",
                values[i], " for completion ", i, ". Return a finite number, or None for no opinion.");
        if (std::isnan(values[i])) continue;
        sums[i] = (std::isnan(sums[i]) ? 0 : sums[i]) + options_.reward_weights[function] * values[i];
      }
      metrics.add(concat("rewards/", names[function], "/mean"), moments_of(values).mean);
      metrics.add(concat("rewards/", names[function], "/std"), moments_of(values).deviation);
    }
    metrics.add("reward", moments_of(sums).mean);
    metrics.add("reward_std", moments_of(sums).deviation);
    return sums;
  }

  GrpoOptions options_;
  std::vector<Tokens> prompts_;
  Batching batching_;
  Distribution distribution_;  // of the sampler and the trainer alike
  int64_t longest_prompt_ = 0;
  int64_t length_ = 0;  // of the longest prompt with its completion
  int64_t max_model_len_ = 0;
};

void settle_rewards(GrpoOptions& options) {
  const size_t functions = options.reward_names.size();
  require(functions > 0, "GRPO needs at least one reward function.");
  if (options.reward_weights.empty()) options.reward_weights.assign(functions, 1);
  require(options.reward_weights.size() == functions, "reward_weights has ", options.reward_weights.size(),
          " values for ", functions, " reward functions. Give one for each.");
  for (const double weight : options.reward_weights) require(std::isfinite(weight), "reward_weights must be finite.");
  require_one_of("scale_rewards", options.scale_rewards, {"group", "batch", "none"});
}

void settle_sampling(GrpoOptions& options, int64_t vocabulary) {
  require(options.num_generations >= 2, "num_generations must be at least 2, not ", options.num_generations,
          ": GRPO compares the completions of a prompt with each other.");
  require(options.max_completion_length >= 1, "max_completion_length must be at least 1, not ",
          options.max_completion_length, ".");
  SamplingParams& sampling = options.sampling;
  sampling.n = options.num_generations;
  sampling.max_tokens = options.max_completion_length;
  sampling.logprobs = 0;
  sampling.prompt_logprobs.reset();
  check_params(sampling, vocabulary);
  require(!sampling.is_greedy(), "temperature must be above 0: greedy completions are all alike, and teach nothing.");
}

}  // namespace

std::unique_ptr<Method> make_grpo(const ModelLimits& model, const TrainOptions& train, GrpoOptions options,
                                  std::vector<Tokens> prompts, std::vector<std::string>& notes) {
  settle_rewards(options);
  settle_sampling(options, model.vocabulary.size);
  const int64_t rollouts = train.per_device_train_batch_size * train.gradient_accumulation_steps;
  require(rollouts % options.num_generations == 0, "per_device_train_batch_size times gradient_accumulation_steps (",
          rollouts, ") must be a multiple of num_generations (", options.num_generations, ").");
  const int64_t per_step = rollouts / options.num_generations;
  require(std::ssize(prompts) >= per_step, "A step takes ", per_step, " prompts, but train_dataset has ",
          prompts.size(), ". Add prompts, or lower per_device_train_batch_size or gradient_accumulation_steps.");
  return std::make_unique<Grpo>(model, per_step, std::move(options), std::move(prompts), notes);
}

}  // namespace onefit
