"""Four-bit files, made by bitsandbytes' CPU build."""

import json
import shutil

import bitsandbytes.functional as bnb
import oracle
import torch
from oracle import saved_weights
from safetensors.torch import save_file


def is_projection(name, weight):
    return weight.ndim == 2 and not any(part in name for part in ("embed", "lm_head", "wte", "wpe"))


def quantised(folder, kind="nf4", double=True, wanted=is_projection, block=64):
    """The folder's tensors as bitsandbytes stores them, and as it unpacks them."""
    stored, unpacked = saved_weights(folder), saved_weights(folder)
    for name, weight in saved_weights(folder).items():
        if wanted(name, weight):
            turn = torch.t if name.startswith("transformer.") else torch.clone
            options = {"quant_type": kind, "compress_statistics": double, "blocksize": block}
            stored[name], state = bnb.quantize_4bit(turn(weight).contiguous(), **options)
            stored |= {f"{name}.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
            # As one row: the CPU build unpacks wrongly where a block crosses from one row to the next.
            shape, state.shape, state.dtype = state.shape, (1, weight.numel()), torch.float32
            unpacked[name] = turn(bnb.dequantize_4bit(stored[name], state).view(shape)).contiguous()
    return stored, unpacked


def with_weights(folder, to, tensors):
    shutil.copytree(folder, to)
    save_file(tensors, to / "model.safetensors", {"format": "pt"})
    return to


def rewritten(source, to, drop=(), **fields):
    """A copy of a model, with other fields in its config."""
    folder = with_weights(source, to, oracle.saved_weights(source))
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - set(drop)}))
    return folder
