"""Conversations to text, and where in that text the assistant speaks."""

import json
import re
from collections.abc import Mapping
from typing import Any, Self

from onefit.errors import OnefitError, blame
from onefit.tokenizer import Tokenizer, check_text, require, shared_prefix, special_tokens

Message = dict[str, Any]
Span = tuple[int, int]

_KEYS = {"role": "role", "content": "content", "from": "role", "value": "content"}  # The last two are ShareGPT's.
_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}  # ShareGPT's, and OpenAI's newest.
_STAND_IN = "\ue000reply\ue000"


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def read_messages(name: str, value: Any) -> list[Message]:
    """Checks a conversation and gives it in the one form that templates expect."""
    if not is_conversation(value):
        raise OnefitError(f"{name} must be a list of messages, each with a role and content.")
    messages = []
    for index, message in enumerate(value):
        with blame(f"{name}[{index}]"):
            messages.append(_read_message(message))
    return messages


def _read_message(given: object) -> Message:
    if not isinstance(given, Mapping):
        raise OnefitError(f"a message must be a dict, not {type(given).__name__}.")
    names = {key: _KEYS.get(str(key).lower(), key) for key in given}
    message: dict[Any, Any] = {names[key]: value for key, value in given.items() if value is not None}
    role = check_text("role", message.get("role")).lower()
    message["role"] = _ROLES.get(role, role)
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise OnefitError("tool_calls must be a list of dicts.")
        message["tool_calls"] = [_read_tool_call(call) for call in calls]
    elif "content" not in names.values() and (role != "assistant" or message.keys() - {"role"}):
        raise OnefitError(f"the message has no content. Its keys are {list(given)}.")
    content = message.get("content", "")
    if isinstance(content, list):
        content = "\n".join(_read_part(part) for part in content)
    return message | {"content": check_text("content", content)}


def _read_part(part: object) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        raise OnefitError('each part of the content must be {"type": "text", "text": ...}.')
    return check_text("text", part.get("text"))


def _read_tool_call(call: object) -> dict[str, Any]:
    """Templates print the arguments as JSON, so arguments that come as a JSON string are parsed first."""
    if not isinstance(call, Mapping):
        raise OnefitError("each tool call must be a dict with the function's name and arguments.")
    if "function" in call:
        return {**call, "function": _read_tool_call(call["function"])}
    return {**call, "arguments": read_json("arguments", call.get("arguments") or {})}


def read_json(name: str, value: Any) -> Any:
    """A value that may come as it is, or as a JSON string."""
    with blame(f"{name} is not valid JSON", ValueError):
        return json.loads(value) if isinstance(value, str) else value


class Template:
    """A tokenizer's chat template, with the tools and other variables of one conversation."""

    def __init__(self, tokenizer: Tokenizer, /, **variables: Any) -> None:
        if not (variables.get("chat_template") or tokenizer.chat_template):
            raise OnefitError("Messages need a chat template, and the tokenizer has none. Set its chat_template.")
        self._tokenizer = tokenizer
        self._variables = variables

    @classmethod
    def of_row(cls, tokenizer: "Tokenizer | None", row: Mapping[str, Any]) -> Self:
        """With the row's own `tools` and `chat_template_kwargs`."""
        variables = read_json("chat_template_kwargs", row.get("chat_template_kwargs", {}))
        if not isinstance(variables, dict):
            raise OnefitError("chat_template_kwargs must be a dict.")
        return cls(require(tokenizer), **{"tools": read_json("tools", row.get("tools")) or None, **variables})

    def _apply(self, messages: list[Message], **options: Any) -> Any:
        from jinja2 import TemplateError

        with blame("The chat template failed", TemplateError, TypeError, ValueError):
            return self._tokenizer.apply_chat_template(messages, **(self._variables | options))

    def render(self, messages: list[Message], **options: Any) -> str:
        return check_text("the conversation", self._apply(messages, tokenize=False, **options))

    def prompt(self, messages: list[Message]) -> str:
        return self.render(messages, add_generation_prompt=True)

    def assistant_mask(self, messages: list[Message]) -> list[bool]:
        """For each token of the conversation, whether it is the assistant's text or ends the assistant's turn."""
        source = self._tokenizer.get_chat_template(tools=self._variables.get("tools"))
        if re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source):
            encoded = self._apply(messages, return_dict=True, return_assistant_tokens_mask=True)
            return [bool(flag) for flag in encoded["assistant_masks"]]
        text = self.render(messages)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        spans = [self._reply_span(messages, turn, text) for turn in turns]
        offsets = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [any(first < end and last > start for start, end in spans) for first, last in offsets["offset_mapping"]]

    def _reply_span(self, messages: list[Message], turn: int, text: str) -> Span:
        """Renders the conversation with a stand-in for one reply, and sees what changed.

        Searching for the reply would be misled by a turn that quotes it. Rendering only up to the reply would be misled
        by templates that treat the last turn differently.
        """
        stand_in = {"role": "assistant", "content": _STAND_IN}
        before, found, after = self.render([*messages[:turn], stand_in, *messages[turn + 1 :]]).partition(_STAND_IN)
        if not found:
            raise OnefitError("The chat template leaves out an assistant turn. Give it {% generation %} tags.")
        # What a template puts between the generation prompt and the text, such as <think>, is the model's to write.
        opening = self.prompt(messages[:turn]) if turn else before
        start = len(opening) if text.startswith(opening) else shared_prefix(before, text)
        end = len(text) - shared_prefix(after[::-1], text[start:][::-1])
        rest = text[end:].lstrip()
        closing = max(
            (token for token in special_tokens(self._tokenizer).values() if rest.startswith(token)), default=""
        )
        return start, (len(text) - len(rest) + len(closing) if closing else end)
