"""The flags that name Python code and models for the online trainers: rewards, tools and a judge."""

import importlib
import os
import sys
from dataclasses import dataclass
from typing import Any

from onefit.config.options import Options
from onefit.errors import OnefitError, blame
from onefit.judges import BasePairwiseJudge, OpenAIPairwiseJudge, PairRMJudge
from onefit.models.auto import AutoModelForSequenceClassification
from onefit.models.model import Model
from onefit.trainers.rewards import RewardSource
from onefit.trainers.tools import Tool


@dataclass(init=False)
class RewardFlags(Options):
    reward_funcs: list[str] | None = None  # Each is module.function.
    reward_model_name_or_path: str | None = None

    def sources(self, plan_only: bool, weights: list[float] | None) -> list[RewardSource]:
        """The model comes first, as in `trl`. A plan needs no functions, since they take none of its memory."""
        name = self.reward_model_name_or_path
        sources: list[RewardSource] = [_open_reward_model(name, plan_only)] if name else []
        sources += [_import("reward_funcs", path) for path in self.reward_funcs or []]
        if plan_only and not self.reward_funcs:
            sources += [lambda **arguments: []] * (len(weights or [1]) - len(sources))
        if not sources:
            raise OnefitError("Name the rewards with --reward_funcs module.function, or --reward_model_name_or_path.")
        return sources


@dataclass(init=False)
class ToolFlags(Options):
    tools: list[str] | None = None  # Each is module.function.

    def functions(self) -> list[Tool]:
        return [_import("tools", path) for path in self.tools or []]


@dataclass(init=False)
class JudgeFlags(Options):
    judge: str | None = None  # pair_rm, openai or module.Class.
    judge_kwargs: dict[str, Any] | None = None

    def make(self, plan_only: bool) -> BasePairwiseJudge | None:
        if self.judge is None:
            if self.judge_kwargs:
                raise OnefitError("--judge_kwargs has no effect without --judge.")
            return None
        make = {"pair_rm": PairRMJudge, "openai": OpenAIPairwiseJudge}.get(self.judge) or _import("judge", self.judge)
        no_key = {"api_key": "unused"} if plan_only and make is OpenAIPairwiseJudge else {}
        with blame(f"--judge {self.judge}", TypeError):
            judge: BasePairwiseJudge = make(**no_key | (self.judge_kwargs or {}))
        return judge


def _open_reward_model(name: str, plan_only: bool) -> Model:
    model = AutoModelForSequenceClassification.from_pretrained(name)
    if plan_only and not model.has_weights():
        return AutoModelForSequenceClassification.from_pretrained(name, load_format="dummy")
    return model


def _import(flag: str, path: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    module, _, name = path.rpartition(".")
    with blame(f"--{flag} {path} must be module.name", ImportError, AttributeError, ValueError, TypeError):
        return getattr(importlib.import_module(module), name)
