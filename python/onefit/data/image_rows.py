"""The images of a trainer's rows, in TRL's forms."""

import functools
import io
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from onefit import _core
from onefit.data.chat import IMAGE_KEYS, is_conversation, is_filled
from onefit.data.image_parts import has_image_parts, mark_images, sources_in
from onefit.data.records import SEARCHED_ROWS, is_stream, read_records
from onefit.data.streams import Spool
from onefit.errors import OnefitError, blame
from onefit.images.pictures import Picture, PilImage, as_file, from_row
from onefit.images.pixels import PixelCache
from onefit.images.placing import RowPlacement
from onefit.images.processors import ImageProcessor, Tiling


class KnownImage(NamedTuple):
    picture: Picture
    size: tuple[int, int]  # Upright.
    tiling: Tiling
    tiles: list[_core.Image]


class RowImages:
    """Checks each image once. The engine has their ids and sizes, and asks for the pixels when a step needs them.

    `in_lists` says that the user holds all rows, so that it takes no memory to keep their PIL images.
    """

    def __init__(
        self, processor: ImageProcessor, limit: int | None, max_model_len: int | None, *, in_lists: bool
    ) -> None:
        self.processor = processor
        self.table = _core.ImageTable()
        self.by_id: dict[int, KnownImage] = {}
        self._limit, self._max_model_len, self._in_lists = limit, max_model_len, in_lists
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
                image = picture.load()
                tiling = self.processor.tiling(*image.size)
                self._keep(picture, image)
                tiles = self._cache.images(f"{where}: {name}", picture, tiling)
                self._known[picture.digest] = KnownImage(picture, image.size, tiling, tiles)
        return self._known[picture.digest]

    def _keep(self, picture: Picture, loaded: PilImage) -> None:
        """A file stays where it is. All else goes to a temporary one, so that memory does not grow with the data."""
        source = picture.source
        if hasattr(source, "__self__") or (self._in_lists and not callable(source)):
            return
        loaded.info.clear()  # Only the pixels count.
        content = source() if callable(source) else as_file(loaded, "PNG", compress_level=1)
        picture.source = functools.partial(self._spool.__getitem__, self._spool.add(content))


def _in_columns(row: Mapping[str, Any]) -> list[object]:
    filled = [row[name] for name in IMAGE_KEYS if is_filled(row.get(name))]
    if len(filled) > 1:
        raise OnefitError("it has both image and images. Keep one.")
    return [each for value in filled for each in (value if isinstance(value, list | tuple) else [value])]


def have_images(datasets: Iterable[tuple[str, Any]]) -> bool:
    return any(
        _has_images(record.columns)
        for name, data in datasets
        for record in itertools.islice(read_records(name, data, IMAGE_KEYS), SEARCHED_ROWS if is_stream(data) else None)
    )


def _has_images(row: Mapping[str, Any]) -> bool:
    return any(is_filled(row.get(name)) for name in IMAGE_KEYS) or any(map(has_image_parts, row.values()))


def with_opened_images(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """As `datasets` would give the row, but that an upright image is decoded only if it is used."""

    def opened(value: Any) -> object:
        if isinstance(value, list):
            return list(map(opened, value))
        if not (isinstance(value, dict) and value.keys() == {"bytes", "path"}):
            return value
        import PIL.ExifTags
        import PIL.Image
        import PIL.ImageOps

        image = PIL.Image.open(io.BytesIO(value["bytes"]) if value["bytes"] else value["path"])
        tags = PIL.Image.Image.getexif(image)  # A PNG file's own method would decode it.
        return image if tags.get(PIL.ExifTags.Base.Orientation, 1) == 1 else PIL.ImageOps.exif_transpose(image)

    return {**row, **{name: opened(row[name]) for name in IMAGE_KEYS if name in row}}
