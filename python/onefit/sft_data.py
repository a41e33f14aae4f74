"""TRL's data forms, as token ids and labels."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onefit.chat import Template, is_conversation, read_messages
from onefit.data import Record
from onefit.errors import OnefitError, blame
from onefit.streams import in_batches
from onefit.tokenizer import Tokenizer, check_text, encode, ended, shared_prefix, token_ids

NO_LABEL = -100


class Row(NamedTuple):
    input_ids: list[int]
    labels: list[int]


@dataclass
class _Text:
    """A row that waits for the tokenizer."""

    text: str
    templated: bool = False  # A chat template writes its own special tokens.
    prompt: str | None = None  # What stays out of the loss.
    masks: list[Sequence[int]] = field(default_factory=list)


@dataclass(frozen=True)
class RowEncoder:
    tokenizer: "Tokenizer | None"
    text_column: str = "text"
    completion_only: bool | None = None  # None means wherever a row has a prompt and a completion.
    assistant_only: bool = False
    formatting_func: Callable[[dict[str, Any]], str] | None = None

    def columns(self) -> list[str]:
        """Those that a row's form is told by."""
        return [self.text_column, "prompt", "completion", "messages", "conversations", "tools", "input_ids", "labels"]

    def encode(self, records: Iterable[Record]) -> Iterator[Row]:
        for batch in in_batches(map(self._read, records)):
            texts = [item for item in batch if isinstance(item, _Text)]
            ids = {templated: self._tokenize(texts, templated) for templated in (False, True)}
            yield from (item if isinstance(item, Row) else _label(item, ids[item.templated]) for item in batch)

    def _tokenize(self, items: list[_Text], templated: bool) -> dict[str, list[int]]:
        chosen = (item for item in items if item.templated == templated)
        texts = [text for item in chosen for text in (item.text, item.prompt) if text is not None]
        return dict(zip(texts, encode(self.tokenizer, texts, templated=templated), strict=True))

    def _read(self, record: Record) -> Row | _Text:
        row = {name: value for name, value in record.columns.items() if value is not None}
        paired = "prompt" in row and "completion" in row
        completion_only = paired if self.completion_only is None else self.completion_only
        with blame(record.where):
            if "input_ids" in row:
                return self._read_ids(row, completion_only)
            if completion_only and self.formatting_func:
                raise OnefitError("formatting_func hides where the completion starts. Set completion_only_loss=False.")
            if completion_only and not paired:
                raise OnefitError("completion_only_loss needs the columns prompt and completion.")
            if self.formatting_func:
                return self._plain(check_text("formatting_func's result", self.formatting_func(dict(record.columns))))
            if paired:
                return self._read_pair(row, completion_only)
            for name in ("messages", "conversations"):
                if name in row:
                    return self._chat(row, read_messages(name, row[name]))
            if self.text_column in row:
                return self._plain(check_text(self.text_column, row[self.text_column]))
            raise OnefitError(
                f"expected the column {self.text_column}, messages or input_ids, or both prompt and completion, "
                f"but found {list(row)}. Rename a column, or pass dataset_text_field or formatting_func."
            )

    def _read_pair(self, row: Mapping[str, Any], completion_only: bool) -> _Text:
        if is_conversation(row["prompt"]):
            context, reply = (read_messages(name, row[name]) for name in ("prompt", "completion"))
            return self._chat(row, context + reply, context if completion_only else None)
        prompt, completion = (check_text(name, row[name]) for name in ("prompt", "completion"))
        return self._plain(prompt + completion, prompt if completion_only else None)

    def _plain(self, text: str, prompt: str | None = None) -> _Text:
        if self.assistant_only:
            raise OnefitError("assistant_only_loss needs messages, and this row is plain text.")
        return _Text(ended(self.tokenizer, text), prompt=prompt)

    def _chat(self, row: Mapping[str, Any], messages: list[Any], context: list[Any] | None = None) -> _Text:
        template = Template.of_row(self.tokenizer, row)
        item = _Text(template.render(messages), templated=True, prompt=template.prompt(context) if context else None)
        if self.assistant_only:
            item.masks.append(template.assistant_mask(messages))
            if not any(item.masks[0]):
                raise OnefitError("assistant_only_loss is set, and the row has no assistant turn.")
        return item

    def _read_ids(self, row: Mapping[str, Any], completion_only: bool) -> Row:
        if self.formatting_func:
            raise OnefitError("formatting_func has no use on a row of input_ids. Leave it out.")
        if "seq_lengths" in row:
            raise OnefitError("rows that are packed already are not supported. Give them singly, with packing=True.")
        ids = token_ids("input_ids", row["input_ids"])

        def column(name: str) -> list[int]:
            if name not in row:
                raise OnefitError(f"the chosen loss needs the column {name} or labels beside input_ids.")
            values = token_ids(name, row[name])
            if len(values) != len(ids):
                raise OnefitError(f"{name} has {len(values)} values and input_ids {len(ids)}. They must be as many.")
            return values

        if "labels" in row:
            labels = column("labels")
        else:
            wanted = {
                "completion_mask": completion_only,
                "assistant_masks": self.assistant_only or "assistant_masks" in row,
            }
            labels = _masked(ids, [column(name) for name, used in wanted.items() if used])
        if "attention_mask" not in row:
            return Row(ids, labels)
        real = [index for index, attended in enumerate(column("attention_mask")) if attended]
        return Row([ids[index] for index in real], [labels[index] for index in real])


def _label(item: _Text, ids_of: Mapping[str, list[int]]) -> Row:
    """The completion starts at the first token that differs from those of the prompt alone."""
    ids = ids_of[item.text]
    start = 0 if item.prompt is None else shared_prefix(ids_of[item.prompt], ids)
    return Row(ids, [NO_LABEL] * start + _masked(ids, item.masks)[start:])


def _masked(ids: list[int], masks: Sequence[Sequence[int]]) -> list[int]:
    for mask in masks:
        ids = [token if kept else NO_LABEL for token, kept in zip(ids, mask, strict=True)]
    return ids
