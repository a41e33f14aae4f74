"""Puts the images of one row or request into its text, and then into its token ids."""

from collections.abc import Sequence
from dataclasses import dataclass

from onefit.errors import OnefitError, blame
from onefit.images.processors import ImageProcessor, Tiling


@dataclass(frozen=True)
class Placement:
    processor: ImageProcessor
    tilings: Sequence[Tiling]  # One for each picture.
    ids: Sequence[int] | None = None  # For each tile, what fills its positions. Default: the model's image token.

    def tile_tokens(self) -> list[int]:
        return [tiling.tokens for tiling in self.tilings for _ in range(tiling.tiles)]

    def write(self, text: str, *, is_whole: bool = True) -> str:
        """Each marker becomes what the model reads of its picture, though with one image token for each tile."""
        marker = self.processor.marker()
        first, *rest = text.split(marker)
        if is_whole and len(rest) != len(self.tilings):
            raise OnefitError(
                f"the text has {marker} {len(rest)} times, for {len(self.tilings)} images. A prompt needs it once for "
                "each, and the chat template must write it for an image in a turn of that role."
            )
        return first + "".join(self.processor.text(own) + piece for own, piece in zip(self.tilings, rest, strict=False))

    def moved(self, text: str, offset: int) -> int:
        """Where `write` puts the character at `offset`."""
        marker = self.processor.marker()
        before = self.tilings[: text.count(marker, 0, offset)]
        return offset + sum(len(self.processor.text(tiling)) - len(marker) for tiling in before)

    def expand(self, ids: list[int], *beside: list[int]) -> list[list[int]]:
        """`ids` have the image token once for each tile, or in all its positions already. Labels may come `beside`."""
        token, tokens = self.processor.token_id, self.tile_tokens()
        places = [index for index, each in enumerate(ids) if each == token]
        fills = list(self.ids or [token] * len(tokens))
        if len(places) == sum(tokens):
            fills = [fill for fill, count in zip(fills, tokens, strict=True) for _ in range(count)]
            tokens = [1] * len(places)
        elif len(places) != len(tokens):
            raise OnefitError(
                f"it has the image token {token} {len(places)} times, but its images need it {len(tokens)} times, "
                f"or {sum(tokens)} if it stands in each of their positions."
            )
        expanded = []
        for values in (ids, *beside):
            own, done = [], 0
            for place, count, fill in zip(places, tokens, fills, strict=True):
                own += values[done:place] + [fill if values is ids else values[place]] * count
                done = place + 1
            expanded.append(own + values[done:])
        return expanded


@dataclass(frozen=True)
class RowPlacement(Placement):
    where: str = ""

    def within(
        self, limit: int | None, keep_end: bool, ids: list[int], *beside: list[int], following: int = 0
    ) -> list[list[int]]:
        """`expand`, for a row that the engine cuts to `limit`, with `following` tokens. No image may lose any."""
        with blame(self.where):
            was_cut = limit is not None and len(ids) > limit
            if not (was_cut and ids.count(self.processor.token_id) < len(self.tile_tokens())):
                expanded = self.expand(ids, *beside)
                length = len(expanded[0]) + following
                excess = 0 if limit is None else max(0, length - limit)
                if min(expanded[0][:excess] if keep_end else expanded[0][length - excess :], default=0) >= 0:
                    return expanded
            raise OnefitError(
                f"cutting it to {limit} tokens would cut its images, which take {sum(self.tile_tokens())}. Raise "
                "max_length or max_prompt_length, set that to None, or make images smaller with mm_processor_kwargs."
            )
