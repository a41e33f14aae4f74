"""The engine's predictions, as the arrays that `compute_metrics` gets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onefit import _core
from onefit.data.sft import NO_LABEL


class PredictedIds(np.ndarray[Any, np.dtype[Any]]):
    """They stand where transformers has logits. A script's argmax over the vocabulary has been taken already."""

    def argmax(self, axis: Any = None, *args: Any, **options: Any) -> Any:
        plain_array = np.asarray(self)
        return (
            plain_array
            if axis in (-1, self.ndim) and self.dtype == np.int64
            else plain_array.argmax(axis, *args, **options)
        )


def _padded(rows: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    table = np.full((len(rows), max(map(len, rows))), NO_LABEL, np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table


def as_arrays(rows: Sequence[_core.Prediction]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The predictions and the labels. A pair's label is the index of its better side. A dropped row is empty."""
    if any(row.values for row in rows):
        values = np.array([row.values or [np.nan, np.nan] for row in rows], np.float32)
        return values, np.array([0 if row.values else NO_LABEL for row in rows], np.int64)
    return _padded([row.tokens for row in rows]).view(PredictedIds), _padded([row.labels for row in rows])
