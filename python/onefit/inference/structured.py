"""Output that must match a schema, a pattern or a grammar. llguidance says which tokens may come next."""

import functools
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from onefit import _core
from onefit.config.structured import StructuredOutputsParams
from onefit.data.chat import read_json
from onefit.data.reasoning_tags import ReasoningTags
from onefit.errors import OnefitError, blame
from onefit.models.tokenizer import Tokenizer

_MAX_OPTIONAL = 500  # Properties in a row. llguidance takes no more, but is slow to find that out.
_MAX_REPEATS = 100_000  # llguidance writes out all the text that a pattern forces, at a second for each 100,000 bytes.
_GROUPS_AND_COUNTS = re.compile(r"\\(?:[xu]\{\w*\}|.)|\[(?:\\.|[^\]\\])*+\]?|\{(\d{1,18})(?:,\d*)?\}|.", re.DOTALL)


class TokenMask(_core.TokenMask):
    def __init__(self, bits: bytes, may_end: bool, error: str = "") -> None:
        super().__init__(bits, may_end, error)
        self._bits = b"" if error else bits

    def allows(self, token: int) -> bool:
        return token // 8 < len(self._bits) and bool(self._bits[token // 8] >> token % 8 & 1)


TokenFilter = Callable[[int | None], TokenMask]


class Reasoning(NamedTuple):
    """What comes before a constrained answer."""

    tags: ReasoningTags
    begun: bool  # By the prompt. Otherwise the model may begin it, or answer at once.


@dataclass(init=False)
class EnclosingGrammar(StructuredOutputsParams):
    """A Lark grammar, in which `@answer` stands for another constraint."""

    answer: Any = None


# A lazy rule ends at its first match.
_REASONING_GRAMMAR = r"""
begun: (spelt_end | {end_token}) GAP?
optional: (({opening}) begun)?
spelt_end[lazy]: TEXT? {end}
TEXT: /(?s:.+)/
GAP: /[ \n]{{1,2}}/
"""


def _grammar(params: StructuredOutputsParams) -> str:
    """In llguidance's own form."""
    import llguidance

    if len(json.dumps([params.json, params.regex, params.choice, params.grammar])) > params.MAX_CHARACTERS:
        raise OnefitError(f"it has more than {params.MAX_CHARACTERS:,} characters.")
    if isinstance(params, EnclosingGrammar) and params.answer is not None:
        return _enclosed(_grammar(StructuredOutputsParams.read(params.answer)), params.grammar or "", "answer")
    if not isinstance(params, EnclosingGrammar):
        _check_repeats(params.regex or params.grammar or "")
    if params.regex is not None:
        return llguidance.LLMatcher.grammar_from_regex(params.regex)
    if params.choice:
        return llguidance.grammar_from("choice", json.dumps(params.choice))
    if params.grammar is not None:
        return llguidance.grammar_from("grammar", params.grammar)
    schema = {"type": "object"} if params.json_object else read_json("json", params.json)
    check_schema(schema)
    spacing: Any = {"whitespace_flexible": not params.disable_any_whitespace}
    return llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=spacing)


def grammar_specials(tokenizer: Tokenizer) -> dict[str, int]:
    """To llguidance these are special: no text matches them, so a grammar must name them by id."""
    return {
        token.content: index
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.special or (token.content.startswith("<") and token.content.endswith(">"))
    }


def marker_rule(text: str, specials: dict[str, int]) -> str:
    """A tag, spelt out or as its own token."""
    return json.dumps(text) + (f" | <[{specials[text]}]>" if text in specials else "")


def with_specials(text: str, specials: dict[str, int]) -> str:
    """A run of text and of tags such as `<|end|>`, each of which is its own token."""
    pieces = filter(None, re.split(r"(<\|\w+\|>)", text))
    return " ".join(f"<[{specials[each]}]>" if each in specials else json.dumps(each) for each in pieces)


def harmony_messages(channels: tuple[str, ...], specials: dict[str, int]) -> str:
    """Free text on one of the channels, and the start of the next message."""
    header = " | ".join(with_specials(f"<|channel|>{each}<|message|>", specials) for each in channels)
    return f"(({header}) TEXT? {with_specials('<|end|><|start|>assistant', specials)})"


def _after_analysis(answer: str, header: str, specials: dict[str, int]) -> str:
    start = f"{harmony_messages(('analysis',), specials)}? {with_specials(header, specials)} @reply"
    return _enclosed(answer, f"start: {start}\nTEXT: /(?s:.+)/\n", "reply")


def _after_reasoning(answer: str, reasoning: Reasoning, specials: dict[str, int]) -> str:
    """Free text in tags, and then the grammar `answer`. One grammar, since a token may span the boundary."""
    opening, closing = reasoning.tags.open, reasoning.tags.close
    token = next((each for each in specials if opening.startswith(each)), opening)  # Gemma's tag goes on as text.
    rules = _REASONING_GRAMMAR.format(
        opening=f"({marker_rule(token, specials)}) {json.dumps(opening.removeprefix(token))}",
        end_token=f"TEXT? <[{specials[closing]}]>" if closing in specials else "spelt_end",
        end=json.dumps(closing),
    )
    return _enclosed(answer, f"start: {'begun' if reasoning.begun else 'optional'} @reply{rules}", "reply")


def _enclosed(inner: str, outer: str, name: str) -> str:
    """The Lark grammar `outer`, in which `@name` is `inner`."""
    match json.loads(inner) if inner.lstrip().startswith("{") else {"grammars": [{"lark_grammar": inner}]}:
        case {"grammars": [dict(first), *others]}:
            own = first.get("name") or name
            outer = outer.replace(f"@{name}", f"@{own}", 1)
            return json.dumps({"grammars": [{"lark_grammar": outer}, first | {"name": own}, *others]})
    raise OnefitError("a grammar must be Lark or GBNF.")


def _check_repeats(pattern: str) -> None:
    """The least counts of nested repetitions multiply."""
    groups, latest = [1], 1  # The most repeats within each open group, and within what a count would apply to.
    for found in _GROUPS_AND_COUNTS.finditer(pattern):
        if found[0] == "(":
            groups.append(1)
        latest = latest * int(found[1]) if found[1] else groups.pop() if found[0] == ")" and groups[1:] else 1
        groups[-1] = max(groups[-1], latest)
        if latest > _MAX_REPEATS:
            raise OnefitError(f"a pattern repeats something more than {_MAX_REPEATS:,} times. Lower its counts.")


def check_schema(schema: object) -> None:
    """The time to compile an object grows with the square of its optional properties."""
    match schema:
        case {"properties": dict(properties), **others} if len(properties) > _MAX_OPTIONAL:
            listed = others.get("required")
            required = set(map(str, listed)) if isinstance(listed, list) else set()
            runs = itertools.groupby(properties, required.__contains__)
            if any(not is_required and len(list(run)) > _MAX_OPTIONAL for is_required, run in runs):
                raise OnefitError(
                    f"an object has more than {_MAX_OPTIONAL} optional properties in a row. Group them in several."
                )
    if isinstance(schema, dict) and isinstance(schema.get("pattern"), str):
        _check_repeats(schema["pattern"])
    for each in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        check_schema(each)


class GrammarCompiler:
    """For one tokenizer. Making it takes about a second."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from llguidance import LLMatcher
        from llguidance.hf import from_tokenizer

        if tokenizer.eos_token_id is None:
            raise OnefitError("structured_outputs needs a tokenizer with an end token. Set its eos_token.")
        with blame("structured_outputs cannot use this tokenizer", ValueError):
            vocabulary = from_tokenizer(tokenizer)  # type: ignore[arg-type]
        self._specials = grammar_specials(tokenizer)
        # One can take a hundred megabytes.
        self._matcher = functools.lru_cache(4)(lambda source: _tried(LLMatcher(vocabulary, source, log_level=0)))

    def compile(self, given: object, reasoning: Reasoning | None = None) -> Callable[[], TokenFilter]:
        params = StructuredOutputsParams.read(given)
        with blame(params.BLAMED, ValueError, TypeError, RecursionError):
            grammar = _grammar(params)
            if reasoning and reasoning.tags.answer:  # A grammar of calls writes its own headers.
                header = "" if isinstance(params, EnclosingGrammar) else reasoning.tags.answer
                grammar = _after_analysis(grammar, header, self._specials)
            elif reasoning:
                grammar = _after_reasoning(grammar, reasoning, self._specials)
            unused = self._matcher(grammar)
        return lambda: functools.partial(_next_mask, unused.deep_copy())


def _tried(matcher: Any) -> Any:
    """The first mask is the dearest, so it is computed here, once for all copies, and not between the engine's steps.
    llguidance tells that it has passed one of its limits only at the next token."""
    allowed, trial = int.from_bytes(matcher.compute_bitmask(), "little"), matcher.deep_copy()
    if allowed:
        trial.consume_token(allowed.bit_length() - 1)
    if trial.is_error():
        raise OnefitError(trial.get_error().partition("<state>")[0].strip())
    return matcher


def _next_mask(matcher: Any, last_token: int | None) -> TokenMask:
    if last_token is not None:
        matcher.consume_token(last_token)
    return TokenMask(matcher.compute_bitmask(), matcher.is_accepting(), matcher.get_error().partition("\n")[0])
