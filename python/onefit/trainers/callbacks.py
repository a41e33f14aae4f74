"""Callbacks as transformers has them. Its own callback classes work too."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from onefit import _core
from onefit.errors import OnefitError

# A step runs whole inside the engine, so nothing can be called in the middle of one.
_NEVER_CALLED = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step", "on_prediction_step")


@dataclass
class TrainerControl:
    """What the loop does next. A callback may change it."""

    should_training_stop: bool = False
    should_epoch_stop: bool = False
    should_log: bool = False
    should_evaluate: bool = False
    should_save: bool = False


class TrainerState:
    """A live, read-only view of the run: `global_step`, `max_steps`, `epoch`, `best_metric` and the like."""

    is_world_process_zero = True
    is_local_process_zero = True

    __slots__ = ("_core",)

    def __init__(self, core: _core.TrainerState) -> None:
        self._core = core

    def __getattr__(self, name: str) -> Any:
        return getattr(self._core, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a snapshot."""
        return SimpleNamespace, (), self.to_dict()

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in dir(self._core) if not name.startswith(("_", "expert_load"))}

    @property
    def log_history(self) -> list[dict[str, float]]:
        return [entry | {"step": int(entry["step"])} for entry in self._core.log_history]


class TrainerCallback:
    """Override the events that you need. Each also gets `model` and `processing_class` by keyword."""

    def on_init_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any: ...

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any: ...

    def on_epoch_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any: ...

    def on_step_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any: ...

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any: ...

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any:
        """Also gets `logs`. Numbers added to it enter the history."""

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any:
        """Also gets `metrics`."""

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any: ...

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any: ...

    def on_train_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> Any: ...


class EarlyStoppingCallback(TrainerCallback):
    """Stops once so many evaluations in a row have not bettered `metric_for_best_model` by over the threshold."""

    def __init__(self, early_stopping_patience: int = 1, early_stopping_threshold: float | None = 0.0) -> None:
        self.early_stopping_patience = early_stopping_patience
        self.early_stopping_threshold = early_stopping_threshold or 0.0
        self.early_stopping_patience_counter = 0

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if args.metric_for_best_model is None or args.eval_strategy == "no":
            raise OnefitError(
                "EarlyStoppingCallback needs eval_strategy, and load_best_model_at_end or metric_for_best_model."
            )
        self.early_stopping_patience_counter = 0

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        value = kwargs["metrics"].get(f"eval_{(args.metric_for_best_model or '').removeprefix('eval_')}")
        if value is None:  # An evaluation under another prefix.
            return
        best = state.best_metric  # Of the evaluations before this one.
        if best is None or (value - best if args.greater_is_better else best - value) > self.early_stopping_threshold:
            self.early_stopping_patience_counter = 0
        else:
            self.early_stopping_patience_counter += 1
        if self.early_stopping_patience_counter >= self.early_stopping_patience:
            control.should_training_stop = True


class CallbackHandler:
    """Calls the trainer's `own` callback and then the user's, in order."""

    def __init__(self, own: object, callbacks: Iterable[object]) -> None:
        self._own = own
        self.users = [_checked(callback) for callback in callbacks]

    def add(self, callback: object) -> None:
        self.users.append(_checked(callback))

    def pop(self, callback: object) -> object:
        """Removes that instance, or the first of that class, and returns it or None."""
        for index, each in enumerate(self.users):
            if each is callback or (isinstance(callback, type) and isinstance(each, callback)):
                self.users = self.users[:index] + self.users[index + 1 :]
                return each
        return None

    def call(
        self, event: str, args: object, state: TrainerState, control: TrainerControl, **extras: object
    ) -> TrainerControl:
        extras |= dict.fromkeys(("optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader"))
        for callback in (self._own, *self.users):
            if method := getattr(callback, event, None):
                control = method(args, state, control, **extras) or control
        return control


def _checked(callback: object) -> object:
    """Takes an instance or a class, and refuses one that waits for an event that never comes."""
    instance = callback() if isinstance(callback, type) else callback
    name = type(instance).__name__
    if not any(attribute.startswith("on_") for attribute in dir(instance)):
        raise OnefitError(f"A {name} is not a callback. Subclass TrainerCallback.")
    for cls in type(instance).__mro__:
        for event in _NEVER_CALLED:
            if event in vars(cls) and cls.__name__ != "TrainerCallback":
                raise OnefitError(f"{name}.{event} is not supported. Use on_step_end or on_evaluate.")
    return instance
