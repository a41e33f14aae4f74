"""How the reply to one chat request is constrained and read, from its tools, its format and the model's own."""

import math
from typing import NamedTuple

from onefit.config.sampling import SamplingParams
from onefit.config.server import ServerConfig
from onefit.data.chat import Template
from onefit.data.reasoning_tags import THINK
from onefit.errors import OnefitError
from onefit.inference.call_notations import HARMONY
from onefit.inference.output_parser import OutputFormat
from onefit.inference.response_template import ReplyFormat
from onefit.inference.structured import Reasoning
from onefit.inference.thinking_budget import ThinkingBudget
from onefit.models.engine import Engine
from onefit.models.tokenizer import encode, require
from onefit.server.choices import Json, Vocabulary
from onefit.server.protocol import ChatRequest
from onefit.server.reasoning import budget_of
from onefit.server.tool_calls import CallConstraints, forced_names, read_tools


class ReplyPlan(NamedTuple):
    params: SamplingParams
    output_format: OutputFormat
    forced: list[str]  # The answer is a call of one of these tools.
    reasoning: Reasoning | None  # Before the constraint of `params`.
    budget: ThinkingBudget | None


class ReplyPlanner:
    def __init__(self, engine: Engine, vocabulary: Vocabulary, config: ServerConfig) -> None:
        self._tokenizer = require(engine.tokenizer)
        self._vocabulary = vocabulary
        self._vocabulary_size = len(engine.token_bytes)
        self._parsers = config.reasoning_parser, config.tool_call_parser
        self._constraints = CallConstraints(self._tokenizer)
        self._added = self._tokenizer.get_added_vocab()

    def plan(
        self,
        body: ChatRequest,
        params: SamplingParams,
        template: Template,
        prompt: str,
        own_format: Json | None,
        *,
        room: int,
        has_blocks: bool,
    ) -> ReplyPlan:
        """`own_format` is the tokenizer's response template, and `room` the most tokens that can follow the prompt."""
        form = ReplyFormat.find(template.source, own_format, *self._parsers)
        offered = read_tools(body.tools or [])
        forced = forced_names(body.tool_choice, offered)
        tools = {} if body.tool_choice == "none" else offered
        answer = params.structured_outputs
        is_bound = bool(forced) or answer is not None  # Strict tools leave the answer free, and with it the reasoning.
        is_strict = any(function.get("strict") for function in tools.values())
        bans_calls = bool(offered) and not tools and not is_bound

        changes: Json = {}
        if forced:
            changes["structured_outputs"] = self._constraints.forced({name: tools[name] for name in forced}, form)
        elif tools and is_bound:
            changes["structured_outputs"] = self._constraints.calls_or_answer(tools, form, answer)
        elif form.notation is HARMONY:
            # No token of its own opens a call, but only a new message can be one.
            if is_strict and body.continue_final_message:
                raise OnefitError("With this model, continue_final_message does not go with strict tools.")
            if is_strict or (bans_calls and not body.continue_final_message):
                changes["structured_outputs"] = self._constraints.strict(tools, form)
        elif is_strict:
            changes["structured_outputs"] = self._constraints.strict(tools, form)
        elif bans_calls:
            openings = (self._added[each] for each in form.openings() if each in self._added)
            changes["logit_bias"] = dict.fromkeys(openings, -math.inf) | (params.logit_bias or {})
        if form.notation and form.notation.stop in self._added and not params.ignore_eos:
            changes["stop_token_ids"] = [*(params.stop_token_ids or ()), self._added[form.notation.stop]]
        params = SamplingParams.adopt(params, **changes)

        # As in vLLM, a chat leaves <think> tags in the content unless a parser is named. That holds only beside calls
        # in JSON. The later families' tags are dropped as special tokens, or hold drafts of calls.
        is_apart = form.tags is not None and (has_blocks or form.tags is not THINK or form.notation is not None)
        reasons = (is_apart or self._parsers[0] is not None) and not (is_bound and form.tags is None)
        output_format = OutputFormat(
            form if params.structured_outputs is None else form.constrained(),
            self._vocabulary.specials,
            prompt=prompt,
            reasons=reasons,
            tools=tools,
            strict=params.structured_outputs is not None and not forced,
            json_answer=answer is not None and not forced,
        )
        reasoning = _reasoning_ahead(body, template, prompt, form, output_format) if reasons and is_bound else None
        budget = None
        if reasoning or not is_bound:
            budget = self._budget(body, params, template, prompt, form, min(params.max_tokens or room, room))
        return ReplyPlan(params, output_format, forced, reasoning, budget)

    def _budget(
        self, body: ChatRequest, params: SamplingParams, template: Template, prompt: str, form: ReplyFormat, room: int
    ) -> ThinkingBudget | None:
        """None where it cannot be exceeded, since a token mask makes each step wait for the one before."""
        tokens, tags = budget_of(body, template), form.tags
        if tokens is None or tokens >= room or tags is None:
            return None
        begun = OutputFormat(form.constrained(), {}, prompt=prompt, tools={}).begins_in_reasoning()
        is_off = template.variables.get(tags.switch) is False and tags.switch in template.source
        if (is_off or prompt.rstrip().endswith(tags.close)) and not begun:
            return None
        if params.min_tokens or params.ignore_eos:
            raise OnefitError("min_tokens and ignore_eos do not go with a thinking budget, or an effort that sets one.")
        (closing,) = encode(self._tokenizer, [tags.close], templated=True)
        return ThinkingBudget(
            tokens, Reasoning(tags, begun), closing, self._vocabulary.token_text, self._vocabulary_size
        )


def _reasoning_ahead(
    body: ChatRequest, template: Template, prompt: str, form: ReplyFormat, reader: OutputFormat
) -> Reasoning | None:
    """What may come before a constrained answer."""
    assert form.tags
    if reader.begins_in_reasoning():
        return Reasoning(form.tags, begun=True)
    is_off = template.variables.get(form.tags.switch) is False or prompt.rstrip().endswith(form.tags.close)
    return (
        None if (is_off and not form.tags.answer) or body.continue_final_message else Reasoning(form.tags, begun=False)
    )
