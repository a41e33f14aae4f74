"""What GRPO and RLOO share: rewards for groups of completions, and the table of those."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from onefit import _core
from onefit.config.group import GroupConfig
from onefit.data.prompts import Sample
from onefit.trainers.completions import CompletionTable
from onefit.trainers.metrics import Metrics
from onefit.trainers.online import OnlineTrainer
from onefit.trainers.replies import ReplyReader
from onefit.trainers.special_tokens import stopping_at_end_of_turn

Config = TypeVar("Config", bound=GroupConfig)


class GroupTrainer(OnlineTrainer[Config]):
    TAKES_IMAGES = True

    def _plan(
        self,
        factory: Callable[..., _core.Trainer],
        struct: _core.GroupOptions,
        stop_token_ids: Sequence[int] = (),
        **overrides: object,
    ) -> None:
        """The last step of a subclass's constructor."""
        config = self.args
        self._tables: dict[bool, CompletionTable] = {}  # The latest of training and of evaluation.
        self._reader: ReplyReader | None = None

        prompts, eval_prompts = self._prompt_ids()
        placement = self._core_options()
        earlier = self.model.trained_core()
        steps = config.rollout_steps(self.model.count_replicas(placement[1]))
        options = self._online_options(struct, steps_per_generation=steps, **overrides)
        options.sampling.stop_token_ids = [*options.sampling.stop_token_ids, *stop_token_ids]
        train = self._train_options(shuffle=config.shuffle_dataset)
        with stopping_at_end_of_turn(prompts, self._train_prompts.writer, placement[0], trains_end=False) as prompts:
            core = factory(*placement, train, options, prompts, eval_prompts, earlier)
        self._adopt(core)
        if options.sampling.stop:
            self._engine.prepare_stops()

    def _samples(self, rollouts: Sequence[_core.Rollout]) -> Sequence[Sample]:
        prompts = self._prompts_of(rollouts)
        samples = prompts.samples(rollouts)
        if (template := prompts.writer.first_template) is None:  # No prompt is a conversation.
            return samples
        self._reader = self._reader or ReplyReader(template)
        return self._reader.with_reasoning_apart(samples, prompts)

    def _own_hooks(self) -> dict[str, Callable[..., Any] | None]:
        def reward(rollouts: Sequence[_core.Rollout]) -> list[list[float]]:
            scores = self._score(rollouts, self._samples(rollouts))
            if self.args.log_completions:
                self._tables[rollouts[0].evaluating] = self._latest
            return scores

        return {"reward": reward, "on_advantages": lambda advantages: self._latest.columns.update(advantage=advantages)}

    def _on_log(self, evaluating: bool) -> Metrics:
        if table := self._tables.pop(evaluating, None):
            table.log(self.args, self.log_folder, self.state.global_step, evaluating)
        return super()._on_log(evaluating)
