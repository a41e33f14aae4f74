#include "onefit/trainer.h"

#include "checkpoint/files.h"
#include "engine/runtime.h"
#include "train/loop.h"
#include "train/methods.h"
#include "train/options.h"

namespace onefit {
namespace {

using MakeMethod = std::function<std::unique_ptr<Method>(const ModelLimits&, std::vector<std::string>& notes)>;

/// Everything that can be refused is refused here, and the output folder is made only for a run that can start.
std::pair<std::shared_ptr<Runtime>, std::shared_ptr<Loop>> set_up(const ModelOptions& model,
                                                                  const EngineOptions& engine,
                                                                  const TrainOptions& train, const MakeMethod& make) {
  check_options(train);
  Job job = open_job(model, engine, true);
  std::unique_ptr<Method> method =
      make({job.vocabulary, job.blueprint.spec.max_positions, engine.max_model_len}, job.notes);
  job.demand = method->demand();
  auto loop = std::make_shared<Loop>(train, std::move(method), job.source.name);
  auto runtime = std::make_shared<Runtime>(std::move(job));
  if (engine.target.empty()) prepare_folder(train.output_dir);
  return {std::move(runtime), std::move(loop)};
}

}  // namespace

Trainer::Trainer(std::shared_ptr<Runtime> runtime, std::shared_ptr<Loop> loop)
    : runtime_(std::move(runtime)), loop_(std::move(loop)) {}

Trainer Trainer::sft(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                     const SftOptions& sft, Rows rows, Rows eval_rows) {
  auto [runtime, loop] = set_up(model, engine, train, [&](const ModelLimits& limits, std::vector<std::string>& notes) {
    return make_sft(limits, train, sft, std::move(rows), std::move(eval_rows), notes);
  });
  return {std::move(runtime), std::move(loop)};
}

Trainer Trainer::grpo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                      const GrpoOptions& grpo, std::vector<Tokens> prompts) {
  auto [runtime, loop] = set_up(model, engine, train, [&](const ModelLimits& limits, std::vector<std::string>& notes) {
    return make_grpo(limits, train, grpo, std::move(prompts), notes);
  });
  return {std::move(runtime), std::move(loop)};
}

Engine Trainer::engine() const { return Engine(runtime_); }

const TrainerState& Trainer::state() const { return loop_->state(); }

Metrics Trainer::train(const Hooks& hooks, const std::filesystem::path& resume_from) {
  return loop_->train(*runtime_, hooks, resume_from);
}

Metrics Trainer::evaluate(const Hooks& hooks, std::optional<Rows> rows, const std::string& prefix) {
  return loop_->evaluate(*runtime_, hooks, std::move(rows), prefix);
}

}  // namespace onefit
