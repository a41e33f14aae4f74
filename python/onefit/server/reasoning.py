"""What a chat request's reasoning effort and budget mean for one model."""

import functools
import typing
from typing import Any

from onefit.console import log
from onefit.data.chat import Template
from onefit.data.reasoning_tags import THINK, find_reasoning_tags
from onefit.errors import OnefitError
from onefit.models.tokenizer import Tokenizer
from onefit.server.protocol import ChatRequest, Conversation, Effort

_EFFORTS: tuple[str, ...] = typing.get_args(Effort)  # From the least to the most.
# For a model whose template takes no effort. From the APIs' default on, the model reasons for as long as it does.
_BUDGETS = {"none": 0, "minimal": 256, "low": 1024}


class EffortTranslator:
    """For one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._nearest = functools.lru_cache(256)(self._nearest_effort)

    def variables(self, conversation: Conversation, source: str) -> dict[str, Any]:
        """Those of the chat template `source`. As in vLLM, an effort also switches thinking on or off."""
        variables: dict[str, Any] = {}
        if (effort := conversation.reasoning_effort) is not None:
            variables = {"reasoning_effort": self._nearest(source, effort), "enable_thinking": effort != "none"}
        variables |= conversation.chat_template_kwargs or {}
        if "enable_thinking" in variables:
            variables.setdefault((find_reasoning_tags(source) or THINK).switch, variables["enable_thinking"])
        return variables

    def _nearest_effort(self, source: str, effort: str) -> str:
        """Qwen3.8's template raises for "high". The next higher that it takes is used, or else the next lower."""
        if "reasoning_effort" not in source and "enable_thinking" not in source and not find_reasoning_tags(source):
            # It is no error, since agents send an effort whatever the model.
            log.info("The chat template shows no reasoning, so the effort %r has no effect.", effort)
        place = _EFFORTS.index(effort)
        for each in (*_EFFORTS[place:], *reversed(_EFFORTS[1:place])) if "reasoning_effort" in source else ():
            variables = {"chat_template": source, "reasoning_effort": each, "enable_thinking": effort != "none"}
            try:
                Template(self._tokenizer, **variables).prompt([{"role": "user", "content": "?"}])
            except OnefitError:
                continue
            return each
        return effort


def budget_of(body: ChatRequest, template: Template) -> int | None:
    """The most tokens of reasoning."""
    if body.thinking_token_budget >= 0:
        return body.thinking_token_budget
    return None if "reasoning_effort" in template.source else _BUDGETS.get(body.reasoning_effort or "")
