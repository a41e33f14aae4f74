"""OpenAI's Responses API, as a chat request and its reply. Nothing is stored."""

import itertools
import uuid
from collections.abc import Iterator, Mapping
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

_NOT_STORED = "The server stores nothing. Send the whole conversation as input."


@dataclass(init=False)
class FunctionTool(Options):
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    REFUSED: ClassVar[Mapping[str, object]] = {"allowed_callers": "direct", "defer_loading": False, "type": "function"}

    def as_chat(self) -> Json:
        if self.name is None:
            raise OnefitError("Each of tools needs a name.")
        return {"type": "function", "function": without_nulls({name: getattr(self, name) for name in self.types()})}


@dataclass(init=False)
class Reasoning(Options):
    effort: Effort | None = None

    UNNEEDED = frozenset({"generate_summary", "summary"})  # The whole text is returned.
    REFUSED: ClassVar[Mapping[str, object]] = {"context": "auto", "mode": "standard"}


@dataclass(init=False)
class TextConfig(Options):
    format: dict[str, Any] | None = None

    REFUSED: ClassVar[Mapping[str, object]] = {"verbosity": "medium"}

    def response_format(self) -> Json | None:
        match self.format:
            case None | {"type": "text" | "json_object"}:
                return self.format
            case {"type": "json_schema", "schema": dict(schema)}:
                return {"type": "json_schema", "json_schema": {"schema": schema}}
        raise unsupported(
            "text.format", self.format, 'Its type is "text", "json_object", or "json_schema" with schema.'
        )


@dataclass(init=False)
class ResponsesRequest(TranslatedRequest):
    input: str | list[dict[str, Any]] | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: list[str] | str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None
    reasoning: dict[str, Any] | None = None
    text: dict[str, Any] | None = None
    include: list[Literal["reasoning.encrypted_content"]] | None = None  # Reasoning always comes, as plain text.

    # `store` is true by default, so it is taken. The response has it false, and all that would use it is refused.
    UNNEEDED = frozenset({"client_metadata", "store", "stream_options"})
    REFUSED: ClassVar[Mapping[str, object]] = {
        "background": False,
        "top_logprobs": 0,
        "truncation": "disabled",
        **dict.fromkeys(("context_management", "prompt")),
    }

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("conversation", "previous_response_id"):
            raise unsupported(name, value, _NOT_STORED)
        super().__setattr__(name, value)

    def _translate(self) -> Json:
        if self.max_tool_calls is not None and self.max_tool_calls < 1:
            raise unsupported("max_tool_calls", self.max_tool_calls, 'Give at least 1, or tool_choice="none".')
        tools = [self._nested(FunctionTool, "tools", each).as_chat() for each in self.tools or ()]
        choice = self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "function":
            choice = {"type": "function", "function": {"name": choice.get("name")}}
        return {
            "messages": self._chat_messages(),
            "max_tokens": self.max_output_tokens,
            "stop": self.stop,
            "tools": tools,
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self._nested(TextConfig, "text", self.text).response_format(),
            "reasoning_effort": self._nested(Reasoning, "reasoning", self.reasoning).effort,
        }

    def _chat_messages(self) -> list[Json]:
        if self.input is None or self.input == []:
            raise OnefitError("input must be a string or a list of items.")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        tool_names: dict[str, str] = {}
        for index, item in enumerate(items):
            with blame(f"input[{index}]"):
                _add_item(messages, without_nulls(item), tool_names)
        return messages


def _add_item(messages: list[Json], item: Json, tool_names: dict[str, str]) -> None:
    """The items of one reply make one assistant message. `tool_names` gains the calls, by id."""

    def reply() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    match {"type": "message"} | item:
        case {"type": "message", "role": "assistant", "content": content}:
            reply()["content"] += _text_parts(content)
        case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
            messages.append({"role": role, "content": _text_parts(content, takes_images=role == "user")})
        case {"type": "reasoning"}:
            if parts := _text_parts(item.get("content") or item.get("summary") or []):
                text = "".join(part["text"] for part in parts)
                reply()["reasoning_content"] = reply().get("reasoning_content", "") + text
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            tool_names[call_id] = name
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            reply().setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            result = {"role": "tool", "tool_call_id": call_id, "name": tool_names.get(call_id)}
            messages.append(result | {"content": _text_parts(output)})
        case {"type": "item_reference"}:
            raise OnefitError(f"an item_reference cannot be read. {_NOT_STORED}")
        case {"type": kind}:
            raise OnefitError(
                f"an item of type {kind!r} cannot be read, or lacks a field. Give message, reasoning, function_call "
                "and function_call_output items."
            )


def _text_parts(content: object, *, takes_images: bool = False) -> list[Json]:
    parts = []
    for part in content if isinstance(content, list) else [{"type": "input_text", "text": content}]:
        match part:
            case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text", "text": str(text)} | {
                "type": "refusal",
                "refusal": str(text),
            }:
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": str(url)} if takes_images:
                parts.append({"type": "image_url", "image_url": url})
            case _:
                raise OnefitError(
                    "content must be a string, or parts of type input_text or output_text, or a user's input_image."
                )
    return parts


class ResponsesWriter(BlockWriter):
    def __init__(self, processor: RequestProcessor, fields: Json) -> None:
        self._body = ResponsesRequest(**fields)
        generation = processor.chat(self._body.as_chat(), has_blocks=True, max_calls=self._body.max_tool_calls)
        super().__init__(generation, "resp_")
        self._items: list[Json] = []
        self._numbers = itertools.count()

    def opening(self, first: Parts, usage: Usage) -> list[Json]:
        response = self._snapshot("in_progress", [])
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def closing(self, usage: Usage) -> list[Json]:
        response = self._response(usage)
        return [self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> Json:
        cause = {"code": "invalid_prompt" if error.status == 400 else "server_error", "message": str(error)}
        return self._event("failed", response=self._snapshot("failed", self._items) | {"error": cause})

    def _begin_block(self, tool_name: str) -> Iterator[Json]:
        name = uuid.uuid4().hex
        item: Json = {"id": f"msg_{name}", "type": "message", "role": "assistant", "content": []}
        if self._kind == "reasoning":
            item = {"id": f"rs_{name}", "type": "reasoning", "summary": [], "content": []}
        elif self._kind == "call":
            item = {"id": f"fc_{name}", "type": "function_call", "call_id": new_call_id(), "name": tool_name}
            item["arguments"] = ""
        self._items.append(item | {"status": "in_progress"})
        yield self._item_event("output_item.added")
        if self._kind != "call":
            yield self._part_event("content_part.added", part=self._part(""))

    def _extend_block(self, text: str) -> Json:
        return self._text_event("delta", delta=text)

    def _end_block(self, text: str, *, is_cut: bool) -> Iterator[Json]:
        item = self._items[-1]
        item["status"] = "incomplete" if is_cut else "completed"
        if self._kind == "call":
            item["arguments"] = text
            yield self._text_event("done", name=item["name"], arguments=text)
        else:
            item["content"] = [self._part(text)]
            yield self._text_event("done", text=text)
            yield self._part_event("content_part.done", part=self._part(text))
        yield self._item_event("output_item.done")

    def _part(self, text: str) -> Json:
        if self._kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str) -> Json:
        return self._event(kind, output_index=len(self._items) - 1, item=dict(self._items[-1]))

    def _part_event(self, kind: str, **fields: Any) -> Json:
        place = {"output_index": len(self._items) - 1, "item_id": self._items[-1]["id"]}
        return self._event(kind, **place, **({} if self._kind == "call" else {"content_index": 0}), **fields)

    def _text_event(self, stage: str, **fields: Any) -> Json:
        if self._kind == "content":
            return self._part_event(f"output_text.{stage}", **fields, logprobs=[])
        subject = "function_call_arguments" if self._kind == "call" else "reasoning_text"
        return self._part_event(f"{subject}.{stage}", **fields)

    def _response(self, usage: Usage) -> Json:
        is_cut = self._last_part["finish_reason"] == "length"
        return self._snapshot("incomplete" if is_cut else "completed", self._items) | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.new_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.new_tokens,
            },
        }

    def _snapshot(self, status: str, items: list[Json]) -> Json:
        """A response repeats its request's settings."""
        body = self._body
        repeated = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "text")
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self.generation.model,
            "status": status,
            "output": items,
            "store": False,
            "max_tool_calls": body.max_tool_calls,
            "tools": body.tools or [],
            **{name: getattr(body, name) for name in (*repeated, "temperature", "tool_choice", "top_p")},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
