"""A small trainer of each kind."""

import oracle

import onefit


def make_trainer(kind, model, rows, **options):
    if kind in ("sft", "dpo", "kto", "orpo"):
        return getattr(onefit, f"{kind.upper()}Trainer")(model, train_dataset=rows, **options)
    if kind == "reward":
        return onefit.RewardTrainer(model, train_dataset=rows, **options)
    options = {"reward_funcs": oracle.id_sum} | options
    if kind in ("grpo", "rloo"):
        options = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4} | options
        return getattr(onefit, f"{kind.upper()}Trainer")(model, train_dataset=rows, **options)
    return onefit.OnlineDPOTrainer(model, train_dataset=rows, max_new_tokens=4, **options)
