"""What `from_pretrained` and `save_pretrained` take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from onefit.config.options import Options
from onefit.config.quantization import BitsAndBytesConfig, Quantization, read_quantization
from onefit.errors import OnefitError


@dataclass(init=False)
class HubOptions(Options):
    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | None = None
    force_download: bool = False
    local_files_only: bool = False

    RENAMED: ClassVar[Mapping[str, str]] = {"use_auth_token": "token"}
    UNNEEDED = frozenset({"low_cpu_mem_usage", "offload_folder", "resume_download"})
    REFUSED: ClassVar[Mapping[str, object]] = {"subfolder": "", "config": None, "key_mapping": None, "proxies": None}

    def download_options(self) -> dict[str, Any]:
        return {option: getattr(self, option) for option in HubOptions.types()}


@dataclass(init=False)
class AdapterOptions(HubOptions):
    """What `PeftModel.from_pretrained` takes."""

    # In PEFT too, dtype and device are those of the base. Adapters are fp32.
    UNNEEDED = frozenset({"device_map", "dtype", "ephemeral_gpu_offload", "torch_device", "torch_dtype"})
    REFUSED: ClassVar[Mapping[str, object]] = {"adapter_name": "default", "autocast_adapter_dtype": True}


@dataclass(init=False)
class SaveOptions(Options):
    """What `save_pretrained` takes."""

    is_main_process: bool = True  # False writes nothing.

    UNNEEDED = frozenset({"max_shard_size", "save_function"})  # The weights are one file, which streams.
    REFUSED: ClassVar[Mapping[str, object]] = {
        "push_to_hub": False,
        "save_embedding_layers": "auto",
        "selected_adapters": "default",
        **dict.fromkeys(("safe_serialization", "save_original_format", "save_peft_format"), True),
        **dict.fromkeys(("path_initial_model_for_weight_conversion", "state_dict", "variant")),
    }


@dataclass(init=False)
class LoadOptions(HubOptions):
    """What `AutoModelForCausalLM.from_pretrained` and `model_init_kwargs` take."""

    dtype: str | None = None
    device_map: str | int | dict[Literal[""], str | int] | None = None
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    quantization_config: Any = None
    load_in_4bit: bool = False
    use_safetensors: bool | None = None  # Default: safetensors if there are any, else PyTorch's .bin.
    trust_remote_code: bool | None = False  # No folder's code is ever run: an auto_map must name built-in classes.

    RENAMED: ClassVar[Mapping[str, str]] = {"torch_dtype": "dtype"}
    UNNEEDED = frozenset(
        {"attn_implementation", "disable_mmap", "offload_buffers", "use_cache", "use_kernels", "weights_only"}
    )
    REFUSED: ClassVar[Mapping[str, object]] = {
        **dict.fromkeys(("ignore_mismatched_sizes", "load_in_8bit", "output_loading_info"), False),
        **dict.fromkeys(("gguf_file", "max_memory", "state_dict", "tp_plan", "variant")),
    }

    def quantization(self) -> Quantization:
        if self.quantization_config is None:
            return BitsAndBytesConfig(load_in_4bit=self.load_in_4bit)
        if self.load_in_4bit:
            raise OnefitError("Give either load_in_4bit or quantization_config, not both.")
        return read_quantization(self.quantization_config)

    def as_trained(self, base: str, adapter_config: Mapping[str, Any]) -> "LoadOptions":
        """With the revision and the quantisation of an adapter's base, where these options leave them open."""
        recorded = {}
        if self.revision is None and base == adapter_config.get("base_model_name_or_path"):
            recorded["revision"] = adapter_config.get("revision")
        mapping = adapter_config.get("auto_mapping")
        if self.quantization_config is None and "load_in_4bit" not in self.given() and isinstance(mapping, Mapping):
            recorded["quantization_config"] = mapping.get("quantization_config")
        return LoadOptions.adopt(self, **recorded)

    def unneeded(self) -> list[str]:
        return super().unneeded() + self.quantization().unneeded()

    def device(self) -> str | None:
        device = self.device_map.get("") if isinstance(self.device_map, dict) else self.device_map
        if isinstance(device, int):
            return f"cuda:{device}"
        return None if device == "auto" else device
