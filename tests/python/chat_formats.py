"""Tokenizers with each family's chat template and markers, and otherwise a token for each byte.

TRL ships the real templates of Qwen, Gemma and LFM. Those written here lay out turns as the published ones do.
"""

import importlib.util
from pathlib import Path

import tiny

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"

_MINISTRAL = """\
{{- bos_token }}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for turn in messages %}
{%- set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content %}
{%- set tag = {'system': 'SYSTEM_PROMPT', 'user': 'INST', 'tool': 'TOOL_RESULTS'}.get(turn.role) %}
{%- if tag %}[{{ tag }}]{{ parts | map(attribute='text') | join }}[/{{ tag }}]{% else %}
{%- for part in parts %}{{ '[THINK]' + part.thinking + '[/THINK]' if part.type != 'text' else part.text }}{% endfor %}
{%- for call in turn.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
{%- endfor %}{{ eos_token }}{% endif %}{% endfor %}"""
_OLMO = """\
{%- if tools %}{{ '<|im_start|>system\\n<functions>' + tools | tojson + '</functions><|im_end|>\\n' }}{% endif %}
{%- for turn in messages %}{{ '<|im_start|>' + turn.role.replace('tool', 'environment') + '\\n' + turn.content }}
{%- for call in turn.tool_calls %}{{ '<function_calls>' if loop.first else '\\n' }}{{ call.function.name }}(
{%- for key, value in call.function.arguments.items() %}{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}
{%- endfor %}){{ '</function_calls>' if loop.last }}{% endfor %}
{{- eos_token if loop.last and turn.role == 'assistant' else '<|im_end|>\\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
_GRANITE = """\
{%- macro write(role, text) %}<|start_of_role|>{{ role }}<|end_of_role|>{{ text + '<|end_of_text|>\\n' }}{% endmacro %}
{%- if tools %}{{ write('available_tools', 'Call after <|tool_call|>: ' + tools | tojson) }}
{%- elif thinking %}{{ write('system', 'Use <think></think> and <response></response>.') }}{% endif %}
{%- for turn in messages %}{{ write(turn.role, turn.content) }}{% endfor %}
{%- if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"""
_OWN = {
    "ministral3": _MINISTRAL,
    "olmo3": _OLMO,
    "olmo3_think": _OLMO.replace("assistant\\n' }}{% endif", "assistant\\n<think>' }}{% endif"),
    "granite3": _GRANITE,
}

_GEMMA_TAGS = ("turn", "channel", "tool", "tool_call", "tool_response")
_MISTRAL_TAGS = ("INST", "THINK", "SYSTEM_PROMPT", "AVAILABLE_TOOLS", "TOOL_RESULTS")
_LFM_TAGS = ("call", "list", "response")
# The special tokens, with the end token first, and the other added ones.
_TOKENS = {
    "qwen": ([tiny.END], ["<think>", "</think>", "<tool_call>", "</tool_call>"]),
    "gemma": (
        ["<eos>", '<|"|>', "<|think|>", *(each for tag in _GEMMA_TAGS for each in (f"<|{tag}>", f"<{tag}|>"))],
        [],
    ),
    "lfm": ([tiny.END, *(f"<|tool_{tag}_{side}|>" for tag in _LFM_TAGS for side in ("start", "end"))], []),
    "ministral": (
        ["</s>", "[TOOL_CALLS]", "[ARGS]", *(f"[{end}{tag}]" for tag in _MISTRAL_TAGS for end in ("", "/"))],
        [],
    ),
    "gptoss": ([f"<|{tag}|>" for tag in ("return", "start", "end", "channel", "message", "constrain", "call")], []),
    "olmo": ([tiny.PAD], ["<function_calls>", "</function_calls>"]),
    "granite": (["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"], []),
}


def tokenizer_of(name):
    tokenizer = tiny.make_tokenizer()
    specials, others = next(tokens for family, tokens in _TOKENS.items() if name.startswith(family))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": specials[0], "extra_special_tokens": specials[1:]})
    tokenizer.add_tokens(others)
    tokenizer.chat_template = _OWN.get(name) or (FOLDER / f"{name}.jinja").read_text()
    return tokenizer


def calling(*calls, **fields):
    """An assistant's message. Each call is a name and arguments."""
    listed = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": "", "tool_calls": listed, **fields}
