"""Group relative policy optimisation, with rollouts from the weights being trained."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from onefit import _core
from onefit.config.grpo import GRPOConfig
from onefit.data.chat import Template
from onefit.data.prompts import Sample
from onefit.data.records import Data, EvalData
from onefit.models.model import ModelLike
from onefit.models.tokenizer import Tokenizer, require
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
        **options: Any,
    ) -> None:
        datasets = (train_dataset, eval_dataset)
        super().__init__(GRPOConfig, model, args, datasets, processing_class, callbacks, peft_config, options)
        schemas = describe_tools(tools) if tools else None
        self._open((reward_funcs, reward_processing_classes), schemas)
        self._tool_executor: ToolExecutor | None = None
        if tools:
            tokenizer = require(self.processing_class)
            self._tool_executor = ToolExecutor(
                {"": tools}, Template(tokenizer, **self._template_variables), self._async_runner
            )
        stops = self._tool_executor.stop_token_ids if self._tool_executor else ()
        self._plan(_core.Trainer.grpo, _core.GrpoOptions(), stops, scale_rewards=self.args.reward_scaling())

    def _samples(self, rollouts: Sequence[_core.Rollout]) -> Sequence[Sample]:
        samples = super()._samples(rollouts)
        if executor := self._tool_executor:
            turns = map(executor.messages, rollouts)
            samples = [sample._replace(completion=each) for sample, each in zip(samples, turns, strict=True)]
            for name, value in executor.take_metrics(len(rollouts)).items():
                self._logged[rollouts[0].evaluating][name].append(value)
        return samples

    def _own_hooks(self) -> dict[str, Callable[..., Any] | None]:
        return super()._own_hooks() | {"tools": self._tool_executor.respond if self._tool_executor else None}
