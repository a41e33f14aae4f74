"""Folders of grouped four-bit weights, packed by AutoAWQ, AutoGPTQ and compressed-tensors."""

import importlib
import importlib.util
import json
import sys
import warnings
from dataclasses import dataclass

import torch
from oracle import saved_weights
from packing import is_projection, with_weights


@dataclass(frozen=True)
class Scheme:
    """`order` is GPTQ's activation order: "shared" by the modules that read the same input, each one's "own", or
    "uneven", with groups of unequal size."""

    files: str  # awq, gptq, gptq_v2 or w4a16
    group: int = 32  # -1 is a whole row.
    symmetric: bool = False
    order: str | None = None

    def __str__(self):
        return "-".join([self.files, str(self.group), *["sym"] * self.symmetric, *[self.order] * bool(self.order)])

    def config(self):
        if self.files == "awq":
            return {"quant_method": "awq", "bits": 4, "group_size": self.group, "version": "gemm", "zero_point": True}
        if self.files != "w4a16":
            fields = {"bits": 4, "group_size": self.group, "sym": self.symmetric, "desc_act": bool(self.order)}
            return {"quant_method": "gptq", "checkpoint_format": self.files} | fields
        weights = {"num_bits": 4, "type": "int", "symmetric": self.symmetric, "actorder": self.order and "group"}
        weights |= {"strategy": "channel"} if self.group == -1 else {"strategy": "group", "group_size": self.group}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head"],
        }


@dataclass
class Rounded:
    codes: torch.Tensor  # [outputs, inputs]
    scales: torch.Tensor  # [outputs, groups], in fp16
    zeros: torch.Tensor  # [outputs, groups]
    groups: torch.Tensor  # [inputs]

    def values(self):
        return (self.codes - self.zeros[:, self.groups]) * self.scales.float()[:, self.groups]


def rounded(weight, scheme, name=""):
    """To the nearest step. No zero point is 0, which AutoGPTQ cannot write."""
    weight, inputs = weight.float(), weight.shape[1]
    groups = torch.arange(inputs) // (inputs if scheme.group == -1 else scheme.group)
    if scheme.order:
        generator = torch.Generator().manual_seed(sum(name.encode()) if scheme.order == "own" else 0)
        groups = groups[torch.randperm(inputs, generator=generator)]
        if scheme.order == "uneven":
            groups[:5] = 0
    groups = groups.to(weight.device)
    empty = weight.new_zeros(len(weight), int(groups.max()) + 1)
    low, high = (empty.scatter_reduce(1, groups.expand_as(weight), weight, how) for how in ("amin", "amax"))
    if scheme.symmetric:
        scales, zeros = (torch.maximum(-low, high) / 7.5).half(), empty + 8
    else:
        scales = ((high - low) / 15).half()
        zeros = (-low / scales).round().clamp(1, 15)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    return Rounded(codes.int(), scales, zeros.int(), groups)


def _module_of(name):
    """Without running the packages above it, which import what transformers no longer has."""
    parts = name.split(".")
    for package in (".".join(parts[:count]) for count in range(1, len(parts))):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    with warnings.catch_warnings(action="ignore"):
        return importlib.import_module(name)


def _by_compressed_tensors(matrix, scheme):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme

    group = scheme.config()["config_groups"]["group_0"]
    state = {"weight": matrix.values(), "weight_scale": matrix.scales.float()}
    state["weight_zero_point"] = (matrix.zeros - 8).to(torch.int8)
    return PackedQuantizationCompressor.compress(state, QuantizationScheme(**group)) | {"weight_scale": matrix.scales}


def has_library(scheme):
    if scheme.files == "gptq":
        return "auto_gptq" in sys.modules or importlib.util.find_spec("auto_gptq") is not None
    return scheme.files == "awq" or (scheme.files == "w4a16" and not scheme.order)


def by_library(matrix, scheme):
    """Or `by_hand` where none can be had: GPTQModel has no wheel, AutoGPTQ has one only up to Python 3.11, and
    compressed-tensors no longer writes an activation order."""
    if not has_library(scheme):
        return by_hand(matrix, scheme)
    if scheme.files == "w4a16":
        return _by_compressed_tensors(matrix, scheme)
    outputs, inputs = matrix.codes.shape
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = matrix.values()
    scales, zeros = matrix.scales.float(), matrix.zeros.float()
    if scheme.files == "awq":
        awq = _module_of("awq.modules.linear.gemm").WQLinear_GEMM
        group = inputs if scheme.group == -1 else scheme.group
        packed = awq.from_linear(linear, 4, group, scales=scales.T.contiguous(), zeros=zeros.T)
    else:
        gptq = _module_of("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
        packed = gptq(4, scheme.group, inputs, outputs, bias=False)
        packed.pack(linear, scales, zeros, matrix.groups.int())
        packed.half()
    return {name: tensor.cpu() for name, tensor in packed.state_dict().items()}


def _words(numbers, order=range(8)):
    """Each eight of a row."""
    eights = numbers.reshape(len(numbers), -1, 8)
    return sum(eights[..., source] << 4 * nibble for nibble, source in enumerate(order))


def by_hand(matrix, scheme):
    """From the descriptions of the formats. It is quick enough for real widths."""
    codes, scales, zeros, groups = matrix.codes, matrix.scales, matrix.zeros, matrix.groups.int()
    if scheme.files == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        parts = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order), "scales": scales.T}
    elif scheme.files == "w4a16":
        parts = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
        parts |= {} if scheme.symmetric else {"weight_zero_point": _words(zeros.T).T}
        parts |= {"weight_g_idx": groups} if scheme.order else {}
    else:
        stored_zeros = _words(zeros.T - int(scheme.files == "gptq"))
        parts = {"qweight": _words(codes).T, "qzeros": stored_zeros, "scales": scales.T, "g_idx": groups}
    return {name: tensor.contiguous().cpu() for name, tensor in parts.items()}


def quantised(folder, scheme, pack=by_library, wanted=is_projection, device="cpu"):
    """The folder's tensors as the scheme stores them, and the values that those stand for."""
    stored, values = saved_weights(folder), saved_weights(folder)
    for name, weight in saved_weights(folder).items():
        if wanted(name, weight):
            turn = torch.t if name.startswith("transformer.") else torch.clone
            matrix = rounded(turn(weight).to(device), scheme, name)
            del stored[name]
            stored |= {name.removesuffix("weight") + part: each for part, each in pack(matrix, scheme).items()}
            values[name] = turn(matrix.values()).contiguous().cpu()
    return stored, values


def with_config(folder, to, tensors, quantization_config):
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization_config}
    (with_weights(folder, to, tensors) / "config.json").write_text(json.dumps(config))
    return to


def folders(folder, to, scheme, **options):
    """The model in the scheme, and the same model with dense weights."""
    stored, values = quantised(folder, scheme, **options)
    return with_config(folder, to / "packed", stored, scheme.config()), with_weights(folder, to / "plain", values)
