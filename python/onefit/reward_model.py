"""Sequence classifiers that give rewards from inside the engine."""

from collections.abc import Sequence
from typing import Any

from onefit.chat import Template, is_conversation, read_messages
from onefit.engine import StrPath
from onefit.model import LoadOptions, Model
from onefit.options import report_unneeded, unsupported
from onefit.prompts import Sample
from onefit.tokenizer import Tokenizer, encode, require, token_ids


class RewardModel(Model):
    """A handle. It reads no weights until a trainer that has it in `reward_funcs` does."""


class AutoModelForSequenceClassification:
    @staticmethod
    def from_pretrained(pretrained_model_name_or_path: StrPath, num_labels: int = 1, **options: Any) -> RewardModel:
        if num_labels != 1:
            raise unsupported("num_labels", num_labels, "A reward model has one label.")
        load = LoadOptions(**options)
        report_unneeded(load.unneeded())
        return RewardModel(load.source(pretrained_model_name_or_path), load)


def sequences_for(tokenizer: "Tokenizer | None", samples: Sequence[Sample]) -> list[list[int]]:
    """Each prompt with its completion, in the reward model's own template and tokens. Token ids stay as they are."""

    def text_of(sample: Sample) -> str | None:
        if is_conversation(sample.prompt):
            return Template(require(tokenizer)).render(read_messages("prompt", [*sample.prompt, *sample.completion]))
        return f"{sample.prompt}{sample.completion}" if isinstance(sample.prompt, str) else None

    texts = [text_of(sample) for sample in samples]
    encoded = iter(encode(tokenizer, [text for text in texts if text is not None], templated=True))
    return [
        token_ids("prompt", sample.prompt) + sample.ids if text is None else next(encoded)
        for sample, text in zip(samples, texts, strict=True)
    ]
