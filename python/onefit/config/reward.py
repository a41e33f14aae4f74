"""TRL's options for training a reward model."""

from dataclasses import dataclass

from onefit.config.training import TrainingConfig


@dataclass(init=False)
class RewardConfig(TrainingConfig):
    learning_rate: float = 1e-4
    max_length: int | None = None  # A pair with a longer side is dropped. None keeps all.
    center_rewards_coefficient: float | None = None
    chat_template_path: str | None = None  # A Jinja file, or a model whose template and added tokens are taken.
    eos_token: str | None = None
    pad_token: str | None = None  # The value is read at the last token that is not this one.
    disable_dropout: bool = True
    share_prompts: bool = True

    UNNEEDED = frozenset({"activation_offloading", "dataset_num_proc", "remove_unused_columns"})
