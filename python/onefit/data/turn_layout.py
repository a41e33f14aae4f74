"""Where a chat template puts the assistant's replies, learnt by rendering short conversations of placeholders."""

import hashlib
import re
from functools import cached_property
from typing import NamedTuple

from onefit.data.chat import Message, Span, Template
from onefit.data.reasoning_tags import HARMONY, THINK, ReasoningTags, find_reasoning_tags
from onefit.errors import OnefitError
from onefit.models.tokenizer import encode, shared_prefix

# Letters and digits pass unchanged through whatever a template trims or escapes.
PLACEHOLDER = "reply7f3a9c1e"
_QUERY = "query7f3a9c1e"
CALL_ID = "call00000"  # Mistral's template wants nine letters or digits.

USER: Message = {"role": "user", "content": _QUERY}
_REPLY: Message = {"role": "assistant", "content": PLACEHOLDER}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": CALL_ID, "function": {"name": PLACEHOLDER, "arguments": {}}}],
}
RESULT: Message = {"role": "tool", "name": "tool", "tool_call_id": CALL_ID, "content": "0"}

# Under two templates TRL also labels the end of the generation prompt. Nothing in their output tells them from the
# rest, so they are known by their SHA-256.
_LABELLED_HEADERS = {
    "55b2f4a26ac9ee719330a61a0c39d9e538b0e9322212f048326318cff4f8674a": "\n",  # Qwen2.5
    "56a1447ad31926fdc21fb07e56e5642bd9c850c4f52d8c8af7bbe5f079a84f5f": "<\uff5cAssistant\uff5c>",  # R1-Distill
}


class _Forms(NamedTuple):
    """A placeholder turn as the template writes it, from the end of its header to the end of the turn."""

    last: str
    earlier: str


class TurnLayout:
    """A reply runs from after the assistant's header through the end-of-turn token and the white space after it."""

    def __init__(self, template: Template) -> None:
        self._template = template
        opening = template.prompt([USER]).partition(_QUERY)[2]
        last, earlier = self._after_query([_REPLY]), self._after_query([_REPLY, USER])
        if PLACEHOLDER not in last or PLACEHOLDER not in earlier:
            raise OnefitError("The chat template leaves out an assistant turn. Use another template.")
        # What follows the header in only some of these, such as <think>, is the model's to write.
        header = opening[: min(shared_prefix(opening, last), shared_prefix(opening, earlier))]
        self._header_length = len(header.partition(THINK.open)[0])  # Qwen3.8 has a think block in all.
        self.prefill = opening[self._header_length :]  # What the generation prompt writes of a reply.

        closing = _common_closing(last, earlier)
        self.end_token = self._first_added_token(closing)
        self.closing = self._through_end_token(closing)
        self.earlier_closing = ""  # Closes all replies but the last, if that has only the end token, as in OLMo 3.
        if not closing and last.endswith(f"{PLACEHOLDER}{template.tokenizer.eos_token}"):
            following = earlier.partition(PLACEHOLDER)[2]
            if (token := self._first_added_token(following)) and following.startswith(token):
                self.end_token = token
                self.earlier_closing = self._through_end_token(following)
                if find_reasoning_tags(template.source) is HARMONY:  # There it ends the reasoning too.
                    self.end_token = template.tokenizer.eos_token
        self.epilogue = last.partition(PLACEHOLDER)[2][len(self.closing) :]  # Follows only the last turn.
        self._reply_forms = self._forms(last, earlier)
        self.labelled_header = _LABELLED_HEADERS.get(hashlib.sha256(template.source.strip().encode()).hexdigest(), "")

    @property
    def treats_last_apart(self) -> bool:
        return self._reply_forms.last != self._reply_forms.earlier

    @property
    def unwritten_tags(self) -> ReasoningTags | None:
        """The tags of reasoning, if the template knows them and writes no block of its own."""
        tags = find_reasoning_tags(self._template.source)
        return tags if tags and tags.close not in self._reply_forms.last else None

    def as_last(self, reply: Message) -> str:
        """The reply as the template writes it at the end of a conversation, where it keeps the most of it."""
        return self._after_query([reply])[self._header_length :].removesuffix(self.epilogue)

    def locate(self, template: Template, messages: list[Message], text: str) -> list[Span]:
        """Each reply's place in `text`, which `template` made of `messages`. It takes one more rendering.

        With placeholders for the replies, the template shows what lies between them, and that is then found in `text`.
        Searching for the replies themselves would be misled by a turn that quotes one.
        """
        skeleton = [
            (CALL if "tool_calls" in each else _REPLY) if each["role"] == "assistant" else each
            for each in template.readable(messages)
        ]
        forms = [*self._reply_forms, *(self._call_forms if CALL in skeleton else ())]
        pattern = "|".join(map(re.escape, sorted(forms, key=len, reverse=True)))
        first, *rest = re.split(f"({pattern})", template.render(skeleton))
        spans, start = [], len(first)
        replies = [each for each in messages if each["role"] == "assistant"]
        for index, reply in zip(range(0, len(rest), 2), replies, strict=False):
            closing, gap = self.closing if rest[index].endswith(self.closing) else "", rest[index + 1]
            for call in reply.get("tool_calls", [])[:1]:  # Harmony names a result after the call before it.
                gap = gap.replace(PLACEHOLDER, call.get("function", call)["name"])
            is_last = index + 2 == len(rest)
            found = (text.rfind if is_last else text.find)(closing + gap, start)
            if found < 0 or not (is_last or closing + gap):
                break
            spans.append((start, found + len(closing)))
            start = found + len(closing + gap)
        if not len(spans) == len(replies) == len(rest) // 2 or start != len(text) or not text.startswith(first):
            raise OnefitError(
                "the assistant's turns cannot be told apart in the chat template's text. "
                "Give the template {% generation %} tags, or give the row as a prompt and a completion of one turn."
            )
        return spans

    @cached_property
    def _call_forms(self) -> _Forms:
        return self._forms(self._after_query([CALL]), self._after_query([CALL, RESULT, _REPLY, USER]))

    def _first_added_token(self, text: str) -> str | None:
        added = self._template.tokenizer.added_tokens_decoder
        ids = encode(self._template.tokenizer, [text], templated=True)[0]
        return next(filter(str.strip, (added[token].content for token in ids if token in added)), None)

    def _after_query(self, turns: list[Message]) -> str:
        return self._template.render([USER, *turns]).partition(_QUERY)[2]

    def _forms(self, last: str, earlier: str) -> _Forms:
        closing = self._through_end_token(_common_closing(last, earlier))
        leads = (text[self._header_length :].partition(PLACEHOLDER)[0] for text in (last, earlier))
        return _Forms(*(lead + PLACEHOLDER + closing for lead in leads))

    def _through_end_token(self, closing: str) -> str:
        found = self.end_token and re.search(rf"{re.escape(self.end_token)}\s*", closing)
        return closing[: found.end()] if found else closing


def _common_closing(last: str, earlier: str) -> str:
    """What follows the placeholder in both, short of two different tags that start alike."""
    tail, other = (text.partition(PLACEHOLDER)[2] for text in (last, earlier))
    return re.sub(r"<[^<>]*$", "", tail[: shared_prefix(tail, other)])
