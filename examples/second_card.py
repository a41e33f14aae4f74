"""Generates on the second card. The log and `memory()` give the true bytes there, and the first card is untouched.

With no second GPU, pass --device cpu:1, which is a device apart from cpu:0. A folder with no weights gets random ones.
"""

import argparse
import json
from pathlib import Path

from onefit import LLM, AutoModelForCausalLM, LoraConfig, SamplingParams, get_peft_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Path(__file__).parents[1] / "models" / "llama-3.2-1b")
    parser.add_argument("--device", default="cuda:1")
    flags = parser.parse_args()

    lora = LoraConfig(r=16, lora_alpha=64, lora_dropout=0.05, target_modules=["gate_proj", "up_proj", "down_proj"])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(flags.model), lora)
    with LLM(
        model.name_or_path,
        device=flags.device,
        gpu_memory_utilization=0.5,
        dtype="auto",
        enable_prefix_caching=True,
        max_model_len=256,
        enable_lora=True,
        max_lora_rank=16,
        load_format="dummy" if Path(flags.model).is_dir() and not model.has_weights() else "auto",
    ) as llm:
        llm.generate({"prompt_token_ids": [1, 2, 3]}, SamplingParams(max_tokens=8))
        print(json.dumps(llm.memory(), indent=2))


if __name__ == "__main__":
    main()
