"""The options of `LLM`: vLLM's engine arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from onefit.config.engine import EngineConfig
from onefit.config.sampling import SamplingParams
from onefit.errors import OnefitError, blame

_GENERATION_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


def sampling_defaults(generation_config: Mapping[str, Any]) -> SamplingParams:
    given = {name: generation_config.get(name) for name in _GENERATION_DEFAULTS}
    given["max_tokens"] = given.pop("max_new_tokens")
    return SamplingParams(**{name: value for name, value in given.items() if value is not None})


@dataclass(init=False)
class LLMConfig(EngineConfig):
    """What `LLM` takes."""

    tokenizer: Any = None  # A name, a folder or a tokenizer. Default: the model's.
    tokenizer_revision: str | None = None
    skip_tokenizer_init: bool = False
    chat_template: str | None = None  # A Jinja file, or its text. Default: the tokenizer's.
    generation_config: Literal["auto", "vllm"] = "auto"  # Whether generation_config.json gives sampling defaults.
    override_generation_config: dict[str, Any] | None = None  # Defaults that win over that file's.
    hf_overrides: dict[str, Any] | None = None  # Fields that replace those of config.json.
    revision: str | None = None
    hf_token: str | bool | None = None
    download_dir: str | None = None
    quantization_config: Any = None
    use_tqdm_on_load: bool = True
    enable_lora: bool = False
    max_loras: int = 1
    max_lora_rank: int = 16
    # Short for the method, model and num_speculative_tokens of speculative_config.
    spec_method: str | None = None
    spec_model: str | None = None
    spec_tokens: int | None = None

    UNNEEDED = frozenset(
        {"block_size", "compilation_config", "disable_custom_all_reduce", "disable_log_stats", "enforce_eager"}
        | {"enable_chunked_prefill", "enable_sleep_mode"}
        | {"fully_sharded_loras", "max_cpu_loras", "model_impl", "async_scheduling"}
        | {"attention_backend", "attention_config", "cudagraph_capture_sizes", "max_cudagraph_capture_size"}
    )
    REFUSED: ClassVar[Mapping[str, object]] = {
        "logprobs_mode": "raw_logprobs",
        **dict.fromkeys(("data_parallel_size", "offload_num_in_group", "offload_prefetch_step"), 1),
        "pipeline_parallel_size": 1,
        **dict.fromkeys(("cpu_offload_gb", "offload_group_size"), 0),
        **dict.fromkeys(("enable_return_routed_experts", "return_sampling_mask"), False),
        **dict.fromkeys(("convert", "lora_dtype", "runner", "tokenizer_mode"), "auto"),
        "kv_cache_memory_bytes": None,
        "logits_processors": None,
        **dict.fromkeys(("offload_params", "pooler_config")),
        **dict.fromkeys(("profiler_config", "structured_outputs_config")),
    }

    def unneeded(self) -> list[str]:
        idle = [name for name in ("max_loras", "max_lora_rank") if name in self.given() and not self.enable_lora]
        return super().unneeded() + idle

    def speculation(self) -> dict[str, Any]:
        fields = super().speculation()
        short = {"method": self.spec_method, "model": self.spec_model, "num_speculative_tokens": self.spec_tokens}
        for name, value in short.items():
            if value is not None and fields.setdefault(name, value) != value:
                raise OnefitError(f"speculative_config has another {name} than its short option. Give only one.")
        return fields

    def default_overrides(self) -> dict[str, Any]:
        overrides = self.override_generation_config or {}
        with blame("override_generation_config"):
            if others := overrides.keys() - _GENERATION_DEFAULTS:
                raise OnefitError(f"it may set {', '.join(_GENERATION_DEFAULTS)}, but not {min(others)}.")
            sampling_defaults(overrides)
        return overrides

    def hub_options(self) -> dict[str, Any]:
        """Under the names that `from_pretrained` has for them."""
        options = {"revision": self.revision, "token": self.hf_token, "cache_dir": self.download_dir}
        return {name: value for name, value in options.items() if value is not None}
