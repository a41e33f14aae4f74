"""Timing that both sides of a benchmark share."""

import statistics
import time
from collections.abc import Callable

from workloads import Generate, Sft

Figures = dict[str, float]


class StepClock:
    """A trainer callback. The first steps are warm-up, unless there are no others."""

    def __init__(self, wait_for_device: Callable[[], None] = lambda: None) -> None:
        self.wait_for_device = wait_for_device
        self.began = 0.0
        self.ends: list[float] = []

    def on_train_begin(self, *arguments: object, **keywords: object) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *arguments: object, **keywords: object) -> None:
        self.wait_for_device()
        self.ends.append(time.perf_counter())

    def seconds(self, step: int) -> float:
        return self.ends[step] - (self.ends[step - 1] if step else self.began)

    def timed_steps(self, warm_up: int) -> range:
        return range(min(warm_up, len(self.ends) - 1), len(self.ends))

    def median_seconds(self) -> float:
        return statistics.median(map(self.seconds, self.timed_steps(1)))

    def median_tokens_per_second(self, work: Sft) -> float:
        lengths = work.lengths()
        tokens = [sum(lengths[step * work.rows : (step + 1) * work.rows]) for step in range(work.steps)]
        return statistics.median(tokens[step] / self.seconds(step) for step in self.timed_steps(3))


def new_tokens_per_second(work: Generate, generate: Callable[[list[list[int]]], int], warm_up: int) -> float:
    """`generate` returns how many tokens it made. Every call has new prompts, so that no cache helps."""
    rates = []
    for seed in range(warm_up + (1 if work.ragged else 3)):
        prompts = work.token_rows([prompt for prompt, _ in work.lengths()], seed)
        start = time.perf_counter()
        made = generate(prompts)
        rates.append(made / (time.perf_counter() - start))
    return statistics.median(rates[warm_up:])
