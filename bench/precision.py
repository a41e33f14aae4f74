"""Does fp16 learn as bf16 does? Trains a small Llama from scratch on Python's standard library, then fine-tunes it on
Python's language reference in each dtype, and compares the losses step by step: `python bench/precision.py`."""

import argparse
import json
import sys
import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from tokenizers import ByteLevelBPETokenizer
from workloads import LORA

import onefit

TOLERANCE = 0.01
ROW_TOKENS = 256
CONFIG = {
    "model_type": "llama",
    "vocab_size": 8192,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "max_position_embeddings": ROW_TOKENS,
    "tie_word_embeddings": True,
}
FINE_TUNING: dict[str, dict[str, Any]] = {
    "every weight": {"learning_rate": 1e-4},
    "LoRA": {"learning_rate": 5e-4, "peft_config": onefit.LoraConfig(**LORA)},
}

Rows = list[dict[str, list[int]]]


def make_rows(*corpora: list[str]) -> list[Rows]:
    """Of each corpus, by a tokenizer that is trained on the first."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(corpora[0], CONFIG["vocab_size"], show_progress=False)
    streams = ([token for text in tokenizer.encode_batch(corpus) for token in text.ids] for corpus in corpora)
    return [
        [{"input_ids": ids[end - ROW_TOKENS : end]} for end in range(ROW_TOKENS, len(ids), ROW_TOKENS)]
        for ids in streams
    ]


def train(model: Path, rows: Rows, output: Path, **options: Any) -> list[dict[str, float]]:
    """Saves the result, and returns each step's log entry."""
    options |= {"logging_steps": 1, "save_strategy": "no", "log_level": "warning", "warmup_ratio": 0.05}
    with onefit.SFTTrainer(model, train_dataset=rows, output_dir=output, disable_tqdm=True, **options) as trainer:
        trainer.train()
        trainer.save_model()
        return trainer.state.log_history[: options["max_steps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--pretraining-steps", type=int, default=600)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code, prose = make_rows([path.read_text() for path in sources], list(topics.values()))

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (untrained := folder / "untrained").mkdir()
        (untrained / "config.json").write_text(json.dumps(CONFIG))
        pretraining = {"load_format": "dummy", "learning_rate": 1e-3, "per_device_train_batch_size": 32}
        base = folder / "base"
        log = train(
            untrained, code, base, device=arguments.device, max_steps=arguments.pretraining_steps, **pretraining
        )
        print(f"from scratch on {len(code) * ROW_TOKENS:,} tokens: loss {log[0]['loss']:.3f} to {log[-1]['loss']:.3f}")

        largest = 0.0
        for name, options in FINE_TUNING.items():
            common = options | {"device": arguments.device, "max_steps": arguments.steps}
            bf16, fp16 = (
                train(base, prose, folder / name / dtype, dtype=dtype, **common) for dtype in ("bfloat16", "float16")
            )
            gap = max(abs(ours["loss"] / other["loss"] - 1) for ours, other in zip(fp16, bf16, strict=True))
            largest = max(largest, gap)
            print(
                f"{name}: loss {bf16[0]['loss']:.3f} to {bf16[-1]['loss']:.3f} in bf16,",
                f"and to {fp16[-1]['loss']:.3f} in fp16, which skipped {fp16[-1]['skipped_steps']:.0f} steps;",
                f"at most {gap:.2%} apart",
            )
    if largest > TOLERANCE:
        sys.exit(f"The losses are more than {TOLERANCE:.0%} apart.")


if __name__ == "__main__":
    main()
