"""The images of a trainer's rows, in TRL's forms."""

import functools
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from onefit import _core
from onefit.data.chat import IMAGE_KEYS, is_conversation, is_filled
from onefit.data.image_parts import has_image_parts, mark_images, sources_in
from onefit.data.records import read_records
from onefit.data.streams import Spool
from onefit.errors import OnefitError, blame
from onefit.images.pictures import Picture, from_row
from onefit.images.pixels import PixelCache
from onefit.images.placing import RowPlacement
from onefit.images.processors import ImageProcessor, Tiling


class KnownImage(NamedTuple):
    picture: Picture
    tiling: Tiling
    tiles: list[_core.Image]


class RowImages:
    """Checks each image once. The engine has their ids and sizes, and asks for the pixels when a step needs them."""

    def __init__(self, processor: ImageProcessor, limit: int | None, max_model_len: int | None) -> None:
        self.processor = processor
        self.table = _core.ImageTable()
        self.by_id: dict[int, KnownImage] = {}
        self._limit, self._max_model_len = limit, max_model_len
        self._cache = PixelCache(processor)
        self._known: dict[str, KnownImage] = {}

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool()

    def cut_at(self, limit: int | None) -> int | None:
        """Where the engine cuts rows, if it is asked to cut them at `limit`."""
        return limit and min(limit, self._max_model_len or limit)

    def take(
        self, where: str, row: Mapping[str, Any], columns: Sequence[str]
    ) -> tuple[dict[str, Any], RowPlacement | None]:
        """The row with its images marked in the first of those columns that holds messages, or else in both sides."""
        rest, sources = dict(row), _in_columns(row)
        marked = [name for name in columns if is_conversation(row.get(name))][:1]
        marked = marked or [name for name in ("chosen", "rejected") if is_conversation(row.get(name))]
        for name in marked:
            with blame(name):
                rest[name] = mark_images(row[name], sources)
        sources = sources_in(rest[marked[0]]) if marked else sources
        if any(len(sources_in(rest[name])) != len(sources) for name in marked):
            raise OnefitError("chosen and rejected have different images. Only their prompt may have any.")
        if self._limit is not None and len(sources) > self._limit:
            raise OnefitError(f"it has {len(sources)} images, and limit_mm_per_prompt allows {self._limit}.")
        if not sources:
            return rest, None
        known = [self._open(where, f"image {index}", source) for index, source in enumerate(sources)]
        ids = self.table.add_row([tile for each in known for tile in each.tiles])
        self.by_id |= zip(ids, (each for each in known for _ in each.tiles), strict=True)
        return rest, RowPlacement(self.processor, [each.tiling for each in known], ids, where)

    def _open(self, where: str, name: str, source: object) -> KnownImage:
        with blame(name, ValueError):
            picture = from_row(source)
            if picture.digest not in self._known:
                tiling = self.processor.tiling(*picture.size)
                if callable(picture.source):
                    picture.load()
                    picture.source = self._kept(picture.source)
                self._known[picture.digest] = KnownImage(
                    picture, tiling, self._cache.images(f"{where}: {name}", picture, tiling)
                )
        return self._known[picture.digest]

    def _kept(self, read: Callable[[], bytes]) -> Callable[[], bytes]:
        """A file stays where it is. Other bytes go to a temporary one, so that memory does not grow with them."""
        if hasattr(read, "__self__"):
            return read
        return functools.partial(self._spool.__getitem__, self._spool.add(read()))


def _in_columns(row: Mapping[str, Any]) -> list[object]:
    filled = [row[name] for name in IMAGE_KEYS if is_filled(row.get(name))]
    if len(filled) > 1:
        raise OnefitError("it has both image and images. Keep one.")
    return [each for value in filled for each in (value if isinstance(value, list | tuple) else [value])]


def have_images(datasets: Iterable[tuple[str, Any]]) -> bool:
    return any(
        _has_images(record.columns) for name, data in datasets for record in read_records(name, data, IMAGE_KEYS)
    )


def _has_images(row: Mapping[str, Any]) -> bool:
    return any(is_filled(row.get(name)) for name in IMAGE_KEYS) or any(map(has_image_parts, row.values()))


def with_opened_images(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """As `datasets` would give the row, but that an image is decoded only if it is used."""

    def opened(value: Any) -> object:
        if isinstance(value, list):
            return list(map(opened, value))
        if not (isinstance(value, dict) and value.keys() == {"bytes", "path"}):
            return value
        import PIL.Image

        return PIL.Image.open(io.BytesIO(value["bytes"]) if value["bytes"] else value["path"])

    return {**row, **{name: opened(row[name]) for name in IMAGE_KEYS if name in row}}
