"""A request's tools, and the constraints that hold calls to their schemas."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, ClassVar

from onefit.config.options import unsupported
from onefit.data.reasoning_tags import THINK
from onefit.errors import OnefitError, blame
from onefit.inference.call_notations import HARMONY, CallNotation
from onefit.inference.response_template import (
    CALL_END_TAG,
    CALL_TAG,
    GRANITE_CALLS,
    MISTRAL_ARGUMENTS,
    MISTRAL_CALLS,
    ReplyFormat,
)
from onefit.inference.structured import EnclosingGrammar, check_schema, grammar_specials
from onefit.models.tokenizer import Tokenizer
from onefit.server import harmony_grammar
from onefit.server.call_grammar import Rules, block_rule, literal

Json = dict[str, Any]

_CUT_CALL = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"]*)(?:"\s*,\s*"arguments"\s*:\s*(.*))?', re.DOTALL)

_JSON_TERMINALS = (r'NAME_KEY: /\{\s*"name"\s*:\s*/', r'ARGUMENTS_KEY: /, ?"(arguments|parameters)": ?/')


class CallConstraint(EnclosingGrammar):
    """Agents send a hundred tools. Their schemas are in the prompt too, so the context length also bounds them."""

    BLAMED: ClassVar[str] = "Simplify the schemas of tools, or leave out strict and tool_choice. They cannot be kept"
    MAX_CHARACTERS: ClassVar[int] = 2**19


def read_tools(tools: list[Json]) -> dict[str, Json]:
    """Each one's function, by name."""
    functions = {}
    for tool in tools:
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if isinstance(
                function.get("parameters") or {}, dict
            ):
                if name in functions:
                    raise OnefitError(f"Two of tools are called {name!r}. Rename one.")
                functions[name] = function
            case _:
                raise OnefitError(
                    'Each of tools must be {"type": "function", "function": {"name": ..., "parameters": {...}}}.'
                )
    return functions


def forced_names(choice: object, tools: Collection[str]) -> list[str]:
    """The tools of which the answer must call one. Empty if it need not."""
    match choice:
        case "none" | "auto":
            return []
        case "required" if tools:
            return list(tools)
        case {"type": "function", "function": {"name": str(name)}} if name in tools:
            return [name]
    raise unsupported("tool_choice", choice, "It must name one of the request's tools.")


def _schema(function: Json) -> Json:
    with blame(f"tools: {function['name']}"):
        check_schema(function.get("parameters"))
    return function.get("parameters") or {"type": "object", "additionalProperties": False}


def _schemas(tools: Mapping[str, Json], *, all_strict: bool = False) -> dict[str, Json]:
    return {
        name: _schema(function) if all_strict or function.get("strict") else {"type": "object"}
        for name, function in tools.items()
    }


def _bare_call(schemas: Mapping[str, Json], key: str) -> Json:
    def call_of(index: int, name: str) -> Json:
        arguments = {"$id": f"urn:tool:{index}", **schemas[name]}  # Its references stay within it.
        properties = {"name": {"const": name}, key: arguments}
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

    return {"anyOf": [call_of(index, name) for index, name in enumerate(schemas)]}


def cut_call(text: str, names: list[str], notation: CallNotation | None) -> Json:
    """As much of a forced call as was written. Of one in another notation than JSON, only the name."""
    if notation:
        found = re.match(notation.head, text.removeprefix(notation.open))
        name, arguments = found[1] if found else "", ""
    else:
        name, arguments = found.groups("") if (found := _CUT_CALL.match(text)) else ("", "")
        with suppress(ValueError, RecursionError):  # They may be whole, and yet unread, if a number overflows.
            arguments = arguments[: json.JSONDecoder().raw_decode(arguments)[1]]
    return {"name": names[0] if len(names) == 1 else name, "arguments": arguments}


class CallConstraints:
    """For one tokenizer. `tools` are functions by name."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._specials = grammar_specials(tokenizer)

    def forced(self, tools: Mapping[str, Json], form: ReplyFormat) -> CallConstraint:
        """The answer is one call: in the model's notation, or bare JSON."""
        schemas, rules = _schemas(tools, all_strict=True), Rules(self._specials)
        if form.notation is None:
            return CallConstraint(json=_bare_call(schemas, "arguments"))
        if form.notation is HARMONY:
            return CallConstraint(grammar=rules.grammar(harmony_grammar.one_call(rules, schemas)))
        block = block_rule(rules, form.notation, schemas, one_call=True)
        return CallConstraint(grammar=rules.grammar(f"{rules.marker(form.notation.open)} {block}"))

    def calls_or_answer(self, tools: Mapping[str, Json], form: ReplyFormat, answer: object) -> CallConstraint:
        """The model chooses between calls and an answer under the constraint `answer`."""
        schemas, rules = _schemas(tools), Rules(self._specials)
        if form.notation is HARMONY:
            start = harmony_grammar.call_or_answer(rules, schemas, "@answer")
            return CallConstraint(grammar=rules.grammar(start), answer=answer)
        blocks = _blocks(rules, form, schemas)
        call = rules.add(*(f"{rules.marker(opening)} {block}" for opening, block in blocks.items()))
        start = f"@answer | {call} (GAP? {call})*"
        if form.notation and form.notation.stop in self._specials:
            start += f" <[{self._specials[form.notation.stop]}]>?"  # It need not be one of the model's end tokens.
        if not form.tags_calls:
            start += f" | {rules.marker('<|python_tag|>')}? {rules.json(_bare_call(schemas, 'parameters'))}"
        return CallConstraint(grammar=rules.grammar(start), answer=answer)

    def strict(self, tools: Mapping[str, Json], form: ReplyFormat) -> CallConstraint:
        """The model answers as it likes, but keeps to the schema if it calls a strict tool."""
        own = form.own["fields"].get("tool_calls", {}) if form.own and not form.notation else None
        if own is not None and (own.get("open"), own.get("content")) != (CALL_TAG, "json"):
            raise OnefitError(
                "tools cannot be strict in this model's own format of calls. Leave strict out, or force the call with "
                "tool_choice."
            )
        schemas, rules = _schemas(tools), Rules(self._specials)
        if form.notation is HARMONY:
            return CallConstraint(grammar=rules.grammar(harmony_grammar.free_reply(rules, schemas)))
        pieces = [f"{rules.through(opening)} {block}" for opening, block in _blocks(rules, form, schemas).items()]
        if form.notation is None:
            endings = {name: literal(literal(name)[1:]) for name in schemas}  # Each name with its closing quote.
            calls = rules.add(*(f"{endings[name]} {_after_name(rules, schema)}" for name, schema in schemas.items()))
            rules.define(f'OTHER_NAME: /[^"]*"/ & ~({" | ".join(endings.values())})')
            reasoning = f"(/(?s:.*)/ {literal((form.tags or THINK).close)})?"
            rules.define(rf"START_OF_ANSWER: {reasoning} /\s*;?\s*(<\|python_tag\|>\s*)?/")
            rules.define(r'to_bare_name[lazy]: START_OF_ANSWER NAME_KEY "\""')
            pieces.append(f"to_bare_name ({calls} | OTHER_NAME)")
        harmless = [index for text, index in self._specials.items() if not any(map(text.count, form.openings()))]
        pieces.append(f"TEXT? {_as_ranges(sorted(harmless))}")
        return CallConstraint(grammar=rules.grammar(f"{rules.add(*pieces)}* TEXT?"))


def _blocks(rules: Rules, form: ReplyFormat, schemas: dict[str, Json]) -> dict[str, str]:
    """The rule for what follows each marker that opens calls."""
    if form.notation:
        return {form.notation.open: block_rule(rules, form.notation, schemas, one_call=False)}
    for terminal in _JSON_TERMINALS:
        rules.define(terminal)
    after_key = rules.add(*(f"{literal(literal(name))} {_after_name(rules, each)}" for name, each in schemas.items()))
    call = rules.add(f"NAME_KEY {after_key}")
    listed = rules.add(f'"[" {call} ("," GAP? {call})* "]"')
    separator = rules.marker(MISTRAL_ARGUMENTS)
    named = rules.add(*(f"{literal(name)} {separator} {rules.json(each)}" for name, each in schemas.items()))
    return {
        CALL_TAG: f"GAP? ({call} GAP? {rules.marker(CALL_END_TAG)})",
        MISTRAL_CALLS: f"GAP? ({listed} | {named})",
        GRANITE_CALLS: f"GAP? {listed}",
    }


def _after_name(rules: Rules, schema: Json) -> str:
    return rules.add(f'ARGUMENTS_KEY {rules.json(schema)} GAP? "}}"')


def _as_ranges(ids: list[int]) -> str:
    """In llguidance's notation. Gemma has thousands of special tokens, nearly all in a row."""
    known = set(ids)
    firsts, lasts = ([each for each in ids if each + step not in known] for step in (-1, 1))
    return f"<[{','.join(f'{first}-{last}' for first, last in zip(firsts, lasts, strict=True))}]>"
