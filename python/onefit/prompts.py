"""The prompts of the online trainers, and their completions as reward functions and judges see them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onefit import _core
from onefit.chat import Message, Template, is_conversation, read_messages
from onefit.data import Data, Record, read_records
from onefit.errors import OnefitError, blame
from onefit.tokenizer import Tokenizer, check_text, encode, require, token_ids


class Sample(NamedTuple):
    row: Mapping[str, Any]
    completion: str | list[Message]  # Messages if the prompt is.
    ids: list[int]

    @property
    def prompt(self) -> Any:
        return self.row["prompt"]


class Prompts:
    """The rows of one data set, with the token ids of each row's prompt."""

    def __init__(
        self, name: str, data: Data | None, tokenizer: "Tokenizer | None", template_variables: Mapping[str, Any]
    ) -> None:
        records = read_records(name, data, ["prompt"])
        self._tokenizer = tokenizer
        self._variables = template_variables
        self.rows = [record.columns for record in records]
        self.ids = [self._encode(record) for record in records]
        self.columns = list({name: None for row in self.rows for name in row if name not in ("prompt", "completion")})

    def example(self) -> Sample:
        """The first row with an empty completion."""
        return _sample(self.rows[0], "", [])

    def samples(self, rollouts: Sequence[_core.Rollout]) -> list[Sample]:
        ids = [rollout.tokens for rollout in rollouts]
        texts = (
            [""] * len(ids) if self._tokenizer is None else self._tokenizer.batch_decode(ids, skip_special_tokens=True)
        )
        return [
            _sample(self.rows[each.row], text, tokens) for each, text, tokens in zip(rollouts, texts, ids, strict=True)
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
