"""The options that place and size an engine."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar, Literal

from onefit import _core
from onefit.config.options import Options, unsupported
from onefit.config.quantization import QuantizationName
from onefit.console import log

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


@dataclass(init=False)
class EngineConfig(Options):
    """The options that `LLM` and every training config share."""

    device: str | list[str] | None = None
    tensor_parallel_size: int | None = 1  # So many neighbours among the devices share one copy of the model.
    distributed_executor_backend: Any = None  # "ray" has Ray place the ranks.
    ddp_timeout: float | None = 1800  # Seconds for which a rank may take to start, or stay in one op.
    target: str | None = None  # Plan for this card in place of a device. Nothing can run.
    memory_budget: int | str | None = None
    gpu_memory_utilization: float | None = None
    dtype: str = "auto"
    quantization: QuantizationName | None = None  # "bitsandbytes" is double-quantised NF4.
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_logprobs: int = 20
    enable_prefix_caching: bool = True
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"
    speculative_config: dict[str, Any] | None = None  # The fields of SpeculativeConfig.
    seed: int = 0
    wait_for_memory: float = 0
    find_limits: bool = False  # Adds to the plan the longest row and the most sequences that the budget allows.
    trust_remote_code: bool = False  # No folder's code is ever run: an auto_map must name the built-in classes.
    limit_mm_per_prompt: dict[str, int] | None = None  # {"image": the most in a row or request}. Loads the tower.
    mm_processor_kwargs: dict[str, Any] | None = None  # Settings of the image processor, such as max_pixels.
    allowed_media_domains: list[str] | None = None  # The hosts that a request's images may be fetched from,
    allowed_local_media_path: str | None = None  # and the folder that they may be read from.

    RENAMED: ClassVar[Mapping[str, str]] = {"torch_dtype": "dtype"}

    def mixed_precision(self) -> Literal["bf16", "fp16", "no"] | None:
        """What a trainer's `bf16` and `fp16` ask for. A dtype that is named comes first."""
        return None

    def check_replicas(self, replicas: int) -> None:
        """Refuses the options that so many replicas cannot honour."""

    def speculation(self) -> dict[str, Any]:
        """The fields of `SpeculativeConfig` that are set."""
        return dict(self.speculative_config or {})

    def image_limit(self) -> int | None:
        limits = self.limit_mm_per_prompt or {}
        if any(count < 0 or (count > 0 and kind != "image") for kind, count in limits.items()):
            raise unsupported("limit_mm_per_prompt", limits, 'Only "image" may be above 0, and nothing below.')
        return limits.get("image")

    def named_device(self) -> str | None:
        device = ",".join(self.device) if isinstance(self.device, list) else self.device
        return None if device == "auto" else device

    def engine_options(self, default_device: str | None, **overrides: object) -> _core.EngineOptions:
        return self.fill(
            _core.EngineOptions(),
            device=self.named_device() or default_device or "",
            target=self.target or "",
            memory_budget=None if self.memory_budget is None else parse_size(self.memory_budget),
            on_wait=_log_wait,
            tensor_parallel_size=1 if self.tensor_parallel_size is None else self.tensor_parallel_size,
            ddp_timeout=self.ddp_timeout or 1800,
            **overrides,
        )


def _log_wait(reason: str) -> None:
    """Each call also lets Python see Ctrl-C."""
    if reason:
        log.warning("Waiting for memory. %s", reason)


def parse_size(size: int | str) -> int:
    text = str(size)
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS:
        raise unsupported("memory_budget", size, 'Give bytes, or a size such as "24GiB" or "500MB".')
    return int(Decimal(match[1]) * _UNITS[match[2]])
