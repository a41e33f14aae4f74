"""The benchmarks on onefit, through its public interface."""

import dataclasses
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from timing import Figures, StepClock, new_tokens_per_second
from workloads import LORA, NF4, Generate, Grpo, ImageSft, Loading, LongTail, Planning, Serve, Sft, Start, Workload

import onefit

FIRST_TOKEN = """
import os, sys, onefit
onefit.LLM(sys.argv[1]).generate([list(range(256))], onefit.SamplingParams(max_tokens=1))
os._exit(0)
"""
FIRST_STEP = """
import os, sys, onefit
rows = [{"input_ids": list(range(2048))}] * 8
args = onefit.SFTConfig(sys.argv[1] + "/out", max_length=2048, max_steps=1, save_strategy="no")
lora = onefit.LoraConfig(r=16, target_modules="all-linear")
onefit.SFTTrainer(sys.argv[1], args, train_dataset=rows, peft_config=lora).train()
os._exit(0)
"""


class Clock(StepClock, onefit.TrainerCallback):
    pass


def base_model(work: Workload) -> Any:
    quantization = NF4 if work.nf4 else {"quant_method": "fp8"} if work.fp8 else None
    return onefit.AutoModelForCausalLM.from_pretrained(work.folder, quantization_config=quantization)


def placement(work: Workload) -> dict[str, Any]:
    return {"device": work.device, "memory_budget": work.budget, "load_format": "dummy", "log_level": "warning"}


def memory(holder: Any) -> Figures:
    """All that the process holds on the device, with the driver's share."""
    (usage,) = holder.memory().values()
    return {"GiB": (usage["arena"] + usage["overhead"]) / 2**30}


def adapter(work: Workload) -> onefit.LoraConfig | None:
    return onefit.LoraConfig(**work.lora, lora_dropout=work.lora_dropout) if work.adapter else None


def adapted_model(work: Workload) -> Any:
    return onefit.get_peft_model(base_model(work), lora) if (lora := adapter(work)) else base_model(work)


def train(make: Any, config: Any, work: Sft | Grpo | LongTail, **arguments: Any) -> tuple[Clock, Figures]:
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        args = config(folder, max_steps=work.steps, save_strategy="no", logging_steps=1, **placement(work))
        with make(base_model(work), args=args, peft_config=adapter(work), callbacks=[clock], **arguments) as trainer:
            trainer.train()
            first = trainer.state.log_history[0]
            shown = ("loss", "grad_norm", "experts/max_load", "experts/idle")
            figures = {name: first[name] for name in shown if name in first} | memory(trainer)
            return clock, figures | {"estimate_s": trainer.plan.estimates["step_seconds"]}


def with_image(work: ImageSft, ids: list[int]) -> dict[str, Any]:
    import PIL.Image

    config = base_model(work).config
    tokens = (work.side // config.vision_config["patch_size"] // config.vision_config["spatial_merge_size"]) ** 2
    ids[8 : 8 + tokens] = [config.image_token_id] * tokens
    image = PIL.Image.frombytes("RGB", (32, 32), os.urandom(3 * 32 * 32))
    return {"input_ids": ids, "image": image.resize((work.side, work.side))}


def sft_options(work: Sft) -> dict[str, Any]:
    each_ids = work.token_rows(work.lengths())
    rows = [with_image(work, ids) if isinstance(work, ImageSft) else {"input_ids": ids} for ids in each_ids]
    return {
        "train_dataset": rows,
        "per_device_train_batch_size": work.rows,
        "max_length": work.length,
        "train_sampling_strategy": "sequential",
    }


def sft(work: Sft) -> Figures:
    clock, figures = train(onefit.SFTTrainer, onefit.SFTConfig, work, **sft_options(work))
    return {"result": clock.median_tokens_per_second(work), "step_s": clock.median_seconds(), **figures}


def portable_grad_norm(work: Sft) -> float:
    """Of the first step, with none of Hopper's kernels. The process must not have opened the card yet."""
    os.environ["ONEFIT_CUDA_SM"] = "80"
    return sft(dataclasses.replace(work, steps=1))["grad_norm"]


def online_options(work: Grpo | LongTail) -> dict[str, Any]:
    return {
        "train_dataset": [{"prompt": row} for row in work.token_rows([work.prompt] * work.prompts * work.steps)],
        "per_device_train_batch_size": work.prompts * work.group,
        "num_generations": work.group,
        "max_completion_length": work.length,
    }


def train_online(work: Grpo | LongTail, reward: Any, sampling: dict[str, Any], **options: Any) -> tuple[Clock, Figures]:
    options |= online_options(work) | {"reward_funcs": reward, "generation_kwargs": {"ignore_eos": True, **sampling}}
    return train(onefit.GRPOTrainer, onefit.GRPOConfig, work, **options)


def grpo(work: Grpo) -> Figures:
    rewarded: list[float] = []

    def even_tokens(completion_ids: list[list[int]], **columns: object) -> list[float]:
        rewarded.append(time.perf_counter())
        return [sum(token % 2 == 0 for token in ids) for ids in completion_ids]

    clock, figures = train_online(work, even_tokens, {}, share_prompts=work.share_prompts)
    return {"result": clock.median_seconds(), "update_s": clock.ends[-1] - rewarded[-1], **figures}


def long_tail(work: LongTail) -> Figures:
    lengths: list[int] = []

    def even_share(completion_ids: list[list[int]], **columns: object) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

    stops = list(range(1, base_model(work).config.vocab_size, work.mean_length))
    clock, figures = train_online(work, even_share, {"stop_token_ids": stops}, max_staleness=work.max_staleness)
    seconds = clock.ends[-1] - clock.began
    return {"result": sum(lengths) / seconds, "mean_length": sum(lengths) / len(lengths), **figures}


def spread(llm: Any, work: Generate) -> Figures:
    """The experts that one decoding step reaches, and one sequence in 16 steps, over what even routing would."""
    shape, steps = work.shape, 16
    params = onefit.SamplingParams(max_tokens=steps, ignore_eos=True, routed_experts=True)
    outputs = llm.generate(work.token_rows([work.prompt] * work.prompts), params, use_tqdm=False)
    rows = [each.outputs[0].routed_experts for each in outputs]

    def reached(positions: Any) -> float:
        pairs = {(place // shape.top_k, expert) for each in positions for place, expert in enumerate(each)}
        return len(pairs) / (len(positions[0]) // shape.top_k * shape.experts * shape.chosen_share(len(positions)))

    return {"step_spread": reached([row[-1] for row in rows]), "sequence_spread": reached(rows[0])}


def generate(work: Generate) -> Figures:
    sampling = {"temperature": work.temperature, "presence_penalty": work.presence_penalty}
    params = [onefit.SamplingParams(**sampling, max_tokens=new, ignore_eos=True) for _, new in work.lengths()]
    with onefit.LLM(adapted_model(work), device=work.device, memory_budget=work.budget, load_format="dummy") as llm:

        def call(prompts: list[list[int]]) -> int:
            return sum(len(each.outputs[0].token_ids) for each in llm.generate(prompts, params, use_tqdm=False))

        figures = {"result": new_tokens_per_second(work, call, warm_up=0), **memory(llm)}
        if not work.ragged:
            figures["estimate"] = (
                work.prompts * work.length / llm.estimate_seconds(work.prompts, work.prompt, work.length)
            )
        return figures | (spread(llm, work) if work.shape.experts else {})


def serve(work: Serve) -> Figures:
    """The median of three rounds, and its share of `LLM.generate`'s speed with no adapter."""
    from clients import stream_all
    from numerals import numerals

    offline = generate(work)["result"]
    options = {"device": work.device, "load_format": "dummy", "tokenizer": numerals(base_model(work).config.vocab_size)}
    with tempfile.TemporaryDirectory() as folder:
        adapters = {str(index): f"{folder}/{index}" for index in range(work.adapters)}
        if adapters:
            model = onefit.AutoModelForCausalLM.from_pretrained(
                work.folder, load_format="dummy", device_map=work.device
            )
            onefit.get_peft_model(model, onefit.LoraConfig(**LORA)).save_pretrained(f"{folder}/new")
            for path in adapters.values():
                shutil.copytree(f"{folder}/new", path)
            options |= {"enable_lora": True, "max_loras": work.adapters}
        names = list(adapters) or [None]
        greedy = {"temperature": 0, "max_tokens": work.length, "ignore_eos": True}
        with (
            onefit.LLM(work.folder, **options) as llm,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            url, rounds = llm.serve(port=0, lora_modules=adapters).url, []
            for seed in range(3):
                prompts = work.token_rows([work.prompt] * work.prompts, seed)
                bodies = [{"model": names[i % len(names)], "prompt": ids, **greedy} for i, ids in enumerate(prompts)]
                rounds.append(process.submit(stream_all, url, bodies).result())
    median = sorted(rounds, key=lambda each: each["result"])[1]
    return median | {"of_generate": median["result"] / offline}


def start(work: Start) -> Figures:
    """From safetensors in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        args = onefit.SFTConfig(folder, **placement(work))
        with onefit.SFTTrainer(work.folder, args, train_dataset=[{"input_ids": [1, 2]}]) as trainer:
            trainer.save_model()
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", FIRST_STEP if work.trains else FIRST_TOKEN, folder], check=True)
        return {"result": time.perf_counter() - began}


def load(work: Loading) -> Figures:
    """Planning and warm-up are in the time. Host memory is the peak above that of an idle engine."""
    options = {"device": work.device, "max_model_len": 256, "max_num_seqs": 1}
    with onefit.LLM(work.folder, load_format="dummy", **options):
        idle = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    began = time.perf_counter()
    with onefit.LLM(work.weights.parent, **options):
        seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"result": seconds, "GB/s": work.weights.stat().st_size / seconds / 1e9, "host_GiB": (peak - idle) / 2**30}


def plan(work: Planning) -> Figures:
    args = onefit.GRPOConfig(
        target="a100-80gb", per_device_train_batch_size=64, max_completion_length=768, **placement(work)
    )
    rows = [{"prompt": row} for row in work.token_rows([256] * 8)]
    began = time.perf_counter()
    onefit.GRPOTrainer(work.folder, lambda **columns: [], args, rows, peft_config=onefit.LoraConfig(**LORA))
    return {"result": time.perf_counter() - began}


def measure(work: Workload) -> Figures:
    if work.as_t4:
        os.environ["ONEFIT_CUDA_SM"] = "75"
    programs: dict[type, Any] = {
        Sft: sft,
        ImageSft: sft,
        Grpo: grpo,
        LongTail: long_tail,
        Generate: generate,
        Serve: serve,
        Start: start,
        Loading: load,
        Planning: plan,
    }
    return dict(programs[type(work)](work))
