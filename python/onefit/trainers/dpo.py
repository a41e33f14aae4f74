"""Direct preference optimisation, on pairs that the data gives."""

from collections.abc import Iterable
from typing import Any

from onefit import _core
from onefit.config.dpo import DPOConfig
from onefit.config.options import refuse
from onefit.data.preference import PairEncoder
from onefit.data.records import Data, EvalData
from onefit.models.auto import check_reference
from onefit.models.model import ModelLike
from onefit.models.tokenizer import Tokenizer
from onefit.trainers.preference import PreferenceTrainer
from onefit.trainers.special_tokens import set_special_tokens


class DPOTrainer(PreferenceTrainer[DPOConfig]):
    """The reference is the model as it is before the first step."""

    def __init__(
        self,
        model: ModelLike,
        ref_model: "ModelLike | None" = None,
        args: object = None,
        data_collator: None = None,
        train_dataset: Data | None = None,
        eval_dataset: EvalData | None = None,
        processing_class: "Tokenizer | None" = None,
        *,
        callbacks: Iterable[object] | None = None,
        peft_config: object = None,
        **options: Any,
    ) -> None:
        refuse(data_collator=data_collator)
        datasets = (train_dataset, eval_dataset)
        super().__init__(DPOConfig, model, args, datasets, processing_class, callbacks, peft_config, options)
        config = self.args
        check_reference(self.model, ref_model)
        set_special_tokens(self.processing_class, pad_token=config.pad_token)
        dpo = config.fill(
            _core.DpoOptions(),
            loss_type=config.loss_type if isinstance(config.loss_type, list) else [config.loss_type],
            loss_weights=config.loss_weights or [],
            precompute_ref_log_probs=self._precomputes(config.precompute_ref_log_probs),
        )
        keep_end = config.truncation_mode == "keep_end"
        images = self._vision.open_rows(*self._datasets)
        encoder = PairEncoder(self.processing_class, config.max_length, keep_end, images)
        self._plan(_core.Trainer.dpo, dpo, encoder)
