"""Runs benchmarks, each beside its peer and its limit: `python bench/run.py 'sft-*' generate-1b-64`."""

import argparse
import fnmatch
import importlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from timing import Figures
from workloads import FILES, WORKLOADS, Generate, Grpo, Loading, LongTail, Sft

MOST_GRAD_NORM_ERROR = 0.05


def call(module: str, function: str, name: str) -> Any:
    return getattr(importlib.import_module(module), function)(WORKLOADS[name])


def call_apart(module: str, function: str, name: str) -> Any:
    """In a process of its own, so that neither side inherits the other's memory or libraries."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(call, module, function, name).result()


def describe(figures: Figures, unit: str) -> str:
    result = f"{figures['result']:,.{2 if unit == 's' else 0}f} {unit}"
    return ", ".join([result, *(f"{name} {value:.4g}" for name, value in figures.items() if name != "result")])


def report(name: str, peer_module: str | None, checks: bool) -> str:
    work = WORKLOADS[name]
    unit = "tokens/s" if isinstance(work, Sft | Generate | LongTail) else "s"
    if isinstance(work, Loading) and not work.weights.exists():
        call_apart("files", "write", name)
    ours = call_apart("ours", "measure", name)

    def speed_over(other: float) -> float:
        return other / ours["result"] if unit == "s" else ours["result"] / other

    parts = [f"{name}: {describe(ours, unit)}"]
    if isinstance(work, Sft | Generate | Grpo) and work.device != "cpu":
        parts.append(f"{speed_over(work.limit()):.1%} of the limit of {describe({'result': work.limit()}, unit)}")
    if checks and isinstance(work, Sft) and work.device != "cpu":
        error = abs(ours["grad_norm"] / call_apart("ours", "portable_grad_norm", name) - 1)
        if not error <= MOST_GRAD_NORM_ERROR:
            raise SystemExit(f"{name}: the gradient's norm is {error:.1%} off that of the portable kernels")
        parts.append(f"grad_norm {error:.2%} off the portable kernels'")
    if peer_module and not work.as_t4 and (peer := call_apart(peer_module, "measure", name)):
        parts.append(f"{speed_over(peer['result']):.2f} x the peer's {describe(peer, unit)}")
    return " | ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Benchmarks: " + ", ".join(WORKLOADS))
    parser.add_argument("patterns", nargs="+", help="names, with * for any text")
    parser.set_defaults(peer="peer")
    parser.add_argument("--no-peer", dest="peer", action="store_const", const=None)
    parser.add_argument("--no-check", action="store_true", help="leave out the check of SFT's gradient")
    parser.add_argument(
        "--llama-cpp", dest="peer", action="store_const", const="llamacpp", help="as the peer of cpu-generate"
    )
    arguments = parser.parse_args()
    matches = {pattern: fnmatch.filter(WORKLOADS, pattern) for pattern in arguments.patterns}
    if unknown := [pattern for pattern, names in matches.items() if not names]:
        parser.error(f"no benchmark matches {', '.join(unknown)}")
    if arguments.peer == "llamacpp" and arguments.patterns != ["cpu-generate"]:
        parser.error("--llama-cpp is for cpu-generate alone")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault(FILES, folder)
        for names in matches.values():
            for name in names:
                print(report(name, arguments.peer, not arguments.no_check), flush=True)


if __name__ == "__main__":
    main()
