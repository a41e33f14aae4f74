"""What speculative decoding costs and gains.

`python bench/speculation.py cost [MODEL [1,2,4,8]]` checks drafts, and lets them fail, on a GPU with random weights.
`python bench/speculation.py gain [DEVICE]` gives acceptance and speed-up with SmolLM2-360M-Instruct.
"""

import itertools
import random
import sys
import time
from typing import Any

from workloads import LARGE, MEDIUM, MODELS

import onefit

TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 192
ALPHABET = range(100, 132)
CODE = """def mean_price(items):
    total = 0
    for item in items:
        total += item["price"] * item["count"]
    count = sum(item["count"] for item in items)
    if count == 0:
        raise ValueError("The basket is empty.")
    return total / count"""
EDIT = f"Rename the variable total to cost in this code. Reply with the code only.\n\n```python\n{CODE}\n```"
QUESTION = "A shop sells pencils for 3 dollars and notebooks for 7 dollars. What do 4 pencils and 2 notebooks cost?"


def timed(llm: onefit.LLM, prompts: list[Any], **params: Any) -> tuple[float, list[Any]]:
    began = time.perf_counter()
    outputs = llm.generate(prompts, onefit.SamplingParams(seed=0, **params), use_tqdm=False)
    return time.perf_counter() - began, [each for output in outputs for each in output.outputs]


def step_seconds(llm: onefit.LLM, sequences: int, params: dict[str, Any]) -> tuple[float, float]:
    """Of a step after a prompt of 256 tokens, and the drafts that it checks for each sequence."""
    prompts = [random.Random(index).choices(ALPHABET, k=256) for index in range(sequences)]
    timed(llm, prompts, max_tokens=1)  # The prompts are cached from here on.
    prefill, _ = timed(llm, prompts, max_tokens=1)
    seconds, made = timed(llm, prompts, max_tokens=1 + NEW_TOKENS, ignore_eos=True, **params)
    steps = max(NEW_TOKENS - each.num_accepted_tokens for each in made)
    return (seconds - prefill) / steps, sum(each.num_draft_tokens for each in made) / sequences / steps


def cost(model: str = LARGE, sizes: str = "1,2,4,8") -> None:
    """A random model's drafts are wrong. Noise in a small alphabet always has n-grams to draft, and they are too."""
    drafter = {"method": "mtp"} if "qwen3.5" in model else {"model": str(MODELS / MEDIUM)}
    texts: dict[str, dict[str, Any]] = {
        "greedy": {"temperature": 0},
        "noise": {"temperature": 2, "logit_bias": dict.fromkeys(ALPHABET, 100)},
    }
    cases: list[tuple[str, dict[str, Any] | None, list[str]]] = [
        ("plain", None, list(texts)),
        ("four drafts checked", {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}, ["noise"]),
        ("n-grams that fail", {"method": "ngram", "prompt_lookup_min": 1}, ["noise"]),
        ("a drafter that fails", drafter, ["greedy"]),
    ]
    options = {"load_format": "dummy", "max_model_len": 1024, "max_num_seqs": 8, "use_tqdm_on_load": False}
    plain: dict[tuple[str, int], float] = {}
    for name, config, its_texts in cases:
        with onefit.LLM(MODELS / model, speculative_config=config, **options) as llm:
            for text, sequences in itertools.product(its_texts, map(int, sizes.split(","))):
                seconds, drafts = step_seconds(llm, sequences, texts[text])
                print(
                    f"{name}, {sequences} x {text}: {drafts:.2f} drafts and {1e3 * seconds:.2f} ms a step, "
                    f"{seconds / plain.setdefault((text, sequences), seconds):.3f} x plain",
                    flush=True,
                )


def gain(device: str = "cpu") -> None:
    tasks: dict[str, tuple[str, dict[str, Any]]] = {
        "editing": (EDIT, {"temperature": 0, "max_tokens": 64}),
        "a group of rollouts": (QUESTION, {"temperature": 1, "max_tokens": 64, "n": 4}),
    }
    plain: dict[str, float] = {}
    for method, config in {"plain": None, "ngram": {"method": "ngram"}, "draft_model": {"model": DRAFT}}.items():
        with onefit.LLM(TARGET, device=device, max_model_len=256, max_num_seqs=4, speculative_config=config) as llm:
            for task, (text, params) in tasks.items():
                chat = [{"role": "user", "content": text}]
                prompt = llm.get_tokenizer().apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
                timed(llm, [prompt], max_tokens=1)  # So that the time is that of decoding.
                seconds, made = timed(llm, [prompt], **params)
                tokens = sum(len(each.token_ids) for each in made)
                drafts = sum(each.num_draft_tokens for each in made)
                accepted = sum(each.num_accepted_tokens for each in made)
                speed_up = tokens / seconds / plain.setdefault(task, tokens / seconds)
                print(
                    f"{method}, {task}: {tokens} tokens, {accepted} of {drafts} drafts accepted, "
                    f"{tokens / seconds:.1f} tokens/s, {speed_up:.2f} x plain",
                    flush=True,
                )


if __name__ == "__main__":
    if sys.argv[1:2] not in (["cost"], ["gain"]):
        sys.exit(__doc__)
    {"cost": cost, "gain": gain}[sys.argv[1]](*sys.argv[2:])
