"""What DPO, KTO and ORPO share: given preferences on their way to the engine."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from onefit import _core
from onefit.config.options import unsupported
from onefit.config.training import TrainingConfig
from onefit.data.chat import IMAGE_KEYS
from onefit.data.preference import PAIR_COLUMNS, Pair, PairEncoder, Unpaired, UnpairedEncoder
from onefit.data.records import Data, read_records
from onefit.data.streams import feed
from onefit.trainers.metrics import Metrics
from onefit.trainers.special_tokens import stopping_at_end_of_turn
from onefit.trainers.trainer import Trainer

Config = TypeVar("Config", bound=TrainingConfig)


def _to_core(example: Pair | Unpaired) -> _core.Pair | _core.Unpaired:
    return _core.Pair(*example) if isinstance(example, Pair) else _core.Unpaired(*example)


def _tokens(example: Pair | Unpaired) -> int:
    return sum(len(part) for part in example if isinstance(part, list))


class PreferenceTrainer(Trainer[Config]):
    def _plan(
        self,
        factory: Callable[..., _core.Trainer],
        options: object,
        encoder: PairEncoder | UnpairedEncoder,
        columns: Collection[str] = PAIR_COLUMNS,
    ) -> None:
        """The last step of a subclass's constructor."""
        self._encoder, self._columns = encoder, [*columns, *(IMAGE_KEYS if self._vision.rows else ())]
        examples = feed(self._examples("train_dataset", self.train_dataset), _tokens, _to_core)
        eval_examples = self._planned_eval(self._eval_examples)
        placement = self._core_options()
        earlier = self.model.trained_core()
        with stopping_at_end_of_turn(examples, encoder.writer, placement[0], trains_end=True) as examples:
            core = factory(*placement, self._train_options(), options, examples, eval_examples, earlier)
        self._adopt(core)

    def _precomputes(self, wanted: bool | None) -> bool | None:
        """The engine computes the reference's scores ahead for one evaluation set only."""
        if not self._named_sets:
            return wanted
        if wanted:
            raise unsupported("precompute_ref_log_probs", True, "With a dict of evaluation sets, leave it out.")
        return False

    def _evaluate_set(self, data: Data | None, prefix: str) -> Metrics:
        return self._evaluate(None if data is None else self._eval_examples(data), prefix)

    def _eval_examples(self, data: Data) -> list[_core.Pair | _core.Unpaired]:
        return list(map(_to_core, self._examples("eval_dataset", data)))

    def _examples(self, name: str, data: Data | None) -> Iterator[Pair | Unpaired]:
        return self._encoder.encode(read_records(name, data, self._columns))
