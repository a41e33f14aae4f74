"""RoPE and its scaling, as GGUF's keys and tensors."""

import math
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from onefit.errors import OnefitError
from onefit.export.architectures import Architecture, Config, head_dim

# What YaRN has in llama.cpp.
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale_all_dim": None}


class Positions(NamedTuple):
    length: int  # Of the longest sequence.
    divisors: dict[str, NDArray[Any]]  # Tensors by name, each [rotated pairs]. They divide the frequencies.


def add_rope(writer: gguf.GGUFWriter, architecture: Architecture, config: Config) -> Positions:
    length = config.max_position_embeddings
    if not architecture.rope_types:
        return Positions(length, {})
    rope = config.rope_parameters
    if "full_attention" in rope:
        theta = rope["full_attention"]["rope_theta"] if config.model_type == "olmo3" else 10000
        _require(rope["sliding_attention"], {"rope_type": "default", "rope_theta": theta})
        rope = rope["full_attention"]
    kind = rope["rope_type"]
    if kind not in architecture.rope_types:
        known = ", ".join(architecture.rope_types)
        raise OnefitError(f"rope_type={kind!r} has no GGUF form in {config.model_type}. These have: {known}.")
    dims = int(head_dim(config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_dimension_count(head_dim(config) if kind == "proportional" else dims)
    writer.add_rope_freq_base(rope["rope_theta"])

    # Dynamic scaling needs nothing, since it starts only past max_position_embeddings.
    if kind == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif kind == "llama3":
        return Positions(length, {"rope_freqs.weight": _llama3_divisors(rope, dims)})
    elif kind == "proportional":  # A huge divisor brings a pair to rest.
        turns = np.arange(head_dim(config) // 2) < dims // 2
        return Positions(length, {"rope_freqs.weight": np.where(turns, rope.get("factor", 1.0), 1e30)})
    elif kind in ("yarn", "longrope"):
        original = getattr(config, "original_max_position_embeddings", None) or rope["original_max_position_embeddings"]
        factor = rope.get("factor") or length / original
        writer.add_rope_scaling_orig_ctx_len(original)
        if kind == "longrope":
            amplitude = math.sqrt(1 + math.log(max(factor, 1), original))
            writer.add_rope_scaling_attn_factors(rope.get("attention_factor") or amplitude)
            tables = {f"rope_factors_{size}.weight": np.array(rope[f"{size}_factor"]) for size in ("long", "short")}
            return Positions(length, tables)
        _add_yarn_amplitude(writer, architecture, rope, factor)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(factor)
        length = max(length, int(factor * original))
    return Positions(length, {})


def _add_yarn_amplitude(
    writer: gguf.GGUFWriter, architecture: Architecture, rope: dict[str, Any], factor: float
) -> None:
    fixed = dict(_YARN)
    if math.isclose(rope.get("attention_factor") or 0, 1 + 0.1 * math.log(factor)):  # The default, spelled out.
        del fixed["attention_factor"]
    if architecture.id == gguf.MODEL_ARCH.MISTRAL3 and rope.get("mscale") and rope.get("mscale_all_dim"):
        fixed |= {"mscale": 1, "mscale_all_dim": 1, "attention_factor": None}
        writer.add_rope_scaling_yarn_log_mul(1.0)
    if architecture.id == gguf.MODEL_ARCH.GPT_OSS:  # llama.cpp runs all its files with the ramp's ends rounded.
        del fixed["truncate"]
    _require(rope, fixed)


def _require(rope: dict[str, Any], fixed: dict[str, Any]) -> None:
    for key, expected in fixed.items():
        if rope.get(key) not in (None, expected):
            raise OnefitError(f"the config's RoPE has {key}={rope[key]!r}, and llama.cpp needs {expected!r}.")


def _llama3_divisors(rope: dict[str, Any], dims: int) -> NDArray[Any]:
    """Pairs that turn seldom within the original length are slowed, fast ones kept, and those between blended."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, dims, 2) / dims)
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]))
