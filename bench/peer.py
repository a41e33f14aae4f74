"""The benchmarks on TRL and transformers, each at the fastest setting that is known for it."""

import tempfile
import time
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset
from numerals import numerals
from peft import LoraConfig
from timing import Figures, StepClock, new_tokens_per_second
from workloads import Generate, Grpo, ImageSft, Loading, Serve, Sft, Workload


class Clock(StepClock, transformers.TrainerCallback):
    pass


def on_gpu(work: Workload) -> bool:
    return work.device != "cpu"


def make_model(work: Workload) -> Any:
    """In fp32 on the CPU, where bf16 is slower."""
    config = transformers.AutoConfig.from_pretrained(work.folder)
    with torch.device(work.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16" if on_gpu(work) else "float32")


def memory(work: Workload) -> Figures:
    """The allocator's peak, without the driver's share."""
    return {"GiB": torch.cuda.max_memory_allocated() / 2**30} if on_gpu(work) else {}


def train(
    make: Any, config: Any, work: Sft | Grpo, data: dict[str, Any], options: dict[str, Any], **more: Any
) -> Clock:
    model = make_model(work)
    clock = Clock(torch.cuda.synchronize) if on_gpu(work) else Clock()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        placed = {"bf16": on_gpu(work), "use_cpu": not on_gpu(work), "gradient_checkpointing": False}
        trainer = make(
            model,
            args=config(folder, max_steps=work.steps, **quiet, **placed, **options),
            train_dataset=Dataset.from_dict(data),
            processing_class=numerals(model.config.vocab_size),
            peft_config=LoraConfig(**work.lora, lora_dropout=work.lora_dropout) if work.adapter else None,
            callbacks=[clock],
            **more,
        )
        if isinstance(work, Sft) and work.adapter and on_gpu(work):
            for layer in model.model.layers:
                layer.compile()
        trainer.train()
    return clock


def sft(work: Sft) -> float:
    options = {
        "per_device_train_batch_size": work.rows // work.peer_accumulation,
        "gradient_accumulation_steps": work.peer_accumulation,
        "max_length": work.length,
        "use_liger_kernel": on_gpu(work),
    }
    clock = train(trl.SFTTrainer, trl.SFTConfig, work, {"input_ids": work.token_rows(work.lengths())}, options)
    return clock.median_tokens_per_second(work)


def grpo(work: Grpo) -> float:
    def even_tokens(completion_ids: list[list[int]], **columns: object) -> list[float]:
        return [sum(token % 2 == 0 for token in ids) for ids in completion_ids]

    torch.backends.cuda.enable_cudnn_sdp(False)  # It would make a plan for every length of the cache.
    prompts = [" ".join(map(str, row)) for row in work.token_rows([work.prompt] * work.prompts * work.steps)]
    options = {
        "per_device_train_batch_size": 16,
        "gradient_accumulation_steps": work.prompts * work.group // 16,
        "num_generations": work.group,
        "max_completion_length": work.length,
    }
    return train(
        trl.GRPOTrainer, trl.GRPOConfig, work, {"prompt": prompts}, options, reward_funcs=even_tokens
    ).median_seconds()


def generate(work: Generate) -> float:
    model = make_model(work).eval()
    options = {"max_new_tokens": work.length, "min_new_tokens": work.length, "do_sample": False, "pad_token_id": 0}
    compiled = {"cache_implementation": "static"} if on_gpu(work) else {}

    def call(prompts: list[list[int]]) -> int:
        ids = torch.tensor(prompts, device=work.device)
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), **options, **compiled).cpu()
        return int(whole.numel() - ids.numel())

    return new_tokens_per_second(work, call, warm_up=1)


def load(work: Loading) -> float:
    load_model = transformers.AutoModelForCausalLM.from_pretrained
    make_model(work)  # For the imports and the context.
    began = time.perf_counter()
    load_model(work.weights.parent, dtype="bfloat16", device_map=work.device)
    torch.cuda.synchronize()
    return time.perf_counter() - began


def measure(work: Workload) -> Figures:
    """Empty where the peer has no like benchmark."""
    if work.nf4 or work.fp8 or work.shape.is_grouped or isinstance(work, Serve | ImageSft):
        return {}
    if isinstance(work, Loading):
        return {"result": load(work)}
    if isinstance(work, Sft) and not work.ragged and work.budget is None:
        return {"result": sft(work), **memory(work)}
    if isinstance(work, Generate) and not work.ragged and not work.adapter and work.temperature == 0:
        return {"result": generate(work), **memory(work)}
    return {"result": grpo(work), **memory(work)} if isinstance(work, Grpo) else {}
