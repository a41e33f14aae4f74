"""The work in a model, from its config."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

# What an H100 sustains on large GEMMs in bf16 and in FP8, and in reading its memory.
FLOPS = 705e12
FP8_FLOPS = 1258e12
BYTES_PER_SECOND = 3.15e12

# For configs with no layer_types.
_LAYER_PATTERNS = {
    "gemma2": ["sliding_attention", "full_attention"],
    "gemma4_text": ["sliding_attention"] * 5 + ["full_attention"],
    "phi3": ["sliding_attention"],
}


class Attention(NamedTuple):
    query_cols: int
    kv_cols: int
    window: float


def tower_flops(folder: Path, side: int) -> float:
    """Of training LoRA on Qwen's vision tower and its mergers, for one square image."""
    config = json.loads((folder / "config.json").read_text())["vision_config"]
    hidden, merged = config["hidden_size"], config["hidden_size"] * config["spatial_merge_size"] ** 2
    patches = (side // config["patch_size"]) ** 2

    def matmuls(*shapes: tuple[int, int]) -> int:
        return sum(4 * rows * cols + 6 * 16 * (rows + cols) for rows, cols in shapes)

    layer = matmuls((hidden, 3 * hidden), (hidden, hidden), *[(hidden, config["intermediate_size"])] * 2)
    merger = matmuls((merged, merged), (merged, config["out_hidden_size"])) * hidden / merged
    mergers = 1 + len(config.get("deepstack_visual_indexes", ()))
    return float(patches * (config["depth"] * (layer + 12 * hidden * patches) + mergers * merger))


class Shape:
    """A transformer with gated MLPs, or experts."""

    def __init__(self, folder: Path, nf4: bool, adapts_experts: bool = False, fp8: bool = False) -> None:
        config = json.loads((folder / "config.json").read_text())
        config = config.get("text_config", config)
        self.widths: list[int] = []  # Each matrix of the layers has the hidden size on one side, and this on the other.
        self.attention: list[Attention] = []
        self.state = 0  # The fp32 values of a sequence's recurrent state.
        self.experts = config.get("num_experts") or config.get("num_local_experts") or 0
        self.top_k = config.get("num_experts_per_tok") or config.get("top_k_experts") or 0
        is_dense = not self.experts or config.get("enable_moe_block")
        mlp = config["intermediate_size"] if is_dense else config.get("shared_expert_intermediate_size", 0)
        pattern = config.get("layer_types") or _LAYER_PATTERNS.get(config["model_type"], ["full_attention"])
        for layer in range(config["num_hidden_layers"]):
            if (kind := pattern[layer % len(pattern)]) == "linear_attention":
                self._add_delta_net(config)
            else:
                self._add_attention(config, layer, kind == "full_attention")
            self.widths += [mlp] * 3 + [config.get("hidden_size_per_layer_input", 0)] * 3
        hidden = config["hidden_size"]
        layers, width = config["num_hidden_layers"], config.get("moe_intermediate_size") or config["intermediate_size"]
        dense, expert = hidden * (sum(self.widths) + layers * self.experts), layers * 3 * hidden * width
        self.body = dense + self.top_k * expert  # What a token goes through.
        self.head = hidden * config["vocab_size"]
        self.adapter = 16 * sum(hidden + width for width in self.widths if width)
        self.is_grouped = "group_size" in config.get("quantization_config", {})
        self.adapter += adapts_experts * 16 * layers * self.top_k * (2 * hidden + 3 * width)
        size = 1 / 2 + 1 / 64 + 4 / (64 * 256) if nf4 else 1 if fp8 else 2
        self.body_work = self.body - (dense * (1 - FLOPS / FP8_FLOPS) if fp8 else 0)  # As so many weights in bf16.
        if self.is_grouped:
            size = 1 / 2 + 4 / config["quantization_config"]["group_size"]
        self.bytes = dense * size + 2 * self.head
        is_mxfp4 = config.get("quantization_config", {}).get("quant_method") == "mxfp4"
        self.expert_bytes = self.experts * expert * (1 / 2 + 1 / 32 if is_mxfp4 else size)

    def chosen_share(self, rows: int) -> float:
        """Of the experts, those that so many rows reach if the routing is even."""
        return float(1 - (1 - self.top_k / self.experts) ** rows) if self.experts else 0

    def _add_attention(self, config: dict[str, Any], layer: int, is_full: bool) -> None:
        heads = config["num_attention_heads"]
        dim = (is_full and config.get("global_head_dim")) or config.get("head_dim", config["hidden_size"] // heads)
        kv_heads = (is_full and config.get("num_global_key_value_heads")) or config["num_key_value_heads"]
        self.attention.append(Attention(heads * dim, kv_heads * dim, math.inf if is_full else config["sliding_window"]))
        self.widths += [heads * dim * (2 if config.get("attn_output_gate") else 1), heads * dim]
        if layer < config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0):
            self.widths += [kv_heads * dim] * (1 if is_full and config.get("attention_k_eq_v") else 2)

    def _add_delta_net(self, config: dict[str, Any]) -> None:
        keys, values = (
            config[f"linear_num_{part}_heads"] * config[f"linear_{part}_head_dim"] for part in ("key", "value")
        )
        self.widths += [2 * keys + values, values, values, *[config["linear_num_value_heads"]] * 2]
        self.state += values * config["linear_key_head_dim"]

    def training_flops(self, context: float, adapter: bool) -> float:
        """A token's, with no recomputation: 4 for a frozen weight, 6 for a trained one, and attention."""
        weights = self.body_work + self.head
        matmuls = 4 * weights + 6 * self.adapter if adapter else 6 * weights
        return float(matmuls + sum(12 * each.query_cols * min(context, each.window) for each in self.attention))

    def generation_seconds(self, lengths: list[tuple[int, int]], group: int) -> float:
        """Prefill, then one read of the weights and of the KV cache a step, and two passes over recurrent state."""
        prefill = 2 * self.body_work * sum(prompt for prompt, _ in lengths) / FLOPS
        step = self.bytes + self.expert_bytes * self.chosen_share(group * len(lengths))
        weights = step * max(new for _, new in lengths)
        cache = sum(
            4 * each.kv_cols * new * min(prompt + group * new / 2, group * each.window)
            for each in self.attention
            for prompt, new in lengths
        )
        state = 8 * self.state * group * sum(new for _, new in lengths)
        return float(prefill + (weights + cache + state) / BYTES_PER_SECOND)
