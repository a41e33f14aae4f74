"""What `quantization="fp8"` does to weights, activations and gradients, in PyTorch."""

import os

import torch
import transformers

E4M3, LARGEST, GROUP = torch.float8_e4m3fn, 448, 128
DENSE = ("lm_head", "mlp.gate", "router")


def row_scales(weight):
    return (weight.float().abs().amax(1, keepdim=True) / LARGEST).log2().ceil().exp2()


def rounded_by_row(weight):
    """As `quantization="fp8"` leaves a matrix of [outputs, inputs]."""
    scales = row_scales(weight)
    return ((weight / scales).to(E4M3).float() * scales).to(weight.dtype)


def in_blocks(weight):
    """The codes, each one's scale, and those of the blocks, as in Qwen's files."""
    rows, cols = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -cols % GROUP, 0, -rows % GROUP))
    scales = padded.unflatten(1, (-1, GROUP)).unflatten(0, (-1, GROUP)).abs().amax((1, 3)) / LARGEST
    spread = scales.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)[:rows, :cols]
    return (weight / spread).to(E4M3), spread, scales


def rounded_by_block(weight):
    codes, spread, _ = in_blocks(weight)
    return (codes.float() * spread).to(weight.dtype)


def rounded_in_groups(x):
    groups = torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / LARGEST
    return ((groups / scales).to(E4M3).float() * scales).flatten(-2)[..., : x.shape[-1]]


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, has_blocks):
        ctx.save_for_backward(weight)
        ctx.has_blocks = has_blocks
        return (rounded_in_groups(x) @ weight.float().T).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        (weight,) = ctx.saved_tensors
        scales = weight.new_ones(1, 1, dtype=torch.float32) if ctx.has_blocks else row_scales(weight)
        return (rounded_in_groups(dy * scales.T) @ (weight / scales)).to(dy.dtype), None, None


def multiplies_in_fp8(device, dtype):
    if not device.startswith("cuda") or dtype == "float32":
        return False
    major, minor = torch.cuda.get_device_capability(device)
    sm = min(10 * major + minor, int(os.environ.get("ONEFIT_CUDA_SM", 1000)))
    return dtype == "bfloat16" if sm == 90 else sm == 89 or sm >= 120


def quantised_modules(model):
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | transformers.Conv1D) and not name.endswith(DENSE)
    }


def quantise_in_place(model, rounds_activations, has_blocks=False):
    """Makes a transformers model compute as onefit does with `quantization="fp8"`, or on files `in_blocks`."""
    for name, weight in model.named_parameters():
        if weight.ndim == 3 and "expert" in name:  # Their activations stay as they are.
            stack = weight.data.mT if model.config.model_type == "gpt_oss" else weight.data
            stack.copy_(rounded_by_row(stack.flatten(0, 1)).view(stack.shape))
    for module in quantised_modules(model).values():
        weight = module.weight.data.T if isinstance(module, transformers.Conv1D) else module.weight.data
        weight.copy_(rounded_by_block(weight) if has_blocks else rounded_by_row(weight))
        if rounds_activations and len(weight) % (GROUP if has_blocks else 64) == 0 and weight.shape[1] % 64 == 0:
            bias = 0 if module.bias is None else module.bias
            module.forward = lambda x, weight=weight, bias=bias: _Fp8Linear.apply(x, weight, has_blocks) + bias
    return model
