"""Tiny seeded models of every family, saved by transformers, with a byte-level tokenizer."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
PAD_ID, START_ID, END_ID = 256, 257, 258
VOCAB = 259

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
_CONFIGS = {
    "llama": ("llama", _GATED),
    "llama3": ("llama", _GATED | {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", _GATED),
    "qwen3": ("qwen3", _GATED | {"head_dim": 32}),
    "mistral": ("mistral", _GATED | {"sliding_window": 8}),
    "opt": ("opt", _OPT),
    "opt350": ("opt", _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
}
FAMILIES = tuple(_CONFIGS)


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


def make_model(folder, family, *, layers=2, vocab=VOCAB, dtype=torch.float32, seed=0, **config_overrides):
    """Saves a model and its tokenizer. The weights are large enough that attention is not flat."""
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
    config = transformers.AutoConfig.for_model(model_type, **(common | settings | config_overrides))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim == 2:
                weight.copy_(noise * 1.2 / weight.shape[1] ** 0.5)
            else:
                weight.copy_(noise * 0.2 + (0 if name.endswith("bias") else 1))
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)
