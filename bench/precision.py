"""Do fp16 and FP8 work as well as bf16? `python bench/precision.py [fp16] [fp8]` trains a small Llama from scratch on
Python's standard library and on look-ups. It then fine-tunes it on Python's language reference in each precision and
compares the losses. For FP8 it also runs GRPO, and asks for look-ups over long contexts."""

import argparse
import json
import sys
import sysconfig
import tempfile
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
CONFIG = {
    "model_type": "llama",
    "vocab_size": FIRST_FACT + KEYS * KEYS,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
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
    """Text whose first half has a fact for each key. In the second half keys stand before their values."""

    def __init__(self, text: list[int], seed: int) -> None:
        self._text, self._random = np.array(text), np.random.default_rng(seed)

    def _write(self, length: int, places: Any) -> Any:
        """With a key and its value at each of the even `places`."""
        start = self._random.integers(len(self._text) - length)
        ids, values = self._text[start : start + length].copy(), self._random.integers(KEYS, size=KEYS)
        ids[self._random.choice(length // 2, KEYS, replace=False)] = FIRST_FACT + KEYS * np.arange(KEYS) + values
        keys = np.resize(self._random.permutation(KEYS), len(places))
        ids[places], ids[places + 1] = FIRST_KEY + keys, FIRST_VALUE + values[keys]
        return ids

    def row(self, length: int, asked: int) -> Row:
        """Its labels are the values."""
        places = length // 2 + 2 * self._random.choice(length // 4, asked, replace=False)
        ids, labels = self._write(length, places), np.full(length, -100)
        labels[places + 1] = ids[places + 1]
        return {"input_ids": ids.tolist(), "labels": labels.tolist()}

    def question(self) -> list[int]:
        ids: list[int] = self._write(LONG_TOKENS, np.array([LONG_TOKENS - 2])).tolist()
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


class StopOnceItRecalls(onefit.TrainerCallback):
    def __init__(self, questions: list[list[int]], least_steps: int) -> None:
        self.llm: onefit.LLM | None = None
        self._questions, self._least_steps = questions, least_steps

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.llm is not None and state.global_step % 100 == 0:
            found = recall(self.llm, self._questions)
            print(f"step {state.global_step}: {found:.0%} of long look-ups", flush=True)
            control.should_training_stop = found > 0.98 and state.global_step >= self._least_steps


def pretrain(folder: Path, code: list[int], device: str, most_steps: int) -> Path:
    (untrained := folder / "untrained").mkdir()
    (untrained / "config.json").write_text(json.dumps(CONFIG))
    look_ups = LookUps(code, seed=0)
    rows = text_rows(code)
    for length, asked, share in ((64, KEYS, 3), (ROW_TOKENS, KEYS, 1), (LONG_TOKENS, 2 * KEYS, 0.25)):
        rows += [look_ups.row(length, asked) for _ in range(int(share * len(code) / ROW_TOKENS))]
    stop = StopOnceItRecalls([look_ups.question() for _ in range(64)], least_steps=400)
    options: dict[str, Any] = QUIET | {"load_format": "dummy", "learning_rate": 6e-4, "per_device_train_batch_size": 64}
    options |= {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 50, "max_steps": most_steps}
    options |= {"adam_beta2": 0.95, "max_length": LONG_TOKENS, "output_dir": folder / "base", "device": device}
    with onefit.SFTTrainer(untrained, train_dataset=rows, callbacks=[stop], **options) as trainer:
        stop.llm = trainer.llm
        trainer.train()
        trainer.save_model()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(
        f"from scratch in {len(losses)} steps: loss", *(f"{loss:.2f}" for loss in losses[:: -len(losses) // 12][::-1])
    )
    return folder / "base"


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
        f"GRPO with {precision or 'bf16'}: reward {first:.2f} to {last:.2f}; sampler and trainer {gap:.4f} nats apart"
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
    parser.add_argument("--pretraining-steps", type=int, default=2400, help="at most")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    precisions = set(arguments.precisions) or {"fp16", "fp8"}
    if unknown := precisions - {"fp16", "fp8"}:
        parser.error(f"unknown precision: {min(unknown)}")
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    code, prose = tokenize([path.read_text() for path in sources], list(topics.values()))

    with tempfile.TemporaryDirectory() as folder:
        base = pretrain(Path(folder), code, arguments.device, arguments.pretraining_steps)
        options = {"device": arguments.device, "max_steps": arguments.steps}
        faults = list(check_fp16(base, text_rows(prose), **options)) if "fp16" in precisions else []
        faults += check_fp8(base, code, text_rows(prose), **options) if "fp8" in precisions else []
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
