"""A tool call in another notation than JSON, turned into JSON while it is being written."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from onefit.inference.call_notations import CallNotation, Json, parameter_types, typed
from onefit.inference.call_stream import CallPart

_LONGEST_TAG = len("\n</parameter>")


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class NotationStream:
    """Follows the first call of a block, if that names a tool, and sends what is certain of its arguments.

    Strings come in pieces. At anything that the notation's patterns do not cover it waits, and `finish` sends the rest.
    """

    unread = ""  # All of a block belongs to its calls.

    def __init__(self, notation: CallNotation, tools: Mapping[str, Json]) -> None:
        self.begun = 0
        self._notation = notation
        self._tools = tools
        self._schema: object = None
        self._held = ""
        self._sent: list[str] = []
        self._label: str | None = None  # The key of the open argument, as JSON.
        self._types: set[str] = set()
        self._value: list[str] = []  # The text of an open value that may be no string.

    def add(self, text: str) -> Iterator[CallPart]:
        self._held += text
        if not self.begun:
            head = re.match(self._notation.head, self._held)
            if not (head and head[1] in self._tools):
                return
            self.begun, self._held = 1, self._held[head.end() :]
            self._schema = self._tools[head[1]].get("parameters")
            yield "call_name", head[1]
            yield self._send("{")
        yield from (self._send(each) for each in self._arguments() if each)

    def finish(self, calls: Sequence[Json]) -> Iterator[CallPart]:
        """`calls` are those of the whole block: none, if that is cut short or not well formed."""
        if calls and self.begun:
            whole, sent = _as_json(calls[0]["arguments"]), "".join(self._sent)
            # A key that came twice has its last value, in JSON too.
            yield "call_arguments", whole[len(sent) :] if whole.startswith(sent) else f", {whole[1:]}"
        elif self._label is not None and (rest := self._within_value(self._held)):
            yield "call_arguments", rest

    def _send(self, text: str) -> CallPart:
        self._sent.append(text)
        return "call_arguments", text

    def _arguments(self) -> Iterator[str]:
        while syntax := self._notation.arguments:
            if self._label is None:
                if not (found := re.match(syntax.opening, self._held)):
                    return
                self._held = self._held[found.end() :]
                label = f"{', ' if self._sent[1:] else ''}{_as_json(found['key'])}: "
                if word := found.groupdict().get("word"):
                    yield label + _as_json(typed(word, set()))
                    continue
                self._label = label
                self._types = {"string"} if self._notation.quote else parameter_types(self._schema, found["key"])
                yield f'{label}"' if self._types == {"string"} else ""

            if not (end := re.search(syntax.closing, self._held)):
                # An end tag, white space and the start of the next tag may yet prove to end the value.
                certain = max(len(self._held[:-_LONGEST_TAG].rstrip()) - _LONGEST_TAG, 0)
                text, self._held = self._held[:certain], self._held[certain:]
                yield self._within_value(text)
                return
            yield self._within_value(self._held[: end.start()])
            yield '"' if self._types == {"string"} else self._label + _as_json(typed("".join(self._value), self._types))
            self._held, self._label, self._value = self._held[end.end() :], None, []

    def _within_value(self, text: str) -> str:
        if self._types == {"string"}:
            return _as_json(text)[1:-1]
        self._value.append(text)
        return ""
