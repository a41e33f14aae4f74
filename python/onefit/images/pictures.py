"""One picture, whatever form it came in. Its size is checked before it is decoded."""

import base64
import hashlib
import io
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from onefit.errors import OnefitError, blame

if TYPE_CHECKING:
    import PIL.Image

PilImage: TypeAlias = "PIL.Image.Image"

MAX_PIXELS = 2**26

# Pillow reads many more, some of them by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


class Picture:
    """`source` is a PIL image, or gives the bytes of a file."""

    def __init__(self, source: "PilImage | Callable[[], bytes]") -> None:
        self.source = source
        with self._opened() as image:
            # It may be sideways: a PNG file can say so after its pixels.
            width, height = self.stored_size = image.size
        if not 0 < width * height <= MAX_PIXELS:
            raise OnefitError(f"it has {width:,} x {height:,} pixels, and an image may have 1 to {MAX_PIXELS:,}.")

    @contextmanager
    def _opened(self) -> Iterator[PilImage]:
        import PIL.Image

        try:
            with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
                source = self.source
                image = PIL.Image.open(io.BytesIO(source()), formats=_FORMATS) if callable(source) else source
            yield image
        except PIL.UnidentifiedImageError:
            raise OnefitError(f"it is damaged, or in none of the formats {', '.join(_FORMATS)}.") from None
        except PIL.Image.DecompressionBombError:
            raise OnefitError(f"it has more than the {MAX_PIXELS:,} pixels that an image may have.") from None
        except OnefitError:
            raise
        except Exception as error:  # Each decoder has errors of its own.
            raise OnefitError(f"it is damaged, or cannot be read ({error}).") from error

    def load(self) -> PilImage:
        """Upright and in RGB, as transformers loads it."""
        import PIL.ImageOps

        with self._opened() as image:
            return PIL.ImageOps.exif_transpose(image).convert("RGB")

    @cached_property
    def digest(self) -> str:
        if callable(self.source):
            return "file " + hashlib.sha256(self.source()).hexdigest()
        image = self.load()
        return f"{image.size} {hashlib.sha256(image.tobytes()).hexdigest()}"

    def thumbnail(self, side: int = 320) -> str:
        """As a data URL."""
        image = self.load()
        image.thumbnail((side, side))
        return "data:image/jpeg;base64," + base64.b64encode(as_file(image, "JPEG", quality=90)).decode()


def as_file(image: PilImage, kind: str, **options: Any) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def from_memory(value: Any) -> Picture:
    """Of a PIL image, an array of bytes [height, width, colours], or a file's content."""
    import PIL.Image

    if isinstance(value, bytes):
        return Picture(lambda: value)
    if not isinstance(value, PIL.Image.Image):
        if not hasattr(value, "__array_interface__"):
            raise OnefitError(f"it must be a PIL image, an array or the bytes of a file, not {type(value).__name__}.")
        with blame("the array is no image", TypeError, ValueError):
            value = PIL.Image.fromarray(value)
    return Picture(value)


def read_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise OnefitError("a data URL must have the form data:image/png;base64,...")
    with blame("its base64 is damaged", ValueError):
        return base64.b64decode(data, validate=True)


def from_row(value: Any) -> Picture:
    """Also of a path, a data URL, or the dict in which `datasets` keeps an image."""
    if isinstance(value, Mapping) and value.keys() <= {"bytes", "path"}:
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and value.startswith("data:"):
        return from_memory(read_data_url(value))
    if isinstance(value, str) and "://" in value:
        raise OnefitError("training fetches no address. Download the image, and give its path.")
    if isinstance(value, str | os.PathLike):
        return Picture(Path(os.path.expanduser(value)).absolute().read_bytes)
    return from_memory(value)
