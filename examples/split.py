"""GRPO that trains on one device and generates on another. Each keeps to its own plan, and only the adapter crosses.

With no second GPU, pass --device cpu:0 --generation-device cpu:1, or give one of the two jobs to the CPU.
"""

import argparse

from onefit import AutoModelForCausalLM, BitsAndBytesConfig, GRPOConfig, GRPOTrainer, LoraConfig

MIB = 2**20


def brief(completions: list[str], **kwargs: object) -> list[float]:
    return [-len(text) / 100 for text in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--generation-device", default="cuda:1")
    parser.add_argument("--load-in-4bit", action="store_true")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--output-dir", default="out/split")
    flags = parser.parse_args()

    rows = [{"prompt": [{"role": "user", "content": f"What is a {thing}?"}]} for thing in ("reef", "comet", "fjord")]
    args = GRPOConfig(
        flags.output_dir,
        device=flags.device,
        generation_device=flags.generation_device,
        max_completion_length=16,
        learning_rate=1e-4,
        max_steps=flags.steps,
    )
    nf4 = BitsAndBytesConfig(load_in_4bit=flags.load_in_4bit, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(flags.model, quantization_config=nf4)
    with GRPOTrainer(model, brief, args, rows, peft_config=LoraConfig(target_modules="all-linear")) as trainer:
        print(trainer.plan)
        trainer.train()
        for device, usage in trainer.memory().items():
            planned = trainer.plan.devices[device].arena
            print(f"{device}: planned {planned / MIB:.2f} MiB, peak {usage['peak'] / MIB:.2f} MiB")


if __name__ == "__main__":
    main()
