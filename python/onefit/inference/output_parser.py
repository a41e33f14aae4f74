"""What a model wrote, as reasoning, content and tool calls. Rollouts and the server both read replies here.

transformers' streaming parser finds the regions of a response template, and `parse_response` reads each call. They are
two steps because a call that is not well formed must stay in the content, where one step would end with an exception.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from onefit.data.chat import Message
from onefit.errors import blame
from onefit.inference.call_notations import Unfinished
from onefit.inference.call_stream import CallStream
from onefit.inference.notation_stream import NotationStream
from onefit.inference.response_template import BARE_CALLS, CALL_END_TAG, CALL_TAG, NOTATION_CALLS, ReplyFormat

Kind = Literal["reasoning_content", "content", "tool_calls"]
# Some text, or one whole call. A call in pieces is its name, and then the text of its arguments.
Part = tuple[Kind | Literal["call_name", "call_arguments"], Any]

_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
_UP_TO_A_TAGS_END = re.compile(r"[^>]*>|[^>]+")
_LEADING_NAME = re.compile(r'\{\s*"name"\s*:\s*"([^"]*)"')


class OutputFormat:
    """How the replies to one prompt are read."""

    def __init__(
        self,
        reply_format: ReplyFormat,
        specials: Mapping[int, str],
        *,
        prompt: str = "",
        reasons: bool = True,
        tools: Mapping[str, Any],
        strict: bool = False,
        json_answer: bool = False,
    ) -> None:
        """`tools` are functions by name; with none, no calls are read. With `strict`, a bare call must start with a
        tool's name, which is what brings it under the constraint."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.tools, self.strict, self.notation = tools, strict, reply_format.notation
        self.template = reply_format.response_template(json_answer=json_answer)
        with blame("The tokenizer's response_template", ValueError):
            prefill = load_response_template(self.template).truncate_past_last_anchor(prompt) if reasons else ""
            wanted = {"content": True, "reasoning_content": reasons, "tool_calls": bool(tools)}
            fields = {name: field for name, field in self.template["fields"].items() if wanted[_kind(name)]}
            regions = {name: _as_region(field) for name, field in fields.items()}
            if all("open_pattern" in region for region in regions.values()):
                regions["rest"] = {}
            self.regions = load_response_template({"start_anchor_pattern": r"\A", "fields": regions})
        self.is_plain = not (reasons or tools)
        self.prefill = "" if prefill == prompt else prefill  # Without its anchor, all the prompt comes back.
        delimiters = " ".join(str(field.get(key)) for field in fields.values() for key in _DELIMITERS).replace("\\", "")
        delimiters += self.notation.quote if self.notation and tools else ""
        # Special tokens that the reader must be shown, though the content is to have none.
        self.markers = {token: text for token, text in specials.items() if text in delimiters and not self.is_plain}

    def begins_in_reasoning(self) -> bool:
        parser = OutputParser(self)
        list(parser.add(".", last=False))  # A tag at the prompt's very end is read only once text follows it.
        return parser.in_reasoning

    def parse(self, text: str) -> Message:
        """A whole reply, as an assistant message."""
        message: Message = {"role": "assistant", "content": ""}
        for kind, value in OutputParser(self).add(text, last=True):
            if kind == "tool_calls":
                message.setdefault(kind, []).append({"type": "function", "function": value})
            else:
                message[kind] = message.get(kind, "") + value
        return message


def _kind(field: str) -> Kind:
    if field.startswith("tool_calls"):
        return "tool_calls"
    return "reasoning_content" if field in ("reasoning_content", "reasoning", "thinking") else "content"


def _as_region(field: Mapping[str, Any]) -> dict[str, Any]:
    """A field with the same delimiters, whose value is its opening and its text as they were written."""
    region = {key: field[key] for key in ("close", "close_pattern") if key in field}
    literals = field.get("open", [])
    opening = field.get("open_pattern") or "|".join(
        map(re.escape, [literals] if isinstance(literals, str) else literals)
    )
    if opening:
        region |= {"open_pattern": f"(?P<opening>{opening})", "transform": ["{opening}", "{content}"]}
    return region | {"content_args": {"strip": False}}


def _holds_whole_json_calls(field: Mapping[str, Any]) -> bool:
    """Otherwise the name is a group of the opening, or the call is in another notation."""
    return field.get("content", "text") in ("text", "json") and "(?P<" not in field.get("open_pattern", "")


class OutputParser:
    """Reads one reply as it comes. How the text is cut up changes nothing.

    Each call comes whole, unless `streams_calls` is set. A call that has begun to stream stays one, however it goes on.
    """

    def __init__(self, form: OutputFormat, *, skip_special_tokens: bool = True, streams_calls: bool = False) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self.in_reasoning = False
        self._format = form
        self._parser = ResponseParser(form.regions, prefix=form.prefill)
        prompt_calls = any(_kind(event["field"]) == "tool_calls" for event in self._parser.initial_events)
        self._streams_calls = streams_calls and not prompt_calls
        self._call_stream = self._new_call_stream()
        self._hidden = list(form.markers.values()) if skip_special_tokens else []
        self._space = ""  # Held back, since space next to a delimiter is layout.
        self._strips = False  # Whether space at the start of the next text is layout too.
        self._has_content = self._has_called = False
        self._unfinished = ""  # The text of a call up to an end tag that stands within one of its strings.
        for event in self._parser.initial_events:
            list(self._follow(event, closed=True))  # What the prompt wrote sets the state, and is not sent.
        self._space = ""

    def add(self, text: str, *, last: bool) -> Iterator[Part]:
        if self._format.is_plain:
            yield "content", text
            return
        for piece in _UP_TO_A_TAGS_END.findall(text):  # The parser must not run past an end tag that is none.
            for event in self._parser.feed(piece):
                yield from self._follow(event, closed=True)
        if last:
            for event in self._parser.finalize()[1]:
                yield from self._follow(event, closed=False)
            if self._space and not self._has_called:
                yield "content", self._space

    def _follow(self, event: Mapping[str, Any], *, closed: bool) -> Iterator[Part]:
        field, kind = event["field"], _kind(event["field"])
        match event["type"], kind:
            case "region_chunk", "content" | "reasoning_content":
                yield from self._text(kind, event["text"])
            case "region_open" | "region_close", "reasoning_content":
                self._space, self._strips, self.in_reasoning = "", True, event["type"] == "region_open"
            case "region_chunk", "tool_calls":
                yield from self._stream_calls(field, event["text"])
            case "region_close", "tool_calls":
                yield from self._close_calls(field, *event["value"], closed=closed)

    def _new_call_stream(self) -> CallStream | NotationStream:
        notation, tools = self._format.notation, self._format.tools
        return NotationStream(notation, tools) if notation else CallStream(tools)

    def _stream_calls(self, field: str, text: str) -> Iterator[Part]:
        notation, spec = self._format.notation, self._format.template["fields"][field]
        if self._streams_calls and (notation.arguments if notation else _holds_whole_json_calls(spec)):
            yield from self._call_stream.add(text)

    def _close_calls(self, field: str, opening: str, body: str, *, closed: bool) -> Iterator[Part]:
        body, self._unfinished = self._unfinished + body, ""
        close = self._format.template["fields"][field].get("close") if closed else None
        try:
            if field != NOTATION_CALLS and (opening, close) == (CALL_TAG, CALL_END_TAG) and _ends_in_a_string(body):
                raise Unfinished
            calls, rest = self._calls(field, opening, body)
        except Unfinished:
            if close:
                self._unfinished = body + close
                self._parser.feed(opening)
                yield from self._stream_calls(field, close)
                return
            calls, rest = [], ""
        streamed, self._call_stream = self._call_stream, self._new_call_stream()
        if calls or streamed.begun:
            self._space, self._strips, self._has_called = "", not self._has_content, True
            yield from streamed.finish(calls)
            yield from (("tool_calls", call) for call in calls[streamed.begun :])
            if len(calls) < streamed.begun:
                rest = streamed.unread
        else:
            rest = opening + body + (close if isinstance(close, str) else "")
        yield from self._text("content", rest)

    def _text(self, kind: Kind, text: str) -> Iterator[Part]:
        for marker in self._hidden:
            text = text.replace(marker, "")
        text = text.lstrip() if self._strips else text
        if solid := text.rstrip():
            yield kind, self._space + solid
            self._space, self._strips = "", False
            self._has_content |= kind == "content"
        self._space += text[len(solid) :]

    def _calls(self, field: str, opening: str, body: str) -> tuple[list[dict[str, Any]], str]:
        """The calls that a region starts with, and the text after them."""
        from transformers.utils.chat_parsing import parse_response

        if field == BARE_CALLS:
            return self._bare_calls(body)
        if field == NOTATION_CALLS:
            return self._notation_calls(body), ""
        spec, rest = self._format.template["fields"][field], ""
        to_the_end = {key: value for key, value in spec.items() if key not in ("close", "close_pattern", "repeats")}
        alone = {"start_anchor_pattern": r"\A", "fields": {field: to_the_end}}
        tools: Any = list(self._format.tools.values())
        try:
            found = parse_response(opening + body, alone, prefix="", tools=tools)[field]
            if isinstance(found, str):
                found, rest = (json.loads(found), "") if "close" in spec else _split_off_json(found.lstrip())
            return [_read_call(each) for each in (found if isinstance(found, list) else [found])], rest
        except (ValueError, KeyError, RecursionError):
            return [], ""

    def _notation_calls(self, block: str) -> list[dict[str, Any]]:
        assert self._format.notation
        try:
            return list(map(_read_call, self._format.notation.read(block, self._format.tools)))
        except Unfinished:
            raise
        except (ValueError, RecursionError):
            return []

    def _bare_calls(self, text: str) -> tuple[list[dict[str, Any]], str]:
        """Only a tool's name, or the key `parameters`, tells one from an answer in JSON."""
        calls, tools = [], self._format.tools
        while not self._format.strict or ((start := _LEADING_NAME.match(text)) and start[1] in tools):
            try:
                found, rest = _split_off_json(text)
                call = _read_call(found)
            except (ValueError, RecursionError):
                break
            if call["name"] not in tools and "parameters" not in found:
                break
            if self._format.strict and found.keys().isdisjoint(("arguments", "parameters")):
                break
            calls.append(call)
            text = rest.lstrip().removeprefix(";").lstrip()
        return calls, text


def _split_off_json(text: str) -> tuple[Any, str]:
    value, end = json.JSONDecoder().raw_decode(text)
    return value, text[end:]


def _ends_in_a_string(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        return str(error).startswith("Unterminated string")
    return False


def _read_call(call: Any) -> dict[str, Any]:
    """Its name and arguments, or a ValueError."""
    match call:
        case {"name": str(name)}:
            arguments = call.get("arguments", call.get("parameters")) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                json.dumps(arguments, allow_nan=False)  # No client could read it.
                return {"name": name, "arguments": arguments}
        case {"function": function}:
            return _read_call(function)
    raise ValueError(call)
