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
    loss_type: Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo"] = "dapo"
    importance_sampling_level: Literal["token", "sequence"] = "token"
    delta: float | None = None
    use_bias_correction_kl: bool = True

    UNNEEDED = frozenset(
        # Sampler and trainer are one model, so there is nothing to correct.
        {"vllm_importance_sampling_correction", "vllm_importance_sampling_mode", "vllm_importance_sampling_cap"}
        | {"vllm_importance_sampling_clip_max", "vllm_importance_sampling_clip_min"}
    )
    REFUSED: ClassVar[Mapping[str, object]] = {
        "top_entropy_quantile": 1.0,
        "entropy_coef": 0.0,
        "entropy_coef_min": 0.0,
        "entropy_coef_max": 1.0,
        "entropy_coef_delta": 0.005,
        "entropy_target": 0.2,
        "sapo_temperature_neg": 1.05,
        "sapo_temperature_pos": 1.0,
        **dict.fromkeys(("vespo_k_pos", "vespo_lambda_neg"), 2.0),
        **dict.fromkeys(("vespo_k_neg", "vespo_lambda_pos"), 3.0),
        **dict.fromkeys(("cast_lm_head_to_fp32", "use_adaptive_entropy"), False),
        **dict.fromkeys(("log_completions_hub_repo", "off_policy_mask_threshold")),
    }

    def reward_scaling(self) -> str:
        return "group" if self.scale_rewards is True else self.scale_rewards or "none"
