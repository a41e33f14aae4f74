"""TRL's forms of preference data, as the token ids of a prompt and its completions."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from onefit.data import conversations
from onefit.data.chat import is_conversation, read_messages
from onefit.data.conversations import ConversationWriter, is_weighted, refuse_unused_system
from onefit.data.image_rows import RowImages
from onefit.data.records import Record, missing_columns
from onefit.data.streams import in_batches
from onefit.data.template_inputs import text_of
from onefit.data.tokenizing import Ids, Text, TextEncoder
from onefit.errors import OnefitError, blame
from onefit.images.placing import RowPlacement
from onefit.models.tokenizer import Tokenizer, check_text, require, shared_prefix, token_ids

_SIDES = ("chosen", "rejected")
_PARTS = ("prompt", *_SIDES)
PAIR_COLUMNS = (*_PARTS, *(f"{part}_ids" for part in _PARTS), *conversations.COLUMNS)
UNPAIRED_COLUMNS = (*PAIR_COLUMNS, "completion", "completion_ids", "label")
RANKED_COLUMNS = (*PAIR_COLUMNS, "chosen_input_ids", "rejected_input_ids", "margin")

_UNPAIRED_AT_ONCE = 1000  # TRL puts the chosen sides of so many pairs before their rejected ones.
_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

_Given = tuple[list[int], ...]  # A row's own ids: the prompt, then each completion.
_Texts = list[Text]  # The prompt alone, then with each completion.


class Pair(NamedTuple):
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]


class Unpaired(NamedTuple):
    prompt: list[int]
    completion: list[int]
    label: bool


class RankedPair(NamedTuple):
    chosen: list[int]  # With the prompt.
    rejected: list[int]
    margin: float


class _PreferenceEncoder:
    """The engine cuts a prompt with a completion to `limit` tokens."""

    def __init__(
        self,
        tokenizer: "Tokenizer | None",
        limit: int | None = None,
        keep_end: bool = False,
        images: RowImages | None = None,
    ) -> None:
        self._images = images
        self.writer = ConversationWriter(tokenizer)
        self._encoder = TextEncoder(tokenizer, limit, keep_end)

    def _tokenize(self, items: Iterable[_Given | _Texts]) -> Iterator[_Given | list[Ids]]:
        for batch in in_batches(items, _size, self._encoder.budget):
            encoded = iter(self._encoder.encode([text for item in batch if isinstance(item, list) for text in item]))
            for item in batch:
                yield [next(encoded).ids for _ in item] if isinstance(item, list) else item

    def _split(self, prompt: Ids, *wholes: Ids) -> _Given:
        """The completions start at the first token where any differs from the prompt alone."""
        start = min(shared_prefix(prompt, whole) for whole in wholes)
        return tuple(map(self._encoder.cut, (prompt[:start], *(whole[start:] for whole in wholes))))

    def _read(self, record: Record, sides: Sequence[str]) -> _Given | _Texts:
        """Only a pair may leave its prompt to be found."""
        row = {name: value for name, value in record.columns.items() if value is not None}
        parts = ("prompt", *sides)
        with blame(record.where):
            if all(f"{part}_ids" in row for part in parts):
                return tuple(token_ids(f"{part}_ids", row[f"{part}_ids"]) for part in parts)
            needed = sides if sides == _SIDES else parts
            if not all(name in row for name in needed):
                raise OnefitError(missing_columns(record, f"the columns {' and '.join(needed)}", needed))
            if is_conversation(row[sides[0]]):
                return self._read_chat(row, sides)
            if "prompt" in record.columns and "prompt" not in row:
                raise OnefitError(missing_columns(record, "a prompt", ["prompt"]))
            if not isinstance(row[sides[0]], str):
                return tuple(token_ids(f"{part}, being neither text nor messages,", row.get(part)) for part in parts)
            return self._read_text(row, sides)

    def _read_text(self, row: Mapping[str, Any], sides: Sequence[str]) -> _Texts:
        texts = [check_text(side, row[side]) for side in sides]
        if "prompt" in row:
            prompt = check_text("prompt", row["prompt"])
            texts = [prompt + text for text in texts]
        else:
            prompt = texts[0][: shared_prefix(texts[0], texts[1])].removesuffix(" ")
            _refuse_unused_question(row, [prompt])
        refuse_unused_system(row, prompt)
        return [Text(prompt), *(Text.plain(self._encoder.tokenizer, text) for text in texts)]

    def _read_chat(self, row: Mapping[str, Any], sides: Sequence[str]) -> _Texts:
        replies = [read_messages(side, row[side]) for side in sides]
        if is_conversation(row.get("prompt")):
            prompt = read_messages("prompt", row["prompt"])
        elif sides != _SIDES:
            raise OnefitError("completion is a list of messages, so prompt must be one too.")
        else:  # Whole conversations.
            prompt = replies[0][: shared_prefix(replies[0][:-1], replies[1][:-1])]
            if not prompt:
                raise OnefitError("chosen and rejected share no first message. Give the prompt as messages too.")
            _refuse_unused_question(row, [text_of(message) for message in prompt])
            replies = [reply[len(prompt) :] for reply in replies]
        if not all(is_weighted(message) for reply in replies for message in reply):
            raise OnefitError(
                "This trainer scores whole completions, so no turn of one can have weight 0. Move it to the prompt."
            )
        written = [self.writer.write(row, prompt, reply) for reply in replies]
        return [Text(text or "", templated=True) for text in (written[0].prompt, *(each.text for each in written))]


class PairEncoder(_PreferenceEncoder):
    def encode(self, records: Iterable[Record]) -> Iterator[Pair]:
        to_tokenize, to_place = itertools.tee(map(self._read_with_images, records))
        for item, (_, placement) in zip(self._tokenize(item for item, _ in to_tokenize), to_place, strict=True):
            pair = self._pair_of(item) if isinstance(item, list) else Pair(*item)
            if self._images and placement:
                limit, following = self._images.cut_at(self._encoder.limit), max(map(len, pair[1:]))
                (prompt,) = placement.within(limit, self._encoder.keep_end, pair.prompt, following=following)
                pair = pair._replace(prompt=prompt)
            yield pair

    def _read_with_images(self, record: Record) -> tuple[_Given | _Texts, RowPlacement | None]:
        if self._images is None:
            return self._read(record, _SIDES), None
        with blame(record.where):
            row, placement = self._images.take(record.where, record.columns, ["prompt"])
        item = self._read(Record(record.where, row), _SIDES)
        with blame(record.where):
            if placement and isinstance(item, list):
                item = [text.with_images(placement) for text in item]
            return item, placement

    def _pair_of(self, encoded: list[Ids]) -> Pair:
        return Pair(*self._split(*encoded))


class EnclosingPairEncoder(PairEncoder):
    """As in TRL's ORPO, text and conversations get the start token and the end token if they lack them."""

    def _pair_of(self, encoded: list[Ids]) -> Pair:
        tokenizer = require(self._encoder.tokenizer)
        start, end = ([] if token is None else [token] for token in (tokenizer.bos_token_id, tokenizer.eos_token_id))
        prompt, *sides = super()._pair_of(encoded)
        return Pair(
            prompt if prompt[:1] == start else start + prompt,
            *(side if side[-1:] == end else side + end for side in sides),
        )


class UnpairedEncoder(_PreferenceEncoder):
    """A pair gives a desirable and an undesirable row."""

    def __init__(self, tokenizer: "Tokenizer | None", limit: int | None = None) -> None:
        # The KL term puts a completion after another row's prompt, which may leave it more room than its own.
        super().__init__(tokenizer, limit and 2 * limit)

    def encode(self, records: Iterable[Record]) -> Iterator[Unpaired]:
        to_read, to_label = itertools.tee(records)
        items = (self._read(each, _SIDES if _is_pair(each) else ("completion",)) for each in to_read)
        rejected: list[Unpaired] = []
        for item, record in zip(self._tokenize(items), to_label, strict=True):
            first, *second = (
                [self._split(item[0], whole) for whole in item[1:]]
                if isinstance(item, list)
                else [(item[0], completion) for completion in item[1:]]
            )
            yield Unpaired(first[0], first[1], bool(second) or _label_of(record))
            rejected += [Unpaired(prompt, completion, False) for prompt, completion in second]
            if len(rejected) == _UNPAIRED_AT_ONCE:
                yield from rejected
                rejected.clear()
        yield from rejected


class RankedPairEncoder(_PreferenceEncoder):
    """A reward model reads each side whole, so the two need have nothing in common."""

    def encode(self, records: Iterable[Record]) -> Iterator[RankedPair]:
        to_read, to_label = itertools.tee(records)
        for item, record in zip(self._tokenize(map(self._read_sides, to_read)), to_label, strict=True):
            with blame(f"{record.where}: margin", TypeError, ValueError):
                margin = float(record.columns.get("margin") or 0)
            yield RankedPair(list(item[0]), list(item[1]), margin)

    def _read_sides(self, record: Record) -> _Given | _Texts:
        row = {name: value for name, value in record.columns.items() if value is not None}
        with blame(record.where):
            for ending in ("_ids", "_input_ids"):
                if all(side + ending in row for side in _SIDES):
                    return _joined_ids(row, "prompt_ids", [side + ending for side in _SIDES])
            if not all(side in row for side in _SIDES):
                raise OnefitError(missing_columns(record, "the columns chosen and rejected", _SIDES))
            if is_conversation(row["chosen"]):
                prompt = read_messages("prompt", row["prompt"]) if is_conversation(row.get("prompt")) else []
                sides = [prompt + read_messages(side, row[side]) for side in _SIDES]
                if not prompt:
                    _refuse_unused_question(row, [text_of(message) for message in sides[0]])
                return [Text(self.writer.render(row, messages), templated=True) for messages in sides]
            if "prompt" in record.columns and "prompt" not in row:
                raise OnefitError(missing_columns(record, "a prompt", ["prompt"]))
            if isinstance(row["chosen"], str):
                return self._read_text(row, _SIDES)[1:]
            return _joined_ids(row, "prompt", _SIDES)


def _joined_ids(row: Mapping[str, Any], prompt: str, sides: Sequence[str]) -> _Given:
    return tuple(token_ids(prompt, row.get(prompt, [])) + token_ids(side, row[side]) for side in sides)


def _is_pair(record: Record) -> bool:
    return any(record.columns.get(name) is not None for name in ("chosen", "chosen_ids"))


def _label_of(record: Record) -> bool:
    """The cells of a CSV file are text."""
    label = record.columns.get("label")
    with blame(record.where):
        if label is None:
            raise OnefitError(missing_columns(record, "the column label, true for a desirable completion", ["label"]))
        if (meant := _LABELS.get(str(label).strip().lower())) is None:
            raise OnefitError(f"label must be true or false, or 1 or 0, not {label!r}.")
    return meant


def _refuse_unused_question(row: Mapping[str, Any], shared: list[str]) -> None:
    """The prompt is what both sides start with. Some data sets repeat it in a column, and others have it only there."""
    for name in ("prompt", "question", "instruction", "input"):
        if isinstance(given := row.get(name), str) and not any(given.strip() in text for text in shared):
            raise OnefitError(
                f"chosen and rejected do not start with the text of the column {name}, which would be left out. "
                "Give it as prompt, in the form that they have, or remove the column."
            )


def _size(item: _Given | _Texts) -> int:
    return sum(text.size() for text in item) if isinstance(item, list) else sum(map(len, item))
