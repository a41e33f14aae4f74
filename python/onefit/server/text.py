"""A completion's tokens to its text, reasoning and tool calls, as they come. How they are cut up changes nothing."""

import codecs
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from onefit import _core
from onefit.replies import read_call
from onefit.sampling import SamplingParams

THINK, _END_THINK = "<think>", "</think>"
_CALL, _END_CALL = "<tool_call>", "</tool_call>"

Part = tuple[Literal["reasoning", "content", "call"], Any]


def _safe_length(text: str, markers: Iterable[str]) -> int:
    """Of the text without an ending that may be the start of a marker."""
    starts = (
        start
        for marker in markers
        for start in range(max(0, len(text) - len(marker) + 1), len(text))
        if marker.startswith(text[start:])
    )
    return min(starts, default=len(text))


class TextStream:
    """Holds back half a character, and what may be the start of a stop string."""

    def __init__(self, bytes_of: Callable[[int], bytes], params: SamplingParams) -> None:
        self._bytes_of = bytes_of
        self._stops = params.stop_strings()
        self._keeps_stop = params.include_stop_str_in_output
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def add(self, token: int, gained: _core.Completion) -> str:
        reason, stop = gained.finish_reason, gained.stop_string
        is_ending = reason == "stop" and stop is None and not self._keeps_stop
        text = self._held + self._decoder.decode(b"" if is_ending else self._bytes_of(token), bool(reason))
        if stop is not None and (match := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0:
            return text[: match + len(stop) * self._keeps_stop]
        length = len(text) if reason else _safe_length(text, self._stops)
        self._held = text[length:]
        return text[:length]


class ReplyStream:
    """Takes an answer apart. A call comes whole; one that is cut short or not well formed is content.

    Qwen's calls are tagged. Llama's are bare JSON objects that start the answer and name one of the tools.
    """

    def __init__(self, *, reasons: bool, is_thinking: bool, tools: Sequence[str]) -> None:
        self._tools = tools
        self._rest = ""
        self._strips = is_thinking  # Whether space at the start of the rest is to go.
        self._has_called = False
        self._read: Callable[[bool], Iterator[Part]] = (
            self._reasoning if is_thinking else self._opening if reasons else self._start_of_answer
        )

    def add(self, text: str, *, last: bool) -> Iterator[Part]:
        self._rest += text
        reader = None
        while reader != self._read:
            reader = self._read
            if self._strips:
                self._rest = self._rest.lstrip()
                self._strips = not self._rest
            yield from (part for part in reader(last) if part[1])

    def _take(self, length: int) -> str:
        taken, self._rest = self._rest[:length], self._rest[length:]
        return taken

    def _take_before(self, marker: str, *, last: bool) -> tuple[str, bool]:
        """What surely comes before the marker, without space at its end, and whether the marker has come."""
        before, found, _ = self._rest.partition(marker)
        sure = before if found or last else before[: _safe_length(before, [marker])]
        return self._take(len(sure.rstrip())), bool(found)

    def _go_past(self, marker: str, reader: Callable[[bool], Iterator[Part]]) -> None:
        self._rest, self._strips, self._read = self._rest.partition(marker)[2], True, reader

    def _opening(self, last: bool) -> Iterator[Part]:
        start = self._rest.lstrip()
        if start.startswith(THINK):
            self._go_past(THINK, self._reasoning)
        elif last or not THINK.startswith(start):
            self._read = self._start_of_answer
        yield from ()

    def _reasoning(self, last: bool) -> Iterator[Part]:
        text, ends = self._take_before(_END_THINK, last=last)
        yield "reasoning", text
        if ends:
            self._go_past(_END_THINK, self._start_of_answer)

    def _start_of_answer(self, last: bool) -> Iterator[Part]:
        start = self._rest.lstrip()
        if not self._tools:
            yield "content", self._take(len(self._rest))
        elif last or start[:1] not in ("", "{"):
            while (call := self._parse(start)) and call[0]["name"] in self._tools:
                yield "call", call[0]
                start = self._rest = call[1].lstrip().removeprefix(";").lstrip()
                self._has_called = True
            self._read = self._content

    def _content(self, last: bool) -> Iterator[Part]:
        text, calls = self._take_before(_CALL, last=last)
        yield "content", text
        if calls:
            self._read = self._call
        elif last and not self._has_called:
            yield "content", self._take(len(self._rest))

    def _call(self, last: bool) -> Iterator[Part]:
        before, end, _ = self._rest.partition(_END_CALL)
        if not (end or last):
            return
        whole, call = self._take(len(before + end)), self._parse(before.partition(_CALL)[2].lstrip())
        if call and not call[1].strip():
            self._has_called = True
            yield "call", call[0]
        else:
            yield "content", whole
        self._read = self._content

    @staticmethod
    def _parse(text: str) -> tuple[dict[str, Any], str] | None:
        """The call that the text starts with, and what follows it."""
        try:
            found, end = json.JSONDecoder().raw_decode(text)
            return read_call(found), text[end:]
        except (ValueError, RecursionError):
            return None
