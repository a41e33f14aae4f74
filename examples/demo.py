"""Teaches a small chat model to turn orders into JSON, and asks it before and after, all in one engine."""

import argparse
import json
import random
import time
from typing import Any, NamedTuple

from onefit import LLM, LoraConfig, SamplingParams, SFTConfig, SFTTrainer

INSTRUCTION = "Write the order as JSON with the keys name, city, item and count."
COUNTS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "eight": 8, "ten": 10}
PHRASES = (
    "{name} from {city} wants {count} {item}.",
    "Send {count} {item} to {name} in {city}.",
    "This is {name}, calling from {city}. I need {count} {item}.",
    "{city} office: {name} ordered {count} {item}.",
)
# The questions share no name, city or item with the training rows.
TRAINING_WORDS = {
    "name": ["Ana", "Boris", "Chen", "Dara", "Emil", "Fatima", "Grace", "Hugo", "Ivan", "Julia"],
    "city": ["Lisbon", "Oslo", "Cairo", "Lima", "Tokyo", "Dublin", "Nairobi", "Quebec", "Vienna", "Perth"],
    "item": ["lamps", "chairs", "kettles", "pencils", "tents", "drums", "spoons", "maps", "ropes", "clocks"],
}
QUESTION_WORDS = {
    "name": ["Karim", "Lena", "Mateo", "Nora", "Oscar", "Priya"],
    "city": ["Madrid", "Seoul", "Boston", "Athens", "Delhi", "Prague"],
    "item": ["bicycles", "candles", "shovels", "mirrors", "baskets", "helmets"],
}


class Order(NamedTuple):
    text: str
    fields: dict[str, Any]

    def prompt(self) -> list[dict[str, str]]:
        return [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": self.text}]

    def row(self) -> dict[str, Any]:
        return {"prompt": self.prompt(), "completion": [{"role": "assistant", "content": json.dumps(self.fields)}]}

    def is_answered_by(self, answer: str) -> bool:
        try:
            return bool(json.loads(answer) == self.fields)
        except ValueError:
            return False


def make_orders(words: dict[str, list[str]], number: int) -> list[Order]:
    draw = random.Random(number)
    orders = []
    for index in range(number):
        fields = {key: draw.choice(choices) for key, choices in words.items()}
        count = draw.choice(list(COUNTS))
        text = PHRASES[index % len(PHRASES)].format(**fields, count=count)
        orders.append(Order(text, {**fields, "count": COUNTS[count]}))
    return orders


def ask(llm: LLM, orders: list[Order]) -> int:
    """Prints some answers, and returns how many of all were exactly right."""
    outputs = llm.chat([order.prompt() for order in orders], SamplingParams(temperature=0, max_tokens=40))
    answers = [output.outputs[0].text for output in outputs]
    for order, answer in zip(orders[::5], answers[::5], strict=True):
        print(f"  {order.text}\n    -> {' '.join(answer.split())}", flush=True)
    return sum(order.is_answered_by(answer) for order, answer in zip(orders, answers, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", help="default: cuda:0 if there is a GPU, else cpu")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--output-dir", default="out/demo")
    flags = parser.parse_args()

    start = time.perf_counter()
    rows = [order.row() for order in make_orders(TRAINING_WORDS, 4 * flags.steps)]
    questions = make_orders(QUESTION_WORDS, 12)
    args = SFTConfig(
        flags.output_dir,
        device=flags.device,
        per_device_train_batch_size=4,
        max_steps=flags.steps,
        learning_rate=1e-3,
        logging_steps=4,
        save_strategy="no",
    )
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    with SFTTrainer(flags.model, args, train_dataset=rows, peft_config=lora) as trainer:
        print(f"\nThe plan, made before any weight is read\n\n{trainer.plan}\n\nBefore training\n", flush=True)
        before = ask(trainer.llm, questions)
        print("\nTraining\n", flush=True)
        trainer.train()
        print("\nAfter training, from the same copy of the weights\n", flush=True)
        after = ask(trainer.llm, questions)
        trainer.save_model()

        print(f"\nExactly right, of {len(questions)} new orders: {before} before, {after} after.")
        for device, usage in trainer.memory().items():
            planned = trainer.plan.devices[device].arena
            print(f"Memory on {device}: planned {planned / 2**20:.1f} MiB, peak {usage['peak'] / 2**20:.1f} MiB.")
    print(f"Took {time.perf_counter() - start:.0f} s. Talk to it: onefit chat --model {flags.output_dir}")


if __name__ == "__main__":
    main()
