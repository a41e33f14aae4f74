"""The benchmarks: what each one does, and the best that an H100 could do on it."""

import os
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from shape import FLOPS, Shape, tower_flops

MODELS = Path(__file__).parent.parent / "models"
FILES = "ONEFIT_BENCH_FILES"  # The variable that names the folder of weight files.

LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@dataclass(frozen=True)
class Workload:
    """Random weights of a real model's shape, and random tokens."""

    model: str
    adapter: bool = True
    device: str = "cuda:0"
    budget: str | None = None
    nf4: bool = False
    fp8: bool = False
    lora_dropout: float = 0.0
    as_t4: bool = False  # With the kernels that a T4 is given, so in fp16. It has no peer.
    adapts_experts: bool = False

    @property
    def folder(self) -> Path:
        return MODELS / self.model

    @cached_property
    def shape(self) -> Shape:
        return Shape(self.folder, self.nf4, self.adapts_experts, self.fp8)

    @property
    def lora(self) -> dict[str, Any]:
        """In a mixture of experts it is on attention, and maybe on the experts."""
        if not self.shape.experts:
            return LORA
        return LORA | {"target_modules": ATTENTION, "target_parameters": EXPERTS if self.adapts_experts else None}

    @staticmethod
    def token_rows(lengths: list[int], seed: int = 0) -> list[list[int]]:
        generator = random.Random(seed)
        return [generator.choices(range(10, 30000), k=length) for length in lengths]


@dataclass(frozen=True)
class Sft(Workload):
    """Optimiser steps with every token labelled. Ragged rows have log-normal lengths with a median of 300."""

    rows: int = 8
    length: int = 2048
    ragged: bool = False
    steps: int = 10
    peer_accumulation: int = 1

    def lengths(self) -> list[int]:
        generator = random.Random(0)
        drawn = (max(2, round(300 * generator.lognormvariate(0, 1))) for _ in range(self.rows * self.steps))
        return [min(length, self.length) if self.ragged else self.length for length in drawn]

    def limit(self) -> float:
        """Tokens a second."""
        lengths = self.lengths()
        context = sum(length * length / 2 for length in lengths) / sum(lengths)
        return FLOPS / self.shape.training_flops(context, self.adapter)


@dataclass(frozen=True)
class ImageSft(Sft):
    """Each row has a different square image, whose tokens count towards its length. LoRA reaches the tower."""

    side: int = 1024

    def limit(self) -> float:
        return 1 / (1 / super().limit() + tower_flops(self.folder, self.side) / self.length / FLOPS)


@dataclass(frozen=True)
class Generate(Workload):
    """One call, greedy by default, for different prompts. Ragged requests have 100 to 1,024 tokens in and out."""

    adapter: bool = False
    prompts: int = 1
    prompt: int = 256
    length: int = 256
    ragged: bool = False
    temperature: float = 0.0
    presence_penalty: float = 0.0

    def lengths(self) -> list[tuple[int, int]]:
        """Of each prompt and its answer."""
        if not self.ragged:
            return [(self.prompt, self.length)] * self.prompts
        generator = random.Random(0)
        return [(generator.randint(100, 1024), generator.randint(100, 1024)) for _ in range(self.prompts)]

    def limit(self) -> float:
        """New tokens a second."""
        return sum(new for _, new in self.lengths()) / self.shape.generation_seconds(self.lengths(), 1)


@dataclass(frozen=True)
class Serve(Generate):
    """The same requests from as many streaming clients over HTTP, spread evenly over some adapters if there are any."""

    adapters: int = 0


@dataclass(frozen=True)
class Grpo(Workload):
    """Whole steps: rollout at temperature 1, rewards and update. End tokens are ignored."""

    prompts: int = 8
    group: int = 8
    prompt: int = 256
    length: int = 256
    steps: int = 5
    share_prompts: bool = True

    def limit(self) -> float:
        """Seconds a step, if each group's prompt is computed once."""
        tokens = self.prompt + self.group * self.length
        context = (self.prompt**2 / 2 + self.group * self.length * (self.prompt + self.length / 2)) / tokens
        rollout = self.shape.generation_seconds([(self.prompt, self.length)] * self.prompts, self.group)
        return rollout + self.prompts * tokens * self.shape.training_flops(context, self.adapter) / FLOPS


@dataclass(frozen=True)
class LongTail(Workload):
    """GRPO with completions that end at random, since one in `mean_length` of the tokens is a stop token. Completion
    tokens trained a second, over all the steps."""

    prompts: int = 8
    group: int = 8
    prompt: int = 256
    mean_length: int = 512
    length: int = 4096
    steps: int = 15
    max_staleness: int = 0


@dataclass(frozen=True)
class Start(Workload):
    """From the start of a process to its first token, or to the end of its first training step."""

    trains: bool = False


@dataclass(frozen=True)
class Loading(Workload):
    """Making a model that is ready to generate, from one file in the page cache, in a process that has used the GPU."""

    torch_file: bool = False  # In fp32. Otherwise it is safetensors in bf16.

    @property
    def weights(self) -> Path:
        root = Path(os.environ[FILES])
        if self.torch_file:
            return root / f"{self.model}-fp32" / "pytorch_model.bin"
        return root / f"{self.model}-bf16" / "model.safetensors"


@dataclass(frozen=True)
class Planning(Workload):
    """Planning GRPO for 64 sequences of 1,024 tokens on an A100 that need not be there."""


SMALL, MEDIUM, LARGE = "qwen2-0.5b", "llama-3.2-1b", "llama-3.1-8b"
DEMO, LARGE_AWQ = "smollm2-135m", "llama-3.1-8b-awq"
MIXTURE = "qwen3-30b-a3b"
T4_MEMORY = "15095MiB"

WORKLOADS: dict[str, Workload] = {
    "sft-0.5b": Sft(SMALL),
    "sft-1b": Sft(MEDIUM),
    "sft-8b": Sft(LARGE, steps=7, peer_accumulation=2),
    "sft-1b-dropout": Sft(MEDIUM, lora_dropout=0.05),
    "sft-1b-full": Sft(MEDIUM, adapter=False),
    "sft-1b-tight": Sft(MEDIUM, budget="6.3GiB"),
    "sft-1b-ragged": Sft(MEDIUM, rows=32, ragged=True),
    "sft-8b-fp8": Sft(LARGE, steps=7, fp8=True),
    "sft-8b-nf4": Sft(LARGE, steps=5, nf4=True),
    "sft-8b-nf4-long": Sft(LARGE, rows=1, length=81920, steps=1, nf4=True, budget="24GiB"),
    "sft-8b-awq": Sft(LARGE_AWQ, steps=5),
    "sft-qwen3-0.6b": Sft("qwen3-0.6b"),
    "sft-qwen3-4b": Sft("qwen3-4b", steps=7, peer_accumulation=2),
    "sft-gemma-2-2b": Sft("gemma-2-2b", steps=7, peer_accumulation=4),
    "sft-phi-3-mini": Sft("phi-3-mini", rows=16, length=1024, steps=5),
    "sft-gemma-4-e4b": Sft("gemma-4-e4b", steps=6, peer_accumulation=4),
    "sft-qwen3.5-0.8b": Sft("qwen3.5-0.8b", peer_accumulation=2),
    "sft-qwen3.5-9b": Sft("qwen3.5-9b", steps=5, peer_accumulation=8),
    "sft-30b-a3b": Sft(MIXTURE, steps=4, adapts_experts=True),
    "sft-gpt-oss-20b": Sft("gpt-oss-20b", steps=4),
    "sft-gpt-oss-120b": Sft("gpt-oss-120b", steps=3),
    "sft-gpt-oss-120b-24g": Sft("gpt-oss-120b", steps=2, budget="24GiB"),
    "sft-qwen3-vl-8b": ImageSft("qwen3-vl-8b", steps=5),
    "sft-qwen3-vl-8b-nf4": ImageSft("qwen3-vl-8b", steps=4, nf4=True, budget="16GiB"),
    "generate-1b-1": Generate(MEDIUM),
    "generate-1b-64": Generate(MEDIUM, prompts=64),
    "generate-8b-1": Generate(LARGE),
    "generate-8b-16": Generate(LARGE, prompts=16),
    "generate-8b-64": Generate(LARGE, prompts=64),
    "generate-8b-1-lora": Generate(LARGE, adapter=True),
    "generate-8b-64-lora": Generate(LARGE, adapter=True, prompts=64),
    "generate-8b-1-fp8": Generate(LARGE, fp8=True),
    "generate-8b-64-fp8": Generate(LARGE, prompts=64, fp8=True),
    "generate-8b-1-nf4": Generate(LARGE, nf4=True),
    "generate-8b-8-nf4": Generate(LARGE, prompts=8, nf4=True),
    "generate-8b-64-nf4": Generate(LARGE, prompts=64, nf4=True),
    "generate-8b-1-awq": Generate(LARGE_AWQ),
    "generate-8b-8-awq": Generate(LARGE_AWQ, prompts=8),
    "generate-8b-64-awq": Generate(LARGE_AWQ, prompts=64),
    "generate-8b-ragged": Generate(LARGE, prompts=256, ragged=True),
    "generate-qwen3-0.6b-1": Generate("qwen3-0.6b"),
    "generate-qwen3-0.6b-64": Generate("qwen3-0.6b", prompts=64),
    "generate-qwen3-0.6b-64-sampled": Generate("qwen3-0.6b", prompts=64, temperature=1),
    "generate-qwen3-0.6b-64-penalty": Generate("qwen3-0.6b", prompts=64, temperature=1, presence_penalty=1.5),
    "generate-qwen3-4b-24": Generate("qwen3-4b", prompts=24, prompt=700, length=100),
    "generate-phi-3-mini-1": Generate("phi-3-mini", prompt=1024, length=64),
    "generate-phi-3-mini-64": Generate("phi-3-mini", prompts=64, prompt=1024, length=64),
    "generate-gemma-4-e4b-1": Generate("gemma-4-e4b"),
    "generate-gemma-4-e4b-64": Generate("gemma-4-e4b", prompts=64),
    "generate-qwen3.5-9b-1": Generate("qwen3.5-9b"),
    "generate-qwen3.5-9b-64": Generate("qwen3.5-9b", prompts=64),
    # Greedy rows would all go to the same experts.
    **{f"generate-30b-a3b-{count}": Generate(MIXTURE, prompts=count, temperature=1) for count in (1, 8, 64)},
    **{f"generate-gpt-oss-20b-{count}": Generate("gpt-oss-20b", prompts=count, temperature=1) for count in (1, 64)},
    **{f"generate-gpt-oss-120b-{count}": Generate("gpt-oss-120b", prompts=count, temperature=1) for count in (1, 64)},
    "generate-gpt-oss-120b-24g": Generate("gpt-oss-120b", budget="24GiB", temperature=1),
    "serve-8b": Serve(LARGE, prompts=64),
    "serve-8b-adapters": Serve(LARGE, prompts=64, adapters=8),
    "grpo-0.5b": Grpo(SMALL),
    "grpo-8b": Grpo(LARGE, steps=3),
    "grpo-8b-fp8": Grpo(LARGE, steps=3, fp8=True),
    "grpo-32b-nf4": Grpo("qwen2.5-32b", steps=1, nf4=True, budget="24GiB"),
    "grpo-gemma-2-2b": Grpo("gemma-2-2b", prompts=4, prompt=500, length=128, steps=3),
    "grpo-qwen3-4b-long": Grpo("qwen3-4b", prompt=2048, steps=3),
    "grpo-qwen3.5-9b": Grpo("qwen3.5-9b", steps=3),
    "grpo-qwen3.5-27b-nf4": Grpo("qwen3.5-27b", steps=1, nf4=True, budget="24GiB"),
    "long-tail": LongTail("qwen3-4b"),
    "long-tail-stale": LongTail("qwen3-4b", max_staleness=4),
    "grpo-30b-a3b-nf4": Grpo(MIXTURE, steps=2, nf4=True, budget="24GiB"),
    "long-prompts-shared": Grpo(MEDIUM, prompt=2048, steps=2),
    "long-prompts-apart": Grpo(MEDIUM, prompt=2048, steps=2, share_prompts=False),
    "t4-sft-1b": Sft(MEDIUM, steps=6, as_t4=True, budget=T4_MEMORY),
    "t4-sft-8b-nf4": Sft(LARGE, steps=2, nf4=True, as_t4=True, budget=T4_MEMORY),
    "t4-grpo-4b-nf4": Grpo("qwen3-4b", steps=2, nf4=True, as_t4=True, budget=T4_MEMORY),
    "start-generate": Start(MEDIUM, adapter=False),
    "start-sft": Start(MEDIUM, trains=True),
    "load-8b": Loading(LARGE),
    "load-8b-bin": Loading(LARGE, torch_file=True),
    "plan-32b": Planning("qwen2.5-32b", budget="68GiB"),
    "cpu-sft": Sft(DEMO, device="cpu", rows=4, length=256, steps=6),
    "cpu-generate": Generate(DEMO, device="cpu", prompt=64, length=64),
    "cpu-serve": Serve(DEMO, device="cpu", prompts=16, prompt=64, length=64),
}
