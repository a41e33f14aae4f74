"""Each family as llama.cpp builds it. It fixes much that a config can vary, and such a config is refused."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf

from onefit.console import log, without_rope_advice
from onefit.errors import OnefitError
from onefit.models.hub import read_json_object

Config = Any  # One of transformers' classes, which has filled in the defaults.


@dataclass(frozen=True)
class Architecture:
    id: gguf.MODEL_ARCH
    rope_types: tuple[str, ...] = ("default",)
    activation: tuple[str, str] = ("hidden_act", "silu")  # The config's field, and its only value.
    optional_biases: bool = False
    interleaved_rope: bool = False  # RoPE pairs neighbours, where transformers pairs the two halves of a head.
    gain_offset: float = 0  # What the family adds to the weight of each norm. llama.cpp adds nothing.
    transposed: bool = False  # The layers' matrices are stored as [in, out].

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.id]


_ARCH = gguf.MODEL_ARCH
_SCALED = ("default", "dynamic", "linear", "yarn")
_GELU = ("hidden_activation", "gelu_pytorch_tanh")
_LLAMA = Architecture(_ARCH.LLAMA, (*_SCALED, "llama3"), optional_biases=True, interleaved_rope=True)
_GEMMA4 = Architecture(_ARCH.GEMMA4, ("proportional",), _GELU)
_GEMMA3 = Architecture(_ARCH.GEMMA3, ("default", "linear"), _GELU, gain_offset=1)
_GRANITE = Architecture(_ARCH.GRANITE, optional_biases=True, interleaved_rope=True)
_QWEN3 = Architecture(_ARCH.QWEN3, _SCALED)
_QWEN3_5 = Architecture(_ARCH.QWEN35, _SCALED, gain_offset=1)
_QWEN3_5_MOE = Architecture(_ARCH.QWEN35MOE, _SCALED, gain_offset=1)
_FAMILIES = {
    "gemma2": Architecture(_ARCH.GEMMA2, activation=_GELU, gain_offset=1),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt2": Architecture(_ARCH.GPT2, (), ("activation_function", "gelu_new"), transposed=True),
    "gpt_oss": Architecture(_ARCH.GPT_OSS, ("yarn",), optional_biases=True),
    "granitemoe": Architecture(_ARCH.GRANITE_MOE, optional_biases=True, interleaved_rope=True),
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "idefics3": _LLAMA,
    "lfm2": Architecture(_ARCH.LFM2),
    "llama": _LLAMA,
    "ministral3": Architecture(_ARCH.MISTRAL3, ("yarn",), interleaved_rope=True),
    "mistral": _LLAMA,
    "mistral3": _LLAMA,  # Or else its text model is a Ministral 3.
    "olmo2": Architecture(_ARCH.OLMO2),
    "olmo3": Architecture(_ARCH.OLMO2, ("default", "yarn")),
    "phi3": Architecture(_ARCH.PHI3, ("default", "longrope")),
    "qwen2": Architecture(_ARCH.QWEN2, _SCALED),
    "qwen3": _QWEN3,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_moe": Architecture(_ARCH.QWEN3MOE, _SCALED),
    "qwen3_vl": _QWEN3,  # For text alone, M-RoPE is RoPE.
    "smolvlm": _LLAMA,
    "smollm3": Architecture(_ARCH.SMOLLM3, _SCALED, interleaved_rope=True),
}


def read_architecture(folder: Path) -> tuple[Architecture, Config]:
    from transformers import AutoConfig

    model_type = read_json_object(folder / "config.json").get("model_type")
    if model_type not in _FAMILIES:
        raise OnefitError(f"the family {model_type} has no GGUF form. These have: {', '.join(_FAMILIES)}.")
    with without_rope_advice():
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    return _FAMILIES[config.model_type if model_type == "mistral3" else model_type], config


def head_dim(config: Config) -> int:
    """Of the layers with full attention."""
    if config.model_type.startswith("gemma4"):
        config = config.per_layer_config[config.num_hidden_layers - 1]
    size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return size


def expert_count(config: Config) -> int:
    if not getattr(config, "enable_moe_block", True):
        return 0
    return getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or 0


def require(config: Config, field: str, expected: object) -> None:
    if (value := getattr(config, field, expected)) != expected:
        raise OnefitError(f"the config has {field}={value!r}, and llama.cpp's {config.model_type} needs {expected!r}.")


def add_hyperparameters(writer: gguf.GGUFWriter, architecture: Architecture, config: Config, length: int) -> None:
    """`length` is that of the longest sequence that the positions allow."""
    require(config, *architecture.activation)
    if not architecture.optional_biases:
        for field in ("attention_bias", "mlp_bias", "conv_bias"):
            require(config, field, False)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_vocab_size(config.vocab_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_key_length(head_dim(config))
    writer.add_value_length(head_dim(config))
    if architecture.id in (_ARCH.GEMMA2, _ARCH.GEMMA3):
        _add_gemma(writer, config)
    elif config.model_type in ("olmo3", "gpt_oss"):
        _require_pattern(config, 4 if config.model_type == "olmo3" else 2)
        writer.add_sliding_window(config.sliding_window)
    elif architecture.id != _ARCH.GEMMA4 and (window := _window(config)) and window < length:
        log.warning("llama.cpp has no sliding window for %s, so the file's context is %d.", config.model_type, window)
        length = window
    writer.add_context_length(length)

    if architecture.id == _ARCH.GPT2:
        _add_gpt2(writer, config)
    elif architecture.id == _ARCH.LFM2:
        _add_lfm2(writer, config)
    elif architecture.id == _ARCH.GEMMA4:
        _add_gemma4(writer, config)
    else:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if expert_count(config):
        _add_experts(writer, config)
    if architecture.id in (_ARCH.GRANITE, _ARCH.GRANITE_MOE):
        _add_granite(writer, config)
    if architecture.id == _ARCH.MISTRAL3:
        writer.add_attn_temperature_scale(config.rope_parameters["llama_4_scaling_beta"])
    if architecture.id == _ARCH.PHI3:
        writer.add_sliding_window(0)  # Earlier releases of llama.cpp demand the key.
    if architecture.id in (_ARCH.QWEN35, _ARCH.QWEN35MOE):
        _add_qwen3_5(writer, config)
    if architecture.id == _ARCH.SMOLLM3:
        require(config, "no_rope_layers", [int(layer % 4 != 3) for layer in range(config.num_hidden_layers)])


def _window(config: Config) -> int | None:
    slides = config.model_type in ("ministral3", "mistral", "phi3", "qwen3_moe") or "sliding_attention" in getattr(
        config, "layer_types", ()
    )
    return config.sliding_window if slides else None


def _require_pattern(config: Config, period: int) -> None:
    layers = range(1, config.num_hidden_layers + 1)
    require(config, "layer_types", ["sliding_attention" if layer % period else "full_attention" for layer in layers])


def _add_gemma(writer: gguf.GGUFWriter, config: Config) -> None:
    """llama.cpp knows the 27B models, whose scores have another scale, by their number of layers."""
    second = config.model_type == "gemma2"
    period, layers_of_27b = (2, 46) if second else (6, 62)
    _require_pattern(config, period)
    even_share = config.hidden_size // config.num_attention_heads
    require(
        config, "query_pre_attn_scalar", even_share if config.num_hidden_layers == layers_of_27b else head_dim(config)
    )
    for field in ("sliding_window", *(("attn_logit_softcapping", "final_logit_softcapping") if second else ())):
        if not getattr(config, field):
            raise OnefitError(f"the config has no {field}, which llama.cpp's {config.model_type} needs.")
    writer.add_sliding_window(config.sliding_window)
    if second:
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _add_gemma4(writer: gguf.GGUFWriter, config: Config) -> None:
    """llama.cpp takes shared keys and values from the last two layers that have their own: a sliding and a full one."""
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    first_shared = len(slides) - config.num_kv_shared_layers
    if first_shared < 2 or True not in slides or slides[first_shared - 2 : first_shared] != [True, False]:
        raise OnefitError(
            f"llama.cpp's gemma4 cannot have these layer_types with num_kv_shared_layers={config.num_kv_shared_layers}."
        )
    layers = [config.per_layer_config[layer] for layer in range(len(slides))]
    sliding_dim = layers[slides.index(True)].head_dim
    writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    writer.add_key_length_swa(sliding_dim)
    writer.add_value_length_swa(sliding_dim)
    writer.add_rope_dimension_count_swa(sliding_dim)
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(slides)
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(
        config.hidden_size_per_layer_input if config.model_type == "gemma4_text" else 0
    )
    writer.add_final_logit_softcapping(config.final_logit_softcapping or 0.0)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _add_experts(writer: gguf.GGUFWriter, config: Config) -> None:
    for field, expected in {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}.items():
        require(config, field, expected)
    if config.model_type == "gpt_oss":
        require(config, "attention_bias", True)
    writer.add_expert_count(expert_count(config))
    writer.add_expert_used_count(getattr(config, "top_k_experts", None) or config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(getattr(config, "moe_intermediate_size", None) or config.intermediate_size)
    if width := getattr(config, "shared_expert_intermediate_size", None):
        writer.add_expert_shared_feed_forward_length(width)


def _add_granite(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def _add_gpt2(writer: gguf.GGUFWriter, config: Config) -> None:
    require(config, "scale_attn_weights", True)
    require(config, "scale_attn_by_inverse_layer_idx", False)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)


def _add_lfm2(writer: gguf.GGUFWriter, config: Config) -> None:
    """A layer with no KV heads is a convolution."""
    writer.add_head_count_kv([config.num_key_value_heads * (kind != "conv") for kind in config.layer_types])
    writer.add_shortconv_l_cache(config.conv_L_cache)
    writer.add_layer_norm_rms_eps(config.norm_eps)


def _add_qwen3_5(writer: gguf.GGUFWriter, config: Config) -> None:
    interval = config.layer_types.index("full_attention") + 1
    layers = range(1, config.num_hidden_layers + 1)
    require(config, "layer_types", ["linear_attention" if layer % interval else "full_attention" for layer in layers])
    require(config, "linear_value_head_dim", config.linear_key_head_dim)
    writer.add_full_attention_interval(interval)
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    # M-RoPE's three axes take the pairs in turn. llama.cpp would not rotate a pair that none of them has.
    pairs = int(head_dim(config) * config.rope_parameters["partial_rotary_factor"]) // 2
    writer.add_rope_dimension_sections([*(len(range(axis, pairs, 3)) for axis in range(3)), 0])
