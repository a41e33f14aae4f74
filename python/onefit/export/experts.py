"""The experts of a mixture as llama.cpp has them: a tensor of [experts, outputs, inputs] for each projection."""

import re
from collections.abc import Iterator, Mapping

import gguf
import numpy as np

from onefit.export.architectures import Config, expert_count
from onefit.export.stored import GgufTensor, Rows, StoredTensor

_STACK = re.compile(r"model\.layers\.(\d+)\.(?:mlp\.|block_sparse_moe\.)?(experts\.(?!\d)\w+|(?:in|out)put_linear)")
_ONE_EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(\w+)_proj\.weight")
# Those that gguf's map lacks, or that change their shape.
_VECTORS = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.shared_expert_gate.weight": "ffn_gate_inp_shexp.weight",
}


def take_experts(sources: dict[str, StoredTensor], architecture: gguf.MODEL_ARCH, config: Config) -> list[GgufTensor]:
    """Removes from `sources` the tensors that these stand for."""
    tensors, stored_as = [], dict(sources)
    for source, stored in stored_as.items():
        if found := _STACK.match(source):
            tensors += _from_stack(f"blk.{found[1]}.ffn_{{}}_exps", found[2], stored, architecture)
        elif found := _ONE_EXPERT.match(source):
            if found[2] == "0":
                names = [source.replace(".experts.0.", f".experts.{each}.") for each in range(expert_count(config))]
                shape = (len(names), *stored.shape)
                tensors.append(GgufTensor(f"blk.{found[1]}.ffn_{found[3]}_exps.weight", shape, _each(stored_as, names)))
        elif (found := re.match(r"model\.layers\.(\d+)\.(.*)", source)) and found[2] in _VECTORS:
            tensors.append(
                GgufTensor(f"blk.{found[1]}.{_VECTORS[found[2]]}", stored.shape[-1:], _each(stored_as, [source]))
            )
        else:
            continue
        del sources[source]
    return tensors


def _each(sources: Mapping[str, StoredTensor], names: list[str]) -> Iterator[Rows]:
    return (sources[name].read(0, sources[name].shape[0]) for name in names)


def _from_stack(name: str, source: str, stored: StoredTensor, architecture: gguf.MODEL_ARCH) -> list[GgufTensor]:
    """gpt-oss has its matrices transposed, and the gates as the even outputs."""
    is_gpt_oss, is_bias = architecture == gguf.MODEL_ARCH.GPT_OSS, source.endswith("_bias")
    experts, *shape = stored.shape
    outputs, *inputs = shape[::-1] if is_gpt_oss else shape

    def chunks(part: slice) -> Iterator[Rows]:
        for expert in range(experts):
            whole = stored.read(expert, 1).reshape(shape)
            yield np.ascontiguousarray((whole.T if is_gpt_oss else whole)[part])

    if "down" in source or source == "output_linear":
        parts = {"down": slice(None)}
    elif architecture == gguf.MODEL_ARCH.GEMMA4:
        parts = {"gate_up": slice(None)}
    elif is_gpt_oss:
        parts = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    else:
        parts = {"gate": slice(outputs // 2), "up": slice(outputs // 2, None)}
    ending = ".bias" if is_bias else ".weight"
    return [
        GgufTensor(name.format(projection) + ending, (experts, outputs // len(parts), *inputs), chunks(part))
        for projection, part in parts.items()
    ]
