"""Where metrics are recorded: the console, JSON Lines files and the trackers."""

import json
import logging
import math
import time
from collections.abc import Mapping
from datetime import timedelta
from fnmatch import fnmatchcase
from numbers import Real
from pathlib import Path
from typing import Any

from onefit.config.training import TrainingConfig
from onefit.console import log
from onefit.errors import blame
from onefit.trainers.callbacks import TrainerState
from onefit.trainers.trackers import make_trackers

Metrics = dict[str, float]

# What the log line of a training step shows, of those that its trainer has.
_HEADLINE = (
    *("loss", "reward", "rewards/*/mean", "objective/scores", "rewards/accuracies", "rewards/margins"),
    *("nll_loss", "accuracy", "margin", "mean_token_accuracy"),
    *("completions/mean_length", "kl", "objective/kl", "grad_norm", "learning_rate", "epoch"),
)


def numbers_of(logs: Mapping[str, object]) -> Metrics:
    return {name: float(value) for name, value in logs.items() if isinstance(value, Real)}


def append_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    """JSON has no NaN, so a number that is not finite becomes null."""

    def finite(value: object) -> object:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    with blame(f"Cannot write {path}", OSError), path.open("a", encoding="utf-8") as file:
        for row in rows:
            file.write(json.dumps({name: finite(value) for name, value in row.items()}, default=str) + "\n")


def format_metrics(metrics: Metrics) -> str:
    """The loss and the reward come first."""
    names = sorted(metrics.keys() - {"step"}, key=lambda name: (not name.endswith(("loss", "reward")), name))
    return "  ".join(f"{name} {_format_value(metrics[name])}" for name in names)


def _format_value(value: object) -> str:
    """A script may add text to its metrics."""
    if not isinstance(value, Real):
        return str(value)
    return f"{float(value):{'.0f' if value % 1 == 0 else '.4g'}}"


class MetricsLogger:
    """Gets each log entry after the user's callbacks have."""

    def __init__(self, args: TrainingConfig) -> None:
        self._trackers = make_trackers(args)
        self.start_clock(0)

    def start_clock(self, step: int) -> None:
        self._first_step, self._began = step, time.monotonic()

    def record(self, folder: Path, state: TrainerState, metrics: Metrics) -> None:
        step = state.global_step
        metrics = {name: value for name, value in metrics.items() if name != "step"}
        append_lines(folder / "metrics.jsonl", [{"step": step, **metrics}])
        for tracker in self._trackers:
            tracker.write(step, metrics)
        log.info("step %d/%d  %s", step, state.max_steps, self._line(state, metrics))

    def _line(self, state: TrainerState, metrics: Metrics) -> str:
        """An evaluation and the run's summary are shown whole."""
        if "loss" not in metrics:
            return format_metrics(metrics)
        if not log.isEnabledFor(logging.DEBUG):
            metrics = {
                name: value for name, value in metrics.items() if any(fnmatchcase(name, each) for each in _HEADLINE)
            }
        done, left = state.global_step - self._first_step, state.max_steps - state.global_step
        if done <= 0 or left <= 0:
            return format_metrics(metrics)
        seconds = (time.monotonic() - self._began) / done * left  # The pace so far, with evaluations and saves.
        return f"{format_metrics(metrics)}  about {timedelta(seconds=round(seconds))} left"

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()
