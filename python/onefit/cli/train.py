"""`onefit sft` and `onefit grpo`, and their plans."""

import tempfile
from collections.abc import Sequence
from typing import Any

from onefit.cli.inputs import DataFlags, LoraFlags, ModelFlags, RewardFlags
from onefit.console import log
from onefit.grpo import GRPOConfig, GRPOTrainer
from onefit.model import Model
from onefit.options import unsupported
from onefit.plan import Plan
from onefit.rewards import RewardFunction
from onefit.sft import SFTConfig, SFTTrainer
from onefit.trainer import Trainer
from onefit.training_config import TrainingConfig

_ASSUMED_TOKENS = 1024


def sft(model: ModelFlags, lora: LoraFlags, data: DataFlags, config: SFTConfig) -> None:
    _train(_sft_trainer(model, lora, data, config, plan_only=False))


def plan_sft(model: ModelFlags, lora: LoraFlags, data: DataFlags, config: SFTConfig) -> Plan:
    return _sft_trainer(model, lora, data, config, plan_only=True).plan


def grpo(model: ModelFlags, lora: LoraFlags, data: DataFlags, rewards: RewardFlags, config: GRPOConfig) -> None:
    _train(_grpo_trainer(model, lora, data, rewards, config, plan_only=False))


def plan_grpo(model: ModelFlags, lora: LoraFlags, data: DataFlags, rewards: RewardFlags, config: GRPOConfig) -> Plan:
    return _grpo_trainer(model, lora, data, rewards, config, plan_only=True).plan


def _train(trainer: Trainer[Any]) -> None:
    with trainer:
        print(trainer.plan, flush=True)
        trainer.train()
        trainer.save_model()
    log.info("Saved to %s.", trainer.args.output_dir)


def _sft_trainer(
    flags: ModelFlags, lora: LoraFlags, data: DataFlags, config: SFTConfig, *, plan_only: bool
) -> SFTTrainer:
    model = _open(flags, config, plan_only)
    evaluates = config.eval_strategy != "no" or config.eval_on_start or data.eval_dataset_name is not None
    if plan_only and data.dataset_name is None:
        length = _assumed_length("row", [config.max_length, _longest_sequence(model, config)])
        ids = [0] * length
        rows_a_pack = -(-(config.max_length or length) // length) if config.packing else 1
        rows: Any = [{"input_ids": ids, "labels": ids}] * (_rows_a_step(config) * rows_a_pack)
        eval_rows = rows if evaluates else None
    else:
        rows, eval_rows = data.train_data(), data.eval_data() if evaluates else None
    return SFTTrainer(model, config, train_dataset=rows, eval_dataset=eval_rows, peft_config=lora.config())


def _grpo_trainer(
    flags: ModelFlags, lora: LoraFlags, data: DataFlags, rewards: RewardFlags, config: GRPOConfig, *, plan_only: bool
) -> GRPOTrainer:
    if data.eval_dataset_name is not None:
        raise unsupported("eval_dataset_name", data.eval_dataset_name)
    model = _open(flags, config, plan_only)
    if plan_only and not rewards.reward_funcs:
        functions: list[RewardFunction] = [lambda **arguments: []] * len(config.reward_weights or [1])
    else:
        functions = rewards.functions()
    if plan_only and data.dataset_name is None:
        longest = _longest_sequence(model, config)
        room = longest and longest - config.max_completion_length
        rows: Any = [{"prompt": [0] * _assumed_length("prompt", [config.max_prompt_length, room])}] * _rows_a_step(
            config
        )
    else:
        rows = data.train_data()
    return GRPOTrainer(model, functions, config, rows, peft_config=lora.config())


def _open(flags: ModelFlags, config: TrainingConfig, plan_only: bool) -> Model:
    if plan_only:
        config.output_dir = tempfile.gettempdir()  # A trainer creates its folder, and a plan must leave none behind.
    options, config.model_init_kwargs = config.model_init_kwargs or {}, None
    return flags.open(plan_only=plan_only, **options)


def _longest_sequence(model: Model, config: TrainingConfig) -> int | None:
    return config.max_model_len or getattr(model.config, "max_position_embeddings", None)


def _rows_a_step(config: TrainingConfig) -> int:
    return max(1, config.per_device_train_batch_size * config.gradient_accumulation_steps)


def _assumed_length(unit: str, limits: Sequence[int | None]) -> int:
    length = max(1, min(limit for limit in (_ASSUMED_TOKENS, *limits) if limit is not None))
    log.info("No data was given, so the plan assumes %s tokens a %s.", f"{length:,}", unit)
    return length
