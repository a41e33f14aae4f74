"""Scores completions: by Python functions, with the arguments that TRL gives them, and by reward models."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from onefit import _core
from onefit.config.engine import EngineConfig
from onefit.config.options import unsupported
from onefit.config.values import plain
from onefit.data.prompts import Prompts, Sample
from onefit.errors import OnefitError, blame
from onefit.files import StrPath
from onefit.models.auto import AutoModelForSequenceClassification
from onefit.models.model import Model
from onefit.models.tokenizer import Tokenizer, check_tokenizer
from onefit.trainers.async_runner import AsyncRunner
from onefit.trainers.reward_model import RewardModelEncoder

RewardFunction = Callable[..., Any]
RewardSource: TypeAlias = RewardFunction | StrPath | Model


class Rewards:
    def __init__(
        self,
        sources: object,
        tokenizers: object,
        variables: Mapping[str, Any],
        async_runner: AsyncRunner,
        added: Sequence[RewardFunction] = (),
    ) -> None:
        """Each of the first two is one item or a list. A tokenizer serves the reward model at its place.

        `variables` are for the reward models' chat templates. `added` are functions that follow the user's.
        """
        listed = [] if sources is None and added else _as_list(sources)
        own_tokenizers = [None] * len(listed) if tokenizers is None else _as_list(tokenizers)
        if len(own_tokenizers) != len(listed):
            raise OnefitError(
                f"reward_processing_classes must have one item for each of the {len(listed)} reward_funcs."
            )
        self.names: list[str] = []
        self._encoders: list[RewardModelEncoder] = []  # In the engine's order.
        self._sources: list[RewardFunction | RewardModelEncoder] = []
        self._async_runner = async_runner
        pairs = [*zip(listed, own_tokenizers, strict=True), *((function, None) for function in added)]
        for source, tokenizer in pairs or [(None, None)]:
            self._add(source, check_tokenizer("reward_processing_classes", tokenizer), variables)

    def _add(self, source: Any, tokenizer: "Tokenizer | None", variables: Mapping[str, Any]) -> None:
        if isinstance(source, str | os.PathLike):
            source = AutoModelForSequenceClassification.from_pretrained(source)
        if isinstance(source, Model) and source.is_classifier:
            self.names.append(source.name_or_path.rstrip("/").rpartition("/")[2])
            self._encoders.append(RewardModelEncoder(source, tokenizer, variables))
            self._sources.append(self._encoders[-1])
        elif callable(source) and not hasattr(source, "state_dict"):
            self.names.append(name_of(source))
            self._sources.append(source)
        else:
            remedy = "Pass functions, or reward models by name or from onefit.AutoModelForSequenceClassification."
            raise unsupported("reward_funcs", source and type(source).__name__, remedy)

    def core_models(self, config: EngineConfig) -> list[_core.ModelOptions]:
        return [encoder.core_options(config) for encoder in self._encoders]

    def check(
        self, prompts: Prompts, new_tokens: Callable[[int], int], extras: Mapping[str, object], *, has_all: bool = True
    ) -> None:
        """Refuses what would fail in a step. `new_tokens` gives the most that may follow a prompt of some length.

        `has_all` says that the rollouts will bring no further arguments.
        """
        columns = prompts.columns
        arguments = _arguments([next(prompts.examples()).sample], columns, extras)
        for name, source in zip(self.names, self._sources, strict=True):
            if isinstance(source, RewardModelEncoder):
                for where, sample, prompt_tokens in prompts.examples():
                    with blame(f"{where}, for the reward model {name}"):
                        source.admit(sample, new_tokens(prompt_tokens))
            else:
                rule = f"must take prompts, completions and **kwargs, and the data's other columns are {list(columns)}"
                with blame(f"The reward function {name} {rule}", TypeError):
                    signature = inspect.signature(source)
                    (signature.bind if has_all else signature.bind_partial)(**arguments)

    def score(
        self, engine: _core.Engine, samples: Sequence[Sample], columns: Iterable[str], extras: Mapping[str, object]
    ) -> list[list[float]]:
        """For each source, one value a sample. None becomes NaN."""
        arguments = _arguments(samples, columns, extras)

        def start(source: RewardFunction | RewardModelEncoder) -> object:
            if isinstance(source, RewardModelEncoder):
                return engine.score(self._encoders.index(source), source.sequences(samples))
            try:
                return source(**arguments)
            except Exception as error:  # Raised below, as that of a coroutine is.
                return error

        results = self._async_runner.finish([start(source) for source in self._sources])
        return [_numbers(name, result) for name, result in zip(self.names, results, strict=True)]


def name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _arguments(samples: Sequence[Sample], columns: Iterable[str], extras: Mapping[str, object]) -> dict[str, object]:
    return {
        **{name: [sample.row.get(name) for sample in samples] for name in columns},
        "prompts": [sample.prompt for sample in samples],
        "completions": [sample.completion for sample in samples],
        "completion_ids": [sample.ids for sample in samples],
        **extras,
    }


def _numbers(name: str, values: Any) -> list[float]:
    if isinstance(values, BaseException):
        raise OnefitError(f"The reward function {name} raised {values!r}.") from values
    listed = plain(values)
    # Anything else that can be iterated would give keys, characters or no order.
    with blame(f"The reward function {name} must return a list with a number or None a completion", Exception):
        if isinstance(listed, str | bytes) or not isinstance(listed, Sequence | Iterator):
            raise OnefitError(f"it gave a {type(values).__name__}.")
        return [math.nan if value is None else float(value) for value in listed]
