"""Ends a reply's reasoning after so many tokens, by leaving the model only the closing tag."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from onefit.inference.structured import Reasoning, TokenFilter, TokenMask


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int  # Between the tags.
    reasoning: Reasoning
    closing: list[int]  # The closing tag's tokens.
    token_text: Callable[[int], str]
    vocabulary: int

    def start(self, constraint: Callable[[], TokenFilter] | None) -> TokenFilter:
        """The token filter of one completion. The request's own constraint holds as well."""
        return _BudgetFilter(self, constraint)


class _BudgetFilter:
    def __init__(self, budget: ThinkingBudget, constraint: Callable[[], TokenFilter] | None) -> None:
        self._budget = budget
        self._mask_bytes = -(-budget.vocabulary // 32) * 4
        free = TokenMask(b"\xff" * self._mask_bytes, True)
        self._filter = constraint() if constraint else lambda _: free
        self._phase: Literal["before", "reasoning", "answer"] = "reasoning" if budget.reasoning.begun else "before"
        self._text = ""  # As much as may be the start of the next tag.
        self._spent = 0
        self._forced: list[int] = []

    def __call__(self, last_token: int | None) -> TokenMask:
        mask, budget = self._filter(last_token), self._budget
        if last_token is not None and self._phase != "answer":
            self._follow(budget.token_text(last_token))
        # A constraint makes the tag wait for the end of a character, or of a strict call.
        if self._phase == "reasoning" and self._spent >= budget.tokens and mask.allows(budget.closing[0]):
            self._phase, self._forced = "answer", list(budget.closing)
        if not self._forced:
            return mask
        return TokenMask((1 << self._forced.pop(0)).to_bytes(self._mask_bytes, "little"), False)

    def _follow(self, text: str) -> None:
        tags = self._budget.reasoning.tags
        self._text += text
        if self._phase == "before":
            self._text = self._text.lstrip()
            if not self._text.startswith(tags.open):
                self._phase = "before" if tags.open.startswith(self._text) else "answer"
                return
        else:
            self._spent += 1
        self._phase = "answer" if tags.close in self._text else "reasoning"
        self._text = self._text[-len(tags.close) :]
