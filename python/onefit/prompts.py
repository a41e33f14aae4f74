"""The prompts of the online trainers, and their completions as reward functions and judges see them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from onefit import _core
from onefit.chat import Message, Template, is_conversation, read_messages
from onefit.data import Data, Record
from onefit.errors import OnefitError, blame
from onefit.streams import index_records
from onefit.tokenizer import Tokenizer, check_text, encode, require, token_ids


class Sample(NamedTuple):
    row: Mapping[str, Any]
    completion: str | list[Message]  # Messages if the prompt is.
    ids: list[int]

    @property
    def prompt(self) -> Any:
        return self.row["prompt"]


class Prompts:
    """The rows of one data set."""

    def __init__(
        self, name: str, data: Data | None, tokenizer: "Tokenizer | None", template_variables: Mapping[str, Any]
    ) -> None:
        self._records = index_records(name, data, ["prompt"])
        self._tokenizer = tokenizer
        self._variables = template_variables
        names = {name: None for record in self._each() for name in record.columns}
        self.columns = [name for name in names if name not in ("prompt", "completion")]

    def ids(self) -> Iterator[list[int]]:
        """Of each row's prompt."""
        return map(self._encode, self._each())

    def example(self) -> Sample:
        """The first row, checked, with an empty completion."""
        next(self.ids())
        return _sample(self._records[0].columns, "", [])

    def _each(self) -> Iterator[Record]:
        return (self._records[index] for index in range(len(self._records)))

    def samples(self, rollouts: Sequence[_core.Rollout]) -> list[Sample]:
        ids = [rollout.tokens for rollout in rollouts]
        texts = (
            [""] * len(ids) if self._tokenizer is None else self._tokenizer.batch_decode(ids, skip_special_tokens=True)
        )
        return [
            _sample(self._records[each.row].columns, text, tokens)
            for each, text, tokens in zip(rollouts, texts, ids, strict=True)
        ]

    def _encode(self, record: Record) -> list[int]:
        with blame(record.where):
            prompt = record.columns.get("prompt")
            if prompt is None:
                raise OnefitError(f"expected the column prompt, but found {list(record.columns)}.")
            if is_conversation(prompt):
                text = Template(require(self._tokenizer), **self._variables).prompt(read_messages("prompt", prompt))
                return encode(self._tokenizer, [text], templated=True)[0]
            if self._variables.get("tools"):
                raise OnefitError("tools need a prompt of messages.")
            if isinstance(prompt, str):
                return encode(self._tokenizer, [check_text("prompt", prompt)], templated=False)[0]
            return token_ids("a prompt that is neither text nor messages", prompt)


def _sample(row: Mapping[str, Any], text: str, ids: list[int]) -> Sample:
    return Sample(row, [{"role": "assistant", "content": text}] if is_conversation(row["prompt"]) else text, ids)


def as_text(value: Any) -> str:
    """A prompt or a completion for a judge or a person to read. Messages take the form that TRL gives to judges."""
    if not is_conversation(value):
        return str(value)
    return "".join(f"{each['role'].capitalize()}: {each['content']}\n\n" for each in read_messages("messages", value))
