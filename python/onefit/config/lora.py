"""PEFT's LoRA settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, Literal

from onefit import _core
from onefit.config.options import Options, unsupported


class TaskType(StrEnum):
    CAUSAL_LM = "CAUSAL_LM"
    SEQ_CLS = "SEQ_CLS"


def targets_from_flag(words: list[str] | str | None) -> list[str] | str | None:
    """A flag gives a list even for "all-linear" or a regular expression."""
    if isinstance(words, list) and len(words) == 1 and not re.fullmatch(r"[\w.]+", words[0]):
        return words[0]
    return words


@dataclass(init=False)
class LoraConfig(Options):
    """Modules are named by a list of dotted endings, by a regular expression, or by "all-linear"."""

    peft_type: Literal["LORA"] = "LORA"
    task_type: Literal["CAUSAL_LM", "SEQ_CLS"] | None = None
    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    use_rslora: bool = False
    use_dora: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    init_lora_weights: Literal[True, "gaussian"] = True
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: Literal["layers", "h"] | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None  # A list is for the embedding.

    UNNEEDED = frozenset(
        {"auto_mapping", "base_model_name_or_path", "fan_in_fan_out", "peft_version", "revision", "runtime_config"}
    )
    REFUSED: ClassVar[Mapping[str, object]] = {
        "megatron_core": "megatron.core",
        "qalora_group_size": 16,
        **dict.fromkeys(("ensure_weight_tying", "inference_mode", "lora_bias", "use_qalora"), False),
        **dict.fromkeys(("alora_invocation_tokens", "layer_replication", "use_bdlora")),
        **dict.fromkeys(("arrow_config", "astra_config", "corda_config", "eva_config", "kasa_config")),
        **dict.fromkeys(("loftq_config", "lora_ga_config", "megatron_config", "monteclora_config", "velora_config")),
    }

    def to_core(self) -> _core.LoraOptions:
        if self.target_modules is not None and not self.target_modules and not self.target_parameters:
            raise unsupported("target_modules", self.target_modules, 'Name some modules, or pass "all-linear".')
        targets, excluded, layers = self.target_modules, self.exclude_modules, self.layers_to_transform
        return self.fill(
            _core.LoraOptions(),
            gaussian_start=self.init_lora_weights == "gaussian",
            target_modules=targets if isinstance(targets, list) else [],
            target_pattern=targets if isinstance(targets, str) else "",
            target_parameters=self.target_parameters or [],
            default_targets=targets is None,
            exclude_modules=excluded if isinstance(excluded, list) else [],
            exclude_pattern=excluded if isinstance(excluded, str) else "",
            layers_to_transform=[layers] if isinstance(layers, int) else layers or [],
            rank_pattern=list((self.rank_pattern or {}).items()),
            alpha_pattern=list((self.alpha_pattern or {}).items()),
            modules_to_save=self.modules_to_save or [],
            trainable_token_indices=self._tokens_by_module(),
        )

    def add_tokens(self, tokens: list[int], *, with_head: bool) -> None:
        """Has their rows trained in the embedding and the head, unless the adapter trains that module anyway."""
        targets = self.target_modules if isinstance(self.target_modules, list) else []
        trained = {name.rpartition(".")[2] for name in [*targets, *(self.modules_to_save or ())]}
        given = self._tokens_by_module()
        names = ["lm_head"] if with_head and "lm_head" not in trained else []
        if trained.isdisjoint({"embed_tokens", "wte"}):
            names.append(next((name for name in given if name != "lm_head"), ""))
        self.trainable_token_indices = given | {
            name: list(dict.fromkeys([*given.get(name, ()), *tokens])) for name in names
        }

    def _tokens_by_module(self) -> dict[str, list[int]]:
        tokens = self.trainable_token_indices or {}
        return {"": tokens} if isinstance(tokens, list) else tokens
