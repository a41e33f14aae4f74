"""What became of the training data, for a person to check before a run."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, Self

from onefit import _core
from onefit.console import printable
from onefit.data.image_rows import RowImages
from onefit.data.sft import NO_LABEL
from onefit.models.tokenizer import Tokenizer


class Span(NamedTuple):
    text: str  # The ids, if there is no tokenizer.
    labelled: bool


class ShownImage(NamedTuple):
    width: int
    height: int
    tokens: int
    thumbnail: str  # A data URL.


@dataclass(frozen=True)
class Preview:
    rows: int
    cut: int
    dropped: int
    first: list[list[Span]]  # The first example: a row, the two sides of a pair, or a prompt.
    images: tuple[ShownImage, ...] = ()  # Its own. Its text has the image token once for each tile of them.

    @classmethod
    def from_core(cls, data: _core.DataPreview, tokenizer: "Tokenizer | None", images: RowImages | None = None) -> Self:
        rows, shown = data.first, []
        if images:
            known = {id(each): each for each in map(images.by_id.get, rows[0].input_ids) if each}.values()
            shown = [
                ShownImage(*size, tiling.tiles * tiling.tokens, picture.thumbnail())
                for picture, size, tiling, _ in known
            ]
            rows = [_shortened(row, images.processor.token_id) for row in rows]
        return cls(data.rows, data.cut, data.dropped, [_spans(row, tokenizer) for row in rows], tuple(shown))

    def __str__(self) -> str:
        rows = ("".join(f"⟦{text}⟧" if labelled else text for text, labelled in spans) for spans in self.first)
        counts = f"train_dataset: {self.rows:,} rows, of which {self.cut:,} were cut and {self.dropped:,} dropped."
        images = (
            f"An image of {each.width} x {each.height} pixels takes {each.tokens} tokens." for each in self.images
        )
        return printable(
            "\n\n".join([f"{counts}\nThe first example, with its labelled tokens in ⟦ ⟧:", *rows, *images])
        )


def _shortened(row: _core.Row, image_token: int) -> _core.Row:
    ids, labels = row.input_ids, row.labels or row.input_ids
    kept = [index for index, token in enumerate(ids) if token >= 0 or index == 0 or ids[index - 1] != token]
    return _core.Row(
        [image_token if ids[index] < 0 else ids[index] for index in kept], [labels[index] for index in kept]
    )


def _spans(row: _core.Row, tokenizer: "Tokenizer | None") -> list[Span]:
    """Nothing predicts the first token, so it is never labelled."""
    ids = row.input_ids
    marks = [False, *(label != NO_LABEL for label in (row.labels or ids)[1:])]
    spans, end, shown = [], 0, 0
    for labelled, run in itertools.groupby(marks):
        end += len(list(run))
        # From the start each time, since a token's text depends on what is before it.
        text = " ".join(map(str, ids[:end])) if tokenizer is None else str(tokenizer.decode(ids[:end]))
        if end < len(ids):
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        spans.append(Span(text[shown:], labelled))
        shown = max(shown, len(text))
    return spans
