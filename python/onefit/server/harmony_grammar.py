"""Grammars for calls in gpt-oss's harmony format, where each part of a reply is a message with a header."""

from typing import Any

from onefit.data.reasoning_tags import HARMONY
from onefit.inference.call_notations import HARMONY as HARMONY_CALLS
from onefit.inference.structured import harmony_messages, with_specials
from onefit.server.call_grammar import Rules

Json = dict[str, Any]


def one_call(rules: Rules, schemas: dict[str, Json]) -> str:
    """The recipient may stand before or after the channel."""

    def call(name: str) -> str:
        headers = f"<|channel|>commentary to=functions.{name} ", f" to=functions.{name}<|channel|>commentary "
        header = rules.add(*(with_specials(each, rules.specials) for each in headers))
        opening = with_specials("json<|message|>", rules.specials)
        return f"{header} {with_specials('<|constrain|>', rules.specials)}? {opening} {rules.json(schemas[name])}"

    return rules.add(f"{rules.add(*map(call, schemas))} {with_specials(HARMONY_CALLS.stop, rules.specials)}?")


def call_or_answer(rules: Rules, schemas: dict[str, Json], answer: str) -> str:
    final = f"{with_specials(HARMONY.answer, rules.specials)} {answer}"
    return f"{final} | {one_call(rules, schemas)}" if schemas else final


def free_reply(rules: Rules, schemas: dict[str, Json]) -> str:
    """Reasoning and remarks, and then any answer or, if there are tools, a call that fits its schema."""
    before = harmony_messages(("analysis", "commentary"), rules.specials)
    return f"{before}* ({call_or_answer(rules, schemas, 'TEXT?')})"
