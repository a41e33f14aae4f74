"""Group relative policy optimisation, with rollouts from the weights being trained."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from onefit import _core
from onefit.chat import Template, is_conversation, read_messages
from onefit.data import Data, Record, read_records
from onefit.errors import OnefitError, blame
from onefit.model import ModelLike
from onefit.options import refuse, unsupported
from onefit.rewards import RewardFunction, Rewards
from onefit.sampling import SamplingParams
from onefit.tokenizer import Tokenizer, check_text, encode, require, token_ids
from onefit.trainer import Metrics, RewardHook, Trainer
from onefit.training_config import TrainingConfig

_NOT_FOR_ROLLOUTS = {
    "n": "Set num_generations.",
    "max_tokens": "Set max_completion_length.",
    **dict.fromkeys(("logprobs", "prompt_logprobs", "detokenize", "skip_special_tokens"), ""),
    "include_stop_str_in_output": "Reward functions always see the stop string.",
}


@dataclass(init=False)
class GRPOConfig(TrainingConfig):
    learning_rate: float = 1e-6
    shuffle_dataset: bool = True
    num_generations: int = 8
    max_prompt_length: int | None = None  # A longer prompt keeps its end.
    max_completion_length: int = 512
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    generation_device: str | None = None

    temperature: float = 1.0
    top_k: int | None = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict[str, Any] | None = None  # Fields of SamplingParams. They win over those above.
    chat_template_kwargs: dict[str, Any] | None = None

    reward_weights: list[float] | None = None
    scale_rewards: Literal["group", "batch", "none"] | bool = "group"
    mask_truncated_completions: bool = False

    RENAMED: ClassVar[Mapping[str, str]] = {
        "vllm_device": "generation_device",
        "vllm_max_model_len": "max_model_len",
        "vllm_max_model_length": "max_model_len",
    }
    UNNEEDED = frozenset(
        # Rollouts come from the weights being trained.
        {"use_vllm", "vllm_mode", "vllm_model_impl", "vllm_enable_sleep_mode", "vllm_gpu_memory_utilization"}
        | {"vllm_server_base_url", "vllm_server_host", "vllm_server_port", "vllm_server_timeout", "vllm_group_port"}
        | {"vllm_tensor_parallel_size", "vllm_dtype", "cache_implementation", "ds3_gather_for_generation"}
        | {"use_transformers_paged", "use_transformers_continuous_batching", "transformers_continuous_batching_config"}
        # Each rollout is used once, by the policy that made it, so there is nothing to clip or correct.
        | {"epsilon", "epsilon_high", "vllm_importance_sampling_correction", "vllm_importance_sampling_mode"}
        | {"vllm_importance_sampling_cap", "vllm_importance_sampling_clip_max", "vllm_importance_sampling_clip_min"}
    )
    REFUSED: ClassVar[Mapping[str, object]] = {
        "beta": 0.0,
        "loss_type": "dapo",
        "num_iterations": 1,
        "importance_sampling_level": "token",
        "multi_objective_aggregation": "sum_then_normalize",
        "top_entropy_quantile": 1.0,
        "eval_strategy": "no",
        "entropy_coef": 0.0,
        "entropy_coef_min": 0.0,
        "entropy_coef_max": 1.0,
        "entropy_coef_delta": 0.005,
        "entropy_target": 0.2,
        "ref_model_mixup_alpha": 0.6,
        "ref_model_sync_steps": 512,
        "sapo_temperature_neg": 1.05,
        "sapo_temperature_pos": 1.0,
        **dict.fromkeys(("vespo_k_pos", "vespo_lambda_neg"), 2.0),
        **dict.fromkeys(("vespo_k_neg", "vespo_lambda_pos"), 3.0),
        **dict.fromkeys(("log_multimodal", "use_bias_correction_kl"), True),
        **dict.fromkeys(("cast_lm_head_to_fp32", "disable_dropout", "eval_on_start", "load_best_model_at_end"), False),
        **dict.fromkeys(("log_completions", "log_unique_prompts", "remove_unused_columns", "sync_ref_model"), False),
        "use_adaptive_entropy": False,
        **dict.fromkeys(("delta", "log_completions_hub_repo", "max_tool_calling_iterations", "num_generations_eval")),
        **dict.fromkeys(("num_completions_to_print", "off_policy_mask_threshold", "vllm_structured_outputs_regex")),
    }

    def grpo_options(self, reward_names: list[str]) -> _core.GrpoOptions:
        steps = self.gradient_accumulation_steps
        implied = {"steps_per_generation": steps, "generation_batch_size": steps * self.per_device_train_batch_size}
        for name, value in implied.items():
            if getattr(self, name) not in (None, value):
                raise unsupported(
                    name, getattr(self, name), f"Each optimiser step makes its own rollouts: use {value}."
                )
        if self.generation_device not in (None, "auto", self.named_device()):
            raise unsupported("generation_device", self.generation_device, "Rollouts run on `device`; leave it out.")
        return self.fill(
            _core.GrpoOptions(),
            sampling=self._sampling().to_core(),
            reward_names=reward_names,
            reward_weights=self.reward_weights or [],
            scale_rewards="group" if self.scale_rewards is True else self.scale_rewards or "none",
        )

    def _sampling(self) -> SamplingParams:
        extra = self.generation_kwargs or {}
        for name in extra.keys() & _NOT_FOR_ROLLOUTS.keys():
            raise unsupported(f"generation_kwargs: {name}", extra[name], _NOT_FOR_ROLLOUTS[name])
        own = {
            "temperature": self.temperature,
            "top_k": self.top_k or 0,
            "top_p": self.top_p,
            "min_p": self.min_p or 0,
            "repetition_penalty": self.repetition_penalty,
            "max_tokens": None,
        }
        return SamplingParams(**(own | extra))


class GRPOTrainer(Trainer[GRPOConfig]):
    """A reward function takes `prompts`, `completions`, `completion_ids` and the data's other columns, by keyword."""

    def __init__(
        self,
        model: ModelLike,
        reward_funcs: RewardFunction | Sequence[RewardFunction] | None = None,
        args: object = None,
        train_dataset: Data | None = None,
        eval_dataset: None = None,
        processing_class: "Tokenizer | None" = None,
        *,
        callbacks: Iterable[object] | None = None,
        peft_config: object = None,
        **options: Any,
    ) -> None:
        if eval_dataset is not None:
            refuse(eval_dataset=type(eval_dataset).__name__)
        super().__init__(GRPOConfig, model, args, processing_class, callbacks, peft_config, options)
        config = self.args
        if config.max_prompt_length is not None and config.max_prompt_length < 1:
            raise OnefitError(f"max_prompt_length must be at least 1, not {config.max_prompt_length}.")
        records = read_records("train_dataset", train_dataset, ["prompt"])
        self._rewards = Rewards(reward_funcs, [record.columns for record in records], self.processing_class)
        grpo = config.grpo_options(self._rewards.names)
        prompts = [self._prompt_ids(record)[-(config.max_prompt_length or 0) :] for record in records]
        placement = self.model.core_options(config, self.processing_class)
        train = config.train_options(shuffle=config.shuffle_dataset)
        self._adopt(_core.Trainer.grpo(*placement, train, grpo, prompts, self.model.trained_core()))
        self._engine.prepare_stops([grpo.sampling])

    def close(self) -> None:
        super().close()
        self._rewards.close()

    def _reward_hook(self) -> RewardHook:
        return functools.partial(self._rewards.score, state=self.state)

    def _extra_logs(self) -> Metrics:
        return self._rewards.take_metrics()

    def _prompt_ids(self, record: Record) -> list[int]:
        with blame(record.where):
            prompt = record.columns.get("prompt")
            if prompt is None:
                raise OnefitError(f"expected the column prompt, but found {list(record.columns)}.")
            if isinstance(prompt, str):
                return encode(self.processing_class, [check_text("prompt", prompt)], templated=False)[0]
            if is_conversation(prompt):
                tokenizer = require(self.processing_class)
                template = Template(tokenizer, **self.args.chat_template_kwargs or {})
                return encode(tokenizer, [template.prompt(read_messages("prompt", prompt))], templated=True)[0]
            return token_ids("a prompt that is neither text nor messages", prompt)
