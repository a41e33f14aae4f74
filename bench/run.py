"""Runs benchmarks, each beside its peer and its limit: `python bench/run.py 'sft-*' generate-1b-64`."""

import argparse
import fnmatch
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from timing import Figures
from workloads import WORKLOADS, Generate, Grpo, Sft


def measure(side: str, name: str) -> Figures:
    return dict(importlib.import_module(side).measure(WORKLOADS[name]))


def measure_apart(side: str, name: str) -> Figures:
    """In a process of its own, so that neither side inherits the other's memory or libraries."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, side, name).result()


def describe(figures: Figures, unit: str) -> str:
    result = f"{figures['result']:,.{2 if unit == 's' else 0}f} {unit}"
    return ", ".join([result, *(f"{name} {value:.4g}" for name, value in figures.items() if name != "result")])


def report(name: str, with_peer: bool) -> str:
    work = WORKLOADS[name]
    unit = "tokens/s" if isinstance(work, Sft | Generate) else "s"
    ours = measure_apart("ours", name)

    def speed_over(other: float) -> float:
        return other / ours["result"] if unit == "s" else ours["result"] / other

    parts = [f"{name}: {describe(ours, unit)}"]
    if isinstance(work, Sft | Generate | Grpo) and work.device != "cpu":
        parts.append(f"{speed_over(work.limit()):.1%} of the limit of {describe({'result': work.limit()}, unit)}")
    if with_peer and (peer := measure_apart("peer", name)):
        parts.append(f"{speed_over(peer['result']):.2f} x the peer's {describe(peer, unit)}")
    return " | ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Benchmarks: " + ", ".join(WORKLOADS))
    parser.add_argument("patterns", nargs="+", help="names, with * for any text")
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    matches = {pattern: fnmatch.filter(WORKLOADS, pattern) for pattern in arguments.patterns}
    if unknown := [pattern for pattern, names in matches.items() if not names]:
        parser.error(f"no benchmark matches {', '.join(unknown)}")
    for names in matches.values():
        for name in names:
            print(report(name, not arguments.no_peer), flush=True)


if __name__ == "__main__":
    main()
