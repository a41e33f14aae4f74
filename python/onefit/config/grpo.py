"""TRL's options for GRPO."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from onefit.config.group import GroupConfig


@dataclass(init=False)
class GRPOConfig(GroupConfig):
    max_tool_calling_iterations: int | None = None
    max_staleness: int = 0  # The most updates that a rollout may span. Zero is on-policy.

    scale_rewards: Literal["group", "batch", "none"] | bool = "group"
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"] = "dapo"
    importance_sampling_level: Literal["token", "sequence"] = "token"
    delta: float | None = None
    use_bias_correction_kl: bool = True
    off_policy_mask_threshold: float | None = None
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    vespo_k_pos: float = 2.0
    vespo_k_neg: float = 3.0
    vespo_lambda_pos: float = 3.0
    vespo_lambda_neg: float = 2.0

    top_entropy_quantile: float = 1.0
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2

    UNNEEDED = frozenset(
        # Sampler and trainer are one model, so there is nothing to correct.
        {"vllm_importance_sampling_correction", "vllm_importance_sampling_mode", "vllm_importance_sampling_cap"}
        | {"vllm_importance_sampling_clip_max", "vllm_importance_sampling_clip_min"}
    )
    REFUSED: ClassVar[Mapping[str, object]] = {"cast_lm_head_to_fp32": False, "log_completions_hub_repo": None}

    def reward_scaling(self) -> str:
        return "group" if self.scale_rewards is True else self.scale_rewards or "none"
