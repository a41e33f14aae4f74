// What the online methods share: their prompts, sampling from the policy, and rewards.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "train/methods/methods.h"

namespace onefit {

/// A finished rollout.
struct Episode {
  Rollout rollout;
  Row row;                      ///< The prompt and all the turns, with the model's own tokens labelled.
  std::vector<float> logprobs;  ///< The sampler's for those, if the sampling parameters ask for them.
  bool truncated = false;       ///< Whether the length limit ended it.
};

std::vector<Rollout> rollouts_of(const std::vector<Episode>& episodes);

/// Which prompts to answer, and how.
struct RolloutBatch {
  std::vector<int64_t> examples;
  std::vector<Tokens> prompts;  ///< Of those.
  int completions = 0;          ///< For each.
  bool evaluating = false;
  int64_t tool_turns = 0;  ///< The most.
};

/// A longer prompt keeps its end, or is refused.
struct PromptLimit {
  int64_t tokens = 0;
  std::string reason;
  std::string remedy{};  ///< If there is one, longer prompts are refused with it.
};

/// `max_prompt_length` if it is given. Else prompts must leave room for a new token.
PromptLimit prompt_limit(const ModelLimits& model, std::optional<int64_t> max_prompt_length,
                         int64_t max_completion_length);

class Rollouts {
 public:
  /// Checks the options and the prompts. `limit_name` is the option that gave `max_new_tokens`.
  Rollouts(const ModelLimits& model, OnlineOptions options, const char* limit_name, int64_t max_new_tokens,
           const PromptLimit& prompt_limit, Feed<Tokens> prompts, std::vector<Tokens> eval_prompts,
           std::vector<std::string>& notes);

  int64_t prompts() const { return prompts_.size(); }
  const DataPreview& preview() const { return preview_; }
  bool can_evaluate() const { return !eval_prompts_.empty(); }

  /// The distribution that tokens are sampled from, before penalties and truncation.
  Distribution distribution() const;

  /// For sampling `sampled` completions at once and training on `trained` at once, in groups of `group`.
  Workload workload(int64_t sampled, int64_t trained, int64_t group) const;

  RolloutBatch for_training(std::vector<int64_t> examples, int completions) const;

  /// All of the given prompts, checked, or else all of the constructor's.
  RolloutBatch for_evaluation(const std::optional<Data>& given, int completions) const;

  /// Of the longest prompt with its completion.
  int64_t length() const { return length_; }

  /// The first turn of each prompt, as `sample` asks for it in that step.
  std::vector<Request> requests_for(const RolloutBatch& asked, const Assignment& assignment) const;

  /// The completions of one prompt follow each other.
  std::vector<Episode> sample(TrainContext& context, const Hooks& hooks, const RolloutBatch& asked,
                              const Assignment& assignment) const;

  /// Calls the reward hook, and refuses by name a function whose values cannot be used.
  Rewards reward(const Hooks& hooks, const std::vector<Episode>& episodes) const;

  /// For each episode the weighted sum of the functions' values; NaN where none had an opinion.
  std::vector<double> weighted_sums(const Rewards& rewards) const;

 private:
  /// Cuts and checks it. Returns whether it was too long.
  bool admit(const char* name, int64_t index, Tokens& prompt) const;
  uint64_t key_of(const RolloutBatch& asked, Assignment assignment) const;
  std::vector<Episode> take_given(const Hooks& hooks, const RolloutBatch& asked) const;
  void run_tool_turns(TrainContext& context, const Hooks& hooks, int64_t turns, uint64_t key,
                      std::vector<Episode>& episodes) const;

  OnlineOptions options_;
  int64_t vocabulary_, sampled_vocabulary_;
  Tokens end_tokens_;
  int64_t max_new_tokens_;
  PromptLimit prompt_limit_;
  RowStore prompts_;
  DataPreview preview_;
  std::vector<Tokens> eval_prompts_;
  int64_t longest_prompt_ = 0;
  int64_t length_ = 0;  // of the longest prompt with its completion
  int64_t max_model_len_;
  int64_t expert_choices_;
};

}  // namespace onefit
