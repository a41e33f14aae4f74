"""Online DPO: two completions for each prompt, ranked by a judge or by rewards."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from onefit import _core
from onefit.config.online_dpo import OnlineDPOConfig
from onefit.config.options import refuse, unsupported
from onefit.config.values import plain
from onefit.data.prompts import as_text
from onefit.data.records import Data, EvalData
from onefit.errors import OnefitError
from onefit.files import StrPath
from onefit.judges import BasePairwiseJudge, PairRMJudge
from onefit.models.auto import check_reference
from onefit.models.model import ModelLike
from onefit.models.tokenizer import Tokenizer
from onefit.trainers.completions import CompletionTable
from onefit.trainers.online import OnlineTrainer
from onefit.trainers.rewards import RewardSource, name_of
from onefit.trainers.special_tokens import stopping_at_end_of_turn
from onefit.trainers.trainer import TrainOutput


class OnlineDPOTrainer(OnlineTrainer[OnlineDPOConfig]):
    """Takes a `judge`, or `reward_funcs` as GRPO does."""

    def __init__(
        self,
        model: ModelLike,
        ref_model: "ModelLike | None" = None,
        reward_funcs: RewardSource | Sequence[RewardSource] | None = None,
        args: object = None,
        data_collator: None = None,
        train_dataset: Data | None = None,
        eval_dataset: EvalData | None = None,
        processing_class: "Tokenizer | None" = None,
        reward_processing_classes: "Tokenizer | Sequence[Tokenizer | None] | None" = None,
        peft_config: object = None,
        *,
        judge: BasePairwiseJudge | None = None,
        callbacks: Iterable[object] | None = None,
        **options: Any,
    ) -> None:
        refuse(data_collator=data_collator)
        datasets = (train_dataset, eval_dataset)
        super().__init__(OnlineDPOConfig, model, args, datasets, processing_class, callbacks, peft_config, options)
        config = self.args
        check_reference(self.model, ref_model)
        sources = config.reward_model_path if reward_funcs is None else reward_funcs
        if (sources is None) == (judge is None):
            raise OnefitError("Give either a judge or reward_funcs, to rank the two completions of each prompt.")
        if judge is not None and not callable(getattr(judge, "judge", None)):
            raise unsupported("judge", judge, "Pass an instance of a subclass of BasePairwiseJudge.")
        self.judge = judge
        self._open(None if sources is None else (sources, reward_processing_classes))

        dpo = self._online_options(
            _core.OnlineDpoOptions(),
            beta=config.beta if isinstance(config.beta, list) else [config.beta],
            judge_name="" if judge is None else name_of(judge),
        )
        prompts, eval_prompts = self._prompt_ids()
        base, engine = self._core_options()
        if isinstance(judge, PairRMJudge):
            engine.host_reserve = judge.memory_budget
            engine.reserve_device = "" if judge.device.startswith("cpu") else judge.device
        train = self._train_options()
        with stopping_at_end_of_turn(prompts, self._train_prompts.writer, base, trains_end=False) as prompts:
            core = _core.Trainer.online_dpo(base, engine, train, dpo, prompts, eval_prompts, self.model.trained_core())
        self._adopt(core)
        if dpo.sampling.stop:
            self._engine.prepare_stops()

    def train(self, resume_from_checkpoint: StrPath | bool | None = None) -> TrainOutput:
        if isinstance(self.judge, BasePairwiseJudge):
            self.judge.expect(self._max_pairs())
        return super().train(resume_from_checkpoint)

    def _max_pairs(self) -> int:
        """That a whole run ranks, in its steps and its evaluations."""
        steps, epochs = self.state.max_steps, self.state.num_train_epochs
        batch = self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps
        trained = min(
            steps * batch * self.plan.settings.get("data_parallel_size", 1), epochs * len(self._train_prompts)
        )
        evaluations = int(self.args.eval_on_start)
        if self.args.eval_strategy != "no":
            evaluations += epochs if self.args.eval_strategy == "epoch" else -(-steps // self.state.eval_steps)
        return int(trained + evaluations * len(self._eval_prompts or ()))

    def close(self) -> None:
        super().close()
        if isinstance(self.judge, PairRMJudge):
            self.judge.close()

    def _own_hooks(self) -> dict[str, Callable[..., Any] | None]:
        if self.judge is not None:
            return {"reward": None, "judge": self._rank}
        return {"reward": lambda rollouts: self._score(rollouts, self._prompts_of(rollouts).samples(rollouts))}

    def _rank(self, rollouts: Sequence[_core.Rollout]) -> list[int]:
        assert self.judge is not None
        samples, name = self._prompts_of(rollouts).samples(rollouts), name_of(self.judge)
        texts = [as_text(sample.completion) for sample in samples]
        pairs = [texts[first : first + 2] for first in range(0, len(texts), 2)]
        try:
            given = self.judge.judge([as_text(sample.whole_prompt()) for sample in samples[::2]], pairs)
            verdicts: list[Any] = [plain(verdict) for verdict in given]
        except Exception as error:
            raise OnefitError(f"The judge {name} failed with {type(error).__name__}: {error}") from error
        if wrong := [verdict for verdict in verdicts if verdict not in (0, 1, -1)]:
            raise OnefitError(f"The judge {name} returned {wrong[0]!r}. It must give 0, 1 or -1 for each pair.")
        self._latest = CompletionTable(
            samples, {"better": [verdict == side for verdict in verdicts for side in (0, 1)]}
        )
        return [int(verdict) for verdict in verdicts]
