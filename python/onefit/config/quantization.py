"""transformers' settings for a 4-bit base."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from onefit import _core
from onefit.config.options import Options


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
        asked = self.given().keys() & stored.keys() & {"bnb_4bit_quant_type", "bnb_4bit_use_double_quant"}
        return [name for name in sorted(asked) if stored[name] != getattr(self, name)]

    def to_core(self) -> _core.QuantizationOptions | None:
        if not self.load_in_4bit:
            return None
        return self.fill(
            _core.QuantizationOptions(),
            quant_type=self.bnb_4bit_quant_type,
            double_quant=self.bnb_4bit_use_double_quant,
            skip_modules=self.llm_int8_skip_modules,
        )
