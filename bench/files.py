"""Writes the weight files of the loading benchmarks with PyTorch's and safetensors' own writers."""

import shutil

import torch
import transformers
from safetensors.torch import save_file
from workloads import Loading


def write(work: Loading) -> None:
    """The whole model passes through host memory."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(work.folder))
    shapes = dict(model.named_parameters())
    noise = torch.randn(2**20, dtype=torch.float32 if work.torch_file else torch.bfloat16) / 50
    tensors = {name: noise[: each.shape[-1]].repeat(*each.shape[:-1], 1) for name, each in shapes.items()}
    shutil.copytree(work.folder, work.weights.parent, dirs_exist_ok=True)
    unfinished = work.weights.with_name("unfinished")
    if work.torch_file:
        torch.save(tensors, unfinished)
    else:
        save_file(tensors, unfinished, {"format": "pt"})
    unfinished.rename(work.weights)
