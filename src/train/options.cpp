#include "train/options.h"

#include <cmath>

#include "base/error.h"

namespace onefit {
namespace {

/// Far above any real count, and low enough that the product of two stays an int64_t.
constexpr int64_t kMostCount = int64_t{1} << 30;

void check_interval(const std::string& subject, const std::string& strategy, double steps) {
  require_one_of((subject + "_strategy").c_str(), strategy, {"no", "steps", "epoch"});
  check_amount((subject + "_steps").c_str(), steps);
  require(strategy != "steps" || (steps > 0 && (steps < 1 || steps == std::floor(steps))), subject,
          "_steps must be a whole number from 1 on, or a share of the run between 0 and 1, not ", steps, ".");
}

}  // namespace

void check_count(const char* name, int64_t value) {
  require(value >= 1 && value <= kMostCount, name, " must be from 1 to ", kMostCount, ", not ", value, ".");
}

void check_amount(const char* name, double value) {
  require(value >= 0 && value <= kMostCount, name, " must be from 0 to ", kMostCount, ", not ", value, ".");
}

void check_positive(const char* name, double value) {
  require(value > 0 && value <= kMostCount, name, " must be above 0 and at most ", kMostCount, ", not ", value, ".");
}

void check_options(const TrainOptions& options) {
  check_count("ref_model_sync_steps", options.ref_model_sync_steps);
  require(options.ref_model_mixup_alpha >= 0 && options.ref_model_mixup_alpha <= 1,
          "ref_model_mixup_alpha must be from 0 to 1, not ", options.ref_model_mixup_alpha, ".");
  check_count("per_device_train_batch_size", options.per_device_train_batch_size);
  check_count("gradient_accumulation_steps", options.gradient_accumulation_steps);
  check_amount("num_train_epochs", options.num_train_epochs);
  require(options.max_steps > 0 || (options.max_steps < 0 && options.num_train_epochs > 0),
          "The run has no steps. Set max_steps above 0, or leave it at -1 and set num_train_epochs above 0.");
  require(!options.streaming || options.max_steps > 0,
          "train_dataset is a stream, which has no length. Set max_steps, or make a list of it.");
  if (options.streaming) check_amount("max_steps", static_cast<double>(options.max_steps));

  check_amount("learning_rate", options.learning_rate);
  check_amount("warmup_steps", options.warmup_steps);
  check_amount("weight_decay", options.weight_decay);
  require(options.max_grad_norm >= 0, "max_grad_norm must be at least 0, not ", options.max_grad_norm, ".");
  for (const auto& [name, beta] : {std::pair{"adam_beta1", options.adam_beta1}, {"adam_beta2", options.adam_beta2}}) {
    require(beta >= 0 && beta < 1, name, " must be at least 0 and below 1, not ", beta, ".");
  }
  require(static_cast<float>(options.adam_epsilon) > 0, "adam_epsilon must be above 0, not ", options.adam_epsilon,
          ".");

  check_interval("logging", options.logging_strategy, options.logging_steps);
  check_interval("eval", options.eval_strategy, options.eval_steps.value_or(options.logging_steps));
  check_interval("save", options.save_strategy, options.save_steps);
  require(options.save_total_limit.value_or(0) >= 0, "save_total_limit cannot be negative.");
  require(!options.load_best_model_at_end ||
              (options.eval_strategy != "no" && options.eval_strategy == options.save_strategy),
          "load_best_model_at_end needs eval_strategy and save_strategy to be both \"steps\" or both \"epoch\", not \"",
          options.eval_strategy, "\" and \"", options.save_strategy, "\".");
}

}  // namespace onefit
