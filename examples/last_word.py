"""A task that a program can check: name the last of three words. Run this file to write its data to a folder.

The held-out prompts draw on other words than the training prompts. See docs/learning.md.
"""

import json
import random
import sys
from pathlib import Path

WORDS = {
    "train": "apple river chair cloud horse bread stone glass tiger music paper light ocean train house green knife "
    "mouse dream plant table sugar night storm money shirt field clock snake wheel beach candle doctor forest garden",
    "test": "lemon bridge window rabbit silver pencil castle winter coffee engine flower island mirror rocket butter",
}
PROMPT = "red cat sun\nLast: sun\n{}\nLast:"
ROWS = {"train": 1024, "test": 48}


def correct(completions: list[str], answer: list[str], **kwargs: object) -> list[float]:
    return [float(text.strip() == word) for text, word in zip(completions, answer, strict=True)]


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draw = random.Random(0)
    for split, words in WORDS.items():
        lists = (draw.sample(words.split(), 3) for _ in range(ROWS[split]))
        rows = ({"prompt": PROMPT.format(" ".join(each)), "answer": each[-1]} for each in lists)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
