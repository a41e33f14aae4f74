"""The vision towers that the engine builds."""

from collections.abc import Mapping
from typing import Any

# For each `model_type`, whose way of preparing images it follows.
TOWERS = {
    **dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_5_moe"), "qwen"),
    **dict.fromkeys(("idefics3", "smolvlm"), "smolvlm"),
    "gemma3": "gemma3",
    "gemma4": "gemma4",
}


def has_tower(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in TOWERS and bool(config.get("vision_config"))
