"""How each family sets a reply's reasoning apart from its answer."""

from typing import NamedTuple


class ReasoningTags(NamedTuple):
    open: str
    close: str
    layout: str  # Of a reply with reasoning.
    sign: str  # By this a chat template shows that its model uses these tags.
    switch: str = "enable_thinking"  # The template's variable that turns reasoning on.
    answer: str = ""  # What must open the answer. Such a model cannot turn reasoning off.

    def write(self, reasoning: str, content: str) -> str:
        return self.layout.format(reasoning=reasoning.strip(), content=content)


THINK = ReasoningTags("<think>", "</think>", "<think>\n{reasoning}\n</think>\n\n{content}", sign="think>")
GEMMA = ReasoningTags(
    "<|channel>thought", "<channel|>", "<|channel>thought\n{reasoning}\n<channel|>{content}", sign="<channel|>"
)
MISTRAL = ReasoningTags("[THINK]", "[/THINK]", "[THINK]{reasoning}[/THINK]{content}", sign="[/THINK]")
GRANITE_3_2 = ReasoningTags(
    "Here is my thought process:",
    "Here is my response:",
    "Here is my thought process:\n{reasoning}\nHere is my response:\n{content}",
    sign="Here is my response:",
    switch="thinking",
)
GRANITE_3_3 = ReasoningTags(
    "<think>",
    "</think>",
    "<think>{reasoning}</think><response>{content}</response>",
    sign="<response></response>",
    switch="thinking",
)
HARMONY = ReasoningTags(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    "<|channel|>analysis<|message|>{reasoning}<|end|><|start|>assistant<|channel|>final<|message|>{content}",
    sign="<|channel|>",
    answer="<|channel|>final<|message|>",
)


def find_reasoning_tags(template: str) -> ReasoningTags | None:
    known = HARMONY, GEMMA, MISTRAL, GRANITE_3_2, GRANITE_3_3, THINK
    return next((tags for tags in known if tags.sign in template), None)
