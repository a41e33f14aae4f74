"""report.html: one page about a run, which needs no other file and has no script."""

import time
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onefit import _core
from onefit.data.preview import Preview
from onefit.files import replace_text
from onefit.plan import MemoryReport, Plan
from onefit.trainers.callbacks import TrainerState
from onefit.trainers.completions import as_cell
from onefit.trainers.report.charts import Chart, Point

_MAX_COMPLETIONS = 16
_LEADING = (
    *("loss", "reward", "objective/scores", "rewards/accuracies", "mean_token_accuracy"),
    *("grad_norm", "entropy", "completions/mean_length", "learning_rate"),
)
_NOT_CURVES = ("step", "epoch", "num_tokens", "runtime")


class ThroughputCallback:
    """A callback that times each step."""

    def __init__(self) -> None:
        self._restart(0)

    def _restart(self, step: int) -> None:
        self._first_step, self._began, self._tokens = step + 1, 0.0, 0
        self._speeds = array("f")

    def on_train_begin(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        self._restart(state.global_step)

    def on_step_begin(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        self._began, self._tokens = time.perf_counter(), state.num_input_tokens_seen

    def on_step_end(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        self._speeds.append((state.num_input_tokens_seen - self._tokens) / (time.perf_counter() - self._began))

    def points(self) -> list[Point]:
        return list(enumerate(self._speeds, self._first_step))


def _curves(history: Sequence[Mapping[str, float]]) -> list[Chart]:
    lines: defaultdict[str, defaultdict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for entry in history:
        for name, value in entry.items():
            metric = name.removeprefix("eval_")
            if metric not in _NOT_CURVES and not name.startswith("train_"):
                lines[metric]["train" if metric == name else "eval"].append((entry["step"], value))
    names = [name for name in dict.fromkeys((*_LEADING, *sorted(lines))) if name in lines]
    return [Chart(name, lines[name]) for name in names]


def write_report(
    folder: Path,
    *,
    title: str,
    outcome: str,
    state: TrainerState,
    speed: ThroughputCallback,
    settings: Mapping[str, Mapping[str, object]],
    plan: Plan,
    memory: MemoryReport,
    preview: Preview,
    completions: Sequence[Mapping[str, Any]],
) -> None:
    import jinja2

    pages = jinja2.Environment(loader=jinja2.PackageLoader(__name__, "."), autoescape=True, trim_blocks=True)
    pages.filters |= {"size": _core.format_bytes, "cell": as_cell}
    charts = _curves(state.log_history)
    charts.insert(min(1, len(charts)), Chart("tokens a second", {"train": speed.points()}))
    page = pages.get_template("page.html").render(
        title=title,
        outcome=outcome,
        state=state,
        charts=[chart for chart in charts if chart.lines],
        loads=[[picks * len(row) / sum(row) for picks in row] for row in state.expert_load],
        settings=settings,
        plan=plan,
        memory=memory,
        preview=preview,
        completions=completions[:_MAX_COMPLETIONS],
    )
    replace_text(folder / "report.html", page)
