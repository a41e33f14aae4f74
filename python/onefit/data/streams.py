"""Data of any size on its way to the engine, in memory that does not grow with it."""

import itertools
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeVar

from onefit.data.records import Data, Record, read_records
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
        return itertools.islice(self._stream, self._rows)


class SpooledRecords:
    """Records in a temporary file, to be had by their index."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._starts = array("q", [0])
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            for record in records:
                self._starts.append(self._starts[-1] + self._file.write(pickle.dumps(record)))
            self._file.flush()
        except OSError as error:
            raise OnefitError(
                f"Cannot keep the rows in a temporary file: {error}. Set TMPDIR to another folder."
            ) from None

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Record:
        start, end = self._starts[index], self._starts[index + 1]
        record: Record = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return record


def index_records(name: str, data: Data | None, known: Collection[str]) -> SpooledRecords | list[Record]:
    """`read_records`, for any order. The user's own objects are not copied."""
    is_arrow = hasattr(data, "features")
    return (SpooledRecords if is_arrow or isinstance(data, str | os.PathLike) else list)(
        read_records(name, data, known)
    )
