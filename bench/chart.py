"""Draws docs/images/speed.png from the tables of docs/performance.md. Needs matplotlib."""

from matplotlib.figure import Figure
from recorded import DOCS, name_of, number, table_rows


def shares(row: dict[str, str]) -> tuple[float, float]:
    """Of the limit, in percent: ours and the peer's."""
    ours, peer = number(row["of the limit"]), number(row["peer"].split()[-1])
    return ours, ours * (peer / number(row["tokens/s"]) if "tokens/s" in row else number(row["seconds a step"]) / peer)


def main() -> None:
    rows = [row for row in table_rows() if row.get("peer")]
    figure = Figure(figsize=(7, 6.5), layout="constrained")
    axes = figure.add_subplot(xlabel="speed, in percent of an H100's limit", xlim=(0, 100))
    sides = zip(zip(*map(shares, rows), strict=True), (-0.2, 0.2), ("onefit", "the fastest peer measured"), strict=True)
    for values, shift, label in sides:
        axes.bar_label(axes.barh([at + shift for at in range(len(rows))], values, 0.4, label=label), fmt=" %.0f")
    axes.set_yticks(range(len(rows)), [name_of(row) for row in rows])
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
