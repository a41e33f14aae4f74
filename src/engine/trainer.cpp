#include "onefit/trainer.h"

#include "checkpoint/files.h"
#include "checkpoint/folders.h"
#include "engine/runtime.h"
#include "train/loop.h"
#include "train/methods.h"
#include "train/options.h"

namespace onefit {
namespace {

/// The runtime as one trainer sees it, for as long as the weights are that trainer's.
class Tenancy final : public Host {
 public:
  Tenancy(Runtime& runtime, int tenure) : runtime_(runtime), tenure_(tenure) { check(); }

  void with_learner(const std::function<void(const Learner&)>& body) override {
    runtime_.with_replicas([&](Replicas& replicas) {
      check();
      Learner learner{{}, runtime_.training_settings()};
      for (Residents& residents : replicas) learner.replicas.push_back(residents.replica());
      body(learner);
    });
  }

  StepSettings scoring_settings(int64_t length) override { return runtime_.scoring_settings(length); }

  std::vector<Result> roll_out(const std::vector<Request>& requests, Distribution reported) override {
    check();
    return runtime_.generate(requests, reported, {});
  }

  void note(std::string text) override { runtime_.note(std::move(text)); }

 private:
  void check() const {
    require(tenure_ == runtime_.tenure(), "A later trainer has taken over this trainer's weights. Use that one, or ",
            "give the model to a new trainer.");
  }

  Runtime& runtime_;
  int tenure_;
};

}  // namespace

template <class MakeMethod>
Trainer Trainer::set_up(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                        const Engine* earlier, const MakeMethod& make) {
  check_options(train);
  Job job = earlier != nullptr ? earlier->runtime_->open_next(model, engine) : open_job(model, engine, true);
  choose_moments(job, train.adam_8bit);
  TrainOptions global = train;
  global.per_device_train_batch_size *= job.placement.replicas();
  std::unique_ptr<Method> method =
      make(global,
           {job.vocabulary, job.blueprint.spec.max_positions, engine.max_model_len, job.blueprint.adapter.has_value()},
           job.notes);
  job.demand = method->demand();
  job.demand.training.value().global_batch = global.per_device_train_batch_size * train.gradient_accumulation_steps;
  auto loop = std::make_shared<Loop>(train, std::move(method), job.source.name);
  const std::shared_ptr<Runtime> runtime = earlier != nullptr ? earlier->runtime_ : std::make_shared<Runtime>(job);
  if (engine.target.empty()) (job.blueprint.adapter ? prepare_folder : prepare_model_folder)(train.output_dir);
  // Last, so that no refusal costs the earlier trainer its weights.
  if (earlier != nullptr) runtime->succeed(std::move(job));
  return {Engine(runtime), std::move(loop)};
}

Trainer Trainer::sft(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                     const SftOptions& sft, Feed<Row> rows, Rows eval_rows, const Engine* earlier) {
  return set_up(model, engine, train, earlier,
                [&](const TrainOptions& global, const ModelLimits& limits, std::vector<std::string>& notes) {
                  return make_sft(limits, global, sft, std::move(rows), std::move(eval_rows), notes);
                });
}

Trainer Trainer::dpo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                     const DpoOptions& dpo, Feed<Pair> pairs, const std::vector<Pair>& eval_pairs,
                     const Engine* earlier) {
  return set_up(model, engine, train, earlier,
                [&](const TrainOptions& global, const ModelLimits& limits, std::vector<std::string>& notes) {
                  return make_dpo(limits, global, dpo, std::move(pairs), eval_pairs, notes);
                });
}

Trainer Trainer::online_dpo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                            const OnlineDpoOptions& online_dpo, Feed<Tokens> prompts, std::vector<Tokens> eval_prompts,
                            const Engine* earlier) {
  return set_up(model, engine, train, earlier,
                [&](const TrainOptions& global, const ModelLimits& limits, std::vector<std::string>& notes) {
                  return make_online_dpo(limits, global, online_dpo, std::move(prompts), std::move(eval_prompts),
                                         notes);
                });
}

Trainer Trainer::grpo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                      const GrpoOptions& grpo, Feed<Tokens> prompts, std::vector<Tokens> eval_prompts,
                      const Engine* earlier) {
  return set_up(model, engine, train, earlier,
                [&](const TrainOptions& global, const ModelLimits& limits, std::vector<std::string>& notes) {
                  return make_grpo(limits, global, grpo, std::move(prompts), std::move(eval_prompts), notes);
                });
}

const TrainerState& Trainer::state() const { return loop_->state(); }

DataPreview Trainer::preview() const { return loop_->preview(); }

Metrics Trainer::train(const Hooks& hooks, const std::filesystem::path& resume_from) {
  Tenancy host(*engine_.runtime_, engine_.tenure_);
  return loop_->train(host, hooks, resume_from);
}

Metrics Trainer::evaluate(const Hooks& hooks, std::optional<Data> data, const std::string& prefix) {
  Tenancy host(*engine_.runtime_, engine_.tenure_);
  return loop_->evaluate(host, hooks, std::move(data), prefix);
}

}  // namespace onefit
