"""TRL's data forms, as token ids and labels."""

from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from onefit.data import conversations
from onefit.data.chat import IMAGE_KEYS, is_conversation, read_messages
from onefit.data.conversations import ConversationWriter, refuse_unused_system
from onefit.data.image_rows import RowImages
from onefit.data.records import Record, missing_columns
from onefit.data.streams import in_batches
from onefit.data.tokenizing import Text, TextEncoder, Tokens
from onefit.errors import OnefitError, blame
from onefit.images.placing import RowPlacement
from onefit.models.tokenizer import Tokenizer, check_text, shared_prefix, token_ids

NO_LABEL = -100
FORM_COLUMNS = ("prompt", "completion", "messages", "conversations")


class Row(NamedTuple):
    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class RowEncoder:
    tokenizer: "Tokenizer | None"
    text_column: str = "text"
    completion_only: bool | None = None  # None means wherever a row marks its completion.
    assistant_only: bool = False
    formatting_func: Callable[[dict[str, Any]], str] | None = None
    leftovers: Collection[str] = ()  # Columns that do not count in a row that has the text column.
    limit: int | None = None  # The engine cuts rows to so many tokens,
    keep_end: bool = False  # at this side.
    images: RowImages | None = None

    @cached_property
    def writer(self) -> ConversationWriter:
        return ConversationWriter(self.tokenizer)

    def columns(self) -> list[str]:
        """Those that are read."""
        images = IMAGE_KEYS if self.images else ()
        return [self.text_column, *FORM_COLUMNS, *conversations.COLUMNS, "input_ids", "labels", *images]

    def encode(self, records: Iterable[Record]) -> Iterator[Row]:
        encoder = TextEncoder(self.tokenizer, self.limit, self.keep_end)
        for batch in in_batches(map(self._read_with_images, records), _size, encoder.budget):
            texts = [item for item in batch if isinstance(item, Text)]
            wholes = iter(encoder.encode(texts))
            prompts = iter(
                encoder.encode([Text(each.prompt, each.templated) for each in texts if each.prompt is not None])
            )
            for item in batch:
                if isinstance(item, Row):
                    yield item
                else:
                    row = _label(item, next(wholes), None if item.prompt is None else next(prompts), encoder)
                    yield self._expand(row, item.images) if item.images else row

    def _read_with_images(self, record: Record) -> Row | Text:
        if self.images is None:
            return self._read(record)
        with blame(record.where):
            columns = ("prompt", self.text_column, "messages", "conversations")
            row, placement = self.images.take(record.where, record.columns, columns)
        item = self._read(Record(record.where, row))
        if placement is None:
            return item
        if isinstance(item, Row):
            return self._expand(item, placement)
        with blame(record.where):
            return item.with_images(placement)

    def _expand(self, row: Row, placement: RowPlacement) -> Row:
        assert self.images
        limit = self.images.cut_at(self.limit)
        row = Row(*placement.within(limit, self.keep_end, *row))
        if row.input_ids[: None if self.keep_end else limit][-1] < 0:  # The model never reads a row's last token.
            raise OnefitError(f"{placement.where}: it ends with an image. Add a token after that, or raise max_length.")
        return row

    def _read(self, record: Record) -> Row | Text:
        row = {name: value for name, value in record.columns.items() if value is not None}
        with blame(record.where):
            if "input_ids" in row:
                return self._read_ids(row)
            if isinstance(row.get(self.text_column), str):
                row = {name: value for name, value in row.items() if name not in self.leftovers}
            paired = "prompt" in row and "completion" in row
            completion_only = paired if self.completion_only is None else self.completion_only
            if completion_only and self.formatting_func:
                raise OnefitError("formatting_func hides where the completion starts. Set completion_only_loss=False.")
            if completion_only and not paired:
                problem = missing_columns(record, "the columns prompt and completion", ("prompt", "completion"))
                raise OnefitError(f"completion_only_loss needs the columns prompt and completion: {problem}")
            if self.formatting_func:
                return self._plain(check_text("formatting_func's result", self.formatting_func(dict(record.columns))))
            if paired:
                return self._read_pair(row, completion_only)
            for name in (self.text_column, "messages", "conversations"):
                if is_conversation(row.get(name)) or (name in row and name != self.text_column):
                    return self.writer.write(
                        row, [], read_messages(name, row[name]), assistant_only=self.assistant_only
                    )
            if self.text_column in row:
                return self._plain(check_text(self.text_column, row[self.text_column]))
            expected = f"the column {self.text_column}, messages or input_ids, or both prompt and completion"
            remedy = "Rename a column, or pass dataset_text_field or formatting_func."
            raise OnefitError(missing_columns(record, expected, (self.text_column, *FORM_COLUMNS, "input_ids"), remedy))

    def _read_pair(self, row: Mapping[str, Any], completion_only: bool) -> Text:
        if row.get("label") is False:
            raise OnefitError("label=False marks a completion to avoid, and SFT would teach it. Remove such rows.")
        if is_conversation(row["prompt"]):
            context, reply = (read_messages(name, row[name]) for name in ("prompt", "completion"))
            parts = (context, reply) if completion_only else ([], context + reply)
            return self.writer.write(row, *parts, assistant_only=self.assistant_only)
        prompt, completion = (check_text(name, row[name]) for name in ("prompt", "completion"))
        refuse_unused_system(row, prompt)
        return self._plain(prompt + completion, prompt if completion_only else None)

    def _plain(self, text: str, prompt: str | None = None) -> Text:
        if self.assistant_only:
            raise OnefitError("assistant_only_loss needs messages, and this row is plain text.")
        return Text.plain(self.tokenizer, text, prompt)

    def _read_ids(self, row: Mapping[str, Any]) -> Row:
        if self.formatting_func:
            raise OnefitError("formatting_func has no use on a row of input_ids. Leave it out.")
        ids = token_ids("input_ids", row["input_ids"])

        def column(name: str) -> list[int]:
            values = token_ids(name, row[name])
            if len(values) != len(ids):
                raise OnefitError(f"{name} has {len(values)} values and input_ids {len(ids)}. They must be as many.")
            return values

        labels = column("labels") if "labels" in row else ids
        # True needs the mask, None takes it if it is there, and False passes over it.
        wanted = {
            "completion_mask": self.completion_only,
            "assistant_masks": self.assistant_only or None,
            "loss_mask": None,
        }
        for name, is_wanted in wanted.items():
            if name in row and is_wanted is not False:
                labels = [label if kept else NO_LABEL for label, kept in zip(labels, column(name), strict=True)]
            elif is_wanted and "labels" not in row:
                raise OnefitError(f"the chosen loss needs the column {name} or labels beside input_ids.")

        attention = column("attention_mask") if "attention_mask" in row else [1] * len(ids)
        real = [index for index, attended in enumerate(attention) if attended]
        positions = column("position_ids") if "position_ids" in row else range(len(ids))
        if "seq_lengths" in row or max(attention, default=0) > 1 or any(positions[index] == 0 for index in real[1:]):
            raise OnefitError("rows that are packed already are not supported. Give them singly, with packing=True.")
        if len(real) == len(ids):
            return Row(ids, labels)
        return Row([ids[index] for index in real], [labels[index] for index in real])


def _size(item: Row | Text) -> int:
    return item.size() if isinstance(item, Text) else len(item.input_ids)


def _label(item: Text, whole: Tokens, prompt: Tokens | None, encoder: TextEncoder) -> Row:
    """The completion starts at the first token that differs from those of the prompt alone."""
    ids = whole.ids
    start = 0 if prompt is None else shared_prefix(prompt.ids, ids)
    labels = array("i", [NO_LABEL]) * len(ids)
    for first, end in [(0, len(ids))] if item.spans is None else whole.spans:
        labels[max(first, start) : end] = ids[max(first, start) : end]
    return Row(encoder.cut(ids), encoder.cut(labels))
