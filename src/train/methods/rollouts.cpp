#include "train/methods/rollouts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "generate/request.h"

namespace onefit {
namespace {

void settle_weights(OnlineOptions& options) {
  const size_t functions = options.reward_names.size();
  if (options.reward_weights.empty()) options.reward_weights.assign(functions, 1);
  require(options.reward_weights.size() == functions, "reward_weights has ", options.reward_weights.size(),
          " values for ", functions, " reward functions. Give one for each.");
  for (const double weight : options.reward_weights) require(std::isfinite(weight), "reward_weights must be finite.");
}

void add_turn(Episode& episode, const Tokens& tokens, bool is_own) {
  Rollout& rollout = episode.rollout;
  if (!rollout.tokens.empty()) rollout.turn_starts.push_back(std::ssize(rollout.tokens));
  rollout.tokens.insert(rollout.tokens.end(), tokens.begin(), tokens.end());
  append(episode.row, tokens, is_own);
}

void add_completion(Episode& episode, const Completion& completion) {
  add_turn(episode, completion.tokens, true);
  for (const LogProbs& position : completion.logprobs) episode.logprobs.push_back(position[0].logprob);
  std::ranges::copy(completion.routed_experts, std::back_inserter(episode.row.routed_experts));
  episode.truncated = completion.finish_reason == "length";
}

}  // namespace

std::vector<Rollout> rollouts_of(const std::vector<Episode>& episodes) {
  std::vector<Rollout> rollouts(episodes.size());
  std::ranges::transform(episodes, rollouts.begin(), &Episode::rollout);
  return rollouts;
}

PromptLimit prompt_limit(const ModelLimits& model, std::optional<int64_t> max_prompt_length,
                         int64_t max_completion_length) {
  require(max_prompt_length.value_or(1) >= 1, "max_prompt_length must be at least 1, not ",
          max_prompt_length.value_or(1), ".");
  if (max_prompt_length) return {*max_prompt_length, "max_prompt_length"};
  const int64_t length = model.max_model_len.value_or(model.max_positions);
  const int64_t offered = std::max(length - max_completion_length, length / 2);
  return {length - 1, concat("the most that leaves room for a new one within max_model_len=", length),
          concat("Set max_prompt_length=", offered, " to keep the end of such prompts.")};
}

Rollouts::Rollouts(const ModelLimits& model, OnlineOptions options, const char* limit_name, int64_t max_new_tokens,
                   const PromptLimit& prompt_limit, Feed<Tokens> prompts, std::vector<Tokens> eval_prompts,
                   std::vector<std::string>& notes)
    : options_(std::move(options)),
      vocabulary_(model.vocabulary.size),
      sampled_vocabulary_(model.vocabulary.sampled),
      end_tokens_(model.vocabulary.end_tokens),
      max_new_tokens_(max_new_tokens),
      prompt_limit_(prompt_limit),
      eval_prompts_(std::move(eval_prompts)),
      max_model_len_(model.max_model_len.value_or(model.max_positions)),
      expert_choices_(model.expert_choices) {
  require(max_new_tokens >= 1, limit_name, " must be at least 1, not ", max_new_tokens, ".");
  settle_weights(options_);
  options_.sampling.max_tokens = max_new_tokens;
  options_.sampling.prompt_logprobs.reset();
  options_.sampling.routed_experts = true;  // for the update to replay
  check_params(options_.sampling, vocabulary_);
  require(!options_.sampling.is_greedy(),
          "temperature must be above 0: greedy completions are all alike, and teach nothing.");

  prompts.drain([this](Tokens prompt) {
    preview_.cut += admit("train_dataset", preview_.rows++, prompt) ? 1 : 0;
    prompts_.add({std::move(prompt), {}});
  });
  require(prompts_.size() > 0, "train_dataset has no prompts.");
  append(preview_.first.emplace_back(), prompts_[0].input_ids, false);
  longest_prompt_ = prompts_.longest();
  int64_t cut = preview_.cut;
  for (int64_t index = 0; Tokens & prompt : eval_prompts_) {
    cut += admit("eval_dataset", index++, prompt) ? 1 : 0;
    longest_prompt_ = std::max(longest_prompt_, std::ssize(prompt));
  }
  if (cut > 0) {
    notes.push_back(concat(cut, " of ", prompts_.size() + eval_prompts_.size(), " prompts cut to their last ",
                           prompt_limit.tokens, " tokens, which is ", prompt_limit.reason, "."));
  }
  const int64_t room = max_model_len_ - longest_prompt_;
  if (room < max_new_tokens) {
    notes.push_back(concat("Sequences end at ", max_model_len_, " tokens, which leaves the longest prompt ", room,
                           " new ones and not ", limit_name, "=", max_new_tokens, "."));
  }
  length_ = longest_prompt_ + std::min(room, max_new_tokens);
  max_model_len_ = model.max_model_len.value_or(length_);
  if (options_.given_rollouts) length_ = max_model_len_;
}

bool Rollouts::admit(const char* name, int64_t index, Tokens& prompt) const {
  const auto& [limit, reason, remedy] = prompt_limit_;
  const std::string what = concat("Prompt ", index, " of ", name);
  const bool is_long = std::ssize(prompt) > limit;
  require(!is_long || remedy.empty(), what, " has ", prompt.size(), " tokens, and ", limit, " is ", reason, ". ",
          remedy);
  if (is_long) prompt.erase(prompt.begin(), prompt.end() - limit);
  check_prompt(what, without_images(prompt), vocabulary_, max_model_len_);
  return is_long;
}

Distribution Rollouts::distribution() const {
  return {sampled_vocabulary_, static_cast<float>(options_.sampling.temperature)};
}

Workload Rollouts::workload(int64_t sampled, int64_t trained, int64_t group) const {
  int64_t prompt_tokens = 0;
  for (int64_t index = 0; index < prompts(); ++index) prompt_tokens += prompts_.length(index);
  const int64_t prompt = prompt_tokens / prompts();
  const int64_t completion = std::min(length_ - prompt, max_new_tokens_);
  // The rows of a whole group, with its prompts of that length.
  const auto group_rows = [&](int64_t own_prompt) {
    return (options_.share_prompts ? 1 : group) * (own_prompt - 1) +
           group * std::min(length_ - own_prompt, max_new_tokens_);
  };
  int64_t longest_group = 0;
  for (int64_t index = 0; index < prompts(); ++index) {
    longest_group = std::max(longest_group, group_rows(prompts_.length(index)));
  }

  Workload workload;
  TrainingWorkload& training = workload.training.emplace();
  training.length = length_;
  training.step_tokens = ceil_div(trained, group) * longest_group;
  training.step_sequences = trained + ceil_div(trained, group);
  training.typical_step.assign(trained, prompt + completion);
  training.target_share = static_cast<double>(group * completion) / static_cast<double>(group_rows(prompt));
  training.groups = {
      .size = group, .typical_prompt = prompt, .most_rows = longest_group, .shared = options_.share_prompts};
  workload.generation = {.least_length = max_model_len_,
                         .most_length = max_model_len_,
                         .sequences = sampled,
                         .typical_length = length_,
                         .group = group,
                         .shared_prompt = longest_prompt_};
  workload.reward_models = options_.reward_models;
  constexpr int64_t kWordsPerToken = 6;  // its id twice, its label, and three log-probabilities
  workload.host_bytes = prompts_.host_bytes() + kWordsPerToken * sampled * length_ * int64_t{sizeof(int32_t)};
  // The sampler's choices of experts lie in its results, in the episodes, and in the last ones, which a failed step
  // restores.
  workload.host_bytes += 3 * sampled * std::min(length_, max_new_tokens_) * expert_choices_ * int64_t{sizeof(int16_t)};
  workload.length_floor = longest_prompt_ + 1;
  return workload;
}

RolloutBatch Rollouts::for_training(std::vector<int64_t> examples, int completions) const {
  RolloutBatch asked{std::move(examples), {}, completions};
  for (const int64_t index : asked.examples) asked.prompts.push_back(prompts_[index].input_ids);
  return asked;
}

RolloutBatch Rollouts::for_evaluation(const std::optional<Data>& given, int completions) const {
  RolloutBatch asked{{}, given ? data_as<std::vector<Tokens>>(*given, "prompts") : eval_prompts_, completions, true};
  require(!asked.prompts.empty(), kNothingToEvaluate);
  for (int64_t i = 0; i < std::ssize(asked.prompts); ++i) {
    const int64_t size = std::min(std::ssize(asked.prompts[i]), prompt_limit_.tokens);
    require(size <= longest_prompt_ || size + max_new_tokens_ <= max_model_len_, "Prompt ", i, " of eval_dataset has ",
            size, " tokens, so max_model_len=", max_model_len_,
            " would cut its completions short. Give the prompts to the ",
            "trainer as eval_dataset, or set max_model_len=", size + max_new_tokens_, ".");
    admit("eval_dataset", i, asked.prompts[i]);
    asked.examples.push_back(i);
  }
  return asked;
}

uint64_t Rollouts::key_of(const RolloutBatch& asked, Assignment assignment) const {
  if (options_.sampling.seed) assignment.seed = *options_.sampling.seed;
  return derive_key(assignment.key(Stream::rollouts), asked.evaluating ? 1 : 0);
}

std::vector<Request> Rollouts::requests_for(const RolloutBatch& asked, const Assignment& assignment) const {
  const uint64_t key = key_of(asked, assignment);
  std::vector<Request> requests;
  for (const int64_t index : asked.examples) {
    Request& request = requests.emplace_back(Request{asked.prompts[requests.size()], options_.sampling});
    request.params.n = asked.completions;
    request.params.seed = static_cast<int64_t>(derive_key(key, index));
  }
  return requests;
}

std::vector<Episode> Rollouts::sample(TrainContext& context, const Hooks& hooks, const RolloutBatch& asked,
                                      const Assignment& assignment) const {
  if (options_.given_rollouts) return take_given(hooks, asked);
  const std::vector<Request> requests = requests_for(asked, assignment);
  const std::vector<Result> results = context.roll_out(requests, distribution());

  std::vector<Episode> episodes;
  for (size_t i = 0; i < results.size(); ++i) {
    for (const Completion& completion : results[i].completions) {
      Episode episode{{.row = asked.examples[i], .evaluating = asked.evaluating, .index = std::ssize(episodes)}};
      append(episode.row, requests[i].prompt, false);
      add_completion(episode, completion);
      episodes.push_back(std::move(episode));
    }
  }
  if (hooks.tools) run_tool_turns(context, hooks, asked.tool_turns, key_of(asked, assignment), episodes);
  return episodes;
}

std::vector<Episode> Rollouts::take_given(const Hooks& hooks, const RolloutBatch& asked) const {
  require(static_cast<bool>(hooks.rollouts), "given_rollouts needs the hook rollouts.");
  std::vector<Episode> episodes;
  for (const int64_t row : asked.examples) {
    for (int i = 0; i < asked.completions; ++i)
      episodes.push_back({{.row = row, .evaluating = asked.evaluating, .index = std::ssize(episodes)}});
  }
  const std::vector<GivenRollout> given = hooks.rollouts(rollouts_of(episodes));
  require(given.size() == episodes.size(), "rollout_func returned ", given.size(), " completions for ", episodes.size(),
          " prompts. It must return one for each.");
  for (Episode& episode : episodes) {
    const auto& [prompt, completion, is_own] = given[episode.rollout.index];
    const std::string what = concat("Rollout ", episode.rollout.index, " of rollout_func");
    require(!prompt.empty(), what, " has an empty prompt.");
    require(is_own.empty() || is_own.size() == completion.size(), what, " has ", completion.size(),
            " completion_ids, and an env_mask of ", is_own.size(), ".");
    episode.rollout.tokens = completion;
    append(episode.row, prompt, false);
    for (size_t at = 0; at < completion.size(); ++at)
      append(episode.row, {completion[at]}, is_own.empty() || is_own[at]);
    check_row(what, episode.row, sampled_vocabulary_);
    require(length_of(episode.row) <= length_, what, " has ", length_of(episode.row),
            " tokens with its prompt, but the plan has room for ", length_, ". Set a larger max_model_len.");
    episode.truncated = completion.empty() || std::ranges::count(end_tokens_, completion.back()) == 0;
  }
  return episodes;
}

/// No weight changes between turns, so the prefix cache holds what came before each.
void Rollouts::run_tool_turns(TrainContext& context, const Hooks& hooks, int64_t turns, uint64_t key,
                              std::vector<Episode>& episodes) const {
  std::vector<Rollout> open = rollouts_of(episodes);
  for (int64_t turn = 0; turn < turns && !open.empty(); ++turn) {
    const std::vector<Tokens> replies = hooks.tools(open);
    require(replies.size() == open.size(), "The tools hook gave ", replies.size(), " replies for ", open.size(),
            " rollouts.");
    std::vector<Episode*> answered;
    std::vector<Request> requests;
    for (size_t i = 0; i < open.size(); ++i) {
      Episode& episode = episodes[open[i].index];
      const int64_t room =
          std::min(max_new_tokens_ - std::ssize(open[i].tokens), max_model_len_ - length_of(episode.row)) -
          std::ssize(replies[i]);
      if (replies[i].empty() || room < 1) continue;
      check_ids("A tool's reply", replies[i], vocabulary_);
      add_turn(episode, replies[i], false);
      SamplingParams& params = requests.emplace_back(Request{episode.row.input_ids, options_.sampling}).params;
      params.n = 1;
      params.seed = static_cast<int64_t>(derive_key(derive_key(key, open[i].row), open[i].index));
      params.max_tokens = room;
      params.min_tokens = std::min(params.min_tokens, room);
      answered.push_back(&episode);
    }
    const std::vector<Result> results = context.roll_out(requests, distribution());
    open.clear();
    for (size_t i = 0; i < answered.size(); ++i) {
      add_completion(*answered[i], results[i].completions[0]);
      open.push_back(answered[i]->rollout);
    }
  }
}

Rewards Rollouts::reward(const Hooks& hooks, const std::vector<Episode>& episodes) const {
  require(static_cast<bool>(hooks.reward), "This trainer needs a reward hook.");
  Rewards rewards = hooks.reward(rollouts_of(episodes));
  const std::vector<std::string>& names = options_.reward_names;
  require(rewards.size() == names.size(), "The reward hook gave ", rewards.size(), " lists for ", names.size(),
          " reward functions.");
  for (size_t function = 0; function < names.size(); ++function) {
    const std::vector<double>& values = rewards[function];
    require(values.size() == episodes.size(), "The reward function ", names[function], " returned ", values.size(),
            " values for ", episodes.size(), " completions. It must return one for each.");
    for (size_t i = 0; i < values.size(); ++i) {
      require(!std::isinf(static_cast<float>(values[i])), "The reward function ", names[function], " returned ",
              values[i], " for completion ", i, ". Return a finite number, or None for no opinion.");
    }
  }
  return rewards;
}

std::vector<double> Rollouts::weighted_sums(const Rewards& rewards) const {
  std::vector<double> sums(rewards.front().size(), std::nan(""));
  for (size_t function = 0; function < rewards.size(); ++function) {
    for (size_t i = 0; i < sums.size(); ++i) {
      if (std::isnan(rewards[function][i])) continue;
      sums[i] = (std::isnan(sums[i]) ? 0 : sums[i]) + options_.reward_weights[function] * rewards[function][i];
    }
  }
  return sums;
}

}  // namespace onefit
