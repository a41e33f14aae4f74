"""The settings that quantise a base while it loads: transformers' for four bits, and ours for FP8."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from onefit import _core
from onefit.config.options import Options, unsupported


def _other_skips(config: Options, name: str, stored: Mapping[str, object]) -> list[str]:
    return [name] if getattr(config, name) not in (None, stored.get(name)) else []


@dataclass(init=False)
class BitsAndBytesConfig(Options):
    """`llm_int8_skip_modules` names the linear modules that stay as they are. Default: the head."""

    quant_method: Literal["bitsandbytes"] = "bitsandbytes"
    load_in_4bit: bool = False
    bnb_4bit_quant_type: Literal["fp4", "nf4"] = "fp4"
    bnb_4bit_use_double_quant: bool = False
    bnb_4bit_compute_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    llm_int8_skip_modules: list[str] | None = None

    UNNEEDED = frozenset({"bnb_4bit_quant_storage"})
    REFUSED: ClassVar[Mapping[str, object]] = {
        "llm_int8_threshold": 6.0,
        **dict.fromkeys(("load_in_8bit", "llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight"), False),
    }

    @classmethod
    def read(cls, config: object) -> Self:
        """A copy of one of ours, of transformers' or of a dict."""
        if hasattr(config, "to_diff_dict"):
            # Its default, float32, is not ours, and is left out of the differences.
            config = config.to_diff_dict() | {"bnb_4bit_compute_dtype": getattr(config, "bnb_4bit_compute_dtype", None)}
        if isinstance(config, Mapping):
            return cls(**{str(name).removeprefix("_"): value for name, value in config.items()})
        return cls.adopt(config)

    def unneeded(self) -> list[str]:
        if not self.load_in_4bit:
            return [f"{name} without load_in_4bit" for name in self.given() if name.startswith("bnb_4bit")]
        return super().unneeded()

    def differences(self, stored: Mapping[str, object]) -> list[str]:
        """The settings that were asked for here and that a file's `quantization_config` has otherwise."""
        defaults = {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}
        asked = sorted(self.given().keys() & defaults.keys())
        differing = [name for name in asked if stored.get(name, defaults[name]) != getattr(self, name)]
        return differing + _other_skips(self, "llm_int8_skip_modules", stored)

    def to_core(self) -> _core.QuantizationOptions | None:
        if not self.load_in_4bit:
            return None
        return self.fill(
            _core.QuantizationOptions(),
            quant_type=self.bnb_4bit_quant_type,
            double_quant=self.bnb_4bit_use_double_quant,
            skip_modules=self.llm_int8_skip_modules,
        )


@dataclass(init=False)
class Fp8Config(Options):
    """What `quantization="fp8"` stands for. `modules_to_not_convert` is as `llm_int8_skip_modules`."""

    quant_method: Literal["fp8"] = "fp8"
    modules_to_not_convert: list[str] | None = None

    # The scales are by row.
    REFUSED: ClassVar[Mapping[str, object]] = {"activation_scheme": "dynamic", "weight_block_size": None}

    def differences(self, stored: Mapping[str, object]) -> list[str]:
        return _other_skips(self, "modules_to_not_convert", stored)

    def to_core(self) -> _core.QuantizationOptions:
        return self.fill(_core.QuantizationOptions(), quant_type="fp8", skip_modules=self.modules_to_not_convert)


Quantization = BitsAndBytesConfig | Fp8Config

NF4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)

# vLLM's names. All but the first two only say what the files hold.
QuantizationName = Literal["fp8", "bitsandbytes", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors"]


def read_quantization(config: object) -> Quantization:
    """Of a `quantization_config`."""
    method = config.get("quant_method") if isinstance(config, Mapping) else getattr(config, "quant_method", None)
    if method != "fp8":
        return BitsAndBytesConfig.read(config)
    if isinstance(config, Mapping):
        return Fp8Config(**config)
    if not isinstance(config, Fp8Config):
        raise unsupported("quantization_config", config, 'Use quantization="fp8", whose scales are by row.')
    return Fp8Config.adopt(config)


def named_quantization(name: QuantizationName | None, own: Quantization, stored: Mapping[str, object]) -> Quantization:
    """For a model that was opened with `own`, and whose files have the `quantization_config` `stored`."""
    if name is None or (own.to_core() is not None and own.quant_method == name):
        return own
    if own.to_core() is not None:
        remedy = "Leave it out, or open the model with load_in_4bit=False and no quantization_config."
        raise unsupported("quantization", name, f"The model is to be quantised as {own.quant_method}. {remedy}")
    if name == "fp8":
        return Fp8Config()
    if name == "bitsandbytes":
        return NF4
    if stored.get("quant_method") != name.removesuffix("_marlin"):
        raise unsupported("quantization", name, 'The files are not in that format. Use "fp8" or "bitsandbytes".')
    return own
