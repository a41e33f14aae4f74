"""Tool calls in JSON, read while they are being written."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

CallPart = tuple[Literal["call_name", "call_arguments"], str]

_HEAD = re.compile(r'\s*[\[,;]?\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_TAIL = re.compile(r"\s*\}")


class CallStream:
    """Follows the calls of one region, for as long as each starts with a tool's name and then an object of arguments.

    It only finds where the arguments end. Whether they are well formed is not known before that.
    """

    def __init__(self, tools: Collection[str]) -> None:
        self.begun = 0
        self.unread = ""
        self._tools = tools
        self._lacks_tail = False
        self._depth = 0  # Of braces within the arguments.
        self._in_string = self._escaped = False

    def add(self, text: str) -> Iterator[CallPart]:
        self.unread += text
        while self.unread:
            if not self._depth:
                if self._lacks_tail:
                    if not (tail := _TAIL.match(self.unread)):
                        return
                    self.unread, self._lacks_tail = self.unread[tail.end() :], False
                head = _HEAD.match(self.unread)
                if not head or head[1] not in self._tools:
                    return
                self.unread, self._lacks_tail = self.unread[head.end() :], True
                self.begun += 1
                yield "call_name", head[1]
            length = self._scan_arguments()
            arguments, self.unread = self.unread[:length], self.unread[length:]
            yield "call_arguments", arguments

    def finish(self, _calls: Sequence[object]) -> Iterator[CallPart]:
        """Nothing is held back."""
        return iter(())

    def _scan_arguments(self) -> int:
        """How much of the unread text belongs to them."""
        for length, character in enumerate(self.unread, 1):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = character == "\\", character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return length
        return len(self.unread)
