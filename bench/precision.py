"""Do fp16 and FP8 work as well as bf16? `python bench/precision.py [fp16] [fp8]` trains a small Llama from scratch on
Python's standard library and on look-ups. It then fine-tunes it on Python's language reference in each precision and
compares the losses. For FP8 it also runs GRPO, and asks for look-ups over long contexts."""

import argparse
import json
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import numpy as np
from tokenizers import ByteLevelBPETokenizer
from workloads import LORA

import onefit

TOLERANCE = 0.01
LEAST_RECALL = 0.95
ROW_TOKENS, LONG_TOKENS = 256, 2048
# After the text's tokens come the keys, as many values, and a fact for each key and value.
TEXT_VOCAB, KEYS = 7904, 16
FIRST_KEY, FIRST_VALUE, FIRST_FACT = (TEXT_VOCAB + each * KEYS for each in range(3))
# Steps for each length of row, in turn. Among two facts a model finds the look-up in some 60 steps, and then carries it
# over to more facts and longer rows. Among sixteen from the start it stays at chance.
CURRICULUM = {8: 120, 16: 40, 32: 20, 64: 20, 128: 20, 256: 20, 512: 20, 1024: 20, LONG_TOKENS: 20}
MIXTURE = {64: 1, 512: 0.25, LONG_TOKENS: 0.25}  # Rows of look-ups of each length, for each row of text.
BATCH_ROWS, ROUND_STEPS, MOST_ROUNDS = 64, 240, 4
CONFIG = {
    "model_type": "llama",
    "vocab_size": FIRST_FACT + KEYS * KEYS,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": LONG_TOKENS + 8,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
FINE_TUNING: dict[str, dict[str, Any]] = {
    "every weight": {"learning_rate": 1e-4},
    "LoRA": {"learning_rate": 5e-4, "peft_config": onefit.LoraConfig(**LORA)},
}
QUIET: dict[str, Any] = {"logging_steps": 1, "save_strategy": "no", "log_level": "warning", "disable_tqdm": True}

Row = dict[str, list[int]]
Log = list[dict[str, float]]


def tokenize(*corpora: list[str]) -> list[list[int]]:
    """Each corpus as one stream, by a tokenizer that is trained on the first."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(corpora[0], TEXT_VOCAB, show_progress=False)
    return [[token for text in tokenizer.encode_batch(corpus) for token in text.ids] for corpus in corpora]


def text_rows(ids: list[int]) -> list[Row]:
    return [{"input_ids": ids[end - ROW_TOKENS : end]} for end in range(ROW_TOKENS, len(ids), ROW_TOKENS)]


class LookUps:
    """Text whose first half has facts. In the second half their keys stand before their values."""

    def __init__(self, text: list[int], seed: int) -> None:
        self._text, self._random = np.array(text), np.random.default_rng(seed)

    def _write(self, length: int, facts: int, places: Any) -> Any:
        """With a key and its value at each of the even `places`."""
        start = self._random.integers(len(self._text) - length)
        ids = self._text[start : start + length].copy()
        keys, values = self._random.permutation(KEYS)[:facts], self._random.integers(KEYS, size=facts)
        ids[self._random.permutation(length // 2)[:facts]] = FIRST_FACT + KEYS * keys + values
        ids[places], ids[places + 1] = FIRST_KEY + keys[: len(places)], FIRST_VALUE + values[: len(places)]
        return ids

    def row(self, length: int) -> Row:
        """It has as many facts as fit, and asks for each. Its labels are the values."""
        facts = min(KEYS, length // 4)
        places = length // 2 + 2 * self._random.permutation(length // 4)[:facts]
        ids, labels = self._write(length, facts, places), np.full(length, -100)
        labels[places + 1] = ids[places + 1]
        return {"input_ids": ids.tolist(), "labels": labels.tolist()}

    def question(self) -> list[int]:
        ids: list[int] = self._write(LONG_TOKENS, KEYS, np.array([LONG_TOKENS - 2])).tolist()
        return ids


def recall(llm: onefit.LLM, questions: list[list[int]]) -> float:
    """The first new token is forced to be the key, so that the answer comes from a decoding step."""
    params = [
        onefit.SamplingParams(max_tokens=2, temperature=0, logit_bias={ids[-2]: 100}, logprobs=2, ignore_eos=True)
        for ids in questions
    ]
    outputs = llm.generate([ids[:-2] for ids in questions], params, use_tqdm=False)
    unbiased = [(output.outputs[0].logprobs or [])[1] for output in outputs]
    return fmean(ids[-1] in top and top[ids[-1]].rank == 1 for ids, top in zip(questions, unbiased, strict=True))


def train_base(base: Path, rows: list[Row], questions: list[list[int]], **options: Any) -> tuple[Path, float]:
    """Trains every weight. Gives the new folder, and the share of `questions` that it answers."""
    started, folder = time.monotonic(), Path(tempfile.mkdtemp(dir=base.parent))
    options |= QUIET | {"learning_rate": 8e-4, "adam_beta2": 0.95, "warmup_steps": 20, "output_dir": folder}
    options |= {"per_device_train_batch_size": BATCH_ROWS, "max_length": LONG_TOKENS}
    with onefit.SFTTrainer(base, train_dataset=rows, **options) as trainer:
        trainer.train()
        trainer.save_model()
        found = recall(trainer.llm, questions)
        losses = [entry["loss"] for entry in trainer.state.log_history[: options["max_steps"]]]
    print(
        f"{len(losses)} steps in {time.monotonic() - started:.0f} s: {found:.1%} of long look-ups; loss",
        *(f"{loss:.2f}" for loss in losses[19::20]),
        flush=True,
    )
    return folder, found


def pretrain(folder: Path, code: list[int], device: str) -> Path:
    """First the curriculum of look-ups, then text mixed with them until they hold."""
    (base := folder / "untrained").mkdir()
    (base / "config.json").write_text(json.dumps(CONFIG))
    look_ups = LookUps(code, seed=0)
    questions = [look_ups.question() for _ in range(128)]
    rows = [look_ups.row(length) for length, steps in CURRICULUM.items() for _ in range(steps * BATCH_ROWS)]
    options = {
        "load_format": "dummy",
        "train_sampling_strategy": "sequential",
        "lr_scheduler_type": "constant_with_warmup",
    }
    base, _ = train_base(base, rows, questions, device=device, max_steps=sum(CURRICULUM.values()), **options)
    text = text_rows(code)
    rows = text + [look_ups.row(length) for length, share in MIXTURE.items() for _ in range(int(share * len(text)))]
    for seed in range(MOST_ROUNDS):
        base, found = train_base(base, rows, questions, device=device, max_steps=ROUND_STEPS, seed=seed)
        if found > (1 + LEAST_RECALL) / 2:
            break
    return base


def fine_tune(base: Path, rows: list[Row], name: str, **options: Any) -> Log:
    options |= QUIET | FINE_TUNING[name] | {"warmup_ratio": 0.05, "output_dir": tempfile.mkdtemp(dir=base.parent)}
    with onefit.SFTTrainer(base, train_dataset=rows, **options) as trainer:
        trainer.train()
        return trainer.state.log_history[: options["max_steps"]]


# A check prints what it measures, and yields what is wrong.


def check_fp16(base: Path, prose: list[Row], **options: Any) -> Iterator[str]:
    for name in FINE_TUNING:
        bf16, fp16 = (fine_tune(base, prose, name, dtype=dtype, **options) for dtype in ("bfloat16", "float16"))
        gap = max(abs(ours["loss"] / other["loss"] - 1) for ours, other in zip(fp16, bf16, strict=True))
        print(
            f"{name}: loss {bf16[0]['loss']:.3f} to {bf16[-1]['loss']:.3f} in bf16,",
            f"and to {fp16[-1]['loss']:.3f} in fp16, which skipped {fp16[-1]['skipped_steps']:.0f} steps;",
            f"at most {gap:.2%} apart",
        )
        if gap > TOLERANCE:
            yield f"With {name}, the losses of fp16 and bf16 are more than {TOLERANCE:.0%} apart."


def check_fp8_base(base: Path, prose: list[Row], **options: Any) -> Iterator[str]:
    logs = [fine_tune(base, prose, "LoRA", quantization=quantization, **options) for quantization in (None, "fp8")]
    bf16, fp8 = (fmean(entry["loss"] for entry in log[-20:]) for log in logs)
    print(
        f"LoRA: loss {logs[0][0]['loss']:.3f} to {bf16:.4f} on a bf16 base, and to {fp8:.4f} on an FP8 one", flush=True
    )
    if abs(fp8 / bf16 - 1) > TOLERANCE:
        yield f"The last losses on FP8 and bf16 are more than {TOLERANCE:.0%} apart."


def share_of_even_ids(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [fmean(token % 2 == 0 for token in ids) for ids in completion_ids]


def check_grpo(base: Path, prose: list[Row], device: str, steps: int, **precision: Any) -> Iterator[str]:
    options: dict[str, Any] = QUIET | FINE_TUNING["LoRA"] | precision
    options |= {"learning_rate": 3e-3, "max_steps": steps, "device": device}
    options |= {
        "per_device_train_batch_size": 64,
        "max_completion_length": 24,
        "output_dir": tempfile.mkdtemp(dir=base.parent),
    }
    prompts = [{"prompt": row["input_ids"][:64]} for row in prose]
    with onefit.GRPOTrainer(base, share_of_even_ids, train_dataset=prompts, **options) as trainer:
        trainer.train()
        log = trainer.state.log_history[:steps]
    first, last = (fmean(entry["reward"] for entry in part) for part in (log[:3], log[-3:]))
    gap = fmean(entry["sampling/sampling_logp_difference/mean"] for entry in log[:3])
    print(
        f"GRPO with {precision or 'bf16'}: reward {first:.2f} to {last:.2f}; sampler and trainer {gap:.4f} nats apart",
        flush=True,
    )
    if last < first + 0.1:
        yield f"GRPO with {precision or 'bf16'} hardly raised its reward."


def check_look_ups(base: Path, questions: list[list[int]], device: str, **precision: Any) -> Iterator[str]:
    with onefit.LLM(base, device=device, max_num_seqs=64, use_tqdm_on_load=False, **precision) as llm:
        found = recall(llm, questions)
    print(f"look-ups over {LONG_TOKENS:,} tokens with {precision or 'bf16'}: {found:.1%}", flush=True)
    if found < LEAST_RECALL:
        yield f"With {precision or 'bf16'} fewer than {LEAST_RECALL:.0%} of the look-ups are right."


def check_fp8(base: Path, code: list[int], prose: list[Row], device: str, max_steps: int) -> Iterator[str]:
    weights, cache = {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}
    look_ups = LookUps(code, seed=1)
    questions = [look_ups.question() for _ in range(min(512, 4 * max_steps))]
    precisions: tuple[dict[str, str], ...] = ({}, weights, cache, weights | cache)
    for precision in precisions:
        yield from check_look_ups(base, questions, device, **precision)
    yield from check_fp8_base(base, prose, device=device, max_steps=max_steps)
    for precision in precisions:
        yield from check_grpo(base, prose, device, max(1, max_steps // 8), **precision)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", help="fp16, fp8 or, by default, both")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    precisions = set(arguments.precisions) or {"fp16", "fp8"}
    if unknown := precisions - {"fp16", "fp8"}:
        parser.error(f"unknown precision: {min(unknown)}")
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code, prose = tokenize([path.read_text() for path in sources], list(topics.values()))

    with tempfile.TemporaryDirectory() as folder:
        base = pretrain(Path(folder), code, arguments.device)
        options = {"device": arguments.device, "max_steps": arguments.steps}
        faults = list(check_fp16(base, text_rows(prose), **options)) if "fp16" in precisions else []
        faults += check_fp8(base, code, text_rows(prose), **options) if "fp8" in precisions else []
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
