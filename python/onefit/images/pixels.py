"""Prepares pixels on threads of their own, ahead of the device, and keeps the latest."""

import functools
import os
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

from onefit import _core
from onefit.errors import blame
from onefit.images.pictures import Picture
from onefit.images.processors import ImageProcessor, Tiling

_KEPT_BYTES = 256 * 2**20
_MAX_THREADS = 8


class PixelCache:
    def __init__(self, processor: ImageProcessor) -> None:
        self._processor = processor
        self._threads = ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0))), "onefit-images")
        self._lock = threading.Lock()
        self._latest: OrderedDict[str, tuple[Future[list[bytes]], int]] = OrderedDict()
        self._bytes = 0

    def images(self, where: str, picture: Picture, tiling: Tiling) -> list[_core.Image]:
        """One for each tile. Their pixels are prepared when the engine asks for them."""
        start = functools.partial(self._start, where, picture, tiling)

        def prefetch() -> None:
            start()

        def read(tile: int) -> bytes:
            return start().result()[tile]

        return [
            _core.Image(*describe_tile(picture, tiling, tile), functools.partial(read, tile), prefetch)
            for tile in range(tiling.tiles)
        ]

    def _start(self, where: str, picture: Picture, tiling: Tiling) -> Future[list[bytes]]:
        with self._lock:
            if picture.digest not in self._latest:
                size = 3 * tiling.tiles * tiling.width * tiling.height
                self._latest[picture.digest] = (self._threads.submit(self._prepare, where, picture, tiling), size)
                self._bytes += size
            self._latest.move_to_end(picture.digest)
            while self._bytes > _KEPT_BYTES and len(self._latest) > 1:
                self._bytes -= self._latest.popitem(last=False)[1][1]
            return self._latest[picture.digest][0]

    def _prepare(self, where: str, picture: Picture, tiling: Tiling) -> list[bytes]:
        with blame(where):
            return self._processor.pixels(picture.load(), tiling)


def describe_tile(picture: Picture, tiling: Tiling, tile: int) -> tuple[int, int, int, str]:
    """The arguments of `_core.Image` before its pixels."""
    return tiling.height, tiling.width, tiling.tokens, f"{picture.digest} {tile}"
