"""`predict` and `compute_metrics`, for the trainers whose model predicts something of each row."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from onefit import _core
from onefit.config.options import report_unneeded, unsupported
from onefit.config.training import TrainingConfig
from onefit.config.values import plain
from onefit.data.records import Data
from onefit.errors import OnefitError
from onefit.trainers.metrics import Metrics, numbers_of
from onefit.trainers.trainer import Trainer

Config = TypeVar("Config", bound=TrainingConfig)


class EvalPrediction(NamedTuple):
    predictions: Any
    label_ids: Any


class PredictionOutput(NamedTuple):
    predictions: Any
    label_ids: Any
    metrics: Metrics


ComputeMetrics = Callable[[EvalPrediction], Mapping[str, object]]


def check_takes_argmax(preprocess_logits: Callable[..., Any] | None) -> None:
    """No logits leave the engine, so the function is only tried on made-up ones."""
    if preprocess_logits is None:
        return
    import torch

    logits = torch.arange(42.0).sin().reshape(2, 3, 7)
    try:
        takes_argmax = preprocess_logits(logits, torch.ones(2, 3, dtype=torch.long)).equal(logits.argmax(-1))
    except Exception:
        takes_argmax = False
    if not takes_argmax:
        remedy = "compute_metrics gets the likeliest token at each position, so this may only take argmax(-1)."
        raise unsupported("preprocess_logits_for_metrics", preprocess_logits, remedy)


def _as_arrays(rows: list[_core.Prediction]) -> EvalPrediction:
    from onefit.trainers.prediction_arrays import as_arrays  # NumPy takes a while to import.

    return EvalPrediction(*as_arrays(rows))


class PredictingTrainer(Trainer[Config]):
    compute_metrics: ComputeMetrics | None = None

    _evaluated: Any = None  # The examples that are being evaluated, unless they are the engine's own.
    _latest: list[_core.Prediction] | None = None

    def predict(
        self, test_dataset: Data, ignore_keys: object = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """What `compute_metrics` would get, with a blank in the place of each dropped row, and `evaluate`'s metrics."""
        report_unneeded(["ignore_keys"] * bool(ignore_keys))
        examples = self._eval_examples(test_dataset)
        metrics = self._evaluate(examples, metric_key_prefix)
        return PredictionOutput(*_as_arrays(self._latest or self._core.predict(self._hooks(), examples)), metrics)

    def _eval_examples(self, data: Data) -> list[Any]:
        raise NotImplementedError

    def _evaluate_set(self, data: Data | None, prefix: str) -> Metrics:
        return self._evaluate(None if data is None else self._eval_examples(data), prefix)

    def _evaluate(self, data: Any, prefix: str) -> Metrics:
        usual, self._evaluated, self._latest = self._evaluated, data, None
        try:
            return super()._evaluate(data, prefix)
        finally:
            self._evaluated = usual

    def _adds_metrics(self) -> bool:
        return self.compute_metrics is not None

    def _on_log(self, evaluating: bool) -> Metrics:
        if not evaluating or self.compute_metrics is None:
            return {}
        self._latest = self._core.predict(self._hooks(), self._evaluated)
        computed = self.compute_metrics(_as_arrays([row for row in self._latest if row.values or row.tokens]))
        if not isinstance(computed, Mapping):
            raise OnefitError(f"compute_metrics must return a dict of numbers, not a {type(computed).__name__}.")
        return numbers_of({name.removeprefix(f"{self._eval_prefix}_"): plain(each) for name, each in computed.items()})
