"""Whether stale rollouts learn as well as fresh ones, on the task of docs/learning.md with lengths that vary.

A completion goes on after its answer, and ends at random. With no `--model`, a small one is first trained from scratch,
to go on with any words, and more often with the prompt's.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import onefit

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import last_word

WORDS = " ".join(last_word.WORDS.values()).split()
QUIET: dict[str, Any] = {"save_strategy": "no", "log_level": "warning", "disable_tqdm": True}
SMALL = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "max_position_embeddings": 64, "tie_word_embeddings": True, "eos_token_id": 0}


def train_small_model(folder: Path) -> str:
    vocabulary = {word: index for index, word in enumerate(["end", "red", "cat", "sun", "Last:", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, "end"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="end").save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(SMALL | {"vocab_size": len(vocabulary)}))
    draw, steps, batch = random.Random(0), 600, 32

    def row() -> dict[str, list[int]]:
        words = draw.sample(WORDS, 3)
        prompt = backend.encode(last_word.PROMPT.format(" ".join(words))).ids
        length = min(40, 1 + int(draw.expovariate(1 / 5)))
        labels = [*(vocabulary[draw.choice(words if draw.random() < 0.6 else WORDS)] for _ in range(length)), 0]
        return {"input_ids": prompt + labels, "labels": [-100] * len(prompt) + labels}

    options = {"max_steps": steps, "per_device_train_batch_size": batch, "learning_rate": 5e-3, "load_format": "dummy"}
    args = onefit.SFTConfig(folder / "out", **options, **QUIET)
    with onefit.SFTTrainer(folder, args, train_dataset=[row() for _ in range(steps * batch)]) as trainer:
        trainer.train()
        trainer.save_model(folder / "trained")
    return str(folder / "trained")


def correct(completions: list[str], answer: list[str], **kwargs: object) -> list[float]:
    return [float(text.split()[:1] == [word]) for text, word in zip(completions, answer, strict=True)]


def final_score(given: argparse.Namespace, folder: Path, seed: int, max_staleness: int) -> float:
    """It prints the held-out scores from before training on."""
    train, test = (list(map(json.loads, (folder / f"{split}.jsonl").open())) for split in ("train", "test"))
    tokenizer = onefit.AutoTokenizer.from_pretrained(given.model)
    answers = {token for word in WORDS for token in tokenizer.encode(f" {word}", add_special_tokens=False)}
    stops = [token for token in range(0, len(tokenizer), given.mean_length) if token not in answers]
    args = onefit.GRPOConfig(
        folder / f"out-{max_staleness}-{seed}",
        seed=seed,
        model_init_kwargs={"dtype": "float32"},
        max_staleness=max_staleness,
        max_steps=given.steps,
        per_device_train_batch_size=32,
        learning_rate=given.learning_rate,
        max_completion_length=4 * given.mean_length,
        generation_kwargs={"stop_token_ids": stops},
        num_generations_eval=given.eval_completions,
        eval_strategy="steps",
        eval_steps=given.steps // given.evaluations,
        eval_on_start=given.evaluations > 1,
        logging_steps=given.steps,
        **QUIET,
    )
    lora = onefit.LoraConfig(r=16, lora_alpha=32, lora_dropout=0, target_modules="all-linear")
    with onefit.GRPOTrainer(given.model, correct, args, train, test, peft_config=lora) as trainer:
        trainer.train()
        (logged,) = (entry for entry in trainer.state.log_history if "reward" in entry)
        scores: list[float] = [entry["eval_reward"] for entry in trainer.state.log_history if "eval_reward" in entry]
    lengths = [logged[f"completions/{name}_length"] for name in ("min", "mean", "max")]
    print(
        f"max_staleness={max_staleness}, seed {seed}: held out {' '.join(f'{each:.3f}' for each in scores)}; "
        f"lengths {' / '.join(f'{each:.1f}' for each in lengths)}; staleness {logged.get('staleness', 0):.2f}",
        flush=True,
    )
    return scores[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="such as HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {"steps": 60, "seeds": 3, "evaluations": 3, "eval_completions": 8, "mean_length": 6}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--learning_rate", type=float, default=5e-3, help="5e-4 suits SmolLM2")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        last_word.write(Path(folder))
        given.model = given.model or train_small_model(Path(folder) / "small")
        for staleness in (0, 4):
            scores = [final_score(given, Path(folder), seed, staleness) for seed in range(given.seeds)]
            print(f"max_staleness={staleness}: mean {statistics.fmean(scores):.3f}", flush=True)


if __name__ == "__main__":
    main()
