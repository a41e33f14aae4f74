"""The flags with which `trl` names a model, an adapter, data and reward functions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from onefit.config.lora import LoraConfig, targets_from_flag
from onefit.config.options import Options, report_unneeded
from onefit.config.quantization import BitsAndBytesConfig
from onefit.console import log
from onefit.data.records import Data, is_data_file
from onefit.errors import OnefitError, blame
from onefit.models.auto import AutoModelForCausalLM, AutoModelForSequenceClassification
from onefit.models.model import Model
from onefit.models.peft import PeftModel


@dataclass(init=False)
class ModelFlags(Options):
    model_name_or_path: str | None = None
    model_revision: str | None = None
    adapter: str | None = None
    load_in_4bit: bool = False
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "nf4"
    use_bnb_nested_quant: bool = False

    RENAMED: ClassVar[Mapping[str, str]] = {"model": "model_name_or_path", "revision": "model_revision"}
    UNNEEDED = frozenset({"attn_implementation", "bnb_4bit_quant_storage"})
    REFUSED: ClassVar[Mapping[str, object]] = {"load_in_8bit": False}

    def open(self, *, plan_only: bool = False, is_classifier: bool = False, **hub_options: Any) -> Model:
        """For a plan, a model whose weights are not at hand gets dummy ones, so that nothing is downloaded."""
        if self.model_name_or_path is None:
            raise OnefitError("Name the model with --model_name_or_path.")
        report_unneeded(self.unneeded())
        options: dict[str, Any] = hub_options | ({"revision": self.model_revision} if self.model_revision else {})
        if self.load_in_4bit:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type=self.bnb_4bit_quant_type,
                bnb_4bit_use_double_quant=self.use_bnb_nested_quant,
            )
        elif self.use_bnb_nested_quant or self.bnb_4bit_quant_type != "nf4":
            raise OnefitError("--use_bnb_nested_quant and --bnb_4bit_quant_type have no effect without --load_in_4bit.")
        auto = AutoModelForSequenceClassification if is_classifier else AutoModelForCausalLM
        model = auto.from_pretrained(self.model_name_or_path, **options)
        if plan_only and not model.has_weights():
            log.info("The weights are not at hand, so the plan rests on config.json alone.")
            options["load_format"] = "dummy"
            model = auto.from_pretrained(self.model_name_or_path, **options)
        return model if self.adapter is None else PeftModel.from_pretrained(model, self.adapter, is_trainable=True)


@dataclass(init=False)
class LoraFlags(Options):
    use_peft: bool = False
    lora_r: int = 16
    lora_alpha: float = 32
    lora_dropout: float = 0.05
    lora_target_modules: list[str] | str | None = None
    lora_target_parameters: list[str] | None = None
    lora_modules_to_save: list[str] | None = None
    lora_task_type: Literal["CAUSAL_LM", "SEQ_CLS"] = "CAUSAL_LM"
    use_rslora: bool = False
    use_dora: bool = False

    def config(self) -> LoraConfig | None:
        if not self.use_peft:
            if stray := [name for name in self.given() if name != "use_peft"]:
                raise OnefitError(f"--{stray[0]} has no effect without --use_peft.")
            return None
        return LoraConfig(
            task_type=self.lora_task_type,
            r=self.lora_r,
            target_parameters=self.lora_target_parameters,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            target_modules=targets_from_flag(self.lora_target_modules),
            modules_to_save=self.lora_modules_to_save,
            use_rslora=self.use_rslora,
            use_dora=self.use_dora,
        )


@dataclass(init=False)
class DataFlags(Options):
    dataset_name: str | None = None  # A file, or what `datasets.load_dataset` takes.
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    dataset_test_split: str = "test"
    dataset_streaming: bool = False
    eval_dataset_name: str | None = None
    dry_run: bool = False  # Show the plan and the data, and train nothing.

    UNNEEDED = frozenset({"ignore_bias_buffers"})

    def train_data(self) -> Data:
        if self.dataset_name is None:
            raise OnefitError("Name the data with --dataset_name: a file, a folder or a data set on the hub.")
        report_unneeded(self.unneeded())
        return self._load(self.dataset_name, "dataset_train_split")

    def eval_data(self) -> Data:
        name = self.eval_dataset_name or self.dataset_name
        if name is None or (self.eval_dataset_name is None and is_data_file(name)):
            raise OnefitError("A file has no test split. Name the evaluation rows with --eval_dataset_name.")
        return self._load(name, "dataset_test_split")

    def _load(self, name: str, split_flag: str) -> Data:
        if is_data_file(name):
            if split_flag in self.given():
                raise OnefitError(f"--{split_flag} has no effect on the file {name}. Leave it out.")
            if self.dataset_streaming and name == self.dataset_name:
                raise OnefitError(f"--dataset_streaming has no effect on the file {name}. Leave it out.")
            if self.dataset_config is not None and name == self.dataset_name:
                raise OnefitError(f"--dataset_config has no effect on the file {name}. Leave it out.")
            return name

        import datasets

        # Loaders raise errors of many unrelated classes.
        with blame(f"Cannot load the data set {name}", Exception):
            data: Data = datasets.load_dataset(
                name, self.dataset_config, split=getattr(self, split_flag), streaming=self.dataset_streaming
            )
        return data
