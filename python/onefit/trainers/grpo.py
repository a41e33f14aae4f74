"""Group relative policy optimisation, with rollouts from the weights being trained."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from onefit import _core
from onefit.config.grpo import GRPOConfig
from onefit.data.chat import Template
from onefit.data.prompts import Amend, Prompts, Sample
from onefit.data.records import Data, EvalData
from onefit.errors import OnefitError
from onefit.models.model import ModelLike
from onefit.models.tokenizer import Tokenizer, require
from onefit.trainers.environments import EnvironmentFactory, Environments
from onefit.trainers.given_rollouts import GivenRollouts, RolloutFunc
from onefit.trainers.group import GroupTrainer
from onefit.trainers.rewards import RewardSource
from onefit.trainers.tools import Tool, ToolExecutor, describe_tools


class GRPOTrainer(GroupTrainer[GRPOConfig]):
    """A reward function takes `prompts`, `completions`, `completion_ids` and the data's other columns, by keyword."""

    def __init__(
        self,
        model: ModelLike,
        reward_funcs: RewardSource | Sequence[RewardSource] | None = None,
        args: object = None,
        train_dataset: Data | None = None,
        eval_dataset: EvalData | None = None,
        processing_class: "Tokenizer | None" = None,
        reward_processing_classes: "Tokenizer | Sequence[Tokenizer | None] | None" = None,
        *,
        callbacks: Iterable[object] | None = None,
        peft_config: object = None,
        tools: Sequence[Tool] | None = None,
        rollout_func: RolloutFunc | None = None,
        environment_factory: EnvironmentFactory | None = None,
        **options: Any,
    ) -> None:
        datasets = (train_dataset, eval_dataset)
        super().__init__(GRPOConfig, model, args, datasets, processing_class, callbacks, peft_config, options)
        if rollout_func is not None and (tools or environment_factory):
            raise OnefitError("rollout_func makes whole rollouts, so it does not go with tools or environment_factory.")
        self._given = None if rollout_func is None else GivenRollouts(rollout_func)
        self._environments = environments = (
            None if environment_factory is None else Environments(environment_factory, tools or (), self._async_runner)
        )
        if environments and train_dataset is None:
            raise OnefitError(
                "environment_factory needs a train_dataset, with a row for each task. It may lack prompts."
            )
        toolsets = environments.toolsets if environments else {"": list(tools or ())}
        schemas = next((describe_tools(each) for each in toolsets.values() if each), None)
        added_rewards = environments.reward_functions() if environments else ()
        self._open(
            (reward_funcs, reward_processing_classes),
            None if environments else schemas,
            added_rewards,
            shuffle=self.args.shuffle_dataset,
            given_rollouts=self._given is not None,
        )
        self._tool_executor: ToolExecutor | None = None
        if schemas:
            template = Template(require(self.processing_class), **self._template_variables | {"tools": schemas})
            tools_of = environments.tools_of if environments else None
            self._tool_executor = ToolExecutor(toolsets, template, self._async_runner, tools_of)
        stops = self._tool_executor.stop_token_ids if self._tool_executor else ()
        self._plan(
            _core.Trainer.grpo,
            _core.GrpoOptions(),
            stops,
            scale_rewards=self.args.reward_scaling(),
            entropy=self.args.fill(_core.EntropyOptions()),
            given_rollouts=self._given is not None,
        )

    @property
    def num_generations(self) -> int:
        return self.args.num_generations

    @property
    def num_generations_eval(self) -> int:
        return self.args.num_generations_eval or self.args.num_generations

    @property
    def environments(self) -> list[Any] | None:
        """Those of the latest rollouts."""
        return self._environments.active if self._environments else None

    def _read(self, name: str, data: Data | None, amend: Amend | None = None) -> Prompts:
        return super()._read(name, data, self._environments.amend if self._environments else amend)

    def _reward_extras(self, evaluating: bool, state: object) -> dict[str, object]:
        columns = self._given.columns if self._given else {}
        return (
            columns
            | super()._reward_extras(evaluating, state)
            | ({"environments": self.environments} if self._environments else {})
        )

    def _make_rollouts(self, rollouts: Sequence[_core.Rollout]) -> list[_core.GivenRollout]:
        assert self._given
        prompts = self._prompts_of(rollouts)
        return self._given.make([prompts.row(each.row)["prompt"] for each in rollouts], self)

    def _respond(self, rollouts: Sequence[_core.Rollout]) -> list[list[int]]:
        assert self._tool_executor
        if self._environments and len(rollouts[0].turn_starts) == 1:
            self._environments.begin(rollouts, self._prompts_of(rollouts))
        return self._tool_executor.respond(rollouts)

    def _samples(self, rollouts: Sequence[_core.Rollout]) -> Sequence[Sample]:
        executor, prompts = self._tool_executor, self._prompts_of(rollouts)
        if self._environments and (executor is None or self.args.max_tool_calling_iterations == 0):
            self._environments.begin(rollouts, prompts)  # No tool turn has done so.
        if executor is None:
            return super()._samples(rollouts)
        for name, value in executor.take_metrics(len(rollouts)).items():
            self._logged[rollouts[0].evaluating][name].append(value)
        turns = map(executor.messages, rollouts)
        return [sample._replace(completion=each) for sample, each in zip(prompts.samples(rollouts), turns, strict=True)]

    def _own_hooks(self) -> dict[str, Callable[..., Any] | None]:
        return super()._own_hooks() | {
            "tools": self._respond if self._tool_executor else None,
            "rollouts": self._make_rollouts if self._given else None,
        }
