"""Whether a trainer loads its model's vision tower, and what the engine then needs for images."""

from collections.abc import Mapping
from typing import Any

from onefit import _core
from onefit.config.training import TrainingConfig
from onefit.data.image_rows import RowImages, have_images
from onefit.data.records import Data, EvalData
from onefit.images.processors import ImageProcessor, open_processor, read_settings
from onefit.images.requests import RequestImages
from onefit.models.model import Model
from onefit.models.tokenizer import Tokenizer
from onefit.models.towers import has_tower


class TrainerVision:
    """`settings` are those of the image processor that the trainer was given, if any."""

    def __init__(
        self, model: Model, args: TrainingConfig, tokenizer: "Tokenizer | None", settings: dict[str, Any] | None
    ) -> None:
        self.rows: RowImages | None = None
        self._model, self._args, self._tokenizer, self._settings = model, args, tokenizer, settings
        self._processor: ImageProcessor | None = None

    def open_rows(self, train: Data | None, evaluation: EvalData | None) -> RowImages | None:
        """For the trainers that take images. None if neither the data, an option nor the model needs the tower."""
        args, sets = self._args, evaluation.values() if isinstance(evaluation, Mapping) else [evaluation]
        datasets = [("train_dataset", train), *(("eval_dataset", data) for data in sets if data is not None)]
        if self._keeps_tower() or args.image_limit() or (has_tower(vars(self._model.config)) and have_images(datasets)):
            in_lists = all(isinstance(data, list | tuple) for _, data in datasets)
            self.rows = RowImages(self._open_processor(), args.image_limit(), args.max_model_len, in_lists=in_lists)
        return self.rows

    def core_options(self) -> _core.VisionOptions | None:
        if self.rows is None and not self._keeps_tower():
            return None
        options = self._open_processor().vision_options()
        options.freeze_vision_tower = self._args.freeze_vision_tower
        options.freeze_multi_modal_projector = self._args.freeze_multi_modal_projector
        if self.rows:
            options.table = self.rows.table
        return options

    def request_images(self) -> RequestImages | None:
        """For the trainer's `llm`, once the engine has been given `core_options`."""
        return RequestImages(self._processor, self._args) if self._processor else None

    def _keeps_tower(self) -> bool:
        """Whatever the data. Without the tower, a save would lose what has been learnt there."""
        model = self._model
        if model.engine is not None and model.engine.trained:
            return model.engine.images is not None
        return model.adapts_vision_tower() and (self._settings or read_settings(model.folder)) is not None

    def _open_processor(self) -> ImageProcessor:
        model, options = self._model, self._args.mm_processor_kwargs
        if self._processor is None:
            self._processor = open_processor(model.folder, vars(model.config), self._tokenizer, options, self._settings)
        return self._processor
