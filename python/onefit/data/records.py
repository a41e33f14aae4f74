"""Rows from a list, a `datasets.Dataset` or a file, each with the name that an error gives it."""

import csv
import json
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeAlias

from onefit.data.chat import IMAGE_KEYS, refuse_media
from onefit.errors import OnefitError, blame

Data: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
EvalData: TypeAlias = Data | Mapping[str, Data]
_Rows = Iterator[tuple[str, Any]]  # Each row with its place in the data.

SEARCHED_ROWS = 256  # Of a stream, for images.

_PARQUET_ROWS = 4096
_STREAM_ADVICE = (
    f" If the model and the trainer take images: a stream loads the vision tower only for one in its first "
    f'{SEARCHED_ROWS} rows, or with limit_mm_per_prompt={{"image": 4}}.'
)
_CHAT_COLUMNS = (
    "messages",
    "conversations",
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "tools",
    "chat_template_kwargs",
)


class Record(NamedTuple):
    where: str
    columns: Mapping[str, Any]


def missing_columns(record: Record, expected: str, names: Iterable[str], remedy: str = "") -> str:
    """The text of the error for a row that has no value in some of the columns `names`."""
    for name in names:
        if name in record.columns and record.columns[name] is None:
            return f"expected {expected}, but {name} is null. Fill it in, or remove the row."
    return f"expected {expected}, but found {list(record.columns)}. {remedy}".rstrip()


def is_data_file(name: str) -> bool:
    return Path(name).is_file() or Path(name).suffix.lower() in _READERS


def is_stream(data: object) -> bool:
    """Such as an `IterableDataset`: it has no length, and can be read more than once."""
    return isinstance(data, Iterable) and not isinstance(data, Sized | Iterator)


def read_records(name: str, data: Data | None, known: Collection[str]) -> Iterator[Record]:
    """`name` is the argument that the data came in. A file may spell the `known` columns in any letter case.

    Columns of images are refused unless they are known.
    """
    if isinstance(data, str | os.PathLike):
        name, rows = os.fspath(data), _respelt(_read_file(Path(os.path.expanduser(data))), known)
    elif isinstance(data, Mapping):
        raise OnefitError(f"{name} must be one data set, not a dict of them. Choose one of {list(data)}.")
    elif hasattr(data, "with_transform") and getattr(data, "format", {}).get("type") == "custom":
        raise OnefitError(
            f"{name} has a transform from with_transform. Rows are read once, so its first results would serve every "
            "epoch. Apply it with Dataset.map instead."
        )
    elif data is not None and (isinstance(data, Sized) or is_stream(data)):
        rows = _numbered(data)
    else:
        raise OnefitError(
            f"{name} must be a list of dicts, a datasets.Dataset or IterableDataset, or a file, "
            f"not {type(data).__name__}. Rows may be read again, so make a list of a stream that can be read only once."
        )
    is_empty, advice = True, _STREAM_ADVICE if is_stream(data) else ""
    for place, columns in _blamed(name, rows):
        if not isinstance(columns, Mapping):
            raise OnefitError(f"{name}, {place}: a row must be a dict of columns, not {type(columns).__name__}.")
        is_empty = False
        record = Record(f"{name}, {place}", columns)
        with blame(record.where):
            refuse_media(columns, but=[name for name in IMAGE_KEYS if name in known], advice=advice)
        yield record
    if is_empty:
        raise OnefitError(f"{name} has no rows.")


def _blamed(name: str, rows: _Rows) -> _Rows:
    with blame(name, OSError, ValueError):
        yield from rows


def _respelt(rows: _Rows, known: Collection[str]) -> _Rows:
    spellings = {name.casefold(): name for name in known}
    for place, row in rows:
        if isinstance(row, dict):
            for given in list(row):
                if (name := spellings.get(given.strip().casefold(), given)) not in row:
                    row[name] = row.pop(given)
        yield place, row


def _numbered(rows: Iterable[Any], first: int = 0) -> _Rows:
    features = getattr(rows, "features", None) or {}
    chat_features = {name: features[name] for name in _CHAT_COLUMNS if name in features}
    for index, row in enumerate(undecoded(rows), first):
        chats = {name: _unpadded(row[name], feature) for name, feature in chat_features.items() if name in row}
        yield f"row {index}", {**row, **chats} if chats else row


def undecoded(rows: Any) -> Iterable[Any]:
    """A data set that gives its images as their files, which are far smaller, unless it is to convert them."""
    features = getattr(rows, "features", None) or {}
    if any(name in features for name in IMAGE_KEYS) and hasattr(rows, "with_format"):
        rows = rows.with_format(None)  # A copy.
        for name in features.keys() & IMAGE_KEYS:
            image = getattr(feature := rows.info.features[name], "feature", feature)
            if hasattr(image, "decode") and getattr(image, "mode", None) in (None, "RGB"):
                image.decode = False
    given: Iterable[Any] = rows
    return given


def _unpadded(value: Any, feature: Any) -> Any:
    """Arrow gives each struct the keys of every other row, as nulls, and a chat template would print them."""
    if isinstance(feature, dict) and isinstance(value, dict):
        return {key: _unpadded(item, feature.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_unpadded(item, getattr(feature, "feature", None)) for item in value]
    return value


def _read_file(path: Path) -> _Rows:
    if path.suffix.lower() not in _READERS:
        raise OnefitError(f"a data file's name must end in one of {', '.join(_READERS)}.")
    try:
        yield from _READERS[path.suffix.lower()](path)
    except UnicodeError as error:
        raise OnefitError(f"{error}. Save the file as UTF-8.") from None


def _read_json(path: Path) -> _Rows:
    """One list of rows, or a row on each line. Both are found under either file ending."""
    with path.open(encoding="utf-8-sig") as file:
        if _first_line(file).lstrip().startswith("["):
            yield from _numbered(json.load(file))
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    yield f"line {number}", json.loads(line.lstrip("\N{BYTE ORDER MARK}"))  # Joined files keep theirs.
                except ValueError as error:
                    remedy = "give a row on each line, or one list of rows"
                    raise OnefitError(f"line {number} is not valid JSON ({remedy}): {error}") from error


def _first_line(file: TextIO) -> str:
    """The first that is not blank. The file is then at its start again."""
    line = next(filter(str.strip, file), "")
    file.seek(0)
    return line


def _read_parquet(path: Path) -> _Rows:
    from datasets import Dataset
    from pyarrow import Table, parquet

    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        for index, batch in enumerate(file.iter_batches(_PARQUET_ROWS)):
            yield from _numbered(Dataset(Table.from_batches([batch]), fingerprint="unused"), index * _PARQUET_ROWS)


def _filled_lines(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, strict=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
    except csv.Error as error:
        remedy = "Put quotes around a cell that starts with one, and double those inside."
        raise OnefitError(f"{error}, in line {reader.line_num}. {remedy}") from None


def _read_table(path: Path) -> _Rows:
    """The header decides the separator. Every cell stays text, with the line breaks that it has."""
    csv.field_size_limit(sys.maxsize)
    with path.open(encoding="utf-8-sig", newline="") as file:
        first = _first_line(file)
        separator = "\t" if path.suffix.lower() == ".tsv" else max(",;\t|", key=first.count)
        filled = _filled_lines(file, separator)
        if first.strip() == f"sep={separator}".strip():  # Excel's hint.
            next(filled)
        header = [name.strip() for name in next(filled, (0, []))[1]]
        if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
            raise OnefitError(f"the header has the column {repeated[0]} twice. Rename one.")
        for number, cells in filled:
            if len(cells) != len(header):
                raise OnefitError(
                    f"line {number} has {len(cells)} cells, and the header {header} has {len(header)}. "
                    "Put the header first, and quote each cell that holds the separator."
                )
            yield f"line {number}", {name: cell for name, cell in zip(header, cells, strict=True) if name}


_READERS = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".parquet": _read_parquet,
    ".csv": _read_table,
    ".tsv": _read_table,
}
