"""Conversations in one form, and the chat template that writes them."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from onefit.data.template_inputs import GEMMA_CALL, adapt_messages, render_text_before_calls, text_of
from onefit.errors import OnefitError, blame
from onefit.models.tokenizer import Tokenizer, check_text

Message = dict[str, Any]
Span = tuple[int, int]  # Of characters.

_KEYS = {
    **{key: key for key in ("role", "content", "weight")},
    **{"from": "role", "value": "content"},  # ShareGPT's.
}
_ROLES = {
    **{"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"},  # ShareGPT's.
    **{"developer": "system", "function": "tool", "model": "assistant"},  # OpenAI's and Gemma's.
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
IMAGE_KEYS = ("image", "images")
MEDIA_KEYS = (*IMAGE_KEYS, "video", "videos", "audio", "audios")


class ImagePart(dict[str, str]):
    """A part of a message, as templates know it. Only code that goes on to give the model the image makes one."""

    def __init__(self, source: object) -> None:
        super().__init__(type="image")
        self.source = source

    def __eq__(self, other: object) -> bool:
        """The sides of a pair share their prompt only as far as they share its images."""
        return isinstance(other, ImagePart) and (self.source is other.source or self.source == other.source)

    def __ne__(self, other: object) -> bool:
        return not self == other


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def read_messages(name: str, value: Any) -> list[Message]:
    """Checks a conversation and gives it in the one form that templates expect. Content is text, or several parts."""
    if not is_conversation(value):
        raise OnefitError(f"{name} must be a list of messages, each with a role and content.")
    messages = []
    for index, message in enumerate(value):
        with blame(f"{name}[{index}]"):
            messages.append(_read_message(message))
    return messages


def is_filled(value: object) -> bool:
    """With media. A flag or a count is metadata, and NaN is pandas' null."""
    return not (isinstance(value, int | float | None) or (isinstance(value, str | list | tuple) and not value))


def refuse_media(fields: Mapping[str, Any], but: Collection[str] = (), advice: str = "") -> None:
    """`fields` are those of a message or a row. `advice` is for images."""
    for name in MEDIA_KEYS:
        if name not in but and is_filled(fields.get(name)):
            raise OnefitError(
                f"the model is opened for text, and would never see the {name}. Remove or rename {name}."
                + (advice if name in IMAGE_KEYS else "")
            )


def _read_message(given: object) -> Message:
    if not isinstance(given, Mapping):
        raise OnefitError(f"a message must be a dict, not {type(given).__name__}.")
    refuse_media(given)
    # Beside a filled `role` or `content`, ShareGPT's key of that meaning is only metadata.
    names = {key: name if given.get(name := _KEYS.get(str(key).lower(), key)) is None else key for key in given}
    message: dict[Any, Any] = {names[key]: value for key, value in given.items() if value is not None}
    role = check_text("role", message.get("role")).lower()
    message["role"] = _ROLES.get(role, role)
    if role == "function_call":
        message["function_call"] = read_json("a function_call turn", message.pop("content", None))
    if calls := _pop_tool_calls(message):
        message["tool_calls"] = calls
    elif "content" not in names.values() and (role != "assistant" or message.keys() - {"role", *REASONING_KEYS}):
        raise OnefitError(f"the message has no content. Its keys are {list(given)}.")
    if message["role"] == "assistant":
        _take_out_thinking_parts(message)
    # The other keys stay, since each template reads only one of them.
    reasoning = {check_text(key, message[key]) for key in REASONING_KEYS if message.get(key)}
    if len(reasoning) > 1:
        raise OnefitError(f"the message has differing texts under {' and '.join(REASONING_KEYS)}. Keep one.")
    if reasoning:
        message["reasoning_content"] = reasoning.pop()
    return message | {"content": _read_content(message.get("content", message.get("refusal", "")))}


def _take_out_thinking_parts(message: Message) -> None:
    """Mistral's form of reasoning."""
    if isinstance(parts := message.get("content"), list):
        thoughts = [each for each in parts if isinstance(each, Mapping) and each.get("type") == "thinking"]
        if thoughts and not message.get("thinking"):
            message["thinking"] = "".join(check_text("thinking", each.get("thinking")) for each in thoughts)
            message["content"] = [each for each in parts if each not in thoughts]


def _read_content(content: object) -> str | list[dict[str, str]]:
    if not isinstance(content, list):
        return check_text("content", content)
    if any(isinstance(part, ImagePart) for part in content):
        return [
            part if isinstance(part, ImagePart) else {"type": "text", "text": str(_read_content([part]))}
            for part in content
        ]
    if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        raise OnefitError('each part of the content must be {"type": "text", "text": ...}.')
    texts = [check_text("text", part.get("text")) for part in content]
    return [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)


def _pop_tool_calls(message: Message) -> list[dict[str, Any]]:
    """`function_call` is OpenAI's older field, with one function. ShareGPT's may list several."""
    calls, functions = message.pop("tool_calls", None) or [], message.pop("function_call", None) or []
    if not isinstance(calls, list | tuple):
        raise OnefitError("tool_calls must be a list of dicts.")
    older = [
        {"type": "function", "function": each} for each in (functions if isinstance(functions, list) else [functions])
    ]
    return [_read_tool_call(call) for call in calls or older]


def _read_tool_call(call: object) -> dict[str, Any]:
    """Templates print the arguments as JSON, so arguments that come as a JSON string are parsed first."""
    if isinstance(call, Mapping) and "function" in call:
        return {**call, "function": _read_tool_call(call["function"])}
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
        raise OnefitError("each tool call must be a dict with the function's name and arguments.")
    function = dict(call)
    arguments = function.get("arguments") or function.pop("parameters", None) or {}  # The second is Llama's name.
    return function | {"arguments": read_json("arguments", arguments)}


def read_json(name: str, value: Any) -> Any:
    """A value that may come as it is, or as a JSON string."""
    with blame(f"{name} is not valid JSON", ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value


class Template:
    """A tokenizer's chat template, with the tools and other variables of one conversation."""

    def __init__(self, tokenizer: Tokenizer, /, **variables: Any) -> None:
        if not (variables.get("chat_template") or tokenizer.chat_template):
            raise OnefitError("Messages need a chat template, and the tokenizer has none. Set its chat_template.")
        self.tokenizer = tokenizer
        self.variables = variables

    @cached_property
    def source(self) -> str:
        with blame("The chat template failed", ValueError):
            return self.tokenizer.get_chat_template(self.variables.get("chat_template"), self.variables.get("tools"))

    def render(self, messages: list[Message], **options: Any) -> str:
        """Refuses tools that the template does not write."""
        messages = self.readable(messages)
        if GEMMA_CALL in self.source and not self._has_generation_tags:
            text = render_text_before_calls(messages, lambda marked: self._apply(marked, **options))
        else:
            text = self._apply(messages, **options)
        if self.variables.get("tools") and self._ignores_tools:
            raise OnefitError(
                "tools were given, and the chat template does not write them, so the model would never see them. "
                "Use one that lists tools and writes tool calls, or leave them out."
            )
        return check_text("the conversation", text)

    def prompt(self, messages: list[Message]) -> str:
        return self.render(messages, add_generation_prompt=True)

    def generation_spans(self, messages: list[Message]) -> list[Span] | None:
        """What the template's {% generation %} tags enclose, if it has any."""
        from transformers.utils.chat_template_utils import render_jinja_template

        if not self._has_generation_tags:
            return None
        variables: dict[str, Any] = self.tokenizer.special_tokens_map | self.variables | {"chat_template": self.source}
        with blame("The chat template failed", Exception):
            rendered: Any = render_jinja_template(
                [self.readable(messages)], return_assistant_tokens_mask=True, **variables
            )
        return list(rendered[1][0])

    def readable(self, messages: list[Message]) -> list[Message]:
        """As the template gets them."""
        return adapt_messages(self.source, self._with_readable_content(messages))

    @cached_property
    def writes_later_system_turns(self) -> bool:
        """Other templates refuse a second one, or keep only one."""
        turns = [("system", "first0turn"), ("user", "?"), ("system", "second0turn"), ("assistant", "."), ("user", "?")]
        try:
            text = self._apply([{"role": role, "content": text} for role, text in turns], continue_final_message=False)
        except OnefitError:
            return False
        return "first0turn" in text and "second0turn" in text

    @cached_property
    def _has_generation_tags(self) -> bool:
        return re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source) is not None

    def _apply(self, messages: list[Message], **options: Any) -> str:
        with blame("The chat template failed", Exception):  # It is a program, and may raise anything.
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **(self.variables | options)))

    def _probe(self, content: object, **options: Any) -> str:
        """One question, or nothing if the template refuses it."""
        try:
            return self._apply([{"role": "user", "content": content}], continue_final_message=False, **options)
        except OnefitError:
            return ""

    @cached_property
    def _ignores_tools(self) -> bool:
        return "" != self._probe("?") == self._probe("?", tools=None)

    @cached_property
    def _reads_parts(self) -> bool:
        """Other templates fail on a list of parts, skip it, or print it as Python does."""
        parts = [{"type": "text", "text": text} for text in ("first0part", "second0part")]
        return re.search(r"first0part\s*second0part", self._probe(parts)) is not None

    def _with_readable_content(self, messages: list[Message]) -> list[Message]:
        """Even a template that reads parts may take only the first of a system message."""

        def readable(message: Message) -> str | list[dict[str, str]]:
            content: str | list[dict[str, str]] = message["content"]
            if not isinstance(content, str):
                has_image = any(isinstance(part, ImagePart) for part in content)
                if has_image or (message["role"] in ("user", "assistant") and self._reads_parts):
                    return content
            return [{"type": "text", "text": text_of(message)}] if self._needs_parts else text_of(message)

        return [message | {"content": readable(message)} for message in messages]

    @cached_property
    def _needs_parts(self) -> bool:
        """Some that take images pass over a text that is not in a part."""
        return "image" in self.source and "only0text" not in self._probe("only0text") and self._reads_parts
