"""Messages in the form that one chat template reads, where it would lose or misplace a part of the usual form.

Each change goes by the template's source, since checkpoints carry many revisions and edited copies of each template.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from onefit.data.reasoning_tags import MISTRAL, THINK

Message = dict[str, Any]

GEMMA_CALL = "<|tool_call>call:"

_LEADING_THINK_BLOCK = re.compile(r"\s*(?:<think>)?((?:(?!<think>).)*?)</think>(.*)", re.DOTALL)
_TEXT_MARK = "text7f3a9c1e{}x"
_NO_RESULTS_ID = "call7f3a9c1e"


def text_of(message: Message) -> str:
    """Parts are joined as vLLM joins them."""
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def adapt_messages(source: str, messages: list[Message]) -> list[Message]:
    messages = [
        _with_readable_reasoning(source, _with_readable_calls(source, each)) if each["role"] == "assistant" else each
        for each in messages
    ]
    return _with_named_results(messages) if GEMMA_CALL in source else messages


def render_text_before_calls(messages: list[Message], render: Callable[[list[Message]], str]) -> str:
    """For Gemma 4's template. It takes the text of a calling turn for the answer that follows the results, and closes
    the turn after it. The model wrote that text before its calls, and is to go on after the results."""
    marked, texts = list(messages), {}
    for turn, message in enumerate(messages):
        if "tool_calls" in message and "tool_responses" not in message and (text := text_of(message).strip()):
            first, *others = message["tool_calls"]
            function = _function(first) | {"name": _TEXT_MARK.format(turn) + _function(first)["name"]}
            marked[turn] = message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
            texts[str(turn)] = text
    marks = re.escape(GEMMA_CALL) + _TEXT_MARK.format(r"(\d+)")
    return re.sub(marks, lambda mark: texts.get(mark[1], "") + GEMMA_CALL, render(marked))


def _function(call: Message) -> Message:
    function: Message = call.get("function", call)
    return function


def _with_readable_reasoning(source: str, reply: Message) -> Message:
    reasoning = reply.get("reasoning_content")
    if "reasoning_content" in source:
        # Qwen3.8's template does not look for a think block in the content, and would write an empty one before it.
        if reasoning or THINK.close not in source or re.search(r"split\(.</think>", source):
            return reply
        block = _LEADING_THINK_BLOCK.match(text_of(reply))
        return reply | {"reasoning_content": block[1].strip("\n"), "content": block[2].lstrip("\n")} if block else reply
    if not reasoning or not re.search(r"""[.'"]thinking\b""", source):
        return reply
    if MISTRAL.open not in source:
        return reply | {"thinking": reasoning}
    return reply | {"content": [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text_of(reply)}]}


def _with_readable_calls(source: str, reply: Message) -> Message:
    """The templates of Granite 3 and the first of LFM2 list tools, and expect calls to be part of the content."""
    if "tool_calls" not in reply or "tool_calls" in source:
        return reply
    calls = [{key: _function(call)[key] for key in ("name", "arguments")} for call in reply["tool_calls"]]
    if "<|tool_call|>" in source:
        written = f"<|tool_call|>{json.dumps(calls, ensure_ascii=False)}"
    elif "<|tool_list_start|>" in source:
        written = f"<|tool_call_start|>[{', '.join(map(_as_python, calls))}]<|tool_call_end|>"
    else:
        return reply
    return {key: value for key, value in reply.items() if key != "tool_calls"} | {"content": text_of(reply) + written}


def _as_python(call: Mapping[str, Any]) -> str:
    return f"{call['name']}({', '.join(f'{key}={value!r}' for key, value in call['arguments'].items())})"


def _with_named_results(messages: list[Message]) -> list[Message]:
    """Gemma 4's template finds a result's tool by id, so with no ids it gives all results to the turn's last call.
    Here each result gets its tool's name, by id or else by position, and no call an id that a result has."""
    named, calls, position = [], [], 0
    for message in messages:
        if message["role"] != "tool":
            calls, position = message.get("tool_calls", []), 0
            named.append(
                message | {"tool_calls": [call | {"id": _NO_RESULTS_ID} for call in calls]} if calls else message
            )
            continue
        by_id = [call for call in calls if "id" in call and call["id"] == message.get("tool_call_id")]
        answered = by_id or ([] if "name" in message else calls[position : position + 1])
        named.append(message | {"name": _function(answered[0])["name"]} if answered else message)
        position += 1
    return named
