"""Trains a reward model, on pairs that the data gives."""

from collections.abc import Iterable, Iterator
from typing import Any

from onefit import _core
from onefit.config.options import refuse
from onefit.config.reward import RewardConfig
from onefit.data.preference import RANKED_COLUMNS, RankedPair, RankedPairEncoder
from onefit.data.records import Data, EvalData, read_records
from onefit.data.streams import feed
from onefit.models.auto import as_classifier
from onefit.models.model import ModelLike
from onefit.models.tokenizer import Tokenizer
from onefit.trainers.predictions import ComputeMetrics, PredictingTrainer
from onefit.trainers.special_tokens import set_chat_template, set_special_tokens


def _to_core(pair: RankedPair) -> _core.Pair:
    return _core.Pair([], *pair)


class RewardTrainer(PredictingTrainer[RewardConfig]):
    """A language model gets a new head, which gives one value. That is trained beside an adapter too."""

    _open_model = staticmethod(as_classifier)

    def __init__(
        self,
        model: ModelLike,
        args: object = None,
        data_collator: None = None,
        train_dataset: Data | None = None,
        eval_dataset: EvalData | None = None,
        processing_class: "Tokenizer | None" = None,
        compute_metrics: ComputeMetrics | None = None,
        *,
        callbacks: Iterable[object] | None = None,
        peft_config: object = None,
        **options: Any,
    ) -> None:
        refuse(data_collator=data_collator)
        datasets = (train_dataset, eval_dataset)
        super().__init__(RewardConfig, model, args, datasets, processing_class, callbacks, peft_config, options)
        config, tokenizer = self.args, self.processing_class
        self.compute_metrics = compute_metrics
        set_special_tokens(tokenizer, eos_token=config.eos_token)
        set_chat_template(self.model, tokenizer, config.chat_template_path)
        if tokenizer is not None:
            set_special_tokens(tokenizer, pad_token=config.pad_token or tokenizer.pad_token or tokenizer.eos_token)
        self._encoder = RankedPairEncoder(tokenizer, config.max_length)
        pairs = feed(self._pairs("train_dataset", train_dataset), lambda pair: len(pair[0]) + len(pair[1]), _to_core)
        eval_pairs = self._planned_eval(self._eval_examples)
        placement = self.model.core_options(config, tokenizer)
        reward = config.fill(_core.RewardOptions(), center_rewards_coefficient=config.center_rewards_coefficient or 0)
        earlier = self.model.trained_core()
        self._adopt(_core.Trainer.reward(*placement, self._train_options(), reward, pairs, eval_pairs, earlier))

    def _eval_examples(self, data: Data) -> list[_core.Pair]:
        return list(map(_to_core, self._pairs("eval_dataset", data)))

    def _pairs(self, name: str, data: Data | None) -> Iterator[RankedPair]:
        return self._encoder.encode(read_records(name, data, RANKED_COLUMNS))
