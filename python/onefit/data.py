"""Rows from a list, a `datasets.Dataset` or a file, each with the name that an error gives it."""

import csv
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from onefit.errors import OnefitError, blame

Data: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_CHAT_COLUMNS = ("messages", "conversations", "prompt", "completion", "tools", "chat_template_kwargs")


class Record(NamedTuple):
    where: str
    columns: Mapping[str, Any]


def read_records(name: str, data: Data | None) -> list[Record]:
    """`name` is the argument that the data came in."""
    if isinstance(data, str | os.PathLike):
        name, rows = os.fspath(data), _read_file(Path(data).expanduser())
    elif isinstance(data, Mapping):
        raise OnefitError(f"{name} must be one data set, not a dict of them. Choose one of {list(data)}.")
    elif isinstance(data, Sized):
        rows = _numbered(data)
    else:
        raise OnefitError(
            f"{name} must be a list of dicts, a datasets.Dataset or a file, not {type(data).__name__}. "
            "The plan needs the longest row, so make a list of a stream: list(stream.take(n))."
        )
    with blame(name, OSError, ValueError, csv.Error):
        records = [Record(f"{name}, {place}", columns) for place, columns in rows]
    if not records:
        raise OnefitError(f"{name} has no rows.")
    for where, columns in records:
        if not isinstance(columns, Mapping):
            raise OnefitError(f"{where}: a row must be a dict of columns, not {type(columns).__name__}.")
    return records


def _numbered(rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    features = getattr(rows, "features", None) or {}
    chat_features = {name: features[name] for name in _CHAT_COLUMNS if name in features}
    for index, row in enumerate(rows):
        chats = {name: _unpadded(row[name], feature) for name, feature in chat_features.items() if name in row}
        yield f"row {index}", {**row, **chats} if chats else row


def _unpadded(value: Any, feature: Any) -> Any:
    """Arrow gives each struct the keys of every other row, as nulls, and a chat template would print them."""
    if isinstance(feature, dict) and isinstance(value, dict):
        return {key: _unpadded(item, feature.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_unpadded(item, getattr(feature, "feature", None)) for item in value]
    return value


def _read_file(path: Path) -> Iterator[tuple[str, Any]]:
    readers = {".jsonl": _read_json_lines, ".json": _read_json, ".parquet": _read_parquet, ".csv": _read_csv}
    if path.suffix.lower() not in readers:
        raise OnefitError(f"a data file's name must end in one of {', '.join(readers)}.")
    yield from readers[path.suffix.lower()](path)


def _read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                with blame(f"line {number} is not valid JSON", ValueError):
                    row = json.loads(line.rstrip())
                yield f"line {number}", row


def _read_json(path: Path) -> Iterator[tuple[str, Any]]:
    with blame("expected one JSON list of rows (with a row on each line, name the file .jsonl)", ValueError):
        rows = json.loads(path.read_text(encoding="utf-8-sig"))
        if not isinstance(rows, list):
            raise OnefitError(f"found a {type(rows).__name__}.")
    return _numbered(rows)


def _read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    from datasets import Dataset
    from pyarrow import parquet

    return _numbered(Dataset(parquet.read_table(path)))


def _read_csv(path: Path) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(sys.maxsize)
    with path.open(encoding="utf-8-sig") as file:
        reader = csv.reader(file, strict=True)
        lines = (cells for cells in reader if "".join(cells).strip())
        header = next(lines, [])
        for cells in lines:
            if len(cells) != len(header):
                raise OnefitError(
                    f"line {reader.line_num} has {len(cells)} cells, and the header {header} has {len(header)}. "
                    "Separate cells with commas, and quote those that hold one."
                )
            yield f"line {reader.line_num}", dict(zip(header, cells, strict=True))
