"""Calls reward functions with the arguments that TRL gives them."""

import functools
import inspect
import math
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onefit import _core
from onefit.callbacks import TrainerState
from onefit.chat import is_conversation
from onefit.errors import OnefitError, blame
from onefit.options import unsupported
from onefit.tokenizer import Tokenizer

if TYPE_CHECKING:
    import asyncio

RewardFunction = Callable[..., Any]


class Rewards:
    def __init__(
        self,
        functions: RewardFunction | Sequence[RewardFunction] | None,
        rows: Sequence[Mapping[str, Any]],
        tokenizer: "Tokenizer | None",
    ) -> None:
        self._functions: list[Any] = list(functions) if isinstance(functions, list | tuple) else [functions]
        for function in self._functions or [None]:
            if not callable(function) or hasattr(function, "state_dict"):
                raise unsupported("reward_funcs", function, "Pass Python functions, and call a reward model from one.")
        self.names = [_name(function) for function in self._functions]
        self._rows = rows
        self._columns = list(
            dict.fromkeys(name for row in rows for name in row if name not in ("prompt", "completion"))
        )
        self._tokenizer = tokenizer
        self._logged: defaultdict[str, list[float]] = defaultdict(list)
        self._runner: asyncio.Runner | None = None
        for name, function in zip(self.names, self._functions, strict=True):
            with blame(f"The reward function {name} must take prompts, completions and **kwargs", TypeError):
                inspect.signature(function).bind(**self._arguments([], None))

    def score(self, rollouts: Sequence[_core.Rollout], state: TrainerState) -> list[list[float]]:
        """For each function, one value a rollout. None becomes NaN."""
        arguments = self._arguments(rollouts, state)
        results = [function(**arguments) for function in self._functions]
        if pending := {index: result for index, result in enumerate(results) if inspect.isawaitable(result)}:
            for index, result in zip(pending, self._await(list(pending.values())), strict=True):
                results[index] = result
        return [_numbers(name, result) for name, result in zip(self.names, results, strict=True)]

    def take_metrics(self) -> dict[str, float]:
        """The means of what the functions gave to `log_metric` since the last call."""
        means = {name: statistics.fmean(values) for name, values in self._logged.items()}
        self._logged.clear()
        return means

    def close(self) -> None:
        if self._runner is not None:
            _in_thread(self._runner.close)
            self._runner = None

    def _arguments(self, rollouts: Sequence[_core.Rollout], state: TrainerState | None) -> dict[str, Any]:
        rows = [self._rows[rollout.row] for rollout in rollouts]
        ids = [rollout.tokens for rollout in rollouts]
        texts = [""] * len(ids)
        if ids and self._tokenizer is not None:
            texts = self._tokenizer.batch_decode(ids, skip_special_tokens=True)
        return {name: [row.get(name) for row in rows] for name in self._columns} | {
            "prompts": [row["prompt"] for row in rows],
            "completions": [
                [{"role": "assistant", "content": text}] if is_conversation(row["prompt"]) else text
                for row, text in zip(rows, texts, strict=True)
            ],
            "completion_ids": ids,
            "trainer_state": state,
            "log_metric": lambda name, value: self._logged[name].append(float(value)),
            "log_extra": lambda column, values: None,  # It feeds only the table that log_completions prints.
        }

    def _await(self, pending: list[Awaitable[Any]]) -> list[Any]:
        """One event loop serves the whole run, since clients stay tied to the loop that first used them."""
        import asyncio

        async def gather() -> list[Any]:
            return await asyncio.gather(*pending)

        runner = self._runner = self._runner or asyncio.Runner(loop_factory=asyncio.new_event_loop)
        results: list[Any] = _in_thread(lambda: runner.run(gather()))
        return results


def _in_thread(call: Callable[[], Any]) -> Any:
    """The caller's thread may be running an event loop already, as a notebook's does."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def _name(function: RewardFunction) -> str:
    if isinstance(function, functools.partial):
        return _name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _numbers(name: str, values: Any) -> list[float]:
    try:
        return [math.nan if value is None else float(value) for value in values]
    except (TypeError, ValueError) as error:
        raise OnefitError(f"The reward function {name} must return a number or None a completion ({error}).") from None
