"""The options that GRPO and RLOO share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from onefit.config.online import OnlineConfig
from onefit.errors import OnefitError


@dataclass(init=False)
class GroupConfig(OnlineConfig):
    learning_rate: float = 1e-6
    shuffle_dataset: bool = True
    num_generations: int = 8
    num_generations_eval: int | None = None
    max_prompt_length: int | None = None  # A longer prompt keeps its end.
    max_completion_length: int = 512
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    num_iterations: int = 1

    mask_truncated_completions: bool = False
    epsilon: float = 0.2
    epsilon_high: float | None = None
    beta: float = 0.0
    router_aux_loss_coef: float | None = None  # Default: the model's.
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    disable_dropout: bool = False

    log_completions: bool = False
    num_completions_to_print: int | None = None
    log_unique_prompts: bool = False

    RENAMED: ClassVar[Mapping[str, str]] = {"vllm_max_model_length": "max_model_len"}
    UNNEEDED = frozenset(
        {"use_transformers_paged", "use_transformers_continuous_batching", "transformers_continuous_batching_config"}
    )
    REFUSED: ClassVar[Mapping[str, object]] = {"log_multimodal": True}

    def prompt_limit(self) -> int | None:
        return self.max_prompt_length

    def completion_limit(self) -> int:
        return self.max_completion_length

    def prompts_for_run(self, replicas: int) -> int:
        slices = self.rollout_steps(replicas) or self.gradient_accumulation_steps
        rounds = math.ceil(self.max_steps * self.gradient_accumulation_steps / max(1, slices * self.num_iterations))
        return rounds * math.ceil(slices * self.per_device_train_batch_size * replicas / max(1, self.num_generations))

    def rollout_steps(self, replicas: int) -> int | None:
        """`steps_per_generation`, which `generation_batch_size` may give."""
        steps, size, batch = self.steps_per_generation, self.generation_batch_size, self.per_device_train_batch_size
        if size is not None:
            steps = steps or size // max(batch * replicas, 1)
            if steps * batch * replicas != size:
                factors = f"per_device_train_batch_size={batch}" + (
                    f" times {replicas} devices" if replicas > 1 else ""
                )
                raise OnefitError(
                    f"generation_batch_size={size} must be {factors} times a whole number, "
                    "which is steps_per_generation."
                )
        return steps
