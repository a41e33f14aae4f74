"""The table of sample completions that `log_completions` asks for."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from onefit.console import printable
from onefit.data.prompts import Sample, as_text
from onefit.trainers.metrics import append_lines


class TableOptions(Protocol):
    log_unique_prompts: bool
    num_completions_to_print: int | None


@dataclass
class CompletionTable:
    samples: Sequence[Sample]
    columns: dict[str, Sequence[object]]  # One value a sample: each reward, the advantage, and `log_extra`'s.

    def rows(self, *, unique_prompts: bool) -> list[dict[str, Any]]:
        rows = [
            {"prompt": sample.prompt, "completion": sample.completion}
            | {name: values[index] for name, values in self.columns.items() if index < len(values)}
            for index, sample in enumerate(self.samples)
        ]
        return list({repr(row["prompt"]): row for row in rows}.values()) if unique_prompts else rows

    def log(self, args: TableOptions, folder: Path, step: int, evaluating: bool) -> None:
        split, rows = "eval" if evaluating else "train", self.rows(unique_prompts=args.log_unique_prompts)
        append_lines(folder / "completions.jsonl", [{"step": step, "split": split, **row} for row in rows])
        if shown := rows[: args.num_completions_to_print]:
            print_rows(f"{split}, step {step}", shown)


def as_cell(value: object) -> str:
    return printable(f"{value:.3g}" if isinstance(value, float) else as_text(value).strip())


def print_rows(title: str, rows: Sequence[Mapping[str, object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    names = list(dict.fromkeys(name for row in rows for name in row))
    table = Table(title=title, show_lines=True)
    for name in names:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(as_cell(row.get(name, ""))) for name in names))
    Console(file=sys.stderr).print(table)
