// What GRPO and RLOO share: sampling a group of completions for each prompt, and the steps that train on them.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "train/losses/objectives.h"
#include "train/methods/entropy.h"
#include "train/methods/experience.h"
#include "train/methods/lookahead.h"
#include "train/methods/rollouts.h"

namespace onefit {

/// Refuses by name an option that is out of range, and completes the sampling parameters.
void settle_group_options(const char* method, GroupOptions& options);

class GroupMethod : public Method {
 public:
  Batching batching() const override { return batching_; }
  DataPreview preview() const override { return rollouts_.preview(); }
  Workload workload() const override;
  void begin(TrainContext& context, const std::filesystem::path& checkpoint) override;
  void save(const std::filesystem::path& checkpoint) const override;
  StepResult add_step(TrainContext& context, const Hooks& hooks, const Assignment& assignment,
                      Averages& metrics) override;
  std::vector<std::string> evaluation_metrics() const override;
  Metrics evaluate(TrainContext& context, const Hooks& hooks, const Assignment& assignment,
                   std::optional<Data> data) override;

 protected:
  /// Where the KL to the reference enters.
  enum class KlTerm : uint8_t { loss, reward };

  /// A completion that is not masked.
  struct Scored {
    const std::vector<TokenScore>* scores;
    PolicyLoss loss;
  };

  GroupMethod(const ModelLimits& model, const TrainOptions& train, const GroupOptions& options, KlTerm kl_term,
              Feed<Tokens> prompts, std::vector<Tokens> eval_prompts, std::vector<std::string>& notes,
              const EntropyOptions& entropy = {});

  /// Of groups of that size. `sums` are the weighted sums of `rewards`, and `kl` each completion's log-ratio of policy
  /// to reference if that enters the reward, else zero.
  virtual Advantages advantages_of(const Rewards& rewards, std::span<const double> sums, std::span<const double> kl,
                                   int64_t group) const = 0;

  virtual PolicyLoss loss_of(double advantage, const PolicyLogProbs& logprobs) const = 0;

  /// What a completion's loss is divided by in that of its batch.
  virtual double normaliser(const PolicyCounts& counts) const = 0;

  /// What a masked completion adds to the reported loss, as a term of the batch's mean. It has no gradient.
  virtual double masked_loss(double /*advantage*/) const { return 0; }

  /// `completions` counts the masked ones too.
  virtual void add_batch_metrics(std::span<const Scored> batch, double completions, Averages& metrics) const = 0;

  const Rollouts& rollouts() const { return rollouts_; }

 private:
  struct LossTerms;

  /// Whether later optimiser steps train on what one has sampled.
  bool outlives_its_step() const { return batching_.accumulation % batching_.repeats != 0; }
  bool has_kl_in(KlTerm term) const { return options_.beta != 0 && kl_term_ == term; }

  std::vector<RolloutSample> gather(TrainContext& context, const Hooks& hooks, RolloutBatch asked,
                                    const Assignment& assignment, Averages& metrics) const;
  std::vector<RolloutSample> gather_ahead(TrainContext& context, const Hooks& hooks, const RolloutBatch& asked,
                                          int64_t serial, const Assignment& assignment, PendingRollouts& pending,
                                          Averages& metrics) const;
  void score_rollouts(TrainContext& context, const RolloutBatch& asked, std::span<RolloutSample> samples,
                      Averages& metrics) const;
  void weigh_entropy(TrainContext& context, LossTerms& work) const;
  PolicyLoss sample_loss(const RolloutSample& sample, const std::vector<float>& now, bool fresh) const;
  double learn(TrainContext& context, LossTerms& work, bool fresh, uint64_t dropout_key, Averages& metrics) const;
  double report(LossTerms& work, const SequenceScores& scores, bool fresh, Averages& metrics) const;

  GroupOptions options_;
  KlTerm kl_term_;
  int64_t vocabulary_;
  Rollouts rollouts_;
  int64_t batch_size_;  // in completions; that of `batching_` is the prompts that are sampled together
  int64_t slices_;      // the batches that those make
  Batching batching_;
  EntropyControl entropy_;
  std::optional<Experience> experience_;
  PendingRollouts pending_;
};

}  // namespace onefit
