"""The notations of tool calls other than JSON: Qwen3.5's XML, Gemma 4's, harmony, and the Python of LFM2 and OLMo 3.

Each also takes JSON for a value and for all the arguments, which is what a constraint falls back to.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

Json = dict[str, Any]

GEMMA_QUOTE = '<|"|>'
PARAMETER_END = "</parameter>"

_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>"
_LAST_PARAMETER_END = rf"{PARAMETER_END}(?=\s*(?:<parameter=|</function>))"  # Any other is part of the value.
_BARE_KEY = (
    r"""[^:{}]+(?::[^\s:{}\[(,<"']*+(?=:))*"""  # Gemma quotes no key, though it may have colons, as in og:title.
)
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_JSON_TYPES |= {list: "array", dict: "object"}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"'}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")


class Unfinished(ValueError):
    """The text ends within a value, so the end tag that followed it belongs to that value."""


class ArgumentSyntax(NamedTuple):
    """Patterns by which a call's arguments are followed while they are being written."""

    opening: str  # Up to a value's text. Its groups are `key` and, for a value with no closing, `word`.
    closing: str


class CallNotation(NamedTuple):
    open: str
    close: str
    sign: str  # A pattern, by which a chat template or a response template shows that its model writes so.
    head: str  # A pattern for the start of a block, whose group is the first tool's name.
    read: Callable[[str, Mapping[str, Json]], list[Json]]  # From a block and the tools by name. Raises ValueError.
    arguments: ArgumentSyntax | None = None  # None if a value's end is not known before the block's.
    quote: str = ""  # The special token around strings.
    stop: str = ""  # The token after the calls, at which generation ends although the turn does not.


class _Scanner:
    """Reads literals: JSON's, Python's and Gemma's. White space before anything is skipped."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(rf"\s*(?:{pattern})", re.DOTALL).match(self._text, self._position):
            self._position = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if found := self.take(pattern):
            return found
        raise ValueError(pattern)

    def items(self, end: str) -> Iterator[None]:
        """Stops before each item of a list with commas."""
        while not self.take(end):
            yield
            if not self.take(","):
                self.expect(end)
                return

    def value(self) -> Any:
        if self.take(r"\{"):
            return {self._key(): self.value() for _ in self.items(r"\}")}
        if bracket := self.take(r"(\[)|\("):
            return [self.value() for _ in self.items(r"\]" if bracket[1] else r"\)")]
        if (string := self._string()) is not None:
            return string
        word = self.expect(r"([\w.+-]+)")[1]
        if re.fullmatch(r"-?(?:\d+\.|\.\d+)", word):  # Python's, but not JSON's.
            return float(word)
        return _CONSTANTS[word] if word in _CONSTANTS else json.loads(word)

    def object(self) -> Json:
        if isinstance(found := self.value(), dict):
            return found
        raise ValueError(found)

    def _key(self) -> str:
        key = self._string()
        key = self.expect(f"({_BARE_KEY})")[1].rstrip() if key is None else key
        self.expect(":")
        return key

    def _string(self) -> str | None:
        quote = re.escape(GEMMA_QUOTE)
        if found := self.take(f"{quote}(.*?){quote}"):
            return found[1]
        if found := self.take(r"""("{3}|'{3})((?:[^\\]|\\.)*?)\1(?=\s*(?:[,:)\]}]|\Z))"""):
            return _unescaped(found[2])
        if self.take('"{3}'):
            raise Unfinished
        if found := self.take(r'("(?:[^"\\]|\\.)*+")'):
            with suppress(ValueError):
                return str(json.loads(found[1], strict=False))
            return _unescaped(found[1][1:-1])
        if found := self.take(r"'((?:[^'\\\n]|\\.)*+)'(?=\s*(?:[,:)\]}]|\Z))"):
            return _unescaped(found[1])
        # LFM2.5's template escapes nothing, so such a string ends where the next argument or call begins.
        if found := self.take(r"'(.*?)'(?=, [\w.-]+=|\)(?:, [\w.-]+\(|\]?\s*\Z))"):
            return found[1]
        if self.take(f"""{quote}|["']"""):
            raise Unfinished
        return None


def _unescaped(text: str) -> str:
    """As in Python, an unknown escape keeps its backslash."""
    return _ESCAPE.sub(lambda each: chr(int(each[1][1:], 16)) if each[1][1:] else _ESCAPES.get(each[1], each[0]), text)


def _read_gemma(block: str, _tools: Mapping[str, Json]) -> list[Json]:
    scanner = _Scanner(block)
    call = {"name": scanner.expect(r"call:([^\s{]+)")[1], "arguments": scanner.object()}
    scanner.expect(r"\Z")
    return [call]


def _read_python(block: str, _tools: Mapping[str, Json]) -> list[Json]:
    """Calls in a list, or one to a line."""
    scanner, calls = _Scanner(block), []
    end = r"\]\s*\Z" if scanner.take(r"\[") else r"\Z"
    while not scanner.take(end):
        name = scanner.expect(r"([^\s(),]+)\(")[1]
        arguments: Json = {}
        for _ in scanner.items(r"\)"):
            key = scanner.expect(r"\*\*|([^\s=,()]+)\s*=")[1]
            arguments |= scanner.object() if key is None else {key: scanner.value()}
        calls.append({"name": name, "arguments": arguments})
        scanner.take(",")
    return calls


def _read_xml(block: str, tools: Mapping[str, Json]) -> list[Json]:
    scanner, calls = _Scanner(block), []
    while not scanner.take(r"\Z"):
        if scanner.take(r"(?=\{)"):  # These models sometimes write a call as Qwen3 did.
            calls.append(scanner.object())
            continue
        name = scanner.expect(r"<function=([^>\n]+)>")[1]
        schema = tools.get(name, {}).get("parameters")
        arguments = scanner.object() if scanner.take(r"(?=\{)") else {}
        while key := scanner.take(rf"{_PARAMETER}\n?"):
            arguments[key[1]] = typed(_parameter_text(scanner, key), parameter_types(schema, key[1]))
        scanner.expect("</function>")
        calls.append({"name": name, "arguments": arguments})
    return calls


def _parameter_text(scanner: _Scanner, opening: re.Match[str]) -> str:
    """One line break at each end is layout. All other white space belongs to the value, which may be code."""
    if not (found := scanner.take(f".*?{_LAST_PARAMETER_END}")):
        raise Unfinished
    return opening.string[opening.end() : found.end()].removesuffix(PARAMETER_END).removesuffix("\n")


def typed(text: str, types: set[str]) -> Any:
    """The text says nothing of its type, so the schema decides. With no types it is whatever it looks like."""
    if types != {"string"}:
        with suppress(ValueError, RecursionError):
            scanner = _Scanner(text)
            value = scanner.value()
            scanner.expect(r"\Z")
            json.dumps(value, allow_nan=False)
            kind = _JSON_TYPES[type(value)]
            fits = "string" not in types or kind in types or (kind == "integer" and "number" in types)
            if fits and kind != "string":
                return value
    return text


def parameter_types(parameters: Any, key: str) -> set[str]:
    match parameters:
        case {"properties": dict(properties)}:
            return _types(properties.get(key), parameters, set())
    return set()


def _types(schema: Any, root: Json, followed: set[str]) -> set[str]:
    """The JSON types that a schema names. `followed` gains its references."""
    if not isinstance(schema, dict):
        return set()
    types = {"null"} if schema.get("nullable") else set()
    match schema:
        case {"type": str(name)}:
            return types | {name}
        case {"type": list(names)}:
            return types | set(map(str, names))
        case {"enum": list(values)}:
            return types | {_JSON_TYPES[type(value)] for value in values}
        case {"const": value}:
            return types | {_JSON_TYPES[type(value)]}
        case {"anyOf": list(branches)} | {"oneOf": list(branches)} | {"allOf": list(branches)}:
            return types.union(*(_types(branch, root, followed) for branch in branches))
        case {"$ref": str(reference)} if reference not in followed:
            followed.add(reference)
            return types | _types(find_definition(root, reference), root, followed)
    return set()


def find_definition(root: Json, reference: str) -> Any:
    """What `#/$defs/Name` or `#/definitions/Name` refers to. None for any other reference."""
    match reference.split("/"):
        case ["#", "$defs" | "definitions" as group, name] if isinstance(root.get(group), dict):
            return root[group].get(name)
    return None


_HARMONY_HEAD = r"(?:[^=]* to=)?(?:functions\.)?([^\s<]+)"


def _read_harmony(block: str, _tools: Mapping[str, Json]) -> list[Json]:
    """From the recipient on. The rest of the header says only that JSON follows."""
    header, _, arguments = block.partition("<|message|>")
    if not (recipient := re.match(_HARMONY_HEAD, header)):
        raise ValueError(block)
    return [{"name": recipient[1], "arguments": json.loads(arguments)}]


_PYTHON_HEAD = r"\s*\[?\s*([^\s(),]+)\("

QWEN_XML = CallNotation(
    "<tool_call>",
    "</tool_call>",
    "<parameter=",
    r"\s*<function=([^>\n]+)>",
    _read_xml,
    ArgumentSyntax(rf"\s*{_PARAMETER}(?:\n|(?=[^\n]))", rf"\n?{_LAST_PARAMETER_END}"),
)
GEMMA = CallNotation(
    "<|tool_call>",
    "<tool_call|>",
    r"<\|tool_call>",
    r"\s*call:([^\s{]+)\{",
    _read_gemma,
    ArgumentSyntax(r'(?:, ?)?(?P<key>[\w.-]+): ?(?:<\|"\|>|(?P<word>[\w.+-]+)(?=[,}]))', re.escape(GEMMA_QUOTE)),
    quote=GEMMA_QUOTE,
    stop="<|tool_response>",
)
LFM = CallNotation(
    "<|tool_call_start|>", "<|tool_call_end|>", r"<\|tool_(?:call|list)_start\|>", _PYTHON_HEAD, _read_python
)
OLMO = CallNotation("<function_calls>", "</function_calls>", "<function_calls>", _PYTHON_HEAD, _read_python)
HARMONY = CallNotation(" to=", "<|call|>", r"<\|channel\|>", _HARMONY_HEAD, _read_harmony, stop="<|call|>")


def find_notation(template: str) -> CallNotation | None:
    return next((each for each in (HARMONY, QWEN_XML, GEMMA, LFM, OLMO) if re.search(each.sign, template)), None)
