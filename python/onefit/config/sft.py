"""TRL's options for supervised fine-tuning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from onefit.config.options import unsupported
from onefit.config.training import TrainingConfig


@dataclass(init=False)
class SFTConfig(TrainingConfig):
    dataset_text_field: str = "text"
    chat_template_path: str | None = None  # A Jinja file, or a model whose template and added tokens are taken.
    eos_token: str | None = None
    pad_token: str | None = None  # Nothing is padded, but the tokenizer is saved with it.
    completion_only_loss: bool | None = None  # None means wherever a row marks its completion.
    assistant_only_loss: bool = False
    loss_type: Literal["nll", "chunked_nll", "dft"] = "nll"  # The first two are one loss.
    label_smoothing_factor: float = 0.0
    max_length: int | None = None  # None keeps rows whole, and packs to 1,024.
    truncation_mode: Literal["keep_start", "keep_end"] = "keep_start"
    shuffle_dataset: bool = False  # Once, before packing.
    packing: bool = False
    packing_strategy: Literal["bfd", "bfd_split", "wrapped"] = "bfd"
    eval_packing: bool | None = None
    router_aux_loss_coef: float | None = None  # Default: the model's.
    neftune_noise_alpha: float | None = None

    RENAMED: ClassVar[Mapping[str, str]] = {"max_seq_length": "max_length"}
    UNNEEDED = frozenset(
        {"activation_offloading", "dataset_num_proc", "padding_free", "remove_unused_columns"}
        | {"dataset_kwargs"}  # TRL reads only skip_prepare_dataset from it.
    )

    def settle(self) -> None:
        if isinstance(given := self.given().get("dataset_kwargs"), Mapping) and given.get("skip_prepare_dataset"):
            raise unsupported("dataset_kwargs", given, "Leave it out: rows of input_ids and labels are not tokenised.")
        super().settle()
