"""Supervised fine-tuning."""

import random
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from onefit import _core
from onefit.config.options import refuse, unsupported
from onefit.config.sft import SFTConfig
from onefit.config.training import TrainingConfig
from onefit.data.records import Data, EvalData, Record, is_stream, read_records
from onefit.data.sft import FORM_COLUMNS, Row, RowEncoder
from onefit.data.streams import StreamHead, feed, index_records
from onefit.models.model import ModelLike
from onefit.models.tokenizer import Tokenizer
from onefit.trainers.predictions import ComputeMetrics, PredictingTrainer, check_takes_argmax
from onefit.trainers.special_tokens import set_chat_template, set_special_tokens, stopping_at_end_of_turn


class SFTTrainer(PredictingTrainer[SFTConfig]):
    """Trains the adapter if the model has one or `peft_config` is given, else every weight."""

    def __init__(
        self,
        model: ModelLike,
        args: object = None,
        data_collator: None = None,
        train_dataset: Data | None = None,
        eval_dataset: EvalData | None = None,
        processing_class: "Tokenizer | None" = None,
        *,
        compute_metrics: ComputeMetrics | None = None,
        preprocess_logits_for_metrics: Callable[..., Any] | None = None,
        callbacks: Iterable[object] | None = None,
        peft_config: object = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
        **options: Any,
    ) -> None:
        refuse(data_collator=data_collator)
        datasets = (train_dataset, eval_dataset)
        super().__init__(SFTConfig, model, args, datasets, processing_class, callbacks, peft_config, options)
        config = self.args
        check_takes_argmax(preprocess_logits_for_metrics)
        self.compute_metrics = compute_metrics
        set_special_tokens(self.processing_class, eos_token=config.eos_token, pad_token=config.pad_token)
        set_chat_template(self.model, self.processing_class, config.chat_template_path)
        packs = config.packing or config.eval_packing
        self._encoder = RowEncoder(
            self.processing_class,
            config.dataset_text_field,
            config.completion_only_loss,
            config.assistant_only_loss,
            formatting_func,
            leftovers=self._leftover_columns(
                sets_every_field=args is not None and type(args).__init__ is not TrainingConfig.__init__
            ),
            limit=None if packs and config.packing_strategy != "bfd" else config.max_length,
            keep_end=config.truncation_mode == "keep_end",
            images=self._vision.open_rows(*datasets),
        )
        if self._vision.rows and packs and config.packing_strategy != "bfd":
            raise unsupported("packing_strategy", config.packing_strategy, 'It would cut through images. Use "bfd".')
        encoded = self._rows("train_dataset", train_dataset, shuffle=config.shuffle_dataset)
        rows = feed(encoded, lambda row: len(row.input_ids), lambda row: _core.Row(*row))
        eval_rows = self._planned_eval(self._eval_examples)
        placement = self._core_options()
        sft = config.fill(_core.SftOptions(), loss_type="dft" if config.loss_type == "dft" else "nll")
        train = self._train_options()
        train.shuffle |= train.streaming and config.packing  # Or the packs would come longest first.
        earlier = self.model.trained_core()
        writer, keep_eos = self._encoder.writer, config.eos_token is not None
        with stopping_at_end_of_turn(rows, writer, placement[0], trains_end=True, keep_eos=keep_eos) as rows:
            core = _core.Trainer.sft(*placement, train, sft, rows, eval_rows, earlier)
        self._adopt(core)

    def _leftover_columns(self, *, sets_every_field: bool) -> tuple[str, ...]:
        """A text column that the user names wins over the columns that it was made from."""
        config = self.args
        needs_turns = config.assistant_only_loss or config.completion_only_loss
        if "dataset_text_field" not in config.given() or config.dataset_text_field in FORM_COLUMNS or needs_turns:
            return ()
        # TRL's config, like any `@dataclass`, does not tell whether "text" was named, so TRL's forms keep their rank.
        return ("conversations",) if sets_every_field and config.dataset_text_field == "text" else FORM_COLUMNS

    def _eval_examples(self, data: Data) -> list[_core.Row]:
        return [_core.Row(*row) for row in self._rows("eval_dataset", data)]

    def _rows(self, name: str, data: Data | None, *, shuffle: bool = False) -> Iterator[Row]:
        if shuffle and is_stream(data):
            data, shuffle = StreamHead(data, self.args.seed), False
        if shuffle:
            indexed = index_records(name, data, self._encoder.columns())
            order = array("q", range(len(indexed)))
            random.Random(self.args.seed).shuffle(order)
            records: Iterator[Record] = (indexed[index] for index in order)
        else:
            records = read_records(name, data, self._encoder.columns())
        return self._encoder.encode(records)
