"""The prompts of the online trainers, and their completions as reward functions and judges see them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from onefit import _core
from onefit.data.chat import IMAGE_KEYS, Message, is_conversation, read_messages
from onefit.data.conversations import ConversationWriter, system_turn
from onefit.data.image_parts import mark_images
from onefit.data.image_rows import RowImages, with_opened_images
from onefit.data.records import Data, Record, missing_columns
from onefit.data.streams import index_records
from onefit.data.template_inputs import text_of
from onefit.data.tokenizing import Text, TextEncoder
from onefit.data.turn_layout import CALL, RESULT
from onefit.errors import OnefitError, blame
from onefit.images.placing import RowPlacement
from onefit.models.tokenizer import Tokenizer, check_text, token_ids

Amend = Callable[[Mapping[str, Any]], Mapping[str, Any]]  # The columns that the policy gets in place of a row's own.

_TOOL_USE: list[Message] = [CALL, RESULT, {"role": "assistant", "content": "."}]


class Sample(NamedTuple):
    row: Mapping[str, Any]
    completion: str | list[Message]  # Messages if the prompt is.
    ids: list[int]

    @property
    def prompt(self) -> Any:
        return self.row["prompt"]

    def whole_prompt(self) -> Any:
        """With the system turn that the policy was given."""
        if not is_conversation(self.prompt):
            return self.prompt
        messages = read_messages("prompt", self.prompt)
        return system_turn(self.row, messages) + messages


class Example(NamedTuple):
    where: str
    sample: Sample  # Its completion is as short as can be, with each kind of turn that a rollout may have.
    prompt_tokens: int  # For the policy.


class Prompts:
    """The rows of one data set. The engine keeps the last `limit` tokens of a prompt, or fewer."""

    def __init__(
        self,
        name: str,
        data: Data | None,
        tokenizer: "Tokenizer | None",
        template_variables: Mapping[str, Any],
        limit: int | None = None,
        amend: Amend | None = None,
        images: RowImages | None = None,
    ) -> None:
        self._records = index_records(name, data, ["prompt", *(IMAGE_KEYS if images else ())])
        self._images = images
        self._tokenizer = tokenizer
        self._has_tools = bool(template_variables.get("tools"))
        self.writer = ConversationWriter(tokenizer, template_variables)
        self._encoder = TextEncoder(tokenizer, limit, keep_end=True)
        self._amendments: list[Mapping[str, Any]] = []
        names: dict[str, None] = {}
        for index in range(len(self)):
            where, columns = self._records[index]
            names |= dict.fromkeys(columns)
            with blame(where):
                for column in ("tools", "chat_template_kwargs"):
                    if (self._has_tools or amend) and columns.get(column):
                        raise OnefitError(
                            f"the trainer's tools serve all rows alike. Remove or rename the column {column}."
                        )
                self._amendments += [amend(columns)] if amend else []
        self.columns = [name for name in names if name not in ("prompt", "completion")]

    def __len__(self) -> int:
        return len(self._records)

    def ids(self) -> Iterator[list[int]]:
        """Of each row's prompt."""
        return map(self._encode, self._each())

    def examples(self) -> Iterator[Example]:
        """Each row, checked."""
        for record in self._each():
            tokens, sample = len(self._encode(record)), _sample(record.columns, ".", [])
            uses_tools = self._has_tools or (self._amendments and record.columns.get("tools"))
            yield Example(record.where, sample._replace(completion=_TOOL_USE) if uses_tools else sample, tokens)

    def _each(self) -> Iterator[Record]:
        return map(self._record, range(len(self)))

    def _record(self, index: int) -> Record:
        record = self._records[index]
        return Record(record.where, {**record.columns, **self._amendments[index]}) if self._amendments else record

    def row(self, index: int) -> Mapping[str, Any]:
        columns = self._record(index).columns
        return with_opened_images(columns) if self._images else columns

    def given_row(self, index: int) -> Mapping[str, Any]:
        """As the data set has it."""
        return self._records[index].columns

    def samples(self, rollouts: Sequence[_core.Rollout]) -> list[Sample]:
        ids = [rollout.tokens for rollout in rollouts]
        texts = (
            [""] * len(ids) if self._tokenizer is None else self._tokenizer.batch_decode(ids, skip_special_tokens=True)
        )
        return [
            _sample(self.row(each.row), text, tokens) for each, text, tokens in zip(rollouts, texts, ids, strict=True)
        ]

    def _encode(self, record: Record) -> list[int]:
        if self._images is None:
            return self._tokenize(record, None)
        with blame(record.where):
            row, placement = self._images.take(record.where, record.columns, ["prompt"])
        ids = self._tokenize(Record(record.where, row), placement)
        return placement.within(self._encoder.limit, True, ids)[0] if placement else ids

    def _tokenize(self, record: Record, placement: RowPlacement | None) -> list[int]:
        with blame(record.where):
            prompt = record.columns.get("prompt")
            if prompt is None:
                raise OnefitError(missing_columns(record, "the column prompt", ["prompt"]))
            if is_conversation(prompt):
                messages = read_messages("prompt", prompt)
                text = Text(self.writer.render(record.columns, messages, add_generation_prompt=True), templated=True)
            elif self._has_tools:
                raise OnefitError("tools need a prompt of messages.")
            elif isinstance(prompt, str):
                text = Text(check_text("prompt", prompt))
            else:
                return token_ids("a prompt that is neither text nor messages", prompt)
            return self._encoder.cut(self._encoder.encode([text.with_images(placement) if placement else text])[0].ids)


def _sample(row: Mapping[str, Any], text: str, ids: list[int]) -> Sample:
    return Sample(row, [{"role": "assistant", "content": text}] if is_conversation(row["prompt"]) else text, ids)


def as_text(value: Any) -> str:
    """A prompt or a completion for a judge or a person to read. Messages take the form that TRL gives to judges."""
    if not is_conversation(value):
        return str(value)
    return "".join(
        f"{each['role'].capitalize()}: {text_of(each)}\n\n"
        for each in read_messages("messages", mark_images(value, None))
    )
