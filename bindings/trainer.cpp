#include <chrono>

#include "common.h"

namespace onefit::bindings {
namespace {

/// Python cannot change a map in place, so its listener returns the metrics.
using Listener = std::function<Metrics(Event, const Metrics&, TrainerControl*)>;

/// Runs Python's signal handlers, so that Ctrl-C does not wait for a whole evaluation. Taking the GIL may mean waiting
/// for another thread, so it is not done at each call.
std::function<void()> signal_poller() {
  using Clock = std::chrono::steady_clock;
  return [last = std::make_shared<Clock::time_point>(Clock::now())] {
    if (Clock::now() - *last < std::chrono::milliseconds(50)) return;
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    *last = Clock::now();
  };
}

void make_hooks(Hooks* self, const Listener& listener, const decltype(Hooks::on_checkpoint)& on_checkpoint,
                const decltype(Hooks::reward)& reward, const decltype(Hooks::judge)& judge,
                const decltype(Hooks::tools)& tools, const decltype(Hooks::on_advantages)& on_advantages,
                const decltype(Hooks::evaluate_set)& evaluate_set, const decltype(Hooks::rollouts)& rollouts) {
  const auto on_event = [listener](Event event, Metrics& metrics, TrainerControl& control) {
    metrics = listener(event, metrics, &control);
  };
  new (self)
      Hooks{on_event, on_checkpoint, reward, judge, tools, on_advantages, signal_poller(), rollouts, evaluate_set};
}

void bind_training_options(nb::module_& module) {
  {
    using Bound = TrainOptions;
    nb::class_<Bound>(module, "TrainOptions")
        .def(nb::init<>())
        .def_rw(FIELD(output_dir))
        .def_rw(FIELD(per_device_train_batch_size))
        .def_rw(FIELD(gradient_accumulation_steps))
        .def_rw(FIELD(num_train_epochs))
        .def_rw(FIELD(max_steps))
        .def_rw(FIELD(shuffle))
        .def_rw(FIELD(streaming))
        .def_rw(FIELD(dataloader_drop_last))
        .def_rw(FIELD(seed))
        .def_rw(FIELD(data_seed))
        .def_rw(FIELD(learning_rate))
        .def_rw(FIELD(lr_scheduler_type))
        .def_rw(FIELD(lr_scheduler_kwargs))
        .def_rw(FIELD(warmup_steps))
        .def_rw(FIELD(weight_decay))
        .def_rw(FIELD(adam_beta1))
        .def_rw(FIELD(adam_beta2))
        .def_rw(FIELD(adam_epsilon))
        .def_rw(FIELD(adam_8bit))
        .def_rw(FIELD(max_grad_norm))
        .def_rw(FIELD(router_aux_loss_coef))
        .def_rw(FIELD(sync_ref_model))
        .def_rw(FIELD(ref_model_mixup_alpha))
        .def_rw(FIELD(ref_model_sync_steps))
        .def_rw(FIELD(logging_strategy))
        .def_rw(FIELD(logging_steps))
        .def_rw(FIELD(logging_first_step))
        .def_rw(FIELD(eval_strategy))
        .def_rw(FIELD(eval_steps))
        .def_rw(FIELD(eval_on_start))
        .def_rw(FIELD(eval_delay))
        .def_rw(FIELD(eval_set_names))
        .def_rw(FIELD(save_strategy))
        .def_rw(FIELD(save_steps))
        .def_rw(FIELD(save_total_limit))
        .def_rw(FIELD(save_only_model))
        .def_rw(FIELD(load_best_model_at_end))
        .def_rw(FIELD(metric_for_best_model))
        .def_rw(FIELD(greater_is_better));
  }
  {
    using Bound = SftOptions;
    nb::class_<Bound>(module, "SftOptions")
        .def(nb::init<>())
        .def_rw(FIELD(max_length))
        .def_rw(FIELD(truncation_mode))
        .def_rw(FIELD(packing))
        .def_rw(FIELD(packing_strategy))
        .def_rw(FIELD(loss_type))
        .def_rw(FIELD(eval_packing))
        .def_rw(FIELD(label_smoothing_factor))
        .def_rw(FIELD(neftune_noise_alpha));
  }
  {
    using Bound = OnlineOptions;
    nb::class_<Bound>(module, "OnlineOptions")
        .def(nb::init<>())
        .def_rw(FIELD(sampling))
        .def_rw(FIELD(reward_names))
        .def_rw(FIELD(reward_weights))
        .def_rw(FIELD(given_rollouts))
        .def_rw(FIELD(reward_models))
        .def_rw(FIELD(share_prompts));
  }
  {
    using Bound = GroupOptions;
    nb::class_<Bound, OnlineOptions>(module, "GroupOptions")
        .def(nb::init<>())
        .def_rw(FIELD(num_generations))
        .def_rw(FIELD(num_generations_eval))
        .def_rw(FIELD(max_prompt_length))
        .def_rw(FIELD(max_completion_length))
        .def_rw(FIELD(steps_per_generation))
        .def_rw(FIELD(num_iterations))
        .def_rw(FIELD(max_staleness))
        .def_rw(FIELD(max_tool_calling_iterations))
        .def_rw(FIELD(mask_truncated_completions))
        .def_rw(FIELD(epsilon))
        .def_rw(FIELD(epsilon_high))
        .def_rw(FIELD(beta))
        .def_rw(FIELD(disable_dropout));
  }
  {
    using Bound = EntropyOptions;
    nb::class_<Bound>(module, "EntropyOptions")
        .def(nb::init<>())
        .def_rw(FIELD(top_entropy_quantile))
        .def_rw(FIELD(entropy_coef))
        .def_rw(FIELD(use_adaptive_entropy))
        .def_rw(FIELD(entropy_coef_min))
        .def_rw(FIELD(entropy_coef_max))
        .def_rw(FIELD(entropy_coef_delta))
        .def_rw(FIELD(entropy_target));
  }
  {
    using Bound = GrpoOptions;
    nb::class_<Bound, GroupOptions>(module, "GrpoOptions")
        .def(nb::init<>())
        .def_rw(FIELD(scale_rewards))
        .def_rw(FIELD(multi_objective_aggregation))
        .def_rw(FIELD(loss_type))
        .def_rw(FIELD(importance_sampling_level))
        .def_rw(FIELD(off_policy_mask_threshold))
        .def_rw(FIELD(sapo_temperature_pos))
        .def_rw(FIELD(sapo_temperature_neg))
        .def_rw(FIELD(vespo_k_pos))
        .def_rw(FIELD(vespo_k_neg))
        .def_rw(FIELD(vespo_lambda_pos))
        .def_rw(FIELD(vespo_lambda_neg))
        .def_rw(FIELD(entropy))
        .def_rw(FIELD(delta))
        .def_rw(FIELD(use_bias_correction_kl));
  }
  {
    using Bound = RlooOptions;
    nb::class_<Bound, GroupOptions>(module, "RlooOptions")
        .def(nb::init<>())
        .def_rw(FIELD(normalize_advantages))
        .def_rw(FIELD(reward_clip_range));
  }
  {
    using Bound = OnlineDpoOptions;
    nb::class_<Bound, OnlineOptions>(module, "OnlineDpoOptions")
        .def(nb::init<>())
        .def_rw(FIELD(max_new_tokens))
        .def_rw(FIELD(max_length))
        .def_rw(FIELD(beta))
        .def_rw(FIELD(loss_type))
        .def_rw(FIELD(judge_name))
        .def_rw(FIELD(missing_eos_penalty))
        .def_rw(FIELD(disable_dropout));
  }
  {
    using Bound = DpoOptions;
    nb::class_<Bound>(module, "DpoOptions")
        .def(nb::init<>())
        .def_rw(FIELD(max_length))
        .def_rw(FIELD(truncation_mode))
        .def_rw(FIELD(loss_type))
        .def_rw(FIELD(loss_weights))
        .def_rw(FIELD(beta))
        .def_rw(FIELD(discopop_tau))
        .def_rw(FIELD(label_smoothing))
        .def_rw(FIELD(precompute_ref_log_probs))
        .def_rw(FIELD(disable_dropout))
        .def_rw(FIELD(share_prompts));
  }
  {
    using Bound = KtoOptions;
    nb::class_<Bound>(module, "KtoOptions")
        .def(nb::init<>())
        .def_rw(FIELD(max_length))
        .def_rw(FIELD(loss_type))
        .def_rw(FIELD(beta))
        .def_rw(FIELD(desirable_weight))
        .def_rw(FIELD(undesirable_weight))
        .def_rw(FIELD(per_device_eval_batch_size))
        .def_rw(FIELD(precompute_ref_log_probs))
        .def_rw(FIELD(disable_dropout));
  }
  {
    using Bound = RewardOptions;
    nb::class_<Bound>(module, "RewardOptions")
        .def(nb::init<>())
        .def_rw(FIELD(max_length))
        .def_rw(FIELD(center_rewards_coefficient))
        .def_rw(FIELD(disable_dropout))
        .def_rw(FIELD(share_prompts));
  }
  {
    using Bound = DistillationOptions;
    nb::class_<Bound>(module, "DistillationOptions")
        .def(nb::init<>())
        .def_rw(FIELD(teacher))
        .def_rw(FIELD(sampling))
        .def_rw(FIELD(beta))
        .def_rw(FIELD(max_prompt_length))
        .def_rw(FIELD(max_completion_length))
        .def_rw(FIELD(disable_dropout));
  }
  {
    using Bound = OrpoOptions;
    nb::class_<Bound>(module, "OrpoOptions")
        .def(nb::init<>())
        .def_rw(FIELD(max_length))
        .def_rw(FIELD(beta))
        .def_rw(FIELD(disable_dropout));
  }
}

void bind_hooks(nb::module_& module) {
  {
    using Bound = Rollout;
    nb::class_<Bound>(module, "Rollout")
        .def_ro(FIELD(row), nb::rv_policy::copy)
        .def_ro(FIELD(evaluating), nb::rv_policy::copy)
        .def_ro(FIELD(index), nb::rv_policy::copy)
        .def_ro(FIELD(tokens), nb::rv_policy::copy)
        .def_ro(FIELD(turn_starts), nb::rv_policy::copy);
  }
  {
    using Bound = TrainerState;
    nb::class_<Bound>(module, "TrainerState")
        .def_ro(FIELD(global_step), nb::rv_policy::copy)
        .def_ro(FIELD(max_steps), nb::rv_policy::copy)
        .def_ro(FIELD(epoch), nb::rv_policy::copy)
        .def_ro(FIELD(num_train_epochs), nb::rv_policy::copy)
        .def_ro(FIELD(num_input_tokens_seen), nb::rv_policy::copy)
        .def_ro(FIELD(logging_steps), nb::rv_policy::copy)
        .def_ro(FIELD(eval_steps), nb::rv_policy::copy)
        .def_ro(FIELD(save_steps), nb::rv_policy::copy)
        .def_ro(FIELD(best_metric), nb::rv_policy::copy)
        .def_ro(FIELD(best_global_step), nb::rv_policy::copy)
        .def_ro(FIELD(best_model_checkpoint), nb::rv_policy::copy)
        .def_ro(FIELD(expert_load), nb::rv_policy::copy)
        .def_ro(FIELD(log_history), nb::rv_policy::copy);
  }
  {
    using Bound = TrainerControl;
    nb::class_<Bound>(module, "TrainerControl")
        .def(nb::init<>())
        .def_rw(FIELD(should_training_stop))
        .def_rw(FIELD(should_epoch_stop))
        .def_rw(FIELD(should_log))
        .def_rw(FIELD(should_evaluate))
        .def_rw(FIELD(should_save));
  }
  nb::class_<GivenRollout>(module, "GivenRollout")
      .def(nb::init<Tokens, Tokens, std::vector<bool>>(), nb::arg("prompt"), nb::arg("completion"), nb::arg("is_own"));
  nb::enum_<Event>(module, "Event")
      .value("train_begin", Event::train_begin)
      .value("epoch_begin", Event::epoch_begin)
      .value("step_begin", Event::step_begin)
      .value("step_end", Event::step_end)
      .value("log", Event::log)
      .value("evaluate", Event::evaluate)
      .value("save", Event::save)
      .value("epoch_end", Event::epoch_end)
      .value("train_end", Event::train_end);
  nb::class_<Hooks>(module, "Hooks")
      .def("__init__", &make_hooks, nb::arg("on_event"), nb::arg("on_checkpoint"), nb::arg("reward").none(),
           nb::arg("judge") = nb::none(), nb::arg("tools") = nb::none(), nb::arg("on_advantages") = nb::none(),
           nb::arg("evaluate_set") = nb::none(), nb::arg("rollouts") = nb::none());
}

void bind_data(nb::module_& module) {
  {
    using Bound = Row;
    nb::class_<Bound>(module, "Row")
        .def(nb::init<Tokens, Tokens>(), nb::arg("input_ids"), nb::arg("labels"))
        .def_ro(FIELD(input_ids), nb::rv_policy::copy)
        .def_ro(FIELD(labels), nb::rv_policy::copy);
  }
  {
    using Bound = DataPreview;
    nb::class_<Bound>(module, "DataPreview")
        .def_ro(FIELD(first), nb::rv_policy::copy)
        .def_ro(FIELD(rows), nb::rv_policy::copy)
        .def_ro(FIELD(cut), nb::rv_policy::copy)
        .def_ro(FIELD(dropped), nb::rv_policy::copy);
  }
  nb::class_<Pair>(module, "Pair")
      .def(nb::init<Tokens, Tokens, Tokens, double>(), nb::arg("prompt"), nb::arg("chosen"), nb::arg("rejected"),
           nb::arg("margin") = 0.0);
  {
    using Bound = Prediction;
    nb::class_<Bound>(module, "Prediction")
        .def_ro(FIELD(tokens), nb::rv_policy::copy)
        .def_ro(FIELD(labels), nb::rv_policy::copy)
        .def_ro(FIELD(values), nb::rv_policy::copy);
  }
  nb::class_<Unpaired>(module, "Unpaired")
      .def(nb::init<Tokens, Tokens, bool>(), nb::arg("prompt"), nb::arg("completion"), nb::arg("label"));
}

template <class Options, class Item, class EvalData>
void add_factory(nb::class_<Trainer>& trainer, const char* name,
                 Trainer (*factory)(const ModelOptions&, const EngineOptions&, const TrainOptions&, const Options&,
                                    Feed<Item>, EvalData, const Engine*)) {
  const auto fed = [factory](const ModelOptions& model, const EngineOptions& engine, const TrainOptions& train,
                             const Options& options, const typename Feed<Item>::Source& data, EvalData eval_data,
                             const Engine* earlier) {
    return factory(model, engine, train, options, Feed<Item>(data), std::forward<EvalData>(eval_data), earlier);
  };
  trainer.def_static(name, fed, nb::arg("model"), nb::arg("engine"), nb::arg("train"), nb::arg("options"),
                     nb::arg("data"), nb::arg("eval_data"), nb::arg("earlier").none(), WithoutGil());
}

}  // namespace

void bind_trainer(nb::module_& module) {
  bind_training_options(module);
  bind_hooks(module);
  bind_data(module);
  nb::class_<Trainer> trainer(module, "Trainer");
  add_factory(trainer, "sft", &Trainer::sft);
  add_factory(trainer, "dpo", &Trainer::dpo);
  add_factory(trainer, "online_dpo", &Trainer::online_dpo);
  add_factory(trainer, "grpo", &Trainer::grpo);
  add_factory(trainer, "rloo", &Trainer::rloo);
  add_factory(trainer, "kto", &Trainer::kto);
  add_factory(trainer, "orpo", &Trainer::orpo);
  add_factory(trainer, "reward", &Trainer::reward);
  add_factory(trainer, "distillation", &Trainer::distillation);
  trainer.def("engine", &Trainer::engine)
      .def("state", &Trainer::state, nb::rv_policy::reference_internal)
      .def("preview", &Trainer::preview)
      .def("log_folder", &Trainer::log_folder)
      .def("check_best_metric", &Trainer::check_best_metric)
      .def("train", &Trainer::train, nb::arg("hooks"), nb::arg("resume_from"),
           nb::arg("on_accepted").none() = nb::none(), WithoutGil())
      .def("predict", &Trainer::predict, nb::arg("hooks"), nb::arg("data").none(), WithoutGil())
      .def("evaluate", &Trainer::evaluate, nb::arg("hooks"), nb::arg("data").none(), nb::arg("prefix"), WithoutGil());
  module.def("last_checkpoint", &last_checkpoint);
}

}  // namespace onefit::bindings
