"""Anthropic's Messages API, as a chat request and its reply."""

import itertools
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from onefit.config.options import Options, unsupported
from onefit.config.structured import without_nulls
from onefit.errors import OnefitError, blame
from onefit.server.async_client import Usage
from onefit.server.choices import Json, new_call_id
from onefit.server.errors import ApiError
from onefit.server.protocol import Effort, TranslatedRequest
from onefit.server.requests import RequestProcessor
from onefit.server.writers import BlockWriter, Parts

# By a block's kind: the type of its deltas, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@dataclass(init=False)
class Tool(Options):
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None

    UNNEEDED = frozenset({"cache_control", "eager_input_streaming"})
    REFUSED: ClassVar[Mapping[str, object]] = {"allowed_callers": "direct", "defer_loading": False, "type": "custom"}

    def as_chat(self) -> Json:
        if self.name is None:
            raise OnefitError("Each of tools needs a name.")
        function: Json = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        function |= {"strict": self.strict, "input_examples": self.input_examples}
        return {"type": "function", "function": without_nulls(function)}


@dataclass(init=False)
class ToolChoice(Options):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


@dataclass(init=False)
class Thinking(Options):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    display: Literal["summarized", "omitted"] = "summarized"
    budget_tokens: int | None = None

    def budget(self) -> int | None:
        if self.budget_tokens is not None and self.budget_tokens < 0:
            raise unsupported("thinking.budget_tokens", self.budget_tokens, "It cannot be negative.")
        return 0 if self.type == "disabled" else self.budget_tokens


@dataclass(init=False)
class ContextManagement(Options):
    edits: list[dict[str, Any]] | None = None

    def kept_thinking_turns(self) -> int | None:
        """How many of the assistant's last turns keep their reasoning. None leaves it to the chat template."""
        kept = None
        for edit in self.edits or ():
            if edit.get("type") != "clear_thinking_20251015":
                raise unsupported(
                    "context_management", edit.get("type"), "Only clear_thinking_20251015 is an edit here."
                )
            match without_nulls(edit).get("keep", {"type": "thinking_turns", "value": 1}):
                case "all" | {"type": "all"}:
                    kept = sys.maxsize
                case {"type": "thinking_turns", "value": int(turns)} if turns > 0:
                    kept = turns
                case keep:
                    raise unsupported("context_management: keep", keep, 'Give "all", or thinking_turns above 0.')
        return kept


@dataclass(init=False)
class OutputConfig(Options):
    effort: Effort | None = None
    format: dict[str, Any] | None = None

    def response_format(self) -> Json | None:
        match self.format:
            case None:
                return None
            case {"type": "json_schema", "schema": dict(schema)}:
                return {"type": "json_schema", "json_schema": {"schema": schema}}
        raise unsupported("output_config.format", self.format, 'Its type is "json_schema", and it has a schema.')


@dataclass(init=False)
class MessagesRequest(TranslatedRequest):
    messages: list[dict[str, Any]] | None = None
    system: str | list[Any] | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    output_config: dict[str, Any] | None = None
    context_management: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    UNNEEDED = frozenset({"cache_control", "inference_geo", "speed"})
    REFUSED: ClassVar[Mapping[str, object]] = dict.fromkeys(("container", "mcp_servers"))

    def _translate(self) -> Json:
        choice = self._nested(ToolChoice, "tool_choice", self.tool_choice)
        thinking = self._nested(Thinking, "thinking", self.thinking)
        output = self._nested(OutputConfig, "output_config", self.output_config)
        tools = [self._nested(Tool, "tools", each).as_chat() for each in self.tools or ()]
        messages = self._chat_messages()
        last = messages[-1]
        continues = last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last
        switch = {} if thinking.type is None else {"enable_thinking": thinking.type != "disabled"}
        context = self._nested(ContextManagement, "context_management", self.context_management)
        if (kept := context.kept_thinking_turns()) is not None:
            _clear_thinking(messages, kept)
            switch["preserve_thinking"] = True  # Templates that can write earlier reasoning know it by this name.
        return {
            "messages": messages,
            "add_generation_prompt": not continues,
            "continue_final_message": continues,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": tools,
            "tool_choice": choice.as_chat(),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": output.response_format(),
            "reasoning_effort": output.effort,
            "thinking_token_budget": thinking.budget(),
            "include_reasoning": thinking.display != "omitted",
            "chat_template_kwargs": switch | (self.chat_template_kwargs or {}),
        }

    def _chat_messages(self) -> list[Json]:
        with blame("system"):
            messages = [{"role": "system", "content": _text_parts(self.system)}] if self.system else []
        if not self.messages:
            raise OnefitError("messages must be a list of messages, each with a role and content.")
        tool_names: dict[str, str] = {}
        # As in the API, neighbours of one role are one turn. Many templates insist that roles alternate.
        for role, run in itertools.groupby(enumerate(self.messages), lambda each: each[1].get("role")):
            results: list[Json] = []
            rest: Json = {"role": role, "content": []}
            for index, message in run:
                with blame(f"messages[{index}]"):
                    _read_turn(message, results, rest, tool_names)
            messages += results if results and not rest["content"] else [*results, rest]
        return messages


def _clear_thinking(messages: list[Json], kept: int) -> None:
    """Of all but the last turns that have any. A turn lasts through its tool calls."""
    runs = itertools.groupby(messages, lambda message: message["role"] == "user")
    turns = [[each for each in run if "reasoning_content" in each] for _, run in runs]
    for message in itertools.chain(*list(filter(None, turns))[:-kept]):
        del message["reasoning_content"]


def _text_parts(content: object) -> list[Json]:
    parts = []
    for block in _blocks(content):
        match block:
            case {"type": "text", "text": str(text)}:
                parts.append({"type": "text", "text": text})
            case _:
                raise _unreadable(block, "text blocks")
    return parts


def _blocks(content: object) -> list[Any]:
    if not isinstance(content, str | list):
        raise OnefitError("content must be a string or a list of blocks.")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _unreadable(block: object, readable: str) -> OnefitError:
    kind = block.get("type") if isinstance(block, dict) else None
    return OnefitError(f"a block of type {kind!r} cannot be read here, or lacks a field. Give {readable}.")


def _read_turn(message: Json, results: list[Json], rest: Json, tool_names: dict[str, str]) -> None:
    """`results` gains a tool message for each result, `rest` the other blocks, and `tool_names` the calls, by id."""
    role = message.get("role")
    if role not in ("user", "assistant", "system"):
        raise unsupported("role", role, "Give user, assistant or system.")
    for block in _blocks(message.get("content")):
        match role, block:
            case _, {"type": "text", "text": str(text)}:
                rest["content"].append({"type": "text", "text": text})
            case "user", {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                rest["content"].append({"type": "image_url", "image_url": f"data:;base64,{data}"})
            case "user", {"type": "image", "source": {"type": "url", "url": str(url)}}:
                rest["content"].append({"type": "image_url", "image_url": url})
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                rest["reasoning_content"] = rest.get("reasoning_content", "") + text
            case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                tool_names[call_id] = name
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                rest.setdefault("tool_calls", []).append(call)
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                result = {"role": "tool", "tool_call_id": call_id, "name": tool_names.get(call_id)}
                content = _text_parts(block.get("content") or "")
                results.append(result | {"content": content, "is_error": block.get("is_error")})
            case _:
                raise _unreadable(
                    block, "text, an assistant's thinking and tool_use, or a user's image and tool_result"
                )


class MessagesWriter(BlockWriter):
    def __init__(self, processor: RequestProcessor, fields: Json) -> None:
        super().__init__(processor.chat(MessagesRequest(**fields).as_chat(), has_blocks=True), "msg_")
        self._blocks: list[Json] = []

    def opening(self, first: Parts, usage: Usage) -> list[Json]:
        message = self._message([], usage) | {"stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": message}]

    def closing(self, usage: Usage) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": _usage(usage)}, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> Json:
        return error.anthropic_body()

    def _begin_block(self, tool_name: str) -> Iterator[Json]:
        block: Json = {"type": "text", "text": ""}
        if self._kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif self._kind == "call":
            block = {"type": "tool_use", "id": new_call_id(), "name": tool_name, "input": {}}
        self._blocks.append(block)
        yield self._event("content_block_start", content_block=dict(block))

    def _extend_block(self, text: str) -> Json:
        kind, key = _DELTAS[str(self._kind)]
        return self._event("content_block_delta", delta={"type": kind, key: text})

    def _end_block(self, text: str, *, is_cut: bool) -> Iterator[Json]:
        if self._kind != "call":
            self._blocks[-1][_DELTAS[str(self._kind)][1]] = text
        else:
            with suppress(ValueError, RecursionError):  # A call that was cut short has no input.
                self._blocks[-1]["input"] = json.loads(text)
        yield self._event("content_block_stop")

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "index": len(self._blocks) - 1, **fields}

    def _response(self, usage: Usage) -> Json:
        return self._message(self._blocks, usage) | self._stop()

    def _message(self, blocks: list[Json], usage: Usage) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.generation.model}
        return {**head, "content": blocks, "usage": _usage(usage)}

    def _stop(self) -> Json:
        match self._last_part:
            case {"finish_reason": "stop", "stop_reason": str(sequence)}:
                return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
        reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
        return {"stop_reason": reasons[self._last_part["finish_reason"]], "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """Here the three kinds of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.new_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
