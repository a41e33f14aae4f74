"""TRL's environments for GRPO: objects with state, one for each rollout, whose public methods are tools."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from onefit import _core
from onefit.data.chat import is_conversation
from onefit.data.prompts import Prompts
from onefit.errors import OnefitError, blame
from onefit.trainers.async_runner import AsyncRunner
from onefit.trainers.rewards import RewardFunction
from onefit.trainers.tools import Tool, describe_tools

EnvironmentFactory: TypeAlias = Callable[[], Any] | Mapping[str, Callable[[], Any]]
Row = Mapping[str, Any]

_ONLY_ONE = ""  # The name of an environment that no column chooses.
_FIXED_PROMPTS = (
    "The run is planned for its prompts, so what reset returns must follow from the row alone, and be None for all "
    "rows or for none. Draw the tasks beforehand, or put a seed in each row."
)


class Environments:
    """Instances are made as a batch needs them, and are reset for each later one."""

    def __init__(self, factory: EnvironmentFactory, tools: Sequence[Tool], async_runner: AsyncRunner) -> None:
        """`tools` are offered in every environment."""
        self._is_routed = isinstance(factory, Mapping)
        self._factories = dict(factory) if isinstance(factory, Mapping) else {_ONLY_ONE: factory}
        if not self._factories or not all(map(callable, self._factories.values())):
            raise OnefitError("environment_factory must be a class or a function, or a dict of those by name.")
        self._shared = list(tools)
        self._async_runner = async_runner
        self._pools = {name: [self._make(name)] for name in self._factories}
        self._observes: dict[str, bool] = {}  # Whether `reset` returns text, as it did for the first row.
        self.toolsets = {name: self._tools(pool[0]) for name, pool in self._pools.items()}
        self._schemas = {name: describe_tools(each) for name, each in self.toolsets.items()}
        self._names: list[str] = []
        self.active: list[Any] = []  # By the index of the rollout.

    def reward_functions(self) -> list[RewardFunction]:
        """One for each class that has `get_reward`."""
        classes = dict.fromkeys(type(pool[0]) for pool in self._pools.values())
        return [_reward_function(each) for each in classes if hasattr(each, "get_reward")]

    def amend(self, row: Row) -> Row:
        """The columns that the policy is given in place of the row's."""
        name, observation = self._name_of(row), None
        if self._observes.get(name, True):
            (observation,) = self._reset([(self._pools[name][0], row)])
        if name not in self._observes:
            self._observes[name] = observation is not None
            if observation is not None and self._reset([(self._pools[name][0], row)]) != [observation]:
                raise OnefitError(f"the environment's reset gave two observations for this row. {_FIXED_PROMPTS}")
        return {"prompt": _observed(row, observation), "tools": self._schemas[name]}

    def begin(self, rollouts: Sequence[_core.Rollout], prompts: Prompts) -> None:
        """Gives each of a batch's rollouts an instance, reset for its row."""
        rows = [prompts.given_row(each.row) for each in rollouts]
        self._names = list(map(self._name_of, rows))
        for name, count in Counter(self._names).items():
            self._pools[name] += [self._make(name) for _ in range(count - len(self._pools[name]))]
        unused = {name: iter(pool) for name, pool in self._pools.items()}
        self.active = [next(unused[name]) for name in self._names]
        observations = self._reset(list(zip(self.active, rows, strict=True)))
        for rollout, row, observation in zip(rollouts, rows, observations, strict=True):
            if _observed(row, observation) != prompts.row(rollout.row)["prompt"]:
                raise OnefitError(
                    f"The environment's reset gave an unforeseen observation for row {rollout.row}. {_FIXED_PROMPTS}"
                )

    def tools_of(self, rollout: _core.Rollout) -> tuple[str, Sequence[Tool]]:
        """The name of its toolset, and those tools as its own instance has them."""
        return self._names[rollout.index], self._tools(self.active[rollout.index])

    def _make(self, name: str) -> Any:
        with blame("environment_factory failed", Exception):
            instance = self._factories[name]()
        if not callable(getattr(instance, "reset", None)):
            raise OnefitError(f"environment_factory made a {type(instance).__name__}, which has no method reset.")
        return instance

    def _tools(self, instance: object) -> list[Tool]:
        """The class is searched, since a search of the instance would evaluate its properties."""
        names = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction))
        public = (name for name in names if not name.startswith("_") and name not in ("reset", "get_reward"))
        return [*self._shared, *(getattr(instance, name) for name in public)]

    def _name_of(self, row: Row) -> str:
        name = row.get("environment") if self._is_routed else _ONLY_ONE
        if not isinstance(name, str) or name not in self._factories:
            raise OnefitError(f"the column environment must be one of {list(self._factories)}, not {name!r}.")
        return name

    def _reset(self, pairs: Sequence[tuple[Any, Row]]) -> list[Any]:
        """Resets each instance for its row, and gives the observations."""

        def start(instance: Any, row: Row) -> object:
            try:
                return instance.reset(
                    **{key: row[key] for key in row if not (self._is_routed and key == "environment")}
                )
            except Exception as error:  # Raised below, as that of a coroutine is.
                return error

        observations = self._async_runner.finish([start(*pair) for pair in pairs])
        for each in observations:
            if isinstance(each, BaseException):
                raise OnefitError(f"The environment's reset raised {each!r}.") from each
        return observations


def _observed(row: Row, observation: object) -> list[Any]:
    """The row's prompt, with the observation at the end of its last message."""
    prompt = [{"role": "user", "content": ""}] if row.get("prompt") is None else row["prompt"]
    if not is_conversation(prompt):
        raise OnefitError("an environment needs a prompt of messages.")
    *earlier, last = prompt
    if observation is None:
        return [*earlier, last]
    pieces = (last.get("content") or "", observation)
    if not all(isinstance(each, str | list) for each in pieces):
        raise OnefitError(f"the environment's reset must return text or None, not {type(observation).__name__}.")
    if all(isinstance(each, str) for each in pieces):
        return [*earlier, {**last, "content": "".join(map(str, pieces))}]
    lists = (each if isinstance(each, list) else [{"type": "text", "text": each}] for each in pieces if each)
    return [*earlier, {**last, "content": [part for each in lists for part in each]}]


def _reward_function(owner: Any) -> RewardFunction:
    """It has no opinion on the rollouts of other classes."""

    def plain(environments: Sequence[Any], **_: object) -> list[object]:
        return [each.get_reward() if type(each) is owner else None for each in environments]

    async def awaited(environments: Sequence[Any], **_: object) -> list[object]:
        return [await each.get_reward() if type(each) is owner else None for each in environments]

    function = awaited if inspect.iscoroutinefunction(owner.get_reward) else plain
    function.__name__ = owner.__name__
    return function
