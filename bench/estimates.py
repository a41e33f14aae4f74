"""Prints the time that the plan estimates for an H100, over each recorded one. It needs no GPU."""

from collections.abc import Iterator
from typing import Any

from ours import base_model, with_image
from recorded import name_of, number, table_rows
from workloads import WORKLOADS, Generate, Grpo, ImageSft, Sft

import onefit


def estimate(work: Sft | Generate | Grpo) -> float:
    """Seconds for a step, or for a token."""
    options: dict[str, Any] = {"target": "h100", "memory_budget": work.budget, "load_format": "dummy"}
    lora = onefit.LoraConfig(**work.lora, lora_dropout=work.lora_dropout) if work.adapter else None
    model = base_model(work)
    if isinstance(work, Generate):
        llm = onefit.LLM(onefit.get_peft_model(model, lora) if lora else model, **options)
        return llm.estimate_seconds(work.prompts, work.prompt, work.length) / (work.prompts * work.length)
    options |= {"peft_config": lora, "log_level": "error"}
    if isinstance(work, Grpo):
        options |= {"per_device_train_batch_size": work.prompts * work.group, "num_generations": work.group}
        prompts = [{"prompt": ids} for ids in work.token_rows([work.prompt] * work.prompts)]
        trainer = onefit.GRPOTrainer(
            model, lambda **columns: [], train_dataset=prompts, max_completion_length=work.length, **options
        )
        return trainer.plan.estimates["step_seconds"]
    each_ids = work.token_rows([work.length] * work.rows)
    rows = [with_image(work, ids) if isinstance(work, ImageSft) else {"input_ids": ids} for ids in each_ids]
    options |= {"per_device_train_batch_size": work.rows, "max_length": work.length}
    return 1 / onefit.SFTTrainer(model, train_dataset=rows, **options).plan.estimates["tokens_per_second"]


def ratios() -> Iterator[tuple[str, float]]:
    """For the benchmarks of fixed lengths, but for those with a mark on their figure."""
    for row in table_rows():
        figure = row.get("tokens/s") or row.get("seconds a step")
        if "of the limit" not in row or not figure or figure.endswith("†"):
            continue
        work = WORKLOADS[name_of(row)]
        if isinstance(work, Grpo):
            yield name_of(row), estimate(work) / number(figure)
        elif isinstance(work, Sft | Generate) and not work.ragged:
            yield name_of(row), estimate(work) * number(figure)


if __name__ == "__main__":
    for name, ratio in ratios():
        print(f"{name}: {ratio:.2f}", flush=True)
