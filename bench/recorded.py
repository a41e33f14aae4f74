"""The figures in the tables of docs/performance.md."""

import re
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def table_rows() -> Iterator[dict[str, str]]:
    for table in re.findall(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        yield from (dict(zip(header, row, strict=True)) for row in rows)


def name_of(row: dict[str, str]) -> str:
    return row["benchmark"].split("`")[1]


def number(cell: str) -> float:
    return float(cell.strip("%†").replace(",", ""))
