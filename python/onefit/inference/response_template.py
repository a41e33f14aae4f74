"""How a model marks reasoning and tool calls, as a response template of transformers.

The chat template shows which format a model has. A tokenizer's own `response_template` takes the place of ours. The
name of a field that holds calls starts with `tool_calls`; if it is text, the calls in it are read as JSON.
"""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

from onefit.data import reasoning_tags
from onefit.data.reasoning_tags import THINK, ReasoningTags, find_reasoning_tags
from onefit.errors import blame
from onefit.inference import call_notations
from onefit.inference.call_notations import CallNotation, find_notation

Json = dict[str, Any]

CALL_TAG, CALL_END_TAG = "<tool_call>", "</tool_call>"
MISTRAL_CALLS, MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[ARGS]"
GRANITE_CALLS = "<|tool_call|>"
JSON_OPENINGS = (CALL_TAG, MISTRAL_CALLS, GRANITE_CALLS)
BARE_CALLS, NOTATION_CALLS = "tool_calls_bare", "tool_calls_in_notation"

_NEXT_MISTRAL_CALLS = r"(?=\[TOOL_CALLS\])"

_JSON_CALLS: Json = {
    # Qwen2.5, Qwen3, Hermes, SmolLM3 and Granite 4.
    "tool_calls_tagged": {"open": CALL_TAG, "close": CALL_END_TAG},
    # Granite 3: a list.
    "tool_calls_granite": {"open": GRANITE_CALLS},
    # Mistral: a list, or from its tokenizer's version 11 on, a name and its arguments.
    "tool_calls_listed": {"open_pattern": r"\[TOOL_CALLS\]\s*(?=[\[{])", "close_pattern": _NEXT_MISTRAL_CALLS},
    "tool_calls_named": {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
        "close_pattern": _NEXT_MISTRAL_CALLS,
        "content": "json",
        "transform": {"name": "{name}", "arguments": "{content}"},
    },
}

_NEXT_MESSAGE = r"(?:<\|start\|>assistant|\A)"
# gpt-oss: a reply is several messages, each with a channel. Remarks before a call count as content.
_HARMONY_FIELDS: Json = {
    "content": {},
    "reasoning_content": {"open_pattern": rf"{_NEXT_MESSAGE}<\|channel\|>analysis<\|message\|>", "close": "<|end|>"},
    "content_in_message": {
        "open_pattern": rf"{_NEXT_MESSAGE}<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)?\w*<\|message\|>",
        "close_pattern": r"<\|end\|>|<\|return\|>",
    },
    NOTATION_CALLS: {"open_pattern": rf"{_NEXT_MESSAGE}(?:<\|channel\|>\w+)? to=", "close": "<|call|>"},
}

# By vLLM's names. The others mean <think> tags, and calls in JSON.
_NAMED_TAGS = {"gemma4": reasoning_tags.GEMMA, "granite": reasoning_tags.GRANITE_3_2, "mistral": reasoning_tags.MISTRAL}
_NAMED_NOTATIONS = {
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), call_notations.QWEN_XML),
    **{"gemma4": call_notations.GEMMA, "lfm2": call_notations.LFM, "olmo3": call_notations.OLMO},
}


@dataclass(frozen=True)
class ReplyFormat:
    tags: ReasoningTags | None = None  # None if nothing shows that the model reasons.
    notation: CallNotation | None = None  # None for calls in JSON.
    tags_calls: bool = False  # Whether a marker opens the model's calls, where Llama's are bare.
    own: Json | None = None  # The tokenizer's response template.

    @classmethod
    def find(
        cls,
        chat_template: str,
        own: Json | None = None,
        reasoning_parser: str | None = None,
        tool_call_parser: str | None = None,
    ) -> Self:
        """The parsers' names count where the templates show nothing."""
        with blame("The tokenizer's response_template", KeyError, TypeError):
            source = str(own["fields"]).replace("\\", "") if own else chat_template
        named_tags = _NAMED_TAGS.get(reasoning_parser, THINK) if reasoning_parser and not own else None
        notation = find_notation(source) or (None if own else _NAMED_NOTATIONS.get(tool_call_parser or ""))
        tags_calls = notation is not None or any(opening in source for opening in JSON_OPENINGS)
        return cls(find_reasoning_tags(source) or named_tags, notation, tags_calls, own or None)

    def constrained(self) -> Self:
        """Our constraints write our own formats."""
        return replace(self, own=None)

    def openings(self) -> tuple[str, ...]:
        """The markers that may start calls."""
        if self.notation is call_notations.HARMONY:
            return ()
        return (self.notation.open,) if self.notation else JSON_OPENINGS

    def response_template(self, *, json_answer: bool = False) -> Json:
        """With `json_answer`, a constraint allows either calls or JSON, whose strings may quote any marker."""
        if self.notation is call_notations.HARMONY:  # Other templates lose a call whose recipient follows its channel.
            return {"start_anchor_pattern": r"\A.*", "fields": _HARMONY_FIELDS}
        calls = _JSON_CALLS
        if self.notation:
            calls = {NOTATION_CALLS: {"open": self.notation.open, "close": self.notation.close}}
        if self.own:
            # A pattern cannot read these notations whole: it loses indentation, nested values or names with a hyphen.
            others = {name: field for name, field in self.own["fields"].items() if not name.startswith("tool_calls")}
            return self.own | {"fields": others | calls} if self.notation else self.own

        tags = self.tags or THINK
        opening, closing = re.escape(tags.open), re.escape(tags.close)
        # Gemma's tags are tokens that stand for nothing else. Others count only where they start the reply.
        reasoning = {"open_pattern": opening if tags is reasoning_tags.GEMMA else rf"\A\s*{opening}"}
        fields = {"content": {}, "reasoning_content": reasoning | {"close": tags.close}, **calls}
        at_answer = rf"(?<=\A|{closing})\s*"
        if tags is reasoning_tags.GRANITE_3_3:
            fields["content_tagged"] = {"open_pattern": f"{at_answer}<response>", "close": "</response>"}
        if json_answer and self.tags_calls:
            fields["content_in_json"] = {
                "open_pattern": rf'{at_answer}(?=[{{"]|\[[^T])'
            }  # Not [THINK] or [TOOL_CALLS].
        elif not self.notation:
            # Llama 3, and forced calls: objects that start the answer, joined by semicolons.
            fields[BARE_CALLS] = {
                "open_pattern": rf"{at_answer}(?:<\|python_tag\|>\s*)?(?=\{{)",
                "close_pattern": r"(?=\n<tool_call>)",  # It was an answer in JSON, whose strings hold no line break.
            }
        # Of the prompt, only an opening tag at its very end belongs to the reply.
        return {"start_anchor_pattern": rf"\A(?:.*(?={opening}\s*\Z)|.*)", "fields": fields}
