"""Tiny seeded models of every family, saved by transformers, with a byte-level tokenizer."""

import copy
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
PAD_ID, START_ID, END_ID = 256, 257, 258
VOCAB = 259
MARKERS = ["<|source|>", "<|candidate1|>", "<|candidate2|>"]  # PairRM's.

# Like most stock templates, it has no {% generation %} tags.
CHAT_TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<call>' + call.function.name + ' ' + call.function.arguments | tojson + '</call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

_GATED = {"intermediate_size": 96, "num_key_value_heads": 2, "tie_word_embeddings": False}
_OPT = {"ffn_dim": 96, "dropout": 0.0}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 64}
_GEMMA = _GATED | {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 8, "tie_word_embeddings": True}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_GEMMA4 = _GATED | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "tie_word_embeddings": True}
# With narrower per-layer inputs, the norm after them magnifies fp32's rounding to 1e-4, in transformers too.
_SMALL_GEMMA4 = {"hidden_size_per_layer_input": 16, "use_double_wide_mlp": True, "final_logit_softcapping": 5.0}
_LARGE_GEMMA4 = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_OLMO3_ROPE = {"full_attention": _YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
_MINISTRAL3_ROPE = _YARN | {"original_max_position_embeddings": 16, "factor": 32.0, "llama_4_scaling_beta": 0.3}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 1.5}
_GRANITE4 = {"num_local_experts": 0, "shared_intermediate_size": 128, "position_embedding_type": "rope"}
_DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_UNBALANCED = _GATED | {"router_aux_loss_coef": 0.0}
_EXPERTS = _UNBALANCED | {"num_experts_per_tok": 2, "num_local_experts": 6, "intermediate_size": 32}
_QWEN_EXPERTS = _UNBALANCED | {"num_experts_per_tok": 3, "num_experts": 8, "moe_intermediate_size": 32, "head_dim": 32}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GPT_OSS = {"head_dim": 16, "sliding_window": 8, "rope_parameters": _YARN | {"truncate": False}}
_CONFIGS = {
    "llama": ("llama", _GATED),
    "llama3": ("llama", _GATED | {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", _GATED),
    "qwen3": ("qwen3", _GATED | {"head_dim": 32}),
    "mistral": ("mistral", _GATED | {"sliding_window": 8}),
    "opt": ("opt", _OPT),
    "opt350": ("opt", _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    "yarn": (
        "qwen2",
        _GATED | {"rope_parameters": _YARN, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    ),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"sliding_window_pattern": 2, "rope_parameters": _GEMMA3_ROPE}),
    "phi3": ("phi3", _GATED | {"partial_rotary_factor": 0.75, "sliding_window": 40}),
    "gpt2": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    ),
    "smollm3": ("smollm3", _GATED | {"no_rope_layer_interval": 2}),
    "lfm2": ("lfm2", _GATED | {"full_attn_idxs": [1], "intermediate_size": 150, "block_multiple_of": 32}),
    "gemma4": ("gemma4_text", _GEMMA4 | _SMALL_GEMMA4),
    "gemma4_large": ("gemma4_text", _GEMMA4 | _LARGE_GEMMA4),
    "granite": ("granite", _GATED | _GRANITE | {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    "granite4": ("granitemoehybrid", _UNBALANCED | _GRANITE | _GRANITE4),
    "ministral3": ("ministral3", _GATED | {"head_dim": 32, "rope_parameters": _MINISTRAL3_ROPE}),
    "olmo2": ("olmo2", _GATED),
    "olmo3": ("olmo3", _GATED | {"sliding_window": 8, "rope_parameters": _OLMO3_ROPE}),
    "qwen3_5": ("qwen3_5_text", _GATED | _DELTA_NET | {"head_dim": 32, "full_attention_interval": 2}),
    "qwen3_moe": ("qwen3_moe", _QWEN_EXPERTS),
    "granitemoe": ("granitemoe", _EXPERTS | _GRANITE),
    "gpt_oss": ("gpt_oss", _EXPERTS | _GPT_OSS),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _QWEN_EXPERTS | _DELTA_NET | {"full_attention_interval": 2, "shared_expert_intermediate_size": 48},
    ),
    "gemma4_moe": ("gemma4_text", _GEMMA4 | _LARGE_GEMMA4 | _GEMMA4_EXPERTS),
}
MIXTURES = ("qwen3_moe", "granitemoe", "gpt_oss", "qwen3_5_moe", "gemma4_moe")
FAMILIES = tuple(_CONFIGS)
MODEL_TYPES = {model_type for model_type, _ in _CONFIGS.values()}

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
_TOWERS = {
    "gemma3": {"vision_config": _VISION},
    "gemma4": {"vision_config": _GEMMA4_VISION | {"use_clipped_linears": True}},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2}},
    "mistral3": {"vision_config": _VISION | {"head_dim": 8}, "image_token_index": VOCAB},
    "qwen3_5": {"vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 64}},
}
_TOWERS["qwen3_5_moe"] = _TOWERS["qwen3_5"]


def make_tokenizer(merges=()):
    """One token a byte, in byte order; then one for each merge; then PAD, START and END."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    symbols = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    vocab = {symbol: index for index, symbol in enumerate([*symbols, *("".join(pair) for pair in merges)])}
    backend = Tokenizer(models.BPE(vocab, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([PAD, START, END])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=PAD, eos_token=END, chat_template=CHAT_TEMPLATE
    )


@torch.no_grad()
def randomise(model, seed, calm=False):
    """The weights are large enough that attention is not flat.

    Unless `calm`, gpt-oss's gates reach their limit, where the gradient jumps, and YaRN sharpens its attention. That
    suits a few short rows in fp32. Over long ones, transformers' own gradient in bf16 is then a third off, and in fp32
    it is 3e-4 off fp64's, since a dozen of 250 million gates and ups round to the other side of the limit.
    """
    is_gpt_oss = model.config.model_type == "gpt_oss"
    generator = torch.Generator(model.device).manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator, device=model.device)
        if weight.ndim == 3 and is_gpt_oss:  # Transposed.
            weight.copy_(noise * (0.3 if "down" in name else 1 if calm else 3) / weight.shape[1] ** 0.5)
        elif is_gpt_oss and calm and name.endswith("q_proj.weight"):
            weight.copy_(noise * 0.65 / weight.shape[1] ** 0.5)
        elif weight.ndim == 3 and "experts" in name:
            weight.copy_(noise * 1.2 / weight.shape[2] ** 0.5)
        elif weight.ndim == 2:
            weight.copy_(noise * 1.2 / weight.shape[1] ** 0.5)
        elif weight.ndim == 3:
            weight.copy_(noise * 0.5)
        elif "gemma4" in model.config.model_type:  # Its scores have no scale but the gain of the queries.
            weight.copy_((noise * 0.2 + 1) * (len(weight) ** -0.5 if "q_norm" in name else 1))
        elif name.endswith("A_log"):  # A slow decay, so that the state lasts over several chunks of 64 tokens.
            weight.copy_(noise * 0.5 - 4.5)
        elif "qwen3_5" in model.config.model_type:  # It adds one to all its gains but those of linear attention.
            weight.copy_(noise * 0.2 + name.endswith("linear_attn.norm.weight"))
        else:  # Gemma adds one to its gains itself.
            weight.copy_(noise * 0.2 + (0 if name.endswith("bias") or "gemma" in model.config.model_type else 1))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.4, 1.0, generator=generator)


def _layers_of(family, layers, vocab):
    """Fields by which every kind of layer comes within the first few."""
    alternating = ["sliding_attention", "full_attention"] * layers
    if family == "gemma4":  # As many layers again share their keys and values.
        sharing = {"num_hidden_layers": 2 * layers, "num_kv_shared_layers": layers if layers > 1 else 0}
        return sharing | {"layer_types": alternating, "vocab_size_per_layer_input": vocab}
    if family == "granite4":
        return {"layer_types": ["attention"] * layers}
    return {"layer_types": alternating[-layers:]} if family in ("gemma4_large", "gemma4_moe", "olmo3") else {}


def with_every_expert(family):
    """The options by which each token takes all experts, if the family has any."""
    settings = _CONFIGS[family][1]
    experts = settings.get("num_experts", settings.get("num_local_experts"))
    return {name: experts for name in ("num_experts_per_tok", "top_k_experts") if name in settings}


def make_config(family, *, layers=2, vocab=VOCAB, **config_overrides):
    model_type, settings = _CONFIGS[family]
    common = {
        "hidden_size": 64,
        "num_attention_heads": 4,
        "num_hidden_layers": layers,
        "vocab_size": vocab,
        "max_position_embeddings": 512,
        "bos_token_id": START_ID,
        "eos_token_id": END_ID,
        "pad_token_id": PAD_ID,
    }
    fields = common | settings | _layers_of(family, layers, vocab) | config_overrides
    return transformers.AutoConfig.for_model(**copy.deepcopy({"model_type": model_type} | fields))


def make_model(folder, family, *, dtype=torch.float32, seed=0, calm=False, **options):
    """Saves a model and its tokenizer."""
    model = transformers.AutoModelForCausalLM.from_config(make_config(family, **options))
    randomise(model, seed, calm)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def make_wrapper(folder, text_folder, model_type):
    """Saves a multimodal model around the text model of that folder."""
    text = transformers.AutoModelForCausalLM.from_pretrained(text_folder)
    towers = copy.deepcopy(_TOWERS[model_type]) | {"tie_word_embeddings": text.config.tie_word_embeddings}
    config = transformers.AutoConfig.for_model(model_type, text_config=text.config.to_dict(), **towers)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def make_scripted_model(folder, tokenizer, tokens, **config_overrides):
    """Saves a model that follows each of `tokens` with the next, and the last with the first."""
    script = tokenizer.convert_tokens_to_ids(tokens)
    make_model(folder, "llama", vocab=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **config_overrides)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for place, token in enumerate(script):
            model.model.embed_tokens.weight[token, place] = 1
            model.lm_head.weight[script[(place + 1) % len(script)], place] = 4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def ranker_head(config):
    nn, size = torch.nn, config.hidden_size
    return nn.Sequential(
        nn.Dropout(), nn.Linear(2 * size, size), nn.Tanh(), nn.Dropout(), nn.Linear(size, config.n_tasks)
    )


def make_ranker(folder):
    """Saves a random model with the architecture and the tensor names of llm-blender/PairRM-hf."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(MARKERS)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{START} $A {END}", special_tokens=[(START, START_ID), (END, END_ID)]
    )
    markers = ("source_prefix_id", "cand1_prefix_id", "cand2_prefix_id")
    config = transformers.DebertaV2Config(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,
        relative_attention=True,
        position_biased_input=False,
        position_buckets=16,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        n_tasks=1,
        **dict(zip(markers, tokenizer.convert_tokens_to_ids(MARKERS), strict=True)),
    )
    torch.manual_seed(0)
    parts = {"pretrained_model": transformers.DebertaV2Model(config), "head_layer": ranker_head(config)}
    save_file(torch.nn.ModuleDict(parts).state_dict(), Path(folder) / "model.safetensors")
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def make_caller(folder, call):
    """A model that answers every turn with `call`, which is one token of its vocabulary."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([call])
    return make_scripted_model(folder, tokenizer, ["Ċ", call, END])
