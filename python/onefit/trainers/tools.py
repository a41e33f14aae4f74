"""Runs the Python tools that a model calls in a rollout, and gives their replies as tokens."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onefit import _core
from onefit.data.chat import Message, Template
from onefit.data.turn_layout import CALL, PLACEHOLDER, USER
from onefit.errors import OnefitError, blame
from onefit.inference.output_parser import OutputFormat
from onefit.models.tokenizer import encode
from onefit.trainers.async_runner import AsyncRunner
from onefit.trainers.replies import ReplyReader

Tool = Callable[..., Any]

_RESULT_ID = "call00001"  # Not that of CALL, so that a template takes the tool's name from the result.


def describe_tools(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """Their JSON schemas, from type hints and docstrings."""
    from transformers.utils.chat_template_utils import get_json_schema

    schemas = []
    for tool in tools:
        if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
            raise OnefitError(f"tools must be Python functions, not {tool!r}.")
        # transformers reports a missing hint or docstring with classes that derive from Exception alone.
        with blame(f"The tool {tool.__name__} needs type hints and a docstring with Args", Exception):
            schemas.append(get_json_schema(tool))
    if len({tool.__name__ for tool in tools}) < len(tools):
        raise OnefitError("Two of the tools have the same name. Rename one.")
    return schemas


def _functions(tools: Sequence[Tool]) -> dict[str, Any]:
    return {each["function"]["name"]: each["function"] for each in describe_tools(tools)}


class ToolExecutor:
    def __init__(
        self,
        toolsets: Mapping[str, Sequence[Tool]],
        template: Template,
        async_runner: AsyncRunner,
        tools_of: Callable[[_core.Rollout], tuple[str, Sequence[Tool]]] | None = None,
    ) -> None:
        """`tools_of` gives the name of a rollout's toolset, and its own instances of those tools. With none, there is
        one toolset, which all rollouts share."""
        first = next(iter(toolsets.items()))
        self._tools_of = tools_of or (lambda _: first)
        self._tokenizer = template.tokenizer
        self._template = template
        self._async_runner = async_runner
        self._reader = reader = ReplyReader(template)
        self._replies: dict[tuple[int, int], list[Message]] = {}  # By rollout and turn.
        self._calls = self._failures = 0

        notation, specials = reader.form.notation, reader.specials
        within_calls = OutputFormat(reader.form.constrained(), specials, tools={PLACEHOLDER: {}}).markers
        self._turn_ends = {token: text for token, text in specials.items() if token not in within_calls}
        self.stop_token_ids: list[int] = []
        # Gemma 4 ends its calls with the token that opens the first result, and goes on in the same turn.
        if notation and (stop := self._tokenizer.get_added_vocab().get(notation.stop)) is not None:
            self._turn_ends, self.stop_token_ids = {stop: notation.stop}, [stop]
        result = {"role": "tool", "name": "", "content": ""}
        self._suffix([result], ended=True)  # Refuses a template that cannot.
        # For the first turn and for the later ones, whose prompt may open the reasoning where the first does not.
        prompts = template.prompt([USER]), self._after_call([result])
        self._formats = {
            name: [reader.output_format(prompt, _functions(tools)) for prompt in prompts]
            for name, tools in toolsets.items()
        }

    def respond(self, rollouts: Sequence[_core.Rollout]) -> list[list[int]]:
        """For each rollout, what follows its last turn: the tools' replies and a generation prompt, or nothing."""
        read = (self._read(each, len(each.turn_starts) - 1) for each in rollouts)
        calls = [[call["function"] for call in message.get("tool_calls", [])] for message in read]
        results = self._async_runner.finish(
            [self._start(rollout, call) for rollout, each in zip(rollouts, calls, strict=True) for call in each]
        )
        self._calls += len(results)
        self._failures += sum(isinstance(result, Exception) for result in results)

        texts = (str({"error": str(result)} if isinstance(result, Exception) else result) for result in results)
        suffixes = []
        for rollout, each in zip(rollouts, calls, strict=True):
            replies = [{"role": "tool", "name": call["name"], "content": next(texts)} for call in each]
            self._replies[rollout.index, len(rollout.turn_starts)] = replies
            suffixes.append(self._suffix(replies, ended=rollout.tokens[-1] in self._turn_ends) if replies else [])
        return suffixes

    def messages(self, rollout: _core.Rollout) -> list[Message]:
        """The whole completion, as reward functions get it."""
        messages = []
        for turn in range(len(rollout.turn_starts)):
            messages += self._replies[rollout.index, turn] if turn % 2 else [self._read(rollout, turn)]
        return messages

    def take_metrics(self, rollouts: int) -> dict[str, float]:
        calls, failures, self._calls, self._failures = self._calls, self._failures, 0, 0
        return {"tools/call_frequency": calls / rollouts, "tools/failure_frequency": failures / max(calls, 1)}

    def _read(self, rollout: _core.Rollout, turn: int) -> Message:
        start, end = [*rollout.turn_starts, None][turn : turn + 2]
        return self._reader.read(rollout.tokens[start:end], self._formats[self._tools_of(rollout)[0]][turn > 0])

    def _start(self, rollout: _core.Rollout, call: dict[str, Any]) -> object:
        tools = {tool.__name__: tool for tool in self._tools_of(rollout)[1]}
        try:
            if call["name"] not in tools:
                raise ValueError(f"Tool {call['name']} not found.")
            return tools[call["name"]](**call["arguments"])
        except Exception as error:  # The model is told, and may try again.
            return error

    def _after_call(self, replies: list[Message]) -> str:
        """The prompt for the turn after these replies."""
        return self._template.prompt([USER, CALL, *(reply | {"tool_call_id": _RESULT_ID} for reply in replies)])

    def _suffix(self, replies: list[Message], *, ended: bool) -> list[int]:
        """The sampled tokens stay as they are, so only what the template writes after a calling turn is tokenised."""
        # Harmony names a result after the call before it.
        after = self._after_call(replies).partition(PLACEHOLDER)[2].replace(PLACEHOLDER, replies[0]["name"])
        end_of_turn = re.search("|".join(map(re.escape, self._turn_ends.values())), after)
        if end_of_turn is None:
            raise OnefitError("tools need a chat template that writes tool calls, and the tokenizer's does not.")
        suffix = after[end_of_turn.end() if ended else end_of_turn.start() :]
        return encode(self._tokenizer, [suffix.encode(errors="replace").decode()], templated=True)[0]
