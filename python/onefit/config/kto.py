"""TRL's options for KTO."""

from dataclasses import dataclass
from typing import Literal

from onefit.config.training import TrainingConfig


@dataclass(init=False)
class KTOConfig(TrainingConfig):
    learning_rate: float = 1e-6
    train_sampling_strategy: Literal["random", "sequential"] = "sequential"
    per_device_eval_batch_size: int = 8  # The KL term is a mean over a batch.
    max_length: int | None = None  # Of a prompt with its completion. None keeps rows whole.
    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"
    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    precompute_ref_log_probs: bool | None = None  # None means if that saves memory.
    router_aux_loss_coef: float | None = None  # Default: the model's.
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    disable_dropout: bool = True

    UNNEEDED = frozenset(
        {"activation_offloading", "dataset_num_proc", "precompute_ref_batch_size", "remove_unused_columns"}
    )
