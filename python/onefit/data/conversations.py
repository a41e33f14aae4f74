"""A row's conversation as text to train on, with nothing of it lost."""

from collections.abc import Mapping
from typing import Any

from onefit.data.chat import REASONING_KEYS, Message, Span, Template, read_json
from onefit.data.omissions import Omission, find_omissions
from onefit.data.template_inputs import text_of
from onefit.data.tokenizing import Text
from onefit.data.turn_layout import PLACEHOLDER, USER, TurnLayout
from onefit.errors import OnefitError
from onefit.models.tokenizer import Tokenizer, check_text, require

COLUMNS = ("system", "tools", "chat_template_kwargs")  # Those that go with a row's messages.

_WEIGHT_KEYS = ("weight", "train", "loss", "loss_mask")  # OpenAI's, and those of other fine-tuning tools.
_KEPT_FORMATS = 64
_REMEDIES = {
    "content": "Use a template that writes such turns, or move the text to a turn that this one writes.",
    "reasoning": "Put it in the content, use a template that writes reasoning, or remove it.",
    "tool_calls": "Use a template that supports tools, or write the call in the content.",
}


def is_weighted(message: Message) -> bool:
    """Whether the message may be in the loss."""
    for key in _WEIGHT_KEYS:
        if message.get(key, 1) not in (0, 1):
            raise OnefitError(
                f"a message's {key} must be 0, which keeps it out of the loss, or 1, not {message[key]!r}. "
                "Rename the field if it means something else."
            )
    return all(message.get(key, 1) for key in _WEIGHT_KEYS)


class ConversationWriter:
    """`variables` are the chat template's. A row's `tools` and `chat_template_kwargs` win over them."""

    def __init__(self, tokenizer: "Tokenizer | None", variables: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self._variables = dict(variables or {})
        self._layouts: dict[str, TurnLayout] = {}
        self.first_template: Template | None = None

    def first_layout(self) -> TurnLayout | None:
        """That of the first conversation that was written, if there was one and its template has a regular form."""
        try:
            return None if self.first_template is None else self._layout(self.first_template)
        except OnefitError:
            return None

    def render(self, row: Mapping[str, Any], messages: list[Message], *, check: bool = True, **options: Any) -> str:
        """For a model to read. No turn is labelled, so the template may drop reasoning, and nothing else."""
        template, messages = self._template(row), system_turn(row, messages) + messages
        if check:
            _refuse_any(messages, _unless_reasoning(messages, find_omissions(template, messages, **options)))
        return template.render(messages, **options)

    def write(
        self, row: Mapping[str, Any], prompt: list[Message], turns: list[Message], *, assistant_only: bool = False
    ) -> Text:
        """The `turns` are labelled, and the `prompt` before them, which may be empty, is not."""
        template, system = self._template(row), system_turn(row, prompt + turns)
        prompt, turns = (system + prompt, turns) if prompt else (prompt, system + turns)
        messages = prompt + turns
        text = template.render(messages)
        omissions = find_omissions(template, messages)
        _refuse_any(messages, _unless_reasoning(messages, omissions))

        replies = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        unweighted = {turn for turn in range(len(prompt), len(messages)) if not is_weighted(messages[turn])}
        labelled = set(range(len(prompt), len(messages))) - unweighted
        if assistant_only and not (replies and replies[-1] >= len(prompt)):
            raise OnefitError("assistant_only_loss is set, and the row has no assistant turn.")
        cut = {omission.turn for omission in omissions}
        prompt_text = template.prompt(prompt) if prompt else None
        tagged = template.generation_spans(messages) if assistant_only and not cut & labelled else None
        if not (unweighted or cut & labelled or (assistant_only and tagged is None)):
            return Text(text, templated=True, prompt=prompt_text, spans=tagged)

        form = self._layout(template)
        places = dict(zip(replies, form.locate(template, messages, text), strict=True))
        if tagged is not None:
            return Text(
                text, True, prompt_text, _without(tagged, [places[turn] for turn in unweighted & places.keys()])
            )

        # Templates drop the reasoning of earlier replies, as generation wants. For `assistant_only_loss` TRL has
        # templates that write every reply as the last one is written.
        rewritten = (set(replies) if form.treats_last_apart else cut) if assistant_only else cut & labelled
        bodies = {turn: self._whole_reply(template, messages[turn], turn in cut) for turn in rewritten}
        _refuse_any(messages, [Omission(turn, "reasoning") for turn in sorted(cut & labelled) if bodies[turn] is None])
        text, places = _replaced(text, places, bodies)
        if not assistant_only:
            return Text(text, True, prompt_text, _weighted_spans(text, places, unweighted, len(messages)))

        if prompt:
            prompt_text = text[: places[len(prompt)][0]] + form.prefill if len(prompt) in places else None
        spans = [_as_trl_labels(text, places[turn], form, template) for turn in replies if turn in labelled]
        return Text(text, True, prompt_text, spans)

    def _template(self, row: Mapping[str, Any]) -> Template:
        own = read_json("chat_template_kwargs", row.get("chat_template_kwargs") or {})
        if not isinstance(own, dict):
            raise OnefitError("chat_template_kwargs must be a dict.")
        tools = read_json("tools", row.get("tools") or None) or self._variables.get("tools")
        template = Template(require(self.tokenizer), **(self._variables | {"tools": tools} | own))
        self.first_template = self.first_template or template
        return template

    def _layout(self, template: Template) -> TurnLayout:
        """Tools change no reply, so rows share a format whatever theirs are."""
        variables = template.variables | {"tools": None, "chat_template": template.source}
        if (key := repr(variables)) not in self._layouts:
            if len(self._layouts) == _KEPT_FORMATS:
                self._layouts.clear()
            self._layouts[key] = TurnLayout(Template(template.tokenizer, **variables))
        return self._layouts[key]

    def _whole_reply(self, template: Template, reply: Message, was_cut: bool) -> str | None:
        """The reply's text with all its reasoning, or None if the template has no way to write that."""
        form = self._layout(template)
        if not was_cut or not find_omissions(template, [USER, reply]):
            return form.as_last(reply)
        # Some templates cut the think block out of even the last reply. They cannot see one behind a placeholder.
        content, shielded = text_of(reply), reply | {"content": PLACEHOLDER}
        if find_omissions(template, [USER, shielded]):
            if (tags := form.unwritten_tags) is None or tags.close in content:
                return None
            content = tags.write(reply.get("reasoning_content", ""), content)
            shielded = {key: value for key, value in shielded.items() if key not in REASONING_KEYS}
        before, found, after = form.as_last(shielded).partition(PLACEHOLDER)
        return before + content + after if found else None


def refuse_unused_system(row: Mapping[str, Any], text: str) -> None:
    """For a prompt of plain text, which has no place for a system turn."""
    if isinstance(system := row.get("system"), str) and system.strip() not in text:
        raise OnefitError("the column system needs a prompt of messages. Put its text in the prompt, or remove it.")


def system_turn(row: Mapping[str, Any], messages: list[Message]) -> list[Message]:
    """That of ShareGPT's column `system`, unless the conversation has its own, or starts with that text."""
    if not row.get("system") or any(message["role"] == "system" for message in messages):
        return []
    text = check_text("system", row["system"])
    return [] if text_of(messages[0]).lstrip().startswith(text.strip()) else [{"role": "system", "content": text}]


def _unless_reasoning(messages: list[Message], omissions: list[Omission]) -> list[Omission]:
    return [each for each in omissions if each.field != "reasoning" or messages[each.turn]["role"] != "assistant"]


def _refuse_any(messages: list[Message], omissions: list[Omission]) -> None:
    for turn, field in omissions:
        role = messages[turn]["role"]
        raise OnefitError(f"the chat template leaves out the {field} of message {turn} ({role}). {_REMEDIES[field]}")


def _replaced(text: str, places: dict[int, Span], bodies: Mapping[int, str | None]) -> tuple[str, dict[int, Span]]:
    """The text with those replies written anew, and the places of all in it."""
    pieces, moved, done, shift = [], {}, 0, 0
    for turn, (start, end) in places.items():
        body = bodies.get(turn) or text[start:end]
        pieces += [text[done:start], body]
        moved[turn] = (start + shift, start + shift + len(body))
        done, shift = end, moved[turn][1] - end
    return "".join([*pieces, text[done:]]), moved


def _without(spans: list[Span], removed: list[Span]) -> list[Span]:
    return [(start, end) for start, end in spans if not any(start < last and first < end for first, last in removed)]


def _weighted_spans(text: str, places: dict[int, Span], unweighted: set[int], turns: int) -> list[Span]:
    """All but the unweighted turns. What lies between two replies is in or out of the loss as a whole."""
    spans, done, following = [], 0, 0
    for turn, (start, end) in [*places.items(), (turns, (len(text), len(text)))]:
        if unweighted.isdisjoint(range(following, turn)):
            spans.append((done, start))
        if turn not in unweighted:
            spans.append((start, end))
        done, following = end, turn + 1
    return spans


def _as_trl_labels(text: str, place: Span, form: TurnLayout, template: Template) -> Span:
    """TRL takes in the end token that closes a whole conversation, and with some templates the end of the header."""
    start, end = place
    eos = template.tokenizer.eos_token or ""
    if text.startswith(form.earlier_closing, end):
        end += len(form.earlier_closing)
    if text.endswith(form.labelled_header, 0, start):
        start -= len(form.labelled_header)
    return start, len(text) if end + len(eos) == len(text) and text.endswith(eos) else end
