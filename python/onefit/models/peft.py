"""The handle of a model with a LoRA adapter."""

import copy
import os
import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from onefit import _core
from onefit.config.loading import AdapterOptions, LoadOptions
from onefit.config.lora import LoraConfig
from onefit.config.options import report_unneeded, unsupported
from onefit.config.quantization import BitsAndBytesConfig
from onefit.errors import OnefitError
from onefit.files import StrPath
from onefit.models import torch_files
from onefit.models.engine import Engine
from onefit.models.hub import Source, read_json_object
from onefit.models.model import Model, ModelLike, check_handle
from onefit.models.towers import has_tower

_VISION_TOWER = re.compile(r"\.(connector|embed_vision|multi_modal_projector|vision_model|vision_tower|visual)\.")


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
        self._snapshot: TemporaryDirectory[str] | None = None
        if isinstance(adapter, Path):
            self._follow(read_json_object(adapter / "adapter_config.json"))
        elif adapter.task_type == "SEQ_CLS" and not self.is_classifier:
            raise unsupported("task_type", "SEQ_CLS", "That is for a reward model, and this is a language model.")

    def _follow(self, saved: dict[str, Any]) -> None:
        """Gives the base the head and the size that a saved adapter was trained with."""
        self.is_classifier |= saved.get("task_type") == "SEQ_CLS"
        recorded = saved.get("auto_mapping")
        if isinstance(recorded, dict) and "vocab_size" in recorded and not self.is_resized():
            self.config = copy.copy(self.config)
            self.resize_token_embeddings(recorded["vocab_size"])

    @classmethod
    def from_pretrained(
        cls, model: ModelLike, model_id: StrPath, *, is_trainable: bool = False, **options: Any
    ) -> Self:
        hub = AdapterOptions(**options)
        report_unneeded(hub.unneeded())
        adapter = Source.of(model_id, hub).with_weights()
        if isinstance(model, str | os.PathLike):
            model = open_base(os.fspath(model), LoadOptions(), adapter)
        return cls(check_handle(model), adapter, is_trainable=is_trainable)

    def as_trained(self) -> "PeftModel":
        """A saved adapter on its base as it was trained, where the options of this handle leave that open."""
        if not isinstance(self._adapter, Path):
            return self
        base = open_base(self.name_or_path, self._options, self._adapter)
        base.config, base.is_classifier = self.config, self.is_classifier
        return PeftModel(base, self._adapter, is_trainable=self._is_trainable)

    def merge_and_unload(
        self, progressbar: bool = False, safe_merge: bool = False, *, original_base: bool = False
    ) -> Self:
        """A handle whose `save_pretrained` writes a whole model. The live weights stay as they are.

        With `original_base` the adapter goes into the weights of the base's files, not their quantised form.
        """
        report_unneeded(["progressbar"] * progressbar + ["safe_merge"] * safe_merge)
        merged = copy.copy(self)
        merged.is_merged = True
        if not original_base:
            return merged
        if self._stored_quantization():
            raise OnefitError(
                f"original_base needs the 16-bit weights, but the files of {self.name_or_path} are quantised. "
                "Put the saved adapter on the model that they were made from, and merge that."
            )
        if self.engine is not None and self.engine.trained:
            # The trainer's device holds no original weights, so the adapter is taken to a second copy on the CPU.
            merged._snapshot = TemporaryDirectory(prefix="onefit-adapter-")
            merged._adapter = Path(merged._snapshot.name)
            merged._options = LoadOptions.adopt(self._options, device_map=None)
            self.engine.save(merged._adapter, merged=False)
        merged.engine, merged._quantization = None, BitsAndBytesConfig()
        return merged

    def adapter_settings(self) -> dict[str, Any]:
        if isinstance(self._adapter, LoraConfig):
            return self._adapter.to_dict()
        saved = read_json_object(self._adapter / "adapter_config.json")
        return {name: saved[name] for name in LoraConfig.types() if name in saved}

    def train_new_tokens(self, tokens: list[int]) -> None:
        if isinstance(self._adapter, Path):
            raise OnefitError(f"The template brings new tokens, which {self._adapter} would not train. Merge it first.")
        self._adapter.add_tokens(tokens, with_head=not self.is_classifier)

    def set_trainable(self, is_trainable: bool) -> Self:
        self._is_trainable = is_trainable
        return self

    def check_trainable(self) -> None:
        if self.is_merged:
            raise OnefitError("To train a merged model, write it with save_pretrained and open that folder.")
        if not self._is_trainable:
            raise OnefitError(f"{self._adapter} was opened for inference. Pass is_trainable=True to train it.")

    def begin_training(self, engine: Engine) -> None:
        super().begin_training(engine)
        self._base._adapted = True

    def adapts_vision_tower(self) -> bool:
        if not (isinstance(self._adapter, Path) and has_tower(vars(self.config))):
            return False
        from safetensors import safe_open

        names = [entry.name for entry in torch_files.index_adapter(self._adapter)]
        # The engine reports a file that is missing or damaged.
        with suppress(Exception), safe_open(self._adapter / "adapter_model.safetensors", "numpy") as file:
            names = file.keys()
        return any(_VISION_TOWER.search(name) for name in names)

    def _folders(self) -> list[Path]:
        return ([self._adapter.resolve()] if isinstance(self._adapter, Path) else []) + super()._folders()

    def _describe(self, *, dummy: bool, use_safetensors: bool | None = None) -> _core.ModelOptions:
        model = super()._describe(dummy=dummy, use_safetensors=use_safetensors)
        if isinstance(self._adapter, Path):
            model.adapter, model.adapter_tensors = self._adapter, torch_files.index_adapter(self._adapter)
        else:
            model.lora = self._adapter.to_core()
        return model


def open_base(name: str, options: LoadOptions, adapter: Path, *, is_classifier: bool = False) -> Model:
    """The base of a saved adapter, with the revision and the quantisation that it was trained on."""
    recorded = options.as_trained(name, read_json_object(adapter / "adapter_config.json"))
    source = Source.of(name, recorded)
    if source.folder.resolve() != adapter.resolve() and (source.folder / "adapter_config.json").exists():
        raise OnefitError(f"{name} has an adapter already. Merge that one first, and put {adapter} on the result.")
    if read_json_object(source.folder / "config.json").get("quantization_config"):  # Such files decide for themselves.
        recorded = LoadOptions.adopt(recorded, quantization_config=options.quantization_config)
    return Model(source, recorded, is_classifier=is_classifier)
