"""Draws docs/images/speed.png from the tables of docs/performance.md. Needs matplotlib."""

import re
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def table_rows(page: str) -> Iterator[dict[str, str]]:
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        yield from (dict(zip(header, row, strict=True)) for row in rows)


def number(cell: str) -> float:
    return float(cell.strip("()%").replace(",", ""))


def shares(row: dict[str, str]) -> tuple[float, float]:
    """Of the limit, in percent: ours and the peer's."""
    ours, peer = number(row["of the limit"]), number(row["peer"])
    return ours, ours * (peer / number(row["tokens/s"]) if "tokens/s" in row else number(row["seconds a step"]) / peer)


def main() -> None:
    rows = [row for row in table_rows((DOCS / "performance.md").read_text()) if row.get("peer")]
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.add_subplot(xlabel="speed, in percent of an H100's limit", xlim=(0, 100))
    sides = zip(zip(*map(shares, rows), strict=True), (-0.2, 0.2), ("onefit", "TRL or transformers"), strict=True)
    for values, shift, label in sides:
        axes.bar_label(axes.barh([at + shift for at in range(len(rows))], values, 0.4, label=label), fmt=" %.0f")
    axes.set_yticks(range(len(rows)), [row["benchmark"].split("`")[1] for row in rows])
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
