"""A small trainer of each kind."""

import oracle

import onefit

KINDS = ("dpo", "kto", "orpo", "reward", "online_dpo", "grpo", "rloo", "distillation")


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


def gradient_norms(kind, model, teacher, **options):
    """Of three steps of LoRA in fp32. Only distillation takes the `teacher`."""
    rows = [{"prompt": ids, "chosen": ids[:4], "rejected": ids[4:]} for ids in oracle.random_ids([9, 12, 7, 10])]
    options |= oracle.QUIET | {"dtype": "float32", "max_steps": 3, "learning_rate": 1e-3}
    options |= {"per_device_train_batch_size": 4} | ({"beta": 0.1} if kind in ("grpo", "rloo") else {})
    options["peft_config"] = onefit.LoraConfig(r=4, target_modules="all-linear", use_dora=kind == "orpo")
    if kind == "distillation":
        options |= {"teacher_model": teacher, "max_completion_length": 4}
        trainer = onefit.DistillationTrainer(model, train_dataset=rows, **options)
    else:
        trainer = make_trainer(kind, model, rows, **options)
    with trainer:
        trainer.train()
    norms = oracle.logged(trainer, "grad_norm")
    assert all(norms)
    return norms
