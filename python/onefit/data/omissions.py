"""What a chat template leaves out of a conversation."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from onefit.data.chat import REASONING_KEYS, Message, Template
from onefit.data.reasoning_tags import GEMMA, THINK

_MARK = "mark7f3a9c1e{}x"  # Letters and digits pass unchanged through whatever a template trims or escapes.
_THINK_TAG = re.compile(r"(</?think>|<\|channel>|<channel\|>)")
_END_TAGS = (THINK.close, GEMMA.close)

Field = Literal["content", "reasoning", "tool_calls"]


class Omission(NamedTuple):
    turn: int
    field: Field


def find_omissions(template: Template, messages: list[Message], **options: Any) -> list[Omission]:
    """Renders the conversation with numbered marks around each of its texts, and sees which marks are gone.

    Searching for the texts themselves would miss those that are escaped, and find short ones by chance.
    """
    marker = _Marker()
    text = template.render([marker.message(turn, message) for turn, message in enumerate(messages)], **options)
    written = set(map(int, re.findall(_MARK.format(r"(\d+)"), text)))
    return list(dict.fromkeys(place for number, place in enumerate(marker.places) if number not in written))


class _Marker:
    def __init__(self) -> None:
        self.places: list[Omission] = []  # What it means if the mark of that number is gone.

    def message(self, turn: int, message: Message) -> Message:
        marked, content = dict(message), message["content"]
        if isinstance(content, str):
            marked["content"] = self._content(turn, content, message["role"])
        else:
            marked["content"] = [
                part | {"text": self._content(turn, part["text"], message["role"])} if "text" in part else part
                for part in content
            ]
        if message.get("reasoning_content", "").strip():
            reasoning = self._around(message["reasoning_content"], Omission(turn, "reasoning"))
            marked |= {key: reasoning for key in REASONING_KEYS if key in message}
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, Omission(turn, "tool_calls")) for call in message["tool_calls"]]
        return marked

    def _mark(self, place: Omission) -> str:
        self.places.append(place)
        return _MARK.format(len(self.places) - 1)

    def _around(self, text: str, place: Omission) -> str:
        return f"{self._mark(place)}{text}{self._mark(place)}"

    def _content(self, turn: int, text: str, role: str) -> str:
        """Templates cut a reply at its think tags, so the text on each side of them is marked by itself."""
        pieces = _THINK_TAG.split(text) if role == "assistant" else [text]
        answer = max((index for index, piece in enumerate(pieces) if piece in _END_TAGS), default=0)
        for index in range(0, len(pieces), 2):
            if pieces[index].strip() or index + 1 == answer:
                pieces[index] = self._around(
                    pieces[index], Omission(turn, "reasoning" if index < answer else "content")
                )
        return "".join(pieces)

    def _call(self, call: Mapping[str, Any], place: Omission) -> dict[str, Any]:
        if "function" in call:
            return {**call, "function": self._call(call["function"], place)}
        arguments = {"value": self._mark(place)} if call["arguments"] else {}
        return {**call, "name": call["name"] + self._mark(place), "arguments": arguments}
