"""The members of transformers' Trainer that have no counterpart here, and what to do in their place."""

from onefit.errors import OnefitError
from onefit.missing import by_name

# Those that the loop of transformers calls or reads. To override or set one here would have no effect.
LOOP_MEMBERS = by_name(
    {
        "compute_loss compute_loss_func training_step prediction_step _compute_loss dpo_loss": (
            "The loss is computed in C++. Choose it with loss_type."
        ),
        "optimizer lr_scheduler create_optimizer create_scheduler create_optimizer_and_scheduler": (
            "Set optim, learning_rate and lr_scheduler_type in the config. state.log_history has the learning rate."
        ),
        "data_collator get_train_dataloader get_eval_dataloader _get_train_sampler _prepare_dataset _prepare_inputs": (
            "The engine makes the batches. preview() shows the first example with its labels."
        ),
        "_generate_and_score_completions _calculate_rewards": "Pass reward_funcs to the trainer.",
        "evaluation_loop": "Use compute_metrics, or a callback's on_evaluate, where model.generate works.",
        "log": "Add to `logs` in a callback's on_log.",
        "_save_checkpoint": "Use a callback's on_save.",
        "ref_model": "The reference is the model before its first step, and only the engine holds it.",
    }
)
ADVICE = LOOP_MEMBERS | by_name(
    {
        "compute_metrics": "Add metrics in a callback's on_evaluate, where model.generate works.",
        "predict": "Use evaluate(rows) for metrics, and llm.generate(prompts) or model.generate(ids) for completions.",
        "callback_handler control": "Use add_callback, remove_callback and the `control` that a callback is given.",
        "model_wrapped": "Use trainer.model.",
    }
)
OTHERWISE = "The loop is in C++, and a callback can act in it. The manual's training.md lists a trainer's members."


def refuse_overrides(cls: type) -> None:
    for name in LOOP_MEMBERS:
        if hasattr(cls, name):
            raise OnefitError(f"{cls.__name__}.{name} would never be used. {LOOP_MEMBERS[name]}")
