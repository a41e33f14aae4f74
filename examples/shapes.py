"""Teaches a small vision model to label drawn shapes, and asks it before and after, all in one engine."""

import argparse
import random
import time
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from onefit import LLM, LoraConfig, SamplingParams, SFTConfig, SFTTrainer

QUESTION = "Label the picture."
COLOURS = ("red", "green", "blue", "orange", "purple")
SHAPES = ("circle", "square", "triangle")
SIDE = 512


class Picture(NamedTuple):
    image: Image.Image
    label: str

    def prompt(self) -> list[dict[str, Any]]:
        return [
            {"role": "user", "content": [{"type": "image", "image": self.image}, {"type": "text", "text": QUESTION}]}
        ]

    def row(self) -> dict[str, Any]:
        return {"prompt": self.prompt(), "completion": [{"role": "assistant", "content": self.label}]}


def draw_picture(seed: int) -> Picture:
    """One shape, of any size and in any place."""
    choose = random.Random(seed)
    colour, shape, radius = choose.choice(COLOURS), choose.choice(SHAPES), choose.randint(70, 160)
    x, y = (choose.randint(radius, SIDE - radius) for _ in range(2))
    image = Image.new("RGB", (SIDE, SIDE), "white")
    corners = {"circle": 90, "square": 4, "triangle": 3}[shape]
    ImageDraw.Draw(image).regular_polygon((x, y, radius), corners, fill=colour)
    return Picture(image, f"{shape}/{colour}")


def ask(llm: LLM, pictures: list[Picture]) -> int:
    """Prints some answers, and returns how many of all were exactly right."""
    outputs = llm.chat([picture.prompt() for picture in pictures], SamplingParams(temperature=0, max_tokens=12))
    answers = [output.outputs[0].text.strip() for output in outputs]
    for picture, answer in zip(pictures[:3], answers, strict=False):
        print(f"  {picture.label} -> {answer}", flush=True)
    return sum(picture.label == answer for picture, answer in zip(pictures, answers, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--device", help="default: cuda:0 if there is a GPU, else cpu")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--output-dir", default="out/shapes")
    flags = parser.parse_args()

    start = time.perf_counter()
    pictures = [draw_picture(seed) for seed in range(12 + 2 * flags.steps)]
    questions, rows = pictures[:12], [picture.row() for picture in pictures[12:]]
    args = SFTConfig(
        flags.output_dir,
        device=flags.device,
        per_device_train_batch_size=2,
        max_steps=flags.steps,
        learning_rate=2e-3,
        logging_steps=4,
        save_strategy="no",
        freeze_vision_tower=True,
        mm_processor_kwargs={"do_image_splitting": False},
    )
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    with SFTTrainer(flags.model, args, train_dataset=rows, peft_config=lora) as trainer:
        print(f"\n{trainer.plan}\n\nBefore training\n", flush=True)
        before = ask(trainer.llm, questions)
        trainer.train()
        print("\nAfter training\n", flush=True)
        after = ask(trainer.llm, questions)
        trainer.save_model()
    print(f"\nExactly right, of {len(questions)} new pictures: {before} before, {after} after.")
    print(f"Took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
