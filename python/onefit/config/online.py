"""The options that GRPO, RLOO and Online DPO share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from onefit import _core
from onefit.config.options import unsupported
from onefit.config.sampling import SamplingParams
from onefit.config.training import TrainingConfig

_NOT_FOR_ROLLOUTS = {
    "n": "The trainer sets it: see num_generations.",
    "max_tokens": "Set max_completion_length for GRPO and RLOO, or max_new_tokens for Online DPO.",
    **dict.fromkeys(("logprobs", "prompt_logprobs", "detokenize", "skip_special_tokens"), ""),
    "include_stop_str_in_output": "Reward functions always see the stop string.",
}


@dataclass(init=False)
class OnlineConfig(TrainingConfig):
    generation_device: str | None = None
    share_prompts: bool = True  # Computes a prompt once for its completions. The gradient is the same.
    reward_weights: list[float] | None = None

    temperature: float = 1.0
    top_k: int | None = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict[str, Any] | None = None  # Fields of SamplingParams. They win over those above.
    chat_template_kwargs: dict[str, Any] | None = None
    vllm_structured_outputs_regex: str | None = None

    RENAMED: ClassVar[Mapping[str, str]] = {"vllm_device": "generation_device"}
    UNNEEDED = frozenset(
        # Rollouts come from the weights being trained.
        {"use_vllm", "vllm_mode", "vllm_model_impl", "vllm_enable_sleep_mode", "vllm_gpu_memory_utilization"}
        | {"vllm_server_base_url", "vllm_server_host", "vllm_server_port", "vllm_server_timeout", "vllm_group_port"}
        | {"vllm_tensor_parallel_size", "cache_implementation", "ds3_gather_for_generation"}
    )
    REFUSED: ClassVar[Mapping[str, object]] = {"remove_unused_columns": False}

    def engine_options(self, default_device: str | None, **overrides: object) -> _core.EngineOptions:
        device = "" if self.generation_device in (None, "auto") else self.generation_device
        return super().engine_options(default_device, generation_device=device, **overrides)

    def prompt_limit(self) -> int | None:
        """No prompt keeps more tokens than this."""
        raise NotImplementedError

    def completion_limit(self) -> int:
        raise NotImplementedError

    def prompts_for_run(self, replicas: int) -> int:
        """How many `max_steps` take."""
        return self.max_steps * self.gradient_accumulation_steps * self.per_device_train_batch_size * replicas

    def sampling_params(self) -> SamplingParams:
        extra = self.generation_kwargs or {}
        for name in extra.keys() & _NOT_FOR_ROLLOUTS.keys():
            raise unsupported(f"generation_kwargs: {name}", extra[name], _NOT_FOR_ROLLOUTS[name])
        own: dict[str, Any] = {
            "temperature": self.temperature,
            "top_k": self.top_k or 0,
            "top_p": self.top_p,
            "min_p": self.min_p or 0,
            "repetition_penalty": self.repetition_penalty,
            "max_tokens": None,
        }
        if self.vllm_structured_outputs_regex is not None:
            own["structured_outputs"] = {"regex": self.vllm_structured_outputs_regex}
        return SamplingParams(**(own | extra))
