"""What GRPO, RLOO and Online DPO share: prompts, sampling from the weights being trained, and scoring the samples."""

import functools
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from onefit import _core
from onefit.config.online import OnlineConfig
from onefit.config.options import Struct
from onefit.data.prompts import Amend, Prompts, Sample
from onefit.data.records import Data, is_stream
from onefit.data.streams import Feed, StreamHead, feed
from onefit.inference.sampling import SamplingCompiler
from onefit.models.tokenizer import require
from onefit.ranks import place
from onefit.trainers.async_runner import AsyncRunner
from onefit.trainers.completions import CompletionTable
from onefit.trainers.metrics import Metrics
from onefit.trainers.rewards import RewardFunction, Rewards
from onefit.trainers.trainer import Trainer

Config = TypeVar("Config", bound=OnlineConfig)


class OnlineTrainer(Trainer[Config]):
    TAKES_IMAGES: ClassVar[bool] = False

    @functools.cached_property
    def _async_runner(self) -> AsyncRunner:
        return AsyncRunner()

    def _open(
        self,
        reward_sources: tuple[object, object] | None,
        tools: list[dict[str, Any]] | None = None,
        added_rewards: Sequence[RewardFunction] = (),
        *,
        shuffle: bool = False,
        given_rollouts: bool = False,
    ) -> None:
        """Reads the prompts, and checks the reward functions and models against them. `added_rewards` weigh one.

        `shuffle` is for a stream, and `given_rollouts` may bring further arguments for the reward functions.
        """
        if self.TAKES_IMAGES and not given_rollouts:
            self._vision.open_rows(*self._datasets)
        weights = self.args.reward_weights
        self._reward_weights = [*weights, *[1.0] * len(added_rewards)] if weights else []
        self._latest = CompletionTable([], {})
        self._template_variables = {"tools": tools, **(self.args.chat_template_kwargs or {})}
        self._train_prompts = self._read("train_dataset", self._train_rows(shuffle))
        self._eval_sets = self._planned_eval(lambda data: [self._read("eval_dataset", data)])
        self._eval_prompts = self._eval_sets[0] if self._eval_sets else None  # Those being evaluated.
        self._logged: dict[bool, defaultdict[str, list[float]]] = {False: defaultdict(list), True: defaultdict(list)}
        self._extra_columns: defaultdict[str, list[object]] = defaultdict(list)
        self._rewards = reward_sources and Rewards(
            *reward_sources, self._template_variables, self._async_runner, added_rewards
        )
        for prompts in (self._train_prompts, *self._eval_sets):
            if self._rewards:
                extras = self._reward_extras(False, state=None)
                self._rewards.check(prompts, self._new_tokens, extras, has_all=not given_rollouts)

    def _train_rows(self, shuffle: bool) -> Data | None:
        """Of a stream, those that the run takes."""
        if not is_stream(self.train_dataset):
            return self.train_dataset
        rows = self.args.prompts_for_run(self.model.count_replicas(place(self.args)))
        return StreamHead(self.train_dataset, self.args.seed if shuffle else None, max(1, rows))

    def _train_options(self, *, shuffle: bool = True) -> _core.TrainOptions:
        options = super()._train_options(shuffle=shuffle)
        options.streaming = False  # It has been cut already.
        return options

    def _evaluate_set(self, data: Data | None, prefix: str) -> Metrics:
        if data is None:
            return self._evaluate(None, prefix)
        usual, self._eval_prompts = self._eval_prompts, self._read("eval_dataset", data)
        try:
            return self._evaluate(list(self._eval_prompts.ids()), prefix)
        finally:
            self._eval_prompts = usual

    def close(self) -> None:
        super().close()
        self._async_runner.close()

    def _sampling(self) -> _core.SamplingParams:
        sampling = self.args.sampling_params()
        if sampling.stop:
            require(self.processing_class)
        return SamplingCompiler(self.processing_class).compile(sampling)

    def _online_options(self, struct: Struct, **overrides: object) -> Struct:
        config, rewards = self.args, self._rewards
        return config.fill(
            struct,
            sampling=self._sampling(),
            reward_names=rewards.names if rewards else [],
            reward_weights=self._reward_weights,
            reward_models=rewards.core_models(config) if rewards else [],
            **overrides,
        )

    def _read(self, name: str, data: Data | None, amend: Amend | None = None) -> Prompts:
        limit, images = self.args.prompt_limit(), self._vision.rows
        return Prompts(name, data, self.processing_class, self._template_variables, limit, amend, images)

    def _new_tokens(self, prompt_tokens: int) -> int:
        """The most that may follow such a prompt."""
        length = self.args.max_model_len or getattr(self.model.config, "max_position_embeddings", None)
        return min(self.args.completion_limit(), max(length - prompt_tokens, 0) if length else sys.maxsize)

    def _prompt_ids(self) -> tuple[Feed[list[int]], list[list[int]]]:
        """For training and for evaluation."""
        return feed(self._train_prompts.ids(), len, list), [ids for each in self._eval_sets for ids in each.ids()]

    def _prompts_of(self, rollouts: Sequence[_core.Rollout]) -> Prompts:
        return self._eval_prompts if self._eval_prompts and rollouts[0].evaluating else self._train_prompts

    def _score(self, rollouts: Sequence[_core.Rollout], samples: Sequence[Sample]) -> list[list[float]]:
        assert self._rewards
        self._extra_columns.clear()
        extras = self._reward_extras(rollouts[0].evaluating, self.state)
        scores = self._rewards.score(self._engine.core, samples, self._prompts_of(rollouts).columns, extras)
        by_name = dict(zip(self._rewards.names, scores, strict=True))
        self._latest = CompletionTable(samples, {**by_name, **self._extra_columns})
        return scores

    def _completions(self) -> list[dict[str, Any]]:
        return self._latest.rows(unique_prompts=False)

    def _reward_extras(self, evaluating: bool, state: object) -> dict[str, object]:
        return {
            "trainer_state": state,
            "log_metric": lambda name, value: self._logged[evaluating][name].append(float(value)),
            "log_extra": lambda column, values: self._extra_columns[column].extend(values),
        }

    def _on_log(self, evaluating: bool) -> Metrics:
        means = {name: statistics.fmean(values) for name, values in self._logged[evaluating].items()}
        self._logged[evaluating].clear()
        return means
