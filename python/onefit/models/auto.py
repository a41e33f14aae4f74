"""The functions of transformers and PEFT that make a handle, from a name or from another handle."""

import os
from pathlib import Path
from typing import Any

from onefit.config.loading import AdapterOptions, LoadOptions
from onefit.config.lora import LoraConfig
from onefit.config.options import report_unneeded, unsupported
from onefit.errors import OnefitError
from onefit.files import StrPath
from onefit.models.hub import Source, read_json_object
from onefit.models.model import Model, ModelLike, check_handle
from onefit.models.peft import PeftModel, open_base


class AutoModelForCausalLM:
    @staticmethod
    def from_pretrained(pretrained_model_name_or_path: StrPath, **options: Any) -> Model:
        """Opens a hub name or a folder. An adapter's folder gives its base model with that adapter."""
        return _open(pretrained_model_name_or_path, options, is_classifier=False)


class AutoModelForSequenceClassification:
    @staticmethod
    def from_pretrained(pretrained_model_name_or_path: StrPath, num_labels: int = 1, **options: Any) -> Model:
        """A reward model, or an adapter for one. For training, a language model gets a new head."""
        if num_labels != 1:
            raise unsupported("num_labels", num_labels, "A reward model has one label.")
        return _open(pretrained_model_name_or_path, options, is_classifier=True)


def _open(name: StrPath, options: dict[str, Any], *, is_classifier: bool) -> Model:
    load = LoadOptions(**options)
    report_unneeded(load.unneeded())
    source = Source.of(name, load)
    folder = source.folder
    adapter_config = folder / "adapter_config.json"
    if not adapter_config.exists():
        return Model(source, load, is_classifier=is_classifier)
    base = read_json_object(adapter_config).get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise OnefitError(f"{adapter_config} names no base model. Use PeftModel.from_pretrained(base, adapter).")
    config = folder / "config.json"  # Scripts also write their own settings under this name.
    if config.exists() and "model_type" in read_json_object(config) and Path(base).resolve() != folder.resolve():
        raise OnefitError(f"{folder} holds both a whole model and an adapter for {base}. Move one to another folder.")
    opened = open_base(base, LoadOptions.adopt(load, revision=None), folder, is_classifier=is_classifier)
    return PeftModel(opened, source.with_weights())


class AutoModelForImageTextToText(AutoModelForCausalLM):
    """The same handle. The data and the options decide whether the vision tower is loaded."""


class AutoPeftModelForCausalLM:
    @staticmethod
    def from_pretrained(
        pretrained_model_name_or_path: StrPath,
        adapter_name: str = "default",
        is_trainable: bool = False,
        **options: Any,
    ) -> PeftModel:
        """A saved adapter on the base that it names. The options are those of AutoModelForCausalLM."""
        AdapterOptions(adapter_name=adapter_name)
        model = AutoModelForCausalLM.from_pretrained(pretrained_model_name_or_path, **options)
        if not isinstance(model, PeftModel):
            raise OnefitError(f"{model.name_or_path} has no adapter_config.json. Open it with AutoModelForCausalLM.")
        return model.set_trainable(is_trainable)


def get_peft_model(model: ModelLike, peft_config: object) -> PeftModel:
    """`peft_config` is a LoraConfig, ours or PEFT's."""
    lora = LoraConfig.adopt(peft_config)
    return PeftModel(model if isinstance(model, Model) else as_model(model), lora)


def prepare_model_for_kbit_training(
    model: Model, use_gradient_checkpointing: bool = True, gradient_checkpointing_kwargs: object = None
) -> Model:
    report_unneeded(["prepare_model_for_kbit_training()"])
    return model


def as_model(model: object, **options: Any) -> Model:
    """`options` are those of `from_pretrained`, for a model given by name."""
    if isinstance(model, str | os.PathLike):
        handle = AutoModelForCausalLM.from_pretrained(model, **options)
    else:
        handle = _open_already(model, options)
    handle.check_language_model()
    return handle


def as_classifier(model: object, **options: Any) -> Model:
    """The same for a reward model."""
    if isinstance(model, str | os.PathLike):
        return AutoModelForSequenceClassification.from_pretrained(model, **options)
    handle = _open_already(model, options)
    if not handle.is_classifier:
        raise OnefitError(f"{handle!r} is a language model. Open it with AutoModelForSequenceClassification.")
    return handle


def _open_already(model: object, options: dict[str, Any]) -> Model:
    handle = check_handle(model)
    if options:
        raise OnefitError(f"The model is open already. Pass {', '.join(options)} to its from_pretrained instead.")
    return handle


def check_reference(model: Model, ref_model: "ModelLike | None") -> None:
    """The reference is always `model` as it is now, so `ref_model` may only say the same."""
    if ref_model is None or ref_model is model:
        return
    reference = as_model(ref_model)
    same_bits = reference is not ref_model or reference.quantized_as(model)  # A name says nothing of quantisation.
    if not (reference.reads_files_of(model) and same_bits) or reference.trained_core() or model.trained_core():
        raise unsupported("ref_model", ref_model, "Leave it out: the reference is the model before its first step.")
