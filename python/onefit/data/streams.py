"""Data of any size on its way to the engine, in memory that does not grow with it."""

import itertools
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from onefit.data.records import Data, Record, read_records, undecoded
from onefit.errors import OnefitError

Item = TypeVar("Item")
Fed = TypeVar("Fed")
Feed = Callable[[], list[Fed]]

_BATCH_ROWS = 256
_BATCH_TOKENS = 2**16


def in_batches(items: Iterable[Item], size: Callable[[Item], int], budget: int) -> Iterator[list[Item]]:
    """A batch ends with the item that brings its size to the budget."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size(item)
        if total >= budget or len(batch) == _BATCH_ROWS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def feed(items: Iterable[Item], tokens: Callable[[Item], int], to_core: Callable[[Item], Fed]) -> Feed[Fed]:
    """What the engine calls for more. The first rows are read now, so that most mistakes show before any download."""
    batches = (list(map(to_core, batch)) for batch in in_batches(items, tokens, _BATCH_TOKENS))
    rest = itertools.chain([next(batches, [])], batches)
    return lambda: next(rest, [])


class StreamHead:
    """The first rows of a stream, or all. As in TRL, one that can shuffle itself does so by the seed."""

    def __init__(self, stream: Any, seed: int | None, rows: int | None = None) -> None:
        self.features = getattr(stream, "features", None)
        self._stream = stream.shuffle(seed=seed) if seed is not None and hasattr(stream, "shuffle") else stream
        self._rows = rows

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(undecoded(self._stream), self._rows)


class Spool:
    """Runs of bytes in a temporary file, to be had by their index."""

    def __init__(self) -> None:
        self._starts = array("q", [0])
        with _blaming_folder():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, content: bytes) -> int:
        with _blaming_folder():
            self._starts.append(self._starts[-1] + self._file.write(content))
            self._file.flush()
        return len(self) - 1

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> bytes:
        start, end = self._starts[index], self._starts[index + 1]
        return os.pread(self._file.fileno(), end - start, start)


@contextmanager
def _blaming_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OnefitError(f"Cannot keep the rows in a temporary file: {error}. Set TMPDIR to another folder.") from None


class SpooledRecords:
    def __init__(self, records: Iterable[Record]) -> None:
        self._spool = Spool()
        for record in records:
            self._spool.add(pickle.dumps(record))

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: int) -> Record:
        record: Record = pickle.loads(self._spool[index])
        return record


def index_records(name: str, data: Data | None, known: Collection[str]) -> SpooledRecords | list[Record]:
    """`read_records`, for any order. The user's own objects are not copied."""
    is_arrow = hasattr(data, "features")
    return (SpooledRecords if is_arrow or isinstance(data, str | os.PathLike) else list)(
        read_records(name, data, known)
    )
