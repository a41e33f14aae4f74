"""Streams a saved model into a GGUF file, a few MiB at a time."""

import math
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from onefit.console import log
from onefit.errors import OnefitError
from onefit.export.architectures import add_hyperparameters, head_dim, read_architecture
from onefit.export.delta_net import delta_net_chunks
from onefit.export.experts import take_experts
from onefit.export.rope import add_rope
from onefit.export.stored import GgufTensor, Rows, StoredTensor, index_tensors
from onefit.export.vocabulary import add_end_tokens, add_vocabulary
from onefit.models.tokenizer import Tokenizer

_Type = gguf.GGMLQuantizationType
_TOWERS = re.compile(
    r"\b(\w+_tower|connector|embed_(audio|vision)|multi_modal_projector|vision_(embedder|model)|visual)\."
)
_CHUNK_VALUES = 2**20
_LARGEST_F16 = float(np.finfo(np.float16).max)


class GgufFile:
    """The constructor reads the config of the model in `folder`, and no weights."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, quantization: str) -> None:
        self._architecture, self._config = read_architecture(folder)
        self._tokenizer = tokenizer
        self._type = _Type.__members__[quantization.upper()]
        self._start_header()

    def _start_header(self) -> None:
        self._writer = writer = gguf.GGUFWriter(None, self._architecture.name)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if self._type == _Type.F32 else f"MOSTLY_{self._type.name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._positions = add_rope(writer, self._architecture, self._config)
        add_hyperparameters(writer, self._architecture, self._config, self._positions.length)
        add_vocabulary(writer, self._tokenizer, self._config.vocab_size)

    def write(self, merged: Path, path: Path) -> None:
        """`merged` is the engine's save of that model."""
        _, saved = read_architecture(merged)
        if saved.vocab_size != self._config.vocab_size:  # The embedding was resized.
            self._config = saved
            self._start_header()
        writer, tensors = self._writer, self._tensors(merged)
        add_end_tokens(writer, self._tokenizer, merged)
        shapes = {each.name: each.shape for each in tensors}
        widths = [
            (shapes.get(f"blk.{layer}.ffn_down.weight") or shapes[f"blk.{layer}.ffn_down_exps.weight"])[-1]
            for layer in range(self._config.num_hidden_layers)
        ]
        writer.add_feed_forward_length(widths if len(set(widths)) > 1 else widths[0])
        for tensor in tensors:
            kind = self._type_of(tensor)
            size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
        with closing(writer):
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        with path.open("ab") as file:  # The writer takes only whole tensors.
            for tensor in tensors:
                writer.write_padding(file, file.tell())
                for rows in tensor.chunks:
                    file.write(_encode(tensor.name, rows, self._type_of(tensor)))
            writer.write_padding(file, file.tell())

    def _tensors(self, merged: Path) -> list[GgufTensor]:
        architecture = self._architecture
        names = gguf.get_tensor_name_map(architecture.id, self._config.num_hidden_layers)
        tensors = [
            GgufTensor(name, table.shape, [table.astype(np.float32)])
            for name, table in self._positions.divisors.items()
        ]
        sources = dict(_with_gate_and_up_apart(_text_tensors(merged)))
        tensors += take_experts(sources, architecture.id, self._config)
        for source, stored in sources.items():
            name = names.get_name(source.replace(".dt_bias", ".dt_proj.bias"), try_suffixes=(".weight", ".bias"))
            if name is not None and source.endswith(".layer_scalar"):
                name += ".weight"
            if name is None or (name == "output.weight" and architecture.id == gguf.MODEL_ARCH.GEMMA2):
                raise OnefitError(f"llama.cpp's {architecture.name} has no place for the tensor {source}.")
            if architecture.transposed and name.startswith("blk.") and len(stored.shape) == 2:
                tensors.append(GgufTensor(name, stored.shape[::-1], _transposed(stored)))
            else:  # A depthwise filter is [channels, 1, taps].
                shape = stored.shape[::2] if len(stored.shape) == 3 else stored.shape
                is_delta_net = ".linear_attn." in source
                chunks = delta_net_chunks(self._config, name, stored) if is_delta_net else self._chunks(name, stored)
                tensors.append(GgufTensor(name, shape, chunks))
        if architecture.id == gguf.MODEL_ARCH.OLMO2 and all(each.name != "output.weight" for each in tensors):
            raise OnefitError("the config has tie_word_embeddings, and llama.cpp's olmo2 needs a head of its own.")
        return tensors

    def _chunks(self, name: str, stored: StoredTensor) -> Iterator[Rows]:
        head, width = head_dim(self._config), math.prod(stored.shape[1:])
        step = max(1, _CHUNK_VALUES // (head * width)) * head
        for first in range(0, stored.shape[0], step):
            rows = stored.read(first, step)
            if self._architecture.interleaved_rope and name.split(".")[-2] in ("attn_q", "attn_k"):
                rows = rows.reshape(-1, 2, head // 2, width).swapaxes(1, 2).reshape(-1, width)
            yield rows + np.float32(self._architecture.gain_offset) if name.endswith("norm.weight") else rows

    def _type_of(self, tensor: GgufTensor) -> gguf.GGMLQuantizationType:
        """llama.cpp has only fp32 kernels for vectors, learned positions, filters and biases. Routers stay exact."""
        if len(tensor.shape) == 1 or tensor.name.endswith(
            ("position_embd.weight", "shortconv.conv.weight", "ssm_conv1d.weight", "ffn_gate_inp.weight", ".bias")
        ):
            return _Type.F32
        if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[self._type][0] != 0:  # A row must be whole blocks.
            return _Type.F16
        # The head suffers most from four bits, and the embedding may serve as the head.
        return _Type.Q8_0 if self._type == _Type.Q4_0 and not tensor.name.startswith("blk.") else self._type


def _text_tensors(merged: Path) -> dict[str, StoredTensor]:
    """Those of the text model, under the names that it has outside a wrapper."""
    renamed = {
        re.sub(r"^language_model\.|(?<=^model\.)(language|text)_model\.", "", name): stored
        for name, stored in index_tensors(merged / "model.safetensors").items()
    }
    if any(map(_TOWERS.search, renamed)):
        log.warning("A GGUF file holds the text model alone, without the towers for images and sound.")
    return {name: stored for name, stored in renamed.items() if not (_TOWERS.search(name) or "mtp" in name.split("."))}


def _with_gate_and_up_apart(sources: dict[str, StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    """Granite 4's MLP as that of Granite 3."""
    for name, stored in sources.items():
        if name.endswith("shared_mlp.input_linear.weight"):
            for projection, half in zip(("gate", "up"), stored.halves(), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{projection}_proj"), half
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), stored


def _transposed(stored: StoredTensor) -> Iterator[Rows]:
    """In one chunk. Only GPT-2 needs it, whose largest such matrix takes 40 MiB."""
    yield np.ascontiguousarray(stored.read(0, stored.shape[0]).T)


def _encode(name: str, rows: Rows, kind: gguf.GGMLQuantizationType) -> bytes:
    largest = np.abs(rows).max()
    if not np.isfinite(largest):
        raise OnefitError(f"{name} has values that are not finite.")
    if kind not in (_Type.F32, _Type.BF16) and largest > _LARGEST_F16:  # The blocks' scales are fp16 too.
        raise OnefitError(f"{name} has values too large for {kind.name.lower()}. Choose bf16.")
    return gguf.quantize(rows, kind).tobytes()
