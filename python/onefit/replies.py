"""What a model wrote, as an assistant message with its tool calls."""

import json
import re
from typing import Any

from onefit.chat import Message

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>\s*", re.DOTALL)  # Qwen and Hermes.
_LISTED_CALLS = "[TOOL_CALLS]"  # Mistral.
_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def parse_reply(text: str) -> Message:
    """A call that is not well formed stays in the content, as text."""
    message: Message = {"role": "assistant"}
    if reasoning := _REASONING.match(text):
        message["reasoning_content"], text = reasoning[1].strip(), text[reasoning.end() :]
    try:
        content, found = _split(text)
        calls = [{"type": "function", "function": read_call(each)} for each in found]
    except (ValueError, RecursionError):
        calls = []
    return message | ({"content": content.strip(), "tool_calls": calls} if calls else {"content": text})


def _split(text: str) -> tuple[str, list[Any]]:
    if tagged := _TAGGED_CALL.findall(text):
        return _TAGGED_CALL.sub("", text), [json.loads(each) for each in tagged]
    content, marker, listed = text.partition(_LISTED_CALLS)
    found = json.loads(listed if marker else text)
    if marker:
        return content, found if isinstance(found, list) else [found]
    # Llama 3 writes one bare object, which only this key tells from an answer in JSON.
    return "", [found] if isinstance(found, dict) and "parameters" in found else []


def read_call(call: Any) -> dict[str, Any]:
    """Its name and arguments, or a ValueError."""
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        arguments = call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, dict):
            return {"name": call["name"], "arguments": arguments}
    raise ValueError(call)
