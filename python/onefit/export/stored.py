"""Reads rows of the tensors that the engine has saved. The safetensors package has no bf16 without PyTorch."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float32]


class StoredTensor(NamedTuple):
    path: Path
    offset: int
    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * gguf.GGML_QUANT_SIZES[self.type][1]

    def halves(self) -> tuple["StoredTensor", "StoredTensor"]:
        first = self._replace(shape=(self.shape[0] // 2, *self.shape[1:]))
        return first, first._replace(offset=self.offset + first.shape[0] * self.row_bytes)

    def read(self, first: int, count: int) -> Rows:
        """[at most `count`, the other dimensions flattened]. A mapping would keep its pages resident."""
        count = min(count, self.shape[0] - first)
        data = np.fromfile(self.path, np.uint8, count * self.row_bytes, offset=self.offset + first * self.row_bytes)
        return gguf.dequantize(data.reshape(count, self.row_bytes), self.type)


class GgufTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    chunks: Iterable[Rows]  # Whole rows, in order. They are read when asked for.


def index_tensors(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    types = gguf.GGMLQuantizationType  # It has the same names for floats.
    return {
        name: StoredTensor(path, start + entry["data_offsets"][0], types[entry["dtype"]], tuple(entry["shape"]))
        for name, entry in header.items()
    }
