"""On-policy distillation, with the teacher beside the student in one plan."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from onefit import _core
from onefit.config.distillation import DistillationConfig
from onefit.config.options import refuse
from onefit.data.records import Data, EvalData
from onefit.errors import OnefitError
from onefit.models.auto import as_model
from onefit.models.model import Model, ModelLike
from onefit.models.tokenizer import Tokenizer
from onefit.trainers.completions import CompletionTable
from onefit.trainers.metrics import Metrics
from onefit.trainers.online import OnlineTrainer
from onefit.trainers.special_tokens import stopping_at_end_of_turn

_MOST_RENAMED = 0.01  # Of the tokens. Models of one family give different names to a few reserved ones.


class DistillationTrainer(OnlineTrainer[DistillationConfig]):
    """The student samples a completion for each prompt, and learns the teacher's distribution at each of its tokens."""

    def __init__(
        self,
        model: ModelLike,
        teacher_model: "ModelLike | None" = None,
        args: object = None,
        train_dataset: Data | None = None,
        eval_dataset: EvalData | None = None,
        processing_class: "Tokenizer | None" = None,
        *,
        callbacks: Iterable[object] | None = None,
        peft_config: object = None,
        tools: None = None,
        **options: Any,
    ) -> None:
        refuse(tools=tools or None)
        datasets = (train_dataset, eval_dataset)
        super().__init__(DistillationConfig, model, args, datasets, processing_class, callbacks, peft_config, options)
        config = self.args
        refuse(reward_weights=config.reward_weights)
        if (teacher := teacher_model or config.teacher_model_name_or_path) is None:
            raise OnefitError("Distillation needs a teacher. Pass teacher_model, or set teacher_model_name_or_path.")
        self.teacher_model = as_model(teacher, **config.teacher_options())
        _check_same_tokens(self.processing_class, self.teacher_model)
        self._tables: dict[bool, CompletionTable] = {}  # The latest of training and of evaluation.
        self._open(None, shuffle=config.shuffle_dataset)

        prompts, eval_prompts = self._prompt_ids()
        placement = self._core_options()
        own = config.fill(
            _core.DistillationOptions(), sampling=self._sampling(), teacher=self.teacher_model.frozen_options(config)
        )
        train, earlier = self._train_options(shuffle=config.shuffle_dataset), self.model.trained_core()
        with stopping_at_end_of_turn(prompts, self._train_prompts.writer, placement[0], trains_end=False) as prompts:
            core = _core.Trainer.distillation(*placement, train, own, prompts, eval_prompts, earlier)
        self._adopt(core)
        if own.sampling.stop:
            self._engine.prepare_stops()

    def _own_hooks(self) -> dict[str, Callable[..., Any] | None]:
        def keep(rollouts: Sequence[_core.Rollout]) -> list[list[float]]:
            self._latest = CompletionTable(self._prompts_of(rollouts).samples(rollouts), {})
            if self.args.log_completions:
                self._tables[rollouts[0].evaluating] = self._latest
            return []

        return {"reward": keep}

    def _adds_metrics(self) -> bool:
        return False

    def _on_log(self, evaluating: bool) -> Metrics:
        if table := self._tables.pop(evaluating, None):
            table.log(self.args, self.log_folder, self.state.global_step, evaluating)
        return {}


def _check_same_tokens(tokenizer: "Tokenizer | None", teacher: Model) -> None:
    if tokenizer is None or (theirs := teacher.find_tokenizer()) is None:
        return
    ours = tokenizer.get_vocab()
    if (other := len(ours.items() - theirs.get_vocab().items())) > _MOST_RENAMED * len(ours):
        raise OnefitError(
            f"The teacher {teacher.name_or_path} gives another meaning to {other:,} of the student's {len(ours):,} "
            "token ids. Distillation needs two models with one tokenizer."
        )
