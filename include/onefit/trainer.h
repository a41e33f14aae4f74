#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "onefit/engine.h"
#include "onefit/training.h"

namespace onefit {

class Loop;

/// Trains the adapter if the model has one, else every weight. The factories check the data and plan the run, or throw
/// DoesNotFit; they read no weight.
///
/// Given the engine of an `earlier` trainer of the same model, a factory takes its weights over where they lie, and
/// plans anew around them. That engine goes on serving them, but its trainer can no longer train or evaluate.
class Trainer {
 public:
  static Trainer sft(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                     const SftOptions& sft, Feed<Row> rows, Rows eval_rows = {}, const Engine* earlier = nullptr);

  static Trainer dpo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                     const DpoOptions& dpo, Feed<Pair> pairs, const std::vector<Pair>& eval_pairs = {},
                     const Engine* earlier = nullptr);

  static Trainer online_dpo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                            const OnlineDpoOptions& online_dpo, Feed<Tokens> prompts,
                            std::vector<Tokens> eval_prompts = {}, const Engine* earlier = nullptr);

  static Trainer grpo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                      const GrpoOptions& grpo, Feed<Tokens> prompts, std::vector<Tokens> eval_prompts = {},
                      const Engine* earlier = nullptr);

  static Trainer rloo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                      const RlooOptions& rloo, Feed<Tokens> prompts, std::vector<Tokens> eval_prompts = {},
                      const Engine* earlier = nullptr);

  static Trainer kto(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                     const KtoOptions& kto, Feed<Unpaired> examples, const std::vector<Unpaired>& eval_examples = {},
                     const Engine* earlier = nullptr);

  static Trainer orpo(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                      const OrpoOptions& orpo, Feed<Pair> pairs, const std::vector<Pair>& eval_pairs = {},
                      const Engine* earlier = nullptr);

  /// Opens the model with `ModelOptions::scalar_head`. Its engine does not generate.
  static Trainer reward(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                        const RewardOptions& reward, Feed<Pair> pairs, const std::vector<Pair>& eval_pairs = {},
                        const Engine* earlier = nullptr);

  static Trainer distillation(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                              const DistillationOptions& distillation, Feed<Tokens> prompts,
                              std::vector<Tokens> eval_prompts = {}, const Engine* earlier = nullptr);

  /// The engine that holds the weights being trained.
  Engine engine() const { return engine_; }

  const TrainerState& state() const;
  DataPreview preview() const;

  /// Where hooks should write the run's logs. That is `output_dir`, except while it still holds an earlier run's.
  std::filesystem::path log_folder() const;

  /// Throws unless the method itself reports `metric_for_best_model`. `train` leaves this to the first evaluation if it
  /// has a listener, which may add that metric.
  void check_best_metric() const;

  /// Runs to the end, from the start or from a checkpoint folder. Returns `train_loss`, the run's timings and the
  /// metrics not yet logged. `on_accepted` is called once `output_dir` is locked and the checkpoint is known to be this
  /// run's, before any weight is read.
  Metrics train(const Hooks& hooks = {}, const std::filesystem::path& resume_from = {},
                const std::function<void()>& on_accepted = {});

  /// The method's loss and metrics over `data`, or over the factory's evaluation data.
  Metrics evaluate(const Hooks& hooks = {}, std::optional<Data> data = {}, const std::string& prefix = "eval");

  /// SFT and reward models: one for each example of the same data, as it is cut, or for each piece where packing splits
  /// examples. A dropped one of `data` is empty.
  std::vector<Prediction> predict(const Hooks& hooks = {}, const std::optional<Data>& data = {});

 private:
  Trainer(Engine engine, std::shared_ptr<Loop> loop) : engine_(std::move(engine)), loop_(std::move(loop)) {}

  template <class Item, class MakeMethod>
  static Trainer set_up(const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                        const Engine* earlier, Feed<Item>& data, const MakeMethod& make);

  Engine engine_;
  std::shared_ptr<Loop> loop_;
};

/// The whole `checkpoint-N` folder with the highest N. If none is whole it is the highest, whose fault `train` names.
std::optional<std::filesystem::path> last_checkpoint(const std::filesystem::path& output_dir);

}  // namespace onefit
