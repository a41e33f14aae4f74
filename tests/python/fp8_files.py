"""FP8 files, made by transformers and compressed-tensors."""

import json
from types import SimpleNamespace

import oracle
import pytest
import torch
import transformers
from fp8_rounding import E4M3, GROUP
from packing import is_projection, with_weights
from transformers.integrations.finegrained_fp8 import Fp8Quantize


def declaring(folder, quantization_config):
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def by_transformers(folder, to, block=(GROUP, GROUP), scale_dtype=torch.float32):
    """Matrices that are no whole blocks stay dense. With no `block` a matrix has one scale."""
    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors = oracle.saved_weights(folder)
    tensors |= quantizer.convert({name: weight for name, weight in tensors.items() if is_projection(name, weight)})
    tensors |= {name: each.to(scale_dtype) for name, each in tensors.items() if name.endswith("scale_inv")}
    return declaring(with_weights(folder, to, tensors), config.to_dict())


def _blocks(weight, rows, cols):
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % cols, 0, -weight.shape[0] % rows))
    return padded.unflatten(1, (-1, cols)).unflatten(0, (-1, rows))


@torch.no_grad()
def by_compressed_tensors(folder, to, preset):
    """The library leaves calibration to its callers."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    model = oracle.torch_model(folder)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            rows, cols = module.weight.shape
            block = {"channel": (1, cols), "tensor": (rows, cols), "block": (GROUP, GROUP)}[scheme.weights.strategy]
            amax = _blocks(module.weight, *block).abs().amax((1, 3))
            module.weight_scale.copy_(calculate_qparams(-amax, amax, scheme.weights)[0].view_as(module.weight_scale))
        if hasattr(module, "input_scale"):
            module.input_scale.fill_(0.02)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(to)
    compressor.update_config(str(to))
    return to


def dequantised(folder, to, block=(GROUP, GROUP)):
    """A dense copy, by the description of the formats."""
    stored = oracle.saved_weights(folder)
    tensors = {name: each for name, each in stored.items() if not name.endswith(("_scale", "_scale_inv"))}
    for name, codes in stored.items():
        if codes.dtype == E4M3:
            scales = stored.get(f"{name}_scale", stored.get(f"{name}_scale_inv")).float()
            if scales.numel() > 1 and scales.shape != (len(codes), 1):
                scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
                scales = scales[: codes.shape[0], : codes.shape[1]]
            tensors[name] = codes.float() * scales
    assert any(each.dtype == E4M3 for each in stored.values())
    config = json.loads((with_weights(folder, to, tensors) / "config.json").read_text())
    del config["quantization_config"]
    (to / "config.json").write_text(json.dumps(config))
    return to
