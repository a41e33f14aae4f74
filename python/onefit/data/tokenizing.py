"""Tokenises training texts in memory that goes by bytes, and not by the number or the length of the rows."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

from onefit.data.chat import Span
from onefit.images.placing import RowPlacement
from onefit.models.tokenizer import Tokenizer, encode, ended, require

Ids: TypeAlias = "array[int]"

# A tokenizer works in 50 to 200 bytes for each character that it is given at once.
_MIN_CHARACTERS = 2**12
_MAX_CHARACTERS = 2**19
_CHARACTERS_A_TOKEN = 32  # Of the limit: several rows at once, which keeps the cores busy.
_MARGIN = 256  # Characters at a window's edge, whose tokens may differ from those of the whole text.


class Text(NamedTuple):
    """A row that waits for the tokenizer."""

    text: str
    templated: bool = False  # A chat template writes its own special tokens.
    prompt: str | None = None  # Tokens that it shares with `text` stay out of the loss.
    spans: list[Span] | None = None  # If given, so do the tokens that touch none of these.
    end: str = ""  # Follows `text`. It is kept apart so that a huge row is not copied.
    images: RowPlacement | None = None  # Those that it has a token for.

    def with_images(self, images: RowPlacement) -> Self:
        return self._replace(
            text=images.write(self.text),
            prompt=self.prompt and images.write(self.prompt, is_whole=False),
            spans=self.spans and [(images.moved(self.text, a), images.moved(self.text, b)) for a, b in self.spans],
            images=images,
        )

    @classmethod
    def plain(cls, tokenizer: "Tokenizer | None", text: str, prompt: str | None = None) -> Self:
        """Closed by the end token."""
        tail = text[-_MARGIN:]
        return cls(text, prompt=prompt, end=ended(tokenizer, tail)[len(tail) :])

    def part(self, start: int, stop: int) -> str:
        return self.text[start:stop] + (self.end if stop >= len(self.text) else "")

    def size(self) -> int:
        return len(self.text) + len(self.prompt or "")


class Tokens(NamedTuple):
    ids: Ids
    spans: list[Span]  # Those of the text, counted in tokens.


class _Window(NamedTuple):
    ids: list[int]
    offsets: list[Span]  # In the whole text.
    end: int

    def starting_in(self, start: int, end: int) -> list[int]:
        return [index for index, (first, _) in enumerate(self.offsets) if start <= first < end]


@dataclass(frozen=True)
class TextEncoder:
    tokenizer: "Tokenizer | None"
    limit: int | None = None  # The engine cuts rows to so many tokens,
    keep_end: bool = False  # at this side.

    @property
    def budget(self) -> int:
        """The characters to tokenise at once."""
        wanted = _MAX_CHARACTERS if self.limit is None else self.limit * _CHARACTERS_A_TOKEN
        return max(_MIN_CHARACTERS, min(wanted, _MAX_CHARACTERS))

    def cut(self, values: Ids) -> list[int]:
        """Leaves one token too many, so that the engine still counts the row as cut."""
        if self.limit is not None:
            values = values[-self.limit - 1 :] if self.keep_end else values[: self.limit + 1]
        return values.tolist()

    def encode(self, texts: Sequence[Text]) -> list[Tokens]:
        """Of each `text`. Tokens that `cut` would drop from the end may be missing."""
        done = {index: self._encode_long(each) for index, each in enumerate(texts) if len(each.text) > self.budget}
        groups: dict[tuple[bool, bool], list[int]] = {}
        for index, each in enumerate(texts):
            if index not in done:
                groups.setdefault((each.templated, each.spans is not None), []).append(index)
        for (templated, has_spans), indices in groups.items():
            batch = [texts[index].text + texts[index].end for index in indices]
            if has_spans:
                for index, (ids, offsets) in zip(indices, self._with_offsets(batch, templated), strict=True):
                    done[index] = Tokens(array("i", ids), _in_tokens(texts[index].spans or [], offsets, 0))
            else:
                for index, ids in zip(indices, encode(self.tokenizer, batch, templated=templated), strict=True):
                    done[index] = Tokens(array("i", ids), [])
        return [done[index] for index in range(len(texts))]

    def _with_offsets(self, texts: list[str], templated: bool) -> Iterator[tuple[list[int], list[Span]]]:
        options = {"return_offsets_mapping": True, "return_attention_mask": False, "verbose": False}
        encoded = require(self.tokenizer)(texts, add_special_tokens=not templated, **options)
        return zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)

    def _encode_long(self, text: Text) -> Tokens:
        tokens = Tokens(array("i"), [])
        for ids, offsets in self._runs(text):
            tokens.spans.extend(_in_tokens(text.spans or [], offsets, len(tokens.ids)))
            tokens.ids.extend(ids)
            if self.limit is not None and not self.keep_end and len(tokens.ids) > self.limit:
                break
        return tokens

    def _window(self, text: Text, start: int, end: int) -> _Window:
        ids, offsets = next(self._with_offsets([text.part(start, end)], text.templated))
        return _Window(ids, [(start + first, start + last) for first, last in offsets], end)

    def _runs(self, text: Text) -> Iterator[tuple[list[int], list[Span]]]:
        """The tokens of the whole text, from overlapping windows that are joined where both give the same tokens."""
        start, window = 0, self._window(text, 0, self.budget)
        # `encode` leaves out a start token that the text has already.
        first = len(window.ids) - len(encode(self.tokenizer, [text.part(0, window.end)], templated=text.templated)[0])
        while window.end < len(text.text):
            # From the end of a token, so that a run of digits or of one letter is divided as before.
            restart = max(last for _, last in [(0, start), *window.offsets] if last <= window.end - 3 * _MARGIN)
            following = self._window(text, restart, window.end + self.budget - 3 * _MARGIN)
            ours, theirs = (each.starting_in(restart + _MARGIN, restart + 2 * _MARGIN) for each in (window, following))
            seam = [(window.ids[index], window.offsets[index]) for index in ours]
            if seam and seam == [(following.ids[index], following.offsets[index]) for index in theirs]:
                yield window.ids[first : ours[0]], window.offsets[first : ours[0]]
                start, window, first = restart, following, theirs[0]
            else:
                window = self._window(text, start, 2 * window.end - start)
        yield window.ids[first:], window.offsets[first:]


def _in_tokens(spans: list[Span], offsets: list[Span], first: int) -> list[Span]:
    """The tokens that touch each span, numbered from `first`."""
    found = (
        (bisect_right(offsets, start, key=lambda span: span[1]), bisect_left(offsets, end, key=lambda span: span[0]))
        for start, end in spans
        if start < end
    )
    return [(first + low, first + high) for low, high in found if low < high]
