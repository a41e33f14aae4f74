"""TRL's options for DPO."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from onefit.config.training import TrainingConfig

Loss = Literal[
    "sigmoid",
    "hinge",
    "ipo",
    "robust",
    "sft",
    "sigmoid_norm",
    "apo_zero",
    "apo_down",
    "bco_pair",
    "nca_pair",
    "sppo_hard",
    "exo_pair",
    "aot",
    "aot_unpaired",
    "discopop",
]


@dataclass(init=False)
class DPOConfig(TrainingConfig):
    learning_rate: float = 1e-6
    max_length: int | None = None  # Of a prompt with one completion. None keeps rows whole.
    truncation_mode: Literal["keep_start", "keep_end"] = "keep_start"
    beta: float = 0.1
    loss_type: Loss | list[Loss] = "sigmoid"  # Several are summed.
    loss_weights: list[float] | None = None
    label_smoothing: float = 0.0  # Of "robust", "exo_pair", "aot" and "aot_unpaired".
    discopop_tau: float = 0.05
    precompute_ref_log_probs: bool | None = None  # None means if that saves memory.
    router_aux_loss_coef: float | None = None  # Default: the model's.
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    disable_dropout: bool = True
    share_prompts: bool = True
    pad_token: str | None = None  # Nothing is padded, but the tokenizer is saved with it.

    UNNEEDED = frozenset(
        {"activation_offloading", "dataset_num_proc", "padding_free", "precompute_ref_batch_size"}
        | {"remove_unused_columns"}
    )
    REFUSED: ClassVar[Mapping[str, object]] = {
        "f_alpha_divergence_coef": 0.5,
        "f_divergence_type": "reverse_kl",
        "ld_alpha": None,
        "use_weighting": False,
    }
