"""Four processes share one device. Each fine-tunes a tiny Qwen2 on tool-call chats, in an arena of 128 MiB.

The vocabulary has 151,665 tokens, so the logits of one batch would take 2.11 GiB. Loss, entropy and token accuracy
are found a chunk at a time, and that tensor never exists. The weights are random.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from onefit import AutoTokenizer, SFTConfig, SFTTrainer

MIB = 2**20
MODEL = Path(__file__).parents[1] / "models" / "qwen2-tiny"
TEMPLATE = """{{ tools | tojson }}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.tool_calls | tojson if message.tool_calls else message.content }}<|im_end|>
{% endfor %}"""
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}},
}


def make_chat(days: int) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    forecast = " ".join(f"Day {day}: {day % 7 + 3} degrees." for day in range(1, days + 1))
    messages = [
        {"role": "user", "content": f"How warm will Oslo be in the next {days} days?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": forecast},
        {"role": "assistant", "content": forecast},
    ]
    return {"messages": messages, "tools": [WEATHER]}


def train(flags: argparse.Namespace) -> str:
    rows = [make_chat(days) for days in range(2, 26, 3)]
    tokenizer = AutoTokenizer.from_pretrained(flags.tokenizer, chat_template=TEMPLATE)
    with tempfile.TemporaryDirectory() as folder:

        def make_trainer(memory_budget: int | None) -> SFTTrainer:
            args = SFTConfig(
                folder,
                device=flags.device,
                load_format="dummy",
                memory_budget=memory_budget,
                max_length=467,
                max_steps=flags.steps,
                logging_steps=1,
                log_level="warning",
                disable_tqdm=True,
                save_strategy="no",
            )
            return SFTTrainer(MODEL, args, train_dataset=rows, processing_class=tokenizer)

        # A budget includes what the driver holds, and a plan tells that without taking any memory.
        [(device, plan)] = make_trainer(None).plan.devices.items()
        with make_trainer(plan.overhead + 128 * MIB) as trainer:
            trainer.train()
            usage, last = trainer.memory()[device], trainer.state.log_history[-2]
    return (
        f"{device}: loss {last['loss']:.3f}, entropy {last['entropy']:.3f}, "
        f"accuracy {last['mean_token_accuracy']:.3f}, arena {usage['arena'] / MIB:.1f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    parser.add_argument("--device", help="default: cuda:0 if there is a GPU, else cpu")
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3)
    flags = parser.parse_args()
    with ProcessPoolExecutor(flags.processes, multiprocessing.get_context("spawn")) as pool:
        print(*pool.map(train, [flags] * flags.processes), sep="\n")


if __name__ == "__main__":
    main()
