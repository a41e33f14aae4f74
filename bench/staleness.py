"""Whether stale rollouts learn as well as fresh ones: `python bench/staleness.py [MODEL] [STEPS] [SEEDS]`.

The task is that of docs/learning.md, but a completion goes on after its answer, and ends at random.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import last_word

import onefit

END_SHARE = 8  # One token in so many ends a completion.


def correct(completions: list[str], answer: list[str], **kwargs: object) -> list[float]:
    return [float(text.split()[:1] == [word]) for text, word in zip(completions, answer, strict=True)]


def held_out_scores(model: str, folder: Path, steps: int, seed: int, max_staleness: int) -> list[float]:
    """Before training, and after each third of it."""
    train, test = (list(map(json.loads, (folder / f"{split}.jsonl").open())) for split in ("train", "test"))
    tokenizer = onefit.AutoTokenizer.from_pretrained(model)
    words = " ".join(last_word.WORDS.values()).split()
    answers = {token for word in words for token in tokenizer.encode(f" {word}", add_special_tokens=False)}
    stops = [token for token in range(0, len(tokenizer), END_SHARE) if token not in answers]
    args = onefit.GRPOConfig(
        folder / "out",
        seed=seed,
        max_staleness=max_staleness,
        max_steps=steps,
        per_device_train_batch_size=32,
        learning_rate=5e-4,
        max_completion_length=24,
        generation_kwargs={"stop_token_ids": stops},
        eval_strategy="steps",
        eval_steps=steps // 3,
        eval_on_start=True,
        save_strategy="no",
        logging_steps=steps,
        log_level="warning",
        disable_tqdm=True,
    )
    lora = onefit.LoraConfig(r=16, lora_alpha=32, lora_dropout=0)
    with onefit.GRPOTrainer(model, correct, args, train, test, peft_config=lora) as trainer:
        trainer.train()
        (logged,) = (entry for entry in trainer.state.log_history if "reward" in entry)
        scores = [entry["eval_reward"] for entry in trainer.state.log_history if "eval_reward" in entry]
    lengths = [logged[f"completions/{name}_length"] for name in ("min", "mean", "max")]
    print(
        f"max_staleness={max_staleness}, seed {seed}: held out {' '.join(f'{each:.3f}' for each in scores)}; "
        f"lengths {' / '.join(f'{each:.1f}' for each in lengths)}; staleness {logged.get('staleness', 0):.2f}",
        flush=True,
    )
    return scores


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: str = "30", seeds: str = "3") -> None:
    with tempfile.TemporaryDirectory() as folder:
        last_word.write(Path(folder))
        for staleness in (0, 4):
            runs = [held_out_scores(model, Path(folder), int(steps), seed, staleness) for seed in range(int(seeds))]
            print(f"max_staleness={staleness}: mean {statistics.fmean(scores[-1] for scores in runs):.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
