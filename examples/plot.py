"""Draws one metric of a run, in training and on held-out data, from its metrics.jsonl. Needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("metric", help="such as loss or reward")
    parser.add_argument("picture", help="the file to write")
    flags = parser.parse_args()

    entries = [json.loads(line) for line in (flags.output_dir / "metrics.jsonl").read_text().splitlines()]
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel=flags.metric, title=flags.output_dir.name)
    for name, label, style in ((flags.metric, "training", "-"), (f"eval_{flags.metric}", "held out", "o-")):
        points = {entry["step"]: entry[name] for entry in entries if name in entry}
        axes.plot(list(points), list(points.values()), style, label=label)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(flags.picture, dpi=110)


if __name__ == "__main__":
    main()
