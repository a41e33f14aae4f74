"""Each token's part of a response. A whole response is the sum of the parts that a stream would send."""

import functools
import itertools
import json
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from onefit import _core
from onefit.config.sampling import SamplingParams
from onefit.inference.output_parser import OutputFormat, OutputParser
from onefit.models.engine import Engine
from onefit.models.tokenizer import require, special_tokens
from onefit.server.detokenizer import IncrementalDetokenizer
from onefit.server.protocol import ChatRequest
from onefit.server.tool_calls import cut_call

Json = dict[str, Any]

_MIN_LOGPROB = -9999.0  # JSON has no infinity.
_CALL_ID_LENGTH = 9  # Clients send it back, and Mistral's template wants nine letters or digits.


class Segment(NamedTuple):
    """A piece of a chat reply. The parts of a `ChatChoice` list them in order, and each API writes them its own way."""

    kind: Literal["reasoning", "content", "call", "arguments"]  # Arguments belong to the call before them.
    text: str  # Of a call, its tool's name.


def joined(segments: Iterable[Segment]) -> Iterator[Segment]:
    """With each run of text as one segment."""
    for kind, run in itertools.groupby(segments, lambda segment: segment.kind):
        texts = [each.text for each in run]
        yield from (Segment(kind, text) for text in (texts if kind == "call" else ["".join(texts)]))


def new_call_id() -> str:
    return uuid.uuid4().hex[:_CALL_ID_LENGTH]


def merge_delta(total: Json, part: Json) -> Json:
    for name, value in part.items():
        before = total.get(name)
        if isinstance(before, dict):
            merge_delta(before, value or {})
        elif isinstance(before, str | list) and value is not None:
            total[name] += value
        elif before is None:
            total[name] = value
    return total


class Vocabulary:
    """The bytes and the text of each token."""

    def __init__(self, engine: Engine) -> None:
        self._table = engine.token_bytes
        self.specials = special_tokens(engine.tokenizer) if engine.tokenizer is not None else {}
        self._specials = {token: text.encode() for token, text in self.specials.items()}
        self.token_text = functools.cache(self.text)
        # SentencePiece puts a space before a text, and its decoder takes that away again.
        word = next((token for token, spelt in enumerate(self._table) if spelt[:1] == b" " and spelt.strip()), None)
        self.strips_first_space = (
            word is not None and require(engine.tokenizer).backend_tokenizer.decode([word])[:1] != " "
        )

    def plain(self, token: int) -> bytes:
        """Empty for a special token."""
        return self._table[token] if 0 <= token < len(self._table) else b""

    def whole(self, token: int) -> bytes:
        return self._specials.get(token) or self.plain(token)

    def text(self, *tokens: int) -> str:
        return b"".join(map(self.whole, tokens)).decode(errors="replace")


def _logprob(entry: _core.LogProb) -> float:
    return max(_MIN_LOGPROB, entry.logprob)


class Choice:
    """One completion."""

    reasoning_tokens = 0

    def __init__(
        self,
        vocabulary: Vocabulary,
        params: SamplingParams,
        prompt: list[int],
        *,
        with_token_ids: bool,
        markers: Collection[int] = (),
    ) -> None:
        """`markers` are special tokens that are never skipped."""
        self._vocabulary = vocabulary
        self._params = params
        self._with_token_ids = with_token_ids

        def bytes_of(token: int) -> bytes:
            return (
                vocabulary.plain(token)
                if params.skip_special_tokens and token not in markers
                else vocabulary.whole(token)
            )

        self._text = IncrementalDetokenizer(
            bytes_of, params, prompt, markers=markers, strips_first_space=vocabulary.strips_first_space
        )

    def opening(self, prompt_logprobs: Sequence[Sequence[_core.LogProb]]) -> Json:
        raise NotImplementedError

    def advance(self, gained: _core.Completion) -> Json:
        (token,) = gained.tokens
        part: Json = {"logprobs": None, "finish_reason": gained.finish_reason or None}
        part |= self._content(self._text.add(token, gained), gained)
        if gained.finish_reason:
            part["stop_reason"] = gained.stop_string or gained.stop_token
        return part | {"token_ids": [token]} if self._with_token_ids else part

    def _content(self, text: str, gained: _core.Completion) -> Json:
        raise NotImplementedError

    def _prompt_logprobs(self, positions: Sequence[Sequence[_core.LogProb]], count: int | None) -> Json:
        """vLLM's field."""
        if count is None:
            return {}

        def describe(position: Sequence[_core.LogProb]) -> dict[int, Json]:
            text = self._vocabulary.token_text
            return {
                (token := entry.token): {"logprob": _logprob(entry), "rank": entry.rank, "decoded_token": text(token)}
                for entry in position[: count + 1]
            }

        return {"prompt_logprobs": [None, *map(describe, positions)]}


class TextChoice(Choice):
    def __init__(
        self,
        vocabulary: Vocabulary,
        params: SamplingParams,
        prompt: tuple[str | None, list[int]],
        *,
        with_token_ids: bool,
        echo: bool,
        only_echoes: bool,
        prompt_logprobs: int | None,
    ) -> None:
        """The prompt is given as text if it came so, and as ids."""
        super().__init__(vocabulary, params, prompt[1], with_token_ids=with_token_ids)
        self._prompt_ids = prompt[1]
        self._echo = prompt if echo else None
        self._only_echoes = only_echoes
        self._asked_prompt_logprobs = prompt_logprobs
        self._offset = 0

    def opening(self, prompt_logprobs: Sequence[Sequence[_core.LogProb]]) -> Json:
        part = {"text": "", **self._prompt_logprobs(prompt_logprobs, self._asked_prompt_logprobs)}
        if self._with_token_ids:
            part["prompt_token_ids"] = self._prompt_ids
        if self._echo is None:
            return part
        text, ids = self._echo
        part["text"] = self._vocabulary.text(*ids) if text is None else text
        if self._params.logprobs is not None:
            part["logprobs"] = self._logprobs(ids, [[], *prompt_logprobs])
        self._offset = len(part["text"])
        return part

    def advance(self, gained: _core.Completion) -> Json:
        return {"finish_reason": "length"} if self._only_echoes else super().advance(gained)

    def _content(self, text: str, gained: _core.Completion) -> Json:
        if self._params.logprobs is None:
            return {"text": text}
        return {"text": text, "logprobs": self._logprobs(gained.tokens, gained.logprobs)}

    def _logprobs(self, tokens: list[int], positions: Sequence[Sequence[_core.LogProb]]) -> Json:
        texts, offsets = [self._vocabulary.token_text(token) for token in tokens], []
        for text in texts:
            offsets.append(self._offset)
            self._offset += len(text)

        def likeliest(position: Sequence[_core.LogProb]) -> dict[str, float]:
            # Parts of characters look alike, and the likelier one stands for them.
            entries = sorted(position[: (self._params.logprobs or 0) + 1], key=_logprob)
            return {self._vocabulary.token_text(entry.token): _logprob(entry) for entry in entries}

        return {
            "tokens": texts,
            "text_offset": offsets,
            "token_logprobs": [_logprob(position[0]) if position else None for position in positions],
            "top_logprobs": [likeliest(position) or None for position in positions],
        }


class ChatChoice(Choice):
    def __init__(
        self,
        vocabulary: Vocabulary,
        params: SamplingParams,
        prompt: list[int],
        *,
        body: ChatRequest,
        output_format: OutputFormat,
        forced: list[str],
        max_calls: int | None,
        is_first: bool,
    ) -> None:
        """The answer is a call of one of the tools in `forced`, if there are any. Only the first choice brings the
        prompt's log-probabilities."""
        super().__init__(
            vocabulary, params, prompt, with_token_ids=body.return_token_ids, markers=output_format.markers
        )
        # A forced call that is cut short has its arguments so far, which a stream has put into JSON.
        streams = body.stream or bool(forced and output_format.notation)
        self._parser = OutputParser(
            output_format, skip_special_tokens=params.skip_special_tokens, streams_calls=streams
        )
        self._body = body
        self._forced = forced
        self._notation = output_format.notation
        self._max_calls = max_calls if body.parallel_tool_calls else 1
        self._is_first = is_first
        self._calls = 0
        self._undecided = 0  # Tokens that gave no text yet, and may be the tag that opens the reasoning.

    def opening(self, prompt_logprobs: Sequence[Sequence[_core.LogProb]]) -> Json:
        count = self._params.prompt_logprobs if self._is_first else None
        return self._prompt_logprobs(prompt_logprobs, count)

    def _content(self, text: str, gained: _core.Completion) -> Json:
        was_reasoning = self._parser.in_reasoning
        parts = list(self._parser.add(text, last=bool(gained.finish_reason)))
        self._undecided += 1
        if was_reasoning or self._parser.in_reasoning or any(kind == "reasoning_content" for kind, _ in parts):
            self.reasoning_tokens += self._undecided
            self._undecided = 0
        elif parts:
            self._undecided = 0

        segments = [each for part in parts for each in self._segments(*part)]
        part: Json = {"segments": segments}
        if self._calls and gained.finish_reason == "stop":
            part["finish_reason"] = "tool_calls"
        elif self._forced and gained.finish_reason and not self._calls:
            part["segments"] = [each for segment in joined(segments) for each in self._as_cut_call(segment)]
        if self._params.logprobs is not None:
            own, *top = map(self._describe, gained.logprobs[0])
            part["logprobs"] = {"content": [own | {"top_logprobs": top}]}
        return part

    def _as_cut_call(self, segment: Segment) -> list[Segment]:
        if segment.kind != "content":
            return [segment]
        call = cut_call(segment.text, self._forced, self._notation)
        return [Segment("call", call["name"]), Segment("arguments", call["arguments"])]

    def _segments(self, kind: str, value: Any) -> Iterator[Segment]:
        self._calls += kind == "call_name"
        wants_call = self._max_calls is None or self._calls <= self._max_calls
        match kind:
            case "content" if value:
                yield Segment("content", value)
            case "reasoning_content" if self._body.include_reasoning:
                yield Segment("reasoning", value)
            case "call_name" if wants_call:
                yield Segment("call", value)
            case "call_arguments" if wants_call:
                yield Segment("arguments", value)
            case "tool_calls":
                yield from self._segments("call_name", value["name"])
                yield from self._segments("call_arguments", json.dumps(value["arguments"], ensure_ascii=False))

    def _describe(self, entry: _core.LogProb) -> Json:
        spelt = self._vocabulary.whole(entry.token)
        return {"token": spelt.decode(errors="replace"), "logprob": _logprob(entry), "bytes": tuple(spelt)}
