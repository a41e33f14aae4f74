"""Tiny models with a vision tower, drawn pictures, and what transformers makes of both."""

import copy
import io
import json
import random
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import oracle
import peft
import PIL.Image
import tiny
import torch
import transformers
from transformers.image_utils import load_image
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

IMAGE, BEGIN, END = "<image>", "<boi>", "<eoi>"
IMAGE_ID, BEGIN_ID, END_ID = range(tiny.VOCAB, tiny.VOCAB + 3)
VOCAB = 272
_SPECIAL = [IMAGE, BEGIN, END, "<fake_token_around_image>", "<global-img>"]
_SPECIAL += [f"<row_{row}_col_{col}>" for row in (1, 2) for col in (1, 2)]

_TEMPLATE = """\
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}
    {%- if message.content is string %}{{ message.content }}{% else %}
    {%- for part in message.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 24, "patch_size": 4}
_QWEN = {"depth": 3, "hidden_size": 48, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 64}
_QWEN |= {"patch_size": 4, "num_position_embeddings": 25}
_QWEN_PIXELS = _COLOURS | {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2048}}
_GEMMA4 = _SIGLIP | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 80, "pooling_kernel_size": 2}
_GEMMA4_PIXELS = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
_SMOL_PIXELS = _COLOURS | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}}


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **more}}


# The model type, the text model's family and its changes, the rest of the config, and the processor's settings.
_FAMILIES = {
    "qwen3_vl": (
        "qwen3_vl",
        ("qwen3", _mrope(8, 4, 4)),
        {"vision_config": _QWEN | {"deepstack_visual_indexes": [0, 2]}},
        _QWEN_PIXELS,
    ),
    "qwen3_5": (
        "qwen3_5",
        ("qwen3_5", _mrope(3, 3, 2, partial_rotary_factor=0.5)),
        {"vision_config": _QWEN},
        _QWEN_PIXELS,
    ),
    "smolvlm": (
        "idefics3",
        ("llama", {}),
        {"vision_config": _SIGLIP | {"patch_size": 3}, "scale_factor": 4},
        _SMOL_PIXELS,
    ),
    "gemma3": (
        "gemma3",
        ("gemma3", {}),
        {"vision_config": _SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 9},
        _COLOURS | {"size": {"height": 24, "width": 24}},
    ),
    "gemma4": ("gemma4", ("gemma4", {}), {"vision_config": _GEMMA4 | {"use_clipped_linears": True}}, _GEMMA4_PIXELS),
    "gemma4_large": (
        "gemma4",
        ("gemma4_large", {"use_bidirectional_attention": "vision"}),
        {"vision_config": _GEMMA4 | {"standardize": True}},
        _GEMMA4_PIXELS,
    ),
}
FAMILIES = tuple(_FAMILIES)
_FAMILIES["qwen3_5_moe"] = ("qwen3_5_moe", ("qwen3_5_moe", _FAMILIES["qwen3_5"][1][1]), *_FAMILIES["qwen3_5"][2:])

# The towers' widths and the text models' heads as released: changes to the text config, the tower's and the processor.
_TEXT = {"hidden_size": 1024, "intermediate_size": 2048, "max_position_embeddings": 8192}
_WIDE_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
_WIDE_QWEN = {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 1024}
_WIDE_QWEN |= {"patch_size": 16, "num_position_embeddings": 2304}
_WIDE_QWEN_PIXELS = {"patch_size": 16, "size": {"shortest_edge": 2**12, "longest_edge": 2**19}}
_WIDE_GEMMA4 = {"patch_size": 16, "pooling_kernel_size": 3, "position_embedding_size": 1024}
_WIDE_GEMMA4_PIXELS = {"patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 140}
_GEMMA_HEADS = {"head_dim": 256, "sliding_window": 128}
_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
_WIDE = {
    "qwen3_vl": ({"head_dim": 128, "num_attention_heads": 8} | _mrope(24, 20, 20), _WIDE_QWEN, _WIDE_QWEN_PIXELS),
    "qwen3_5": (
        {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
        | _mrope(11, 11, 10, partial_rotary_factor=0.25),
        _WIDE_QWEN,
        _WIDE_QWEN_PIXELS,
    ),
    "smolvlm": (
        {"num_attention_heads": 16},
        _BASE | {"image_size": 512, "patch_size": 16},
        {"size": {"longest_edge": 1024}, "max_image_size": {"longest_edge": 512}},
    ),
    "gemma3": (
        _GEMMA_HEADS | {"query_pre_attn_scalar": 256},
        _WIDE_SIGLIP | {"image_size": 504, "patch_size": 14},
        {"size": {"height": 504, "width": 504}},
    ),
    "gemma4": (
        _GEMMA_HEADS | {"global_head_dim": 512, "hidden_size_per_layer_input": 256},
        _WIDE_GEMMA4 | _BASE | {"num_key_value_heads": 12, "head_dim": 64},
        _WIDE_GEMMA4_PIXELS,
    ),
    "gemma4_large": (
        _GEMMA_HEADS | {"global_head_dim": 512},
        _WIDE_GEMMA4 | _WIDE_SIGLIP | {"num_key_value_heads": 16, "head_dim": 72},
        _WIDE_GEMMA4_PIXELS,
    ),
}
_PROCESSORS = {
    **dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_5_moe"), Qwen2VLImageProcessorPil),
    **{"idefics3": Idefics3ImageProcessorPil, "gemma3": Gemma3ImageProcessorPil, "gemma4": Gemma4ImageProcessorPil},
}
TOWER = re.compile(r"vision_tower|vision_model|visual\.(?!merger|deepstack)")
PROJECTOR = re.compile(r"merger|connector|multi_modal_projector|embed_vision")


def draw(width, height, seed=0):
    """Patches of colour, so that no two parts look alike."""
    coarse = PIL.Image.frombytes("RGB", (9, 7), random.Random(seed).randbytes(9 * 7 * 3))
    return coarse.resize((width, height), PIL.Image.Resampling.BILINEAR)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(kind):
    """A file of 48 x 20 pixels that is to be shown upright, as 20 x 48."""
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return file_of(draw(48, 20), kind, exif=exif)


def question(text, images=1):
    return [{"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}]


def answer(text):
    return [{"role": "assistant", "content": text}]


@torch.no_grad()
def randomise(model, seed=0):
    tiny.randomise(model, seed)
    generator = torch.Generator(model.device).manual_seed(seed)
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        if weight.ndim > 3:
            weight.normal_(std=weight[0].numel() ** -0.5, generator=generator)
        elif name.endswith(("_min", "_max")):  # Narrow enough to clip some values.
            weight.uniform_(1.5, 2.5, generator=generator).mul_(1 if name.endswith("_max") else -1)
        elif name.endswith(("std_bias", "std_scale")):
            weight.uniform_(0.5, 1.5, generator=generator)
        elif re.search("norm[12]?.weight", name) and re.search("visual|vision_tower.*layer_?norm[12.]", name):
            weight.uniform_(0.7, 1.3, generator=generator)


def save(model, folder, settings):
    """With its tokenizer and its processor's settings."""
    model.save_pretrained(folder)
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(_SPECIAL, special_tokens=True)
    markers = {"gemma3": BEGIN} | dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_5_moe"), BEGIN + IMAGE + END)
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", markers.get(model.config.model_type, IMAGE))
    tokenizer.save_pretrained(folder)
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(settings))
    return Path(folder)


def token_fields(model_type):
    ending = "index" if model_type == "gemma3" else "id"
    return {f"{name}_token_{ending}": each for name, each in (("image", IMAGE_ID), ("boi", BEGIN_ID), ("eoi", END_ID))}


def make_model(folder, family, wide=False, device="cpu"):
    model_type, (text_family, changes), fields, settings = copy.deepcopy(_FAMILIES[family])
    if wide:
        changes |= _TEXT | _WIDE[family][0]
        fields["vision_config"] |= _WIDE[family][1]
        fields |= {"mm_tokens_per_image": 81} if family == "gemma3" else {}
        settings |= _WIDE[family][2]
    text = tiny.make_config(text_family, vocab=VOCAB, **changes).to_dict()
    text["model_type"] = "qwen3_vl_text" if family == "qwen3_vl" else text["model_type"]
    fields |= token_fields(model_type) | {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
    config = transformers.AutoConfig.for_model(model_type, **fields)
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model)
    if wide and family == "gemma3":  # Its scaled, tied embedding would predict each token again, with certainty.
        model.get_input_embeddings().weight.data *= 0.3
    return save(model.bfloat16() if wide else model, folder, settings)


@dataclass
class Reference:
    """A saved model as transformers and PEFT compute it."""

    folder: Path
    adapter: Path | None = None
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    @cached_property
    def model(self):
        model, report = transformers.AutoModelForImageTextToText.from_pretrained(
            self.folder, dtype=self.dtype, attn_implementation="eager", output_loading_info=True, device_map=self.device
        )
        assert not report["missing_keys"]
        return (
            peft.PeftModel.from_pretrained(model, self.adapter, is_trainable=True) if self.adapter else model
        ).eval()

    @cached_property
    def tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.folder)

    def _process(self, images):
        """The model's inputs, the marker, and what transformers' processor writes for each image."""
        config = self.model.config
        settings = json.loads((self.folder / "preprocessor_config.json").read_text())
        processor, images = _PROCESSORS[config.model_type](**settings), [load_image(each) for each in images]
        if config.model_type == "idefics3":
            made = processor([images], return_row_col_info=True, return_tensors="pt")
            (rows,), (cols,) = made.pop("rows"), made.pop("cols")
            tokens = (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2
            names = (_SPECIAL[3], IMAGE, _SPECIAL[4])
            return (
                made,
                IMAGE,
                [get_image_prompt_string(*size, tokens, *names) for size in zip(rows, cols, strict=True)],
            )
        made = processor(images, return_tensors="pt")
        if config.model_type == "gemma3":
            del made["num_crops"]
            return made, BEGIN, [f"\n\n{BEGIN}{IMAGE * config.mm_tokens_per_image}{END}\n\n"] * len(images)
        if config.model_type == "gemma4":
            return made, IMAGE, [BEGIN + IMAGE * int(count) + END for count in made.pop("num_soft_tokens_per_image")]
        return made, IMAGE, [IMAGE * int(grid.prod() // 4) for grid in made["image_grid_thw"]]

    def ids(self, messages, images=(), **options):
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        if images:
            _, marker, written = self._process(images)
            first, *rest = text.split(marker)
            text = first + "".join(own + piece for own, piece in zip(written, rest, strict=True))
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def prompt_ids(self, messages, images=()):
        return self.ids(messages, images, add_generation_prompt=True)

    def inputs(self, ids, images):
        inputs = {"input_ids": torch.tensor([ids])}
        if images:
            config = self.model.config
            kinds = (inputs["input_ids"] == config.image_token_id).long()
            name = {"gemma3": "token_type_ids", "idefics3": None}.get(config.model_type, "mm_token_type_ids")
            inputs |= dict(self._process(images)[0]) | ({name: kinds} if name else {})
        return {
            name: each.to(self.device, self.dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }

    def logprobs(self, ids, images=(), start=1):
        """Of the tokens from `start` on."""
        logits = self.model(**self.inputs(ids, images), use_cache=False).logits[0, start - 1 : -1].float()
        return logits.log_softmax(-1)[range(len(ids) - start), ids[start:]].cpu()

    def completion_logprobs(self, prompt, completion, images=()):
        return self.logprobs(self.ids(prompt + completion, images), images, len(self.prompt_ids(prompt, images)))

    def gradients(self, loss):
        """By the names that the model's files have. What the loss does not reach has zeros."""
        loss.backward()
        for weight in self.model.parameters():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        return {name: each.cpu() for name, each in oracle.torch_gradients(self.model).items()}

    def make_adapter(self, folder, target_modules="all-linear", deviation=0.1, **options):
        """Saves one in which B is not zero, so that every matrix has a gradient."""
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=target_modules, **options)
        model = peft.get_peft_model(Reference(self.folder, device=self.device).model, config)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=deviation)
        model.save_pretrained(folder)
        return Path(folder)
