"""Prints the time that the plan estimates for an H100, over each recorded one. It needs no GPU."""

from collections.abc import Iterator
from typing import Any

from ours import adapted_model, adapter, base_model, online_options, sft_options
from recorded import name_of, number, table_rows
from workloads import WORKLOADS, Generate, Grpo, Sft

import onefit


def estimate(work: Sft | Generate | Grpo) -> float:
    """Seconds for a step, or for a token."""
    options: dict[str, Any] = {"target": "h100", "memory_budget": work.budget, "load_format": "dummy"}
    if isinstance(work, Generate):
        llm = onefit.LLM(adapted_model(work), **options)
        return llm.estimate_seconds(work.prompts, work.prompt, work.length) / (work.prompts * work.length)
    options |= {"peft_config": adapter(work), "log_level": "error"}
    if isinstance(work, Grpo):
        trainer = onefit.GRPOTrainer(base_model(work), lambda **columns: [], **online_options(work), **options)
        return trainer.plan.estimates["step_seconds"]
    return 1 / onefit.SFTTrainer(base_model(work), **sft_options(work), **options).plan.estimates["tokens_per_second"]


def ratios() -> Iterator[tuple[str, float]]:
    """For the benchmarks of fixed lengths, with the H100's own kernels."""
    for row in table_rows():
        figure = row.get("tokens/s") or row.get("seconds a step")
        if "of the limit" not in row or not figure:
            continue
        work = WORKLOADS[name_of(row)]
        if isinstance(work, Grpo):
            yield name_of(row), estimate(work) / number(figure)
        elif isinstance(work, Sft | Generate) and not work.ragged and not work.as_t4:
            yield name_of(row), estimate(work) * number(figure)


if __name__ == "__main__":
    for name, ratio in ratios():
        print(f"{name}: {ratio:.2f}", flush=True)
