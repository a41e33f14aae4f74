"""REINFORCE with a leave-one-out baseline, with rollouts from the weights being trained."""

from collections.abc import Iterable, Sequence
from typing import Any

from onefit import _core
from onefit.config.rloo import RLOOConfig
from onefit.data.records import Data, EvalData
from onefit.models.model import ModelLike
from onefit.models.tokenizer import Tokenizer
from onefit.trainers.group import GroupTrainer
from onefit.trainers.rewards import RewardSource


class RLOOTrainer(GroupTrainer[RLOOConfig]):
    """A reward function takes `prompts`, `completions`, `completion_ids` and the data's other columns, by keyword."""

    def __init__(
        self,
        model: ModelLike,
        reward_funcs: RewardSource | Sequence[RewardSource] | None = None,
        args: object = None,
        train_dataset: Data | None = None,
        eval_dataset: EvalData | None = None,
        processing_class: "Tokenizer | None" = None,
        reward_processing_classes: "Tokenizer | Sequence[Tokenizer | None] | None" = None,
        *,
        callbacks: Iterable[object] | None = None,
        peft_config: object = None,
        **options: Any,
    ) -> None:
        datasets = (train_dataset, eval_dataset)
        super().__init__(RLOOConfig, model, args, datasets, processing_class, callbacks, peft_config, options)
        self._open((reward_funcs, reward_processing_classes), shuffle=self.args.shuffle_dataset)
        self._plan(_core.Trainer.rloo, _core.RlooOptions(), reward_clip_range=self.args.reward_clip_range or [])
