"""TRL's forms of preference data, as the token ids of a prompt and two completions."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from onefit.chat import Template, is_conversation, read_messages
from onefit.data import Record
from onefit.errors import OnefitError, blame
from onefit.streams import in_batches
from onefit.tokenizer import Tokenizer, check_text, encode, ended, shared_prefix, token_ids

_PARTS = ("prompt", "chosen", "rejected")
COLUMNS = (*_PARTS, *(f"{part}_ids" for part in _PARTS), "tools")


class Pair(NamedTuple):
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]


class _Texts(NamedTuple):
    """A row that waits for the tokenizer."""

    texts: tuple[str, str, str]  # The prompt alone, then with each completion.
    templated: bool


def encode_pairs(records: Iterable[Record], tokenizer: "Tokenizer | None") -> Iterator[Pair]:
    for batch in in_batches(_read(record, tokenizer) for record in records):
        ids = {}
        for templated in (False, True):
            waiting = (item for item in batch if isinstance(item, _Texts) and item.templated == templated)
            ids[templated] = iter(
                encode(tokenizer, [text for item in waiting for text in item.texts], templated=templated)
            )
        for item in batch:
            yield item if isinstance(item, Pair) else _split(*(next(ids[item.templated]) for _ in _PARTS))


def _split(prompt: list[int], with_chosen: list[int], with_rejected: list[int]) -> Pair:
    """The completions start at the first token where either differs from the prompt alone."""
    start = min(shared_prefix(prompt, with_chosen), shared_prefix(prompt, with_rejected))
    return Pair(prompt[:start], with_chosen[start:], with_rejected[start:])


def _read(record: Record, tokenizer: "Tokenizer | None") -> Pair | _Texts:
    row = {name: value for name, value in record.columns.items() if value is not None}
    with blame(record.where):
        if all(f"{part}_ids" in row for part in _PARTS):
            return Pair(*(token_ids(f"{part}_ids", row[f"{part}_ids"]) for part in _PARTS))
        if "chosen" not in row or "rejected" not in row:
            raise OnefitError(f"expected the columns chosen and rejected, but found {list(row)}.")
        if is_conversation(row["chosen"]):
            return _read_chat(row, Template.of_row(tokenizer, row))
        if not isinstance(row["chosen"], str):
            return Pair(*(token_ids(f"{part}, being neither text nor messages,", row.get(part)) for part in _PARTS))
        chosen, rejected = (check_text(part, row[part]) for part in _PARTS[1:])
        if "prompt" in row:
            prompt = check_text("prompt", row["prompt"])
            chosen, rejected = prompt + chosen, prompt + rejected
        else:
            prompt = chosen[: shared_prefix(chosen, rejected)].removesuffix(" ")
        return _Texts((prompt, ended(tokenizer, chosen), ended(tokenizer, rejected)), templated=False)


def _read_chat(row: Mapping[str, Any], template: Template) -> _Texts:
    chosen, rejected = (read_messages(part, row[part]) for part in _PARTS[1:])
    if is_conversation(row.get("prompt")):
        prompt = read_messages("prompt", row["prompt"])
        chosen, rejected = prompt + chosen, prompt + rejected
    else:  # Whole conversations, beside which some data sets repeat the question as text.
        prompt = chosen[: shared_prefix(chosen[:-1], rejected[:-1])]
        if not prompt:
            raise OnefitError("chosen and rejected share no first message. Give the prompt as messages too.")
    return _Texts((template.prompt(prompt), template.render(chosen), template.render(rejected)), templated=True)
