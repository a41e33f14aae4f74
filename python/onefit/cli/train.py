"""The training commands and their plans. With no data, a plan gets rows of the longest kind."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from onefit.cli.inputs import DataFlags, LoraFlags, ModelFlags
from onefit.cli.scoring import JudgeFlags, RewardFlags, ToolFlags
from onefit.cli.serve import TrainingServerFlags
from onefit.config.distillation import DistillationConfig
from onefit.config.dpo import DPOConfig
from onefit.config.group import GroupConfig
from onefit.config.grpo import GRPOConfig
from onefit.config.kto import KTOConfig
from onefit.config.online_dpo import OnlineDPOConfig
from onefit.config.orpo import ORPOConfig
from onefit.config.reward import RewardConfig
from onefit.config.rloo import RLOOConfig
from onefit.config.sft import SFTConfig
from onefit.config.training import TrainingConfig
from onefit.console import log
from onefit.data.records import Data
from onefit.errors import OnefitError
from onefit.models.model import Model
from onefit.plan import Plan
from onefit.ranks import count_replicas, place
from onefit.trainers.distillation import DistillationTrainer
from onefit.trainers.dpo import DPOTrainer
from onefit.trainers.grpo import GRPOTrainer
from onefit.trainers.kto import KTOTrainer
from onefit.trainers.online_dpo import OnlineDPOTrainer
from onefit.trainers.orpo import ORPOTrainer
from onefit.trainers.reward import RewardTrainer
from onefit.trainers.rloo import RLOOTrainer
from onefit.trainers.sft import SFTTrainer
from onefit.trainers.trainer import Trainer

_ASSUMED_TOKENS = 1024


class TrainingJob(NamedTuple):
    """What every training command opens first."""

    model: Model
    peft_config: object
    data: DataFlags
    config: TrainingConfig
    plan_only: bool

    def arguments(self, assumed_rows: Callable[[], Data]) -> dict[str, Any]:
        config, data = self.config, self.data
        evaluates = config.eval_strategy != "no" or config.eval_on_start or data.eval_dataset_name is not None
        if self.plan_only and data.dataset_name is None and not data.dry_run:
            rows = assumed_rows()
            eval_rows = rows if evaluates else None
        else:
            rows, eval_rows = data.train_data(), data.eval_data() if evaluates else None
        return {"args": config, "train_dataset": rows, "eval_dataset": eval_rows, "peft_config": self.peft_config}

    def assumed_ids(self, unit: str, limit: int | None, beside: int = 0) -> list[int]:
        """As many as `limit` or max_model_len lets through, with room for `beside` more in the sequence."""
        length = self.config.max_model_len
        if limit is None and length is None:
            limit = _ASSUMED_TOKENS
        length = length or getattr(self.model.config, "max_position_embeddings", None)
        tokens = max(1, min(each for each in (limit, length and length - beside) if each is not None))
        log.info("No data was given, so the plan assumes %s tokens a %s.", f"{tokens:,}", unit)
        return [0] * tokens

    def rows_a_step(self) -> int:
        return max(1, self.batch() * self.config.gradient_accumulation_steps)

    def batch(self) -> int:
        return self.config.per_device_train_batch_size * count_replicas(place(self.config))


def sft(job: TrainingJob, config: SFTConfig) -> SFTTrainer:
    def rows() -> Data:
        return [{"input_ids": job.assumed_ids("row", config.max_length)}] * job.rows_a_step()

    return SFTTrainer(job.model, **job.arguments(rows))


def _assumed_pairs(job: TrainingJob, max_length: int | None) -> Data:
    ids = job.assumed_ids("row", max_length)
    return [{"prompt": ids[:1], "chosen": ids[1:], "rejected": ids[1:]}] * job.rows_a_step()


def dpo(job: TrainingJob, config: DPOConfig) -> DPOTrainer:
    return DPOTrainer(job.model, **job.arguments(lambda: _assumed_pairs(job, config.max_length)))


def orpo(job: TrainingJob, config: ORPOConfig) -> ORPOTrainer:
    return ORPOTrainer(job.model, **job.arguments(lambda: _assumed_pairs(job, config.max_length)))


def reward(job: TrainingJob, config: RewardConfig) -> RewardTrainer:
    def rows() -> Data:
        """The sides differ from their first token on, and neither ends in padding."""
        rest = job.assumed_ids("row", config.max_length)[2:]
        tokenizer = job.model.find_tokenizer()
        special = {getattr(job.model.config, "pad_token_id", None), *(tokenizer.all_special_ids if tokenizer else ())}
        last = next(token for token in itertools.count() if token not in special)
        return [{"chosen": [0, *rest, last], "rejected": [1, *rest, last]}] * job.rows_a_step()

    return RewardTrainer(job.model, **job.arguments(rows))


def kto(job: TrainingJob, config: KTOConfig) -> KTOTrainer:
    def rows() -> Data:
        ids = job.assumed_ids("row", config.max_length)
        return [{"prompt": ids[:1], "completion": ids[1:], "label": True}] * job.rows_a_step()

    return KTOTrainer(job.model, **job.arguments(rows))


def _assumed_prompts(job: TrainingJob, config: GroupConfig) -> Data:
    ids = job.assumed_ids("prompt", config.max_prompt_length, beside=config.max_completion_length)
    sampled = job.batch() * (config.steps_per_generation or 1)
    return [{"prompt": ids}] * max(job.rows_a_step(), sampled, config.generation_batch_size or 0)


def rloo(job: TrainingJob, rewards: RewardFlags, config: RLOOConfig) -> RLOOTrainer:
    sources = rewards.sources(job.plan_only, config.reward_weights)
    return RLOOTrainer(job.model, sources, **job.arguments(lambda: _assumed_prompts(job, config)))


def grpo(job: TrainingJob, rewards: RewardFlags, tools: ToolFlags, config: GRPOConfig) -> GRPOTrainer:
    sources = rewards.sources(job.plan_only, config.reward_weights)
    functions = None if job.plan_only and job.data.dataset_name is None else tools.functions()
    return GRPOTrainer(job.model, sources, tools=functions, **job.arguments(lambda: _assumed_prompts(job, config)))


def distillation(job: TrainingJob, config: DistillationConfig) -> DistillationTrainer:
    def rows() -> Data:
        ids = job.assumed_ids("prompt", config.max_prompt_length, beside=config.max_completion_length)
        return [{"prompt": ids}] * job.rows_a_step()

    if config.teacher_model_name_or_path is None:
        raise OnefitError("Name the teacher with --teacher_model_name_or_path.")
    flags = ModelFlags(model_name_or_path=config.teacher_model_name_or_path)
    teacher = flags.open(plan_only=job.plan_only, **config.teacher_options())
    config.teacher_model_revision = config.teacher_model_init_kwargs = None
    return DistillationTrainer(job.model, teacher, **job.arguments(rows))


def online_dpo(job: TrainingJob, rewards: RewardFlags, judge: JudgeFlags, config: OnlineDPOConfig) -> OnlineDPOTrainer:
    def rows() -> Data:
        limit = config.max_length and config.max_length - config.max_new_tokens
        ids = job.assumed_ids("prompt", limit, beside=config.max_new_tokens)
        return [{"prompt": ids}] * job.rows_a_step()

    ranked_otherwise = (judge.judge or config.reward_model_path) and not rewards.given()
    sources = None if ranked_otherwise else rewards.sources(job.plan_only, config.reward_weights)
    return OnlineDPOTrainer(job.model, reward_funcs=sources, judge=judge.make(job.plan_only), **job.arguments(rows))


def run(
    make: Callable[..., Trainer[Any]],
    model: ModelFlags,
    lora: LoraFlags,
    data: DataFlags,
    server: TrainingServerFlags,
    *own: Any,
) -> None:
    serves = server.wanted()
    if data.dry_run:
        with _trainer(make, model, lora, data, *own, plan_only=True) as trainer:
            print(trainer.plan, trainer.preview(), sep="\n\n")
        return
    with _trainer(make, model, lora, data, *own, plan_only=False) as trainer:
        print(trainer.plan, flush=True)
        if serves:
            trainer.serve(server)
        trainer.train()
        trainer.save_model()
    log.info("Saved to %s.", trainer.args.output_dir)


def plan(
    make: Callable[..., Trainer[Any]],
    model: ModelFlags,
    lora: LoraFlags,
    data: DataFlags,
    server: TrainingServerFlags,
    *own: Any,
) -> Plan:
    with _trainer(make, model, lora, data, *own, plan_only=True) as trainer:
        return trainer.plan


@contextmanager
def _trainer(
    make: Callable[..., Trainer[Any]], model: ModelFlags, lora: LoraFlags, data: DataFlags, *own: Any, plan_only: bool
) -> Iterator[Trainer[Any]]:
    """`own` are the command's own flags, and last its config."""
    config: TrainingConfig = own[-1]
    options, config.model_init_kwargs = config.model_init_kwargs or {}, None
    with ExitStack() as stack:
        if plan_only:  # A trainer creates and claims its folder, and a plan must touch no real one.
            config.output_dir = stack.enter_context(tempfile.TemporaryDirectory())
        opened = model.open(plan_only=plan_only, is_classifier=isinstance(config, RewardConfig), **options)
        job = TrainingJob(opened, lora.config(), data, config, plan_only)
        yield stack.enter_context(make(job, *own))
