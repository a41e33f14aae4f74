"""Lark rules for llguidance, under which a call in the model's own notation fits its tool's schema."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from onefit.inference import call_notations
from onefit.inference.call_notations import GEMMA_QUOTE, PARAMETER_END, CallNotation, find_definition
from onefit.inference.structured import marker_rule

Json = dict[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"$comment", "$schema", "default", "deprecated", "description", "examples", "title", *_DEFINITIONS}
_KEY = r"[\w.-]+"
_COMMA = "/, ?/"
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """A grammar that is being written. Equal rules get one name, since each is dear to the lexer."""

    def __init__(self, specials: dict[str, int]) -> None:
        self.specials = specials
        self._names: dict[tuple[str, str], str] = {}
        self._lines = ["TEXT: /(?s:.+)/", r"GAP: /[ \n]{1,2}/"]

    def define(self, line: str) -> None:
        if line not in self._lines:
            self._lines.append(line)

    def add(self, *alternatives: str, form: str = "rule_{}") -> str:
        """Gives the rule's name. `form` is that of its left side."""
        body = " | ".join(alternatives)
        if (form, body) not in self._names:
            self._lines.append(f"{form.format(len(self._names))}: {body}")
            self._names[form, body] = form.format(len(self._names)).partition("[")[0]
        return self._names[form, body]

    def marker(self, text: str) -> str:
        return self.add(marker_rule(text, self.specials))

    def through(self, marker: str) -> str:
        """Free text, and then the marker. A lazy rule ends at its first match."""
        spelt = self.add(f"TEXT? {literal(marker)}", form="spelt_{}[lazy]")
        return self.add(spelt, f"TEXT? <[{self.specials[marker]}]>") if marker in self.specials else spelt

    def json(self, schema: Json) -> str:
        return self.add(f"%json {json.dumps(schema)}")

    def grammar(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self._lines, ""])


class _NeedsJson(Exception):
    """The notation has no exact rule for a schema, so that part of the call is written as JSON."""


class _CallWriter:
    """The rule for the calls of one tool. Arguments come in one order, as in llguidance's JSON."""

    def __init__(self, rules: Rules, name: str, schema: Json) -> None:
        self._rules = rules
        self._name = name
        self._root = schema

    def call(self) -> str:
        try:
            return self._rules.add(self._native())
        except _NeedsJson:
            return self._rules.add(self._around_json(self._rules.json(self._root)))

    def _native(self) -> str:
        raise NotImplementedError

    def _around_json(self, arguments: str) -> str:
        raise NotImplementedError

    def _json(self, schema: Any) -> str:
        """For a part of the tool's schema."""
        references = re.findall(r'"\$ref": "([^"]*)"', json.dumps(schema))
        if not isinstance(schema, dict) or any(find_definition(self._root, each) is None for each in references):
            raise _NeedsJson
        groups = {name: self._root[name] for name in _DEFINITIONS if references and name in self._root}
        if '"$ref": "#"' in json.dumps(groups):
            raise _NeedsJson
        return self._rules.json(_keywords(schema) | groups)

    def _branches(self, schema: Any, followed: set[str]) -> Iterator[Json]:
        """Schemas of which a value must fit one. A reference in `followed` is left as it is."""
        schema = _keywords(schema)
        if schema.pop("nullable", False):
            yield {"type": "null"}
        match schema:
            case {"$ref": str(reference), **rest} if not rest and reference not in followed:
                followed.add(reference)
                yield from self._branches(find_definition(self._root, reference), followed)
            case {"anyOf": list(branches), **rest} if not rest:
                for branch in branches:
                    yield from self._branches(branch, followed)
            case {"enum": [_, *_] as values, **rest} if rest.keys() <= {"type"}:
                yield from ({"const": value} for value in values)
            case {"const": value, **rest} if rest.keys() <= {"type"}:
                yield {"const": value}
            case {"type": list(types)}:
                yield from (schema | {"type": each} for each in types)
            case _:
                yield schema

    def _members(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """Each is a rule, and whether it is required."""
        first = later = '""'
        for member, is_required in reversed(members):
            first = self._rules.add(f"{member} {later}", *([] if is_required else [first]))
            later = self._rules.add(f"({separator} {member}){'' if is_required else '?'} {later}")
        return first


def _keywords(schema: Any) -> Json:
    if schema is not True and not isinstance(schema, dict):
        raise _NeedsJson
    return {} if schema is True else {key: value for key, value in schema.items() if key not in _ANNOTATIONS}


def _properties(schema: Json) -> list[tuple[str, Any, bool]] | None:
    """Each one's name and schema, and whether it is required. None for an object that may have any."""
    rest = _keywords(schema)
    if rest.pop("type", "object") != "object":
        raise _NeedsJson
    if not rest:
        return None
    properties, required = rest.pop("properties", {}), rest.pop("required", [])
    if rest.pop("additionalProperties", False) is not False or rest:
        raise _NeedsJson
    if not (isinstance(properties, dict) and isinstance(required, list) and set(map(str, required)) <= set(properties)):
        raise _NeedsJson
    if not all(re.fullmatch(_KEY, key) for key in properties):
        raise _NeedsJson
    return [(key, each, key in required) for key, each in properties.items()]


def _is_string(branch: Json) -> bool:
    return branch.get("type") == "string" or isinstance(branch.get("const"), str)


class _XmlWriter(_CallWriter):
    def _native(self) -> str:
        if (properties := _properties(self._root)) is None:
            members = rf"(/<parameter=[^>\n]+>/ {self._rules.through(PARAMETER_END)} GAP?)*"
        else:
            each = [(self._parameter(key, schema), is_required) for key, schema, is_required in properties]
            members = self._members(each, '""')
        return f'{self._opening()} {members} "</function>"'

    def _around_json(self, arguments: str) -> str:
        return rf'{self._opening()} {arguments} "\n</function>"'

    def _opening(self) -> str:
        return literal(f"<function={self._name}>\n")

    def _parameter(self, key: str, schema: Any) -> str:
        branches = list(self._branches(schema, set()))
        others = [each for each in branches if each not in ({"type": "null"}, {"const": None})]
        if len(set(map(_is_string, others))) > 1:  # The text would not tell a string from the other type.
            raise _NeedsJson
        opening = literal(f"<parameter={key}>\n")
        return self._rules.add(rf'{opening} {self._rules.add(*map(self._value, branches))} "\n"')

    def _value(self, branch: Json) -> str:
        """Through the end tag."""
        end = literal(f"\n{PARAMETER_END}")
        match branch:
            case {"const": str(text)} if PARAMETER_END not in text:
                return literal(f"{text}\n{PARAMETER_END}")
            case _ if branch in ({}, {"type": "string"}):
                return self._rules.through(PARAMETER_END)
            case {"type": "string", **lengths} if lengths.keys() <= {"minLength", "maxLength"}:
                if all(type(each) is int for each in lengths.values()):
                    text = f"/(?s:.){{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}}/"
                    return self._rules.add(rf"({text} & ~/(?s:.*)<\/parameter>(?s:.*)/) {end}", form="TEXT_{}")
            case {"type": "boolean" | "null" as kind, **rest} if not rest:
                return f"({self._json(branch)} | {_PYTHON_CONSTANTS[kind]}) {end}"  # As Qwen3.5's template has them.
            case {"type": _} | {"const": _} if not _is_string(branch):
                return f"{self._json(branch)} {end}"
        raise _NeedsJson


class _GemmaWriter(_CallWriter):
    def _native(self) -> str:
        return f"{literal(f'call:{self._name}')} {self._object(self._root, set())}"

    def _around_json(self, arguments: str) -> str:
        return f"{literal(f'call:{self._name}')} {arguments}"

    def _object(self, schema: Json, followed: set[str]) -> str:
        if (properties := _properties(schema)) is None:
            self._any_value()
            return "any_object"
        members = [
            (f"{literal(f'{key}:')} {self._value(each, followed)}", is_required)
            for key, each, is_required in sorted(properties, key=lambda each: each[0].lower())  # As its template does.
        ]
        return f'"{{" {self._members(members, _COMMA)} "}}"'

    def _value(self, schema: Any, followed: set[str]) -> str:
        return self._rules.add(*(self._branch(each, followed) for each in self._branches(schema, followed)))

    def _branch(self, branch: Json, followed: set[str]) -> str:
        quote = self._rules.marker(GEMMA_QUOTE)
        match branch:
            case _ if not branch:
                return self._any_value()
            case {"const": str(text)} if GEMMA_QUOTE not in text:
                return f"{quote} {literal(text)} {quote}"
            case {"type": "string", **rest} if not rest:
                return f"{quote} {self._rules.through(GEMMA_QUOTE)}"
            case {"type": "array", **rest} if rest.keys() <= {"items"}:
                item = self._value(rest.get("items", {}), followed)
                return f'"[" ({item} ({_COMMA} {item})*)? "]"'
            case {"type": "object"}:
                try:
                    return self._object(branch, followed)
                except _NeedsJson:
                    pass
        return self._json(branch)

    def _any_value(self) -> str:
        string = f"{self._rules.marker(GEMMA_QUOTE)} {self._rules.through(GEMMA_QUOTE)}"
        scalar = self._rules.json({"type": ["number", "boolean", "null"]})
        self._rules.define(f'any_value: {string} | {scalar} | any_object | "[" (any_value ({_COMMA} any_value)*)? "]"')
        self._rules.define(f'any_object: "{{" (/{_KEY}:/ any_value ({_COMMA} /{_KEY}:/ any_value)*)? "}}"')
        return "any_value"


class _PythonWriter(_CallWriter):
    """Values are JSON. Where the schema leaves them free, they may also be Python's strings and constants."""

    _STRING = r"""/'([^'\\\n]|\\[nrt\\'"])*'/"""

    def _native(self) -> str:
        if (properties := _properties(self._root)) is None:
            member = f"/{_KEY}=/ {self._value({})}"
            members = f"({member} ({_COMMA} {member})*)?"
        else:
            each = [(f"{literal(f'{key}=')} {self._value(schema)}", needed) for key, schema, needed in properties]
            members = self._members(each, _COMMA)
        return f'{literal(f"{self._name}(")} {members} ")"'

    def _around_json(self, arguments: str) -> str:
        return f'{literal(f"{self._name}(")} "**" {arguments} ")"'

    def _value(self, schema: Any) -> str:
        in_python = {"string": self._STRING, **_PYTHON_CONSTANTS}
        alternatives = [self._json(schema)]
        for branch in self._branches(schema, set()):
            alternatives += [rule for name, rule in in_python.items() if branch in ({}, {"type": name})]
            if isinstance(text := branch.get("const"), str) and re.fullmatch(r"[^'\\\n]*", text):
                alternatives.append(literal(f"'{text}'"))
        return self._rules.add(*alternatives)


def block_rule(rules: Rules, notation: CallNotation, schemas: dict[str, Json], *, one_call: bool) -> str:
    """What follows the notation's opening, through its end tag. `schemas` are those of the arguments, by tool."""
    writers = {call_notations.QWEN_XML: _XmlWriter, call_notations.GEMMA: _GemmaWriter}
    call = rules.add(*(writers.get(notation, _PythonWriter)(rules, *tool).call() for tool in schemas.items()))
    if notation is call_notations.LFM:
        call = f'"[" {call} "]"' if one_call else f'"[" {call} ({_COMMA} {call})* "]"'
    elif notation is call_notations.OLMO and not one_call:
        call = f"{call} (GAP {call})*"
    return rules.add(f"GAP? {call} GAP? {rules.marker(notation.close)}")
