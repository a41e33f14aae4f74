#include "onefit/trainer.h"

#include "checkpoint/folders.h"
#include "engine/identify.h"
#include "engine/runtime.h"
#include "engine/training_images.h"
#include "train/loop.h"
#include "train/methods/methods.h"
#include "train/options.h"

namespace onefit {
namespace {

/// The runtime as one trainer sees it, for as long as the weights are that trainer's.
class TrainerContext final : public TrainContext {
 public:
  TrainerContext(Runtime& runtime, int hand_overs, std::function<void()> poll, Loop& loop)
      : runtime_(runtime), hand_overs_(hand_overs), poll_(std::move(poll)), loop_(loop) {
    check();
  }

  void with_learner(const std::function<void(const Learner&)>& body) override {
    runtime_.with_replicas([&](Replicas& replicas) {
      check();
      Learner learner{{}, runtime_.training_settings(), poll_, loop_.loss_scale(), &loop_.routing()};
      for (ReplicaState& state : replicas)
        learner.replicas.emplace_back(state.replica()).images = image_table(runtime_.job());
      body(learner);
    });
  }

  StepSettings scoring_settings(int64_t length) override { return runtime_.scoring_settings(length); }

  std::vector<Result> roll_out(const std::vector<Request>& requests, Distribution reported) override {
    check();
    const auto listener = [this](const std::vector<NewToken>& /*tokens*/) { poll_(); };
    return runtime_.generate(with_images(requests, runtime_.job()), reported,
                             poll_ ? TokenListener(listener) : nullptr);
  }

  std::vector<Result> roll_on(const std::vector<Request>& requests, Distribution reported, Continuation continuation,
                              const std::function<void()>& on_step) override {
    check();
    const auto listener = [&on_step](const std::vector<NewToken>& /*tokens*/) { on_step(); };
    return runtime_.generate(with_images(requests, runtime_.job()), reported,
                             on_step ? TokenListener(listener) : nullptr, std::move(continuation));
  }

  void note(std::string text) override { runtime_.note(std::move(text)); }

 private:
  void check() const {
    require(hand_overs_ == runtime_.hand_overs(),
            "A later trainer has taken over this trainer's weights. Use that one, or ",
            "give the model to a new trainer.");
  }

  Runtime& runtime_;
  int hand_overs_;
  std::function<void()> poll_;
  Loop& loop_;
};

void prepare_output(const Job& job, const fs::path& output_dir) {
  prepare_save(job.model_config, job.source, output_dir, !job.model_config.adapter);
  if (!job.model_config.adapter) return;
  // An adapter needs its base for good.
  for (const auto& [step, checkpoint] : list_checkpoints(output_dir)) require_outside(job.source.folder, checkpoint);
}

void check_syncing(const Job& job) {
  require(!job.model_config.adapter,
          "sync_ref_model moves the weights of a separate reference model, which a run with an adapter does not have. ",
          "Leave it out, or train every weight.");
  require(job.workload.training.value().reference, "sync_ref_model needs a reference model, and this run holds none. ",
          "Leave out precompute_ref_log_probs in DPO and KTO, and set beta above 0 in GRPO and RLOO.");
}

}  // namespace

template <class Item, class MakeMethod>
Trainer Trainer::set_up(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                        const Engine* earlier, Feed<Item>& data, const MakeMethod& make) {
  check_options(train);
  Job job = earlier != nullptr ? earlier->runtime_->open_next(model, engine) : open_job(model, engine, true);
  choose_moments(job, train.adam_8bit);
  TrainOptions global = train;
  global.per_device_train_batch_size *= job.placement.replicas();
  if (train.streaming)
    data.stop_at(train.max_steps * global.per_device_train_batch_size * train.gradient_accumulation_steps);
  Fingerprint rows;
  data.observe([&rows](const Item& item) { add_example(rows, item); });
  std::unique_ptr<Method> method =
      make(global,
           {job.vocabulary, job.model_config.spec.max_positions, engine.max_model_len,
            job.model_config.adapter.has_value(), model.pad_token.value_or(job.model_config.spec.lookup.padding_token),
            job.model_config.spec.mixture.layers * job.model_config.spec.mixture.top_k},
           job.notes);
  require(model.scalar_head == method->trains_values(), "Only a reward model is trained with a scalar head.");
  job.workload = method->workload();
  job.model_config.batch_invariant = !job.workload.generation.incidental;
  plan_for_images(job);
  if (train.sync_ref_model) check_syncing(job);
  job.workload.training.value().global_batch = global.per_device_train_batch_size * train.gradient_accumulation_steps;
  RunIdentity identity = identify_run(job, train, *method, rows);
  auto loop = std::make_shared<Loop>(train, std::move(method), job.source, std::move(identity), job.model_config);
  job.workload.training.value().steps = loop->max_steps();
  const std::shared_ptr<Runtime> runtime = earlier != nullptr ? earlier->runtime_ : Runtime::make(job);
  if (engine.target.empty()) prepare_output(job, train.output_dir);
  // Last, so that no refusal costs the earlier trainer its weights.
  if (earlier != nullptr) runtime->hand_over(std::move(job));
  return {Engine(runtime), std::move(loop)};
}

Trainer Trainer::sft(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                     const SftOptions& sft, Feed<Row> rows, Rows eval_rows, const Engine* earlier) {
  return set_up(model, engine, train, earlier, rows,
                [&](const TrainOptions& global, const ModelLimits& limits, std::vector<std::string>& notes) {
                  return make_sft(limits, global, sft, std::move(rows), std::move(eval_rows), notes);
                });
}

Trainer Trainer::dpo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                     const DpoOptions& dpo, Feed<Pair> pairs, const std::vector<Pair>& eval_pairs,
                     const Engine* earlier) {
  return set_up(model, engine, train, earlier, pairs,
                [&](const TrainOptions& global, const ModelLimits& limits, std::vector<std::string>& notes) {
                  return make_dpo(limits, global, dpo, std::move(pairs), eval_pairs, notes);
                });
}

Trainer Trainer::online_dpo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                            const OnlineDpoOptions& online_dpo, Feed<Tokens> prompts, std::vector<Tokens> eval_prompts,
                            const Engine* earlier) {
  return set_up(model, engine, train, earlier, prompts,
                [&](const TrainOptions& global, const ModelLimits& limits, std::vector<std::string>& notes) {
                  return make_online_dpo(limits, global, online_dpo, std::move(prompts), std::move(eval_prompts),
                                         notes);
                });
}

Trainer Trainer::grpo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                      const GrpoOptions& grpo, Feed<Tokens> prompts, std::vector<Tokens> eval_prompts,
                      const Engine* earlier) {
  return set_up(model, engine, train, earlier, prompts,
                [&](const TrainOptions& global, const ModelLimits& limits, std::vector<std::string>& notes) {
                  return make_grpo(limits, global, grpo, std::move(prompts), std::move(eval_prompts), notes);
                });
}

Trainer Trainer::rloo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                      const RlooOptions& rloo, Feed<Tokens> prompts, std::vector<Tokens> eval_prompts,
                      const Engine* earlier) {
  return set_up(model, engine, train, earlier, prompts,
                [&](const TrainOptions& global, const ModelLimits& limits, std::vector<std::string>& notes) {
                  return make_rloo(limits, global, rloo, std::move(prompts), std::move(eval_prompts), notes);
                });
}

Trainer Trainer::kto(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                     const KtoOptions& kto, Feed<Unpaired> examples, const std::vector<Unpaired>& eval_examples,
                     const Engine* earlier) {
  check_count("per_device_eval_batch_size", kto.per_device_eval_batch_size);
  return set_up(model, engine, train, earlier, examples,
                [&](const TrainOptions& global, const ModelLimits& limits, std::vector<std::string>& notes) {
                  KtoOptions options = kto;
                  options.per_device_eval_batch_size *=
                      global.per_device_train_batch_size / train.per_device_train_batch_size;
                  return make_kto(limits, global, std::move(options), std::move(examples), eval_examples, notes);
                });
}

Trainer Trainer::orpo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                      const OrpoOptions& orpo, Feed<Pair> pairs, const std::vector<Pair>& eval_pairs,
                      const Engine* earlier) {
  return set_up(model, engine, train, earlier, pairs,
                [&](const TrainOptions& global, const ModelLimits& limits, std::vector<std::string>& notes) {
                  return make_orpo(limits, global, orpo, std::move(pairs), eval_pairs, notes);
                });
}

Trainer Trainer::reward(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                        const RewardOptions& reward, Feed<Pair> pairs, const std::vector<Pair>& eval_pairs,
                        const Engine* earlier) {
  ModelOptions classifier = model;
  classifier.scalar_head = true;
  return set_up(classifier, engine, train, earlier, pairs,
                [&](const TrainOptions& global, const ModelLimits& limits, std::vector<std::string>& notes) {
                  return make_reward(limits, global, reward, std::move(pairs), eval_pairs, notes);
                });
}

Trainer Trainer::distillation(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                              const DistillationOptions& distillation, Feed<Tokens> prompts,
                              std::vector<Tokens> eval_prompts, const Engine* earlier) {
  return set_up(model, engine, train, earlier, prompts,
                [&](const TrainOptions& global, const ModelLimits& limits, std::vector<std::string>& notes) {
                  return make_distillation(limits, global, distillation, std::move(prompts), std::move(eval_prompts),
                                           notes);
                });
}

const TrainerState& Trainer::state() const { return loop_->state(); }

DataPreview Trainer::preview() const { return loop_->preview(); }

fs::path Trainer::log_folder() const { return loop_->log_folder(); }

void Trainer::check_best_metric() const { loop_->check_best_metric(); }

Metrics Trainer::train(const Hooks& hooks, const fs::path& resume_from, const std::function<void()>& on_accepted) {
  TrainerContext context(*engine_.runtime_, engine_.hand_overs_, hooks.poll, *loop_);
  return loop_->train(context, hooks, resume_from, on_accepted);
}

Metrics Trainer::evaluate(const Hooks& hooks, std::optional<Data> data, const std::string& prefix) {
  TrainerContext context(*engine_.runtime_, engine_.hand_overs_, hooks.poll, *loop_);
  return loop_->evaluate(context, hooks, std::move(data), prefix);
}

std::vector<Prediction> Trainer::predict(const Hooks& hooks, const std::optional<Data>& data) {
  TrainerContext context(*engine_.runtime_, engine_.hand_overs_, hooks.poll, *loop_);
  return loop_->predict(context, data);
}

}  // namespace onefit
