"""Handles that stand where scripts have a transformers or PEFT model. A handle reads no weights."""

import copy
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, NoReturn, Self, TypeAlias

from onefit import _core, torch_files
from onefit.engine import Engine, EngineConfig, SavingConfig, StrPath
from onefit.errors import OnefitError
from onefit.hub import Source, read_json_object
from onefit.lora import LoraConfig
from onefit.options import Options, report_unneeded, unsupported
from onefit.quantization import BitsAndBytesConfig
from onefit.ranks.launchers import find_launch
from onefit.tokenizer import Tokenizer, find_tokenizer

ModelLike: TypeAlias = "StrPath | Model"

_DTYPE_SPELLINGS = {"float": "float32", "fp32": "float32", "bf16": "bfloat16"}


@dataclass(init=False)
class HubOptions(Options):
    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | None = None
    force_download: bool = False
    local_files_only: bool = False

    RENAMED: ClassVar[Mapping[str, str]] = {"use_auth_token": "token"}
    UNNEEDED = frozenset({"low_cpu_mem_usage"})
    REFUSED: ClassVar[Mapping[str, object]] = {"subfolder": ""}

    def source(self, name: StrPath) -> Source:
        return Source(os.fspath(name), {option: getattr(self, option) for option in HubOptions.types()})


@dataclass(init=False)
class LoadOptions(HubOptions):
    """What `AutoModelForCausalLM.from_pretrained` and `model_init_kwargs` take."""

    dtype: str | None = None
    device_map: str | int | dict[Literal[""], str | int] | None = None
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    quantization_config: Any = None
    load_in_4bit: bool = False

    RENAMED: ClassVar[Mapping[str, str]] = {"torch_dtype": "dtype"}
    UNNEEDED = frozenset({"attn_implementation", "trust_remote_code", "use_cache", "use_safetensors"})
    REFUSED: ClassVar[Mapping[str, object]] = {"load_in_8bit": False, "max_memory": None}

    def quantization(self) -> BitsAndBytesConfig:
        if self.quantization_config is None:
            return BitsAndBytesConfig(load_in_4bit=self.load_in_4bit)
        if self.load_in_4bit:
            raise OnefitError("Give either load_in_4bit or quantization_config, not both.")
        return BitsAndBytesConfig.read(self.quantization_config)

    def unneeded(self) -> list[str]:
        return super().unneeded() + self.quantization().unneeded()

    def device(self) -> str | None:
        device = self.device_map.get("") if isinstance(self.device_map, dict) else self.device_map
        if isinstance(device, int):
            return f"cuda:{device}"
        return None if device == "auto" else device


class ModelConfig(SimpleNamespace):
    """The fields of config.json. The engine reads the file itself, so a change here would be lost."""

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("use_cache", "pad_token_id") and value != getattr(self, name, None):
            raise unsupported(f"config.{name}", value, "Change config.json in a copy of the model's folder.")
        super().__setattr__(name, value)


class Model:
    """Says which weights to use. Once a trainer has it, it stands for the weights being trained."""

    def __init__(self, source: Source, options: LoadOptions) -> None:
        self.name_or_path = source.name
        self.folder = source.folder
        fields = read_json_object(self.folder / "config.json")
        text_fields = fields.get("text_config")
        self.config = ModelConfig(**(text_fields if isinstance(text_fields, dict) else {}) | fields)
        self.engine: Engine | None = None
        self._adapted = False  # Whether an adapter that was put on this handle has been trained.
        self._source = source
        self._options = options
        self._quantization = options.quantization()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name_or_path!r})"

    def to(self, device: object) -> Self:
        """Names the device for an engine whose own options name none."""
        self._options = LoadOptions.adopt(self._options, device_map=device)
        return self

    def with_quantization(self, config: object) -> Self:
        """Another handle, for the same files quantised in this way. With None it is this one."""
        if config is None:
            return self
        if self.trained_core() is not None:
            raise OnefitError("A trainer holds these weights as they are. Leave out quantization_config.")
        other = copy.copy(self)
        other.engine, other._quantization = None, BitsAndBytesConfig.read(config)
        report_unneeded(other._quantization.unneeded())
        return other

    def train(self, mode: bool = True) -> Self:
        """Changes nothing: dropout is on in training steps, and only there."""
        return self

    def eval(self) -> Self:
        return self.train(False)

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: object = None) -> None:
        report_unneeded(["gradient_checkpointing_enable()"])

    def enable_input_require_grads(self) -> None:
        report_unneeded(["enable_input_require_grads()"])

    def resize_token_embeddings(self, new_num_tokens: int) -> None:
        if new_num_tokens != getattr(self.config, "vocab_size", None):
            raise unsupported(
                "new_num_tokens", new_num_tokens, "Resize the model with transformers, and open its folder."
            )

    def generate(self, *arguments: object, **options: object) -> NoReturn:
        raise OnefitError("A handle does not generate. Use trainer.llm.generate(prompts), or an LLM.")

    def num_parameters(self, only_trainable: bool = False) -> int:
        counts = _core.count_parameters(self._describe(self.folder))
        return counts.trained if only_trainable else counts.total

    def print_trainable_parameters(self) -> None:
        trained, total = self.num_parameters(only_trainable=True), self.num_parameters()
        print(f"trainable params: {trained:,} || all params: {total:,} || trainable%: {100 * trained / total:.4f}")

    def save_pretrained(self, save_directory: StrPath) -> None:
        """Writes the adapter or, if there is none, the whole model, with the tokenizer."""
        self._save(save_directory, merged=False)

    def _save(self, folder: StrPath, *, merged: bool) -> None:
        self.check_current()
        if self.engine is not None and self.engine.trained:
            self.engine.save(folder, merged=merged)
            return
        if (launch := find_launch()) and launch.rank > 0:
            return
        config = SavingConfig(device=self._options.device() or "cpu", max_model_len=2, max_num_seqs=1)
        with closing(_core.Engine(*self.core_options(config, None))) as core:
            Engine(core, self.find_tokenizer()).save(folder, merged=merged)

    def find_tokenizer(self) -> "Tokenizer | None":
        return find_tokenizer(self.folder)

    def check_trainable(self) -> None:
        self.check_current()

    def check_current(self) -> None:
        """PEFT changes a model in place, so a script may expect this handle to have the adapter."""
        if self._adapted:
            raise OnefitError(
                f"{self!r} is the base of an adapter that has been trained. "
                "Use trainer.model or trainer.llm for the trained model, or call from_pretrained again for the base."
            )

    def begin_training(self, engine: Engine) -> None:
        """From here on the handle stands for the weights in `engine`."""
        self.engine, engine.trained = engine, True

    def check_reference(self, ref_model: "ModelLike | None") -> None:
        """The reference is always this model as it is now, so `ref_model` may only say the same."""
        if ref_model is None or ref_model is self:
            return
        reference = as_model(ref_model)
        same_bits = reference is not ref_model or reference._quantization == self._quantization
        if reference._files() != self._files() or not same_bits or reference.trained_core() or self.trained_core():
            raise unsupported("ref_model", ref_model, "Leave it out: the reference is the model before its first step.")

    def _files(self) -> tuple[Path, ...]:
        return (self.folder.resolve(),)

    def trained_core(self) -> _core.Engine | None:
        """The engine whose weights a further trainer takes over, once one has changed them."""
        return self.engine.core if self.engine is not None and self.engine.trained else None

    def core_options(
        self, config: EngineConfig, tokenizer: "Tokenizer | None"
    ) -> tuple[_core.ModelOptions, _core.EngineOptions]:
        """Downloads the weights, unless the run reads none."""
        engine = config.engine_options(self._options.device())
        dummy = "dummy" in (config.load_format, self._options.load_format)
        model = self._describe(self.folder if dummy or config.target else self._source.with_weights())
        dtype = (self._options.dtype or "auto") if config.dtype == "auto" else config.dtype
        if dtype == "auto" and self._quantization.bnb_4bit_compute_dtype == "float32":
            dtype = "float32"
        model.dtype = _DTYPE_SPELLINGS.get(dtype, dtype)
        model.dummy = dummy or (config.target is not None and not self.has_weights())
        if not model.dummy:
            model.tensors = torch_files.index_model(model.folder)
        if tokenizer is not None:
            model.tokenizer_size = len(tokenizer)
            model.end_tokens = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        return model, engine

    def has_weights(self) -> bool:
        return any(self.folder.glob("*.safetensors")) or any(self.folder.glob("pytorch_model*.bin"))

    def _describe(self, folder: Path) -> _core.ModelOptions:
        model = _core.ModelOptions()
        model.folder = folder
        model.name = str(folder) if Path(self.name_or_path).expanduser().is_dir() else self.name_or_path
        model.quantization = self._quantization.to_core()
        return model


class PeftModel(Model):
    """A model with a LoRA adapter: a new one from its config, or a saved one from its folder."""

    def __init__(self, base: Model, adapter: LoraConfig | Path, *, is_trainable: bool = True) -> None:
        if isinstance(base, PeftModel):
            raise OnefitError(
                f"{base!r} has an adapter already. Train that one, with no peft_config, "
                "or write merge_and_unload().save_pretrained(folder) and open that folder."
            )
        if base.trained_core() is not None:
            raise OnefitError(
                f"{base!r} stands for weights that another trainer holds, which leave no room for an adapter. "
                "Save them with save_pretrained and open that folder, or call from_pretrained again to start afresh."
            )
        vars(self).update(vars(base), engine=None, _adapted=False)
        self._base = base
        self._adapter = adapter
        self._is_trainable = is_trainable
        self._merged = False

    @classmethod
    def from_pretrained(
        cls, model: ModelLike, model_id: StrPath, *, is_trainable: bool = False, **options: Any
    ) -> Self:
        hub = HubOptions(**options)
        report_unneeded(hub.unneeded())
        return cls(as_model(model), hub.source(model_id).with_weights(), is_trainable=is_trainable)

    def merge_and_unload(self) -> Self:
        """A handle whose `save_pretrained` writes a whole model. The live weights stay as they are."""
        merged = copy.copy(self)
        merged._merged = True
        return merged

    def save_pretrained(self, save_directory: StrPath) -> None:
        self._save(save_directory, merged=self._merged)

    def find_tokenizer(self) -> "Tokenizer | None":
        return find_tokenizer(*([self._adapter] if isinstance(self._adapter, Path) else []), self.folder)

    def check_trainable(self) -> None:
        if self._merged:
            raise OnefitError("To train a merged model, write it with save_pretrained and open that folder.")
        if not self._is_trainable:
            raise OnefitError(f"{self._adapter} was opened for inference. Pass is_trainable=True to train it.")

    def begin_training(self, engine: Engine) -> None:
        super().begin_training(engine)
        self._base._adapted = True

    def _files(self) -> tuple[Path, ...]:
        """A new adapter changes nothing yet."""
        return super()._files() + ((self._adapter.resolve(),) if isinstance(self._adapter, Path) else ())

    def _describe(self, folder: Path) -> _core.ModelOptions:
        model = super()._describe(folder)
        if isinstance(self._adapter, Path):
            model.adapter, model.adapter_tensors = self._adapter, torch_files.index_adapter(self._adapter)
        else:
            model.lora = self._adapter.to_core()
        return model


class AutoModelForCausalLM:
    @staticmethod
    def from_pretrained(pretrained_model_name_or_path: StrPath, **options: Any) -> Model:
        """Opens a hub name or a folder. An adapter's folder gives its base model with that adapter."""
        load = LoadOptions(**options)
        report_unneeded(load.unneeded())
        source = load.source(pretrained_model_name_or_path)
        folder = source.folder
        adapter_config = folder / "adapter_config.json"
        if not adapter_config.exists():
            return Model(source, load)
        saved = read_json_object(adapter_config)
        base = saved.get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise OnefitError(f"{adapter_config} names no base model. Use PeftModel.from_pretrained(base, adapter).")
        if (folder / "config.json").exists() and Path(base).resolve() != folder.resolve():
            raise OnefitError(
                f"{folder} holds both a whole model and an adapter for {base}. Move one to another folder."
            )
        base_source = LoadOptions.adopt(load, revision=saved.get("revision")).source(base)
        return PeftModel(Model(base_source, load), source.with_weights())


def get_peft_model(model: ModelLike, peft_config: object) -> PeftModel:
    """`peft_config` is a LoraConfig, ours or PEFT's."""
    lora = LoraConfig.adopt(peft_config)
    return PeftModel(as_model(model), lora)


def prepare_model_for_kbit_training(
    model: Model, use_gradient_checkpointing: bool = True, gradient_checkpointing_kwargs: object = None
) -> Model:
    report_unneeded(["prepare_model_for_kbit_training()"])
    return model


def as_model(model: object, **options: Any) -> Model:
    """`options` are those of `from_pretrained`, for a model given by name."""
    if isinstance(model, str | os.PathLike):
        return AutoModelForCausalLM.from_pretrained(model, **options)
    if not isinstance(model, Model):
        name = getattr(model, "name_or_path", None) or "NAME_OR_FOLDER"
        raise OnefitError(
            f"onefit reads weights from files, so it cannot use this {type(model).__name__}. "
            f"Pass onefit.AutoModelForCausalLM.from_pretrained({name!r}), "
            "or, if you changed the weights, the folder that their save_pretrained writes."
        )
    if options:
        raise OnefitError(f"The model is open already. Pass {', '.join(options)} to its from_pretrained instead.")
    return model
