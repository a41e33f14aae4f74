"""vLLM's output classes, made from the engine's results."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from onefit import _core
from onefit.config.sampling import SamplingParams
from onefit.models.tokenizer import Tokenizer, continuation, shared_prefix


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


Logprobs = dict[int, Logprob]  # By token id: the token that stands at a position, then the likeliest ones.


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]  # With the token that ended it.
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str  # "stop" or "length".
    stop_reason: int | str | None  # Which of `stop` or `stop_token_ids` ended it.
    # Speculative decoding's: those checked, and those of them that were right.
    num_draft_tokens: int = field(default=0, compare=False)
    num_accepted_tokens: int = field(default=0, compare=False)
    # For each token, at the position that it was sampled at: top k for each layer that has experts.
    routed_experts: list[list[int]] | None = None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # The first token has none.
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


@dataclass(frozen=True)
class RequestState:
    """One request, with what it takes to read its result."""

    text: str | None
    ids: list[int]
    params: SamplingParams
    tokenizer: "Tokenizer | None"
    adapter: _core.Adapter | None
    images: Sequence[_core.Image] = ()

    def output(self, request_id: str, result: _core.Result) -> RequestOutput:
        prompt_logprobs = None
        if self.params.prompt_logprobs is not None:
            prompt_logprobs = [None, *map(self._logprobs, result.prompt_logprobs)]
        completions = [self._completion(index, each) for index, each in enumerate(result.completions)]
        return RequestOutput(request_id, self.text, self.ids, prompt_logprobs, completions, result.cached_tokens)

    def decode(self, tokens: list[int]) -> str:
        if self.tokenizer is None or not self.params.detokenize:
            return ""
        return continuation(self.tokenizer, self.ids, tokens, skip_special_tokens=self.params.skip_special_tokens)

    def _completion(self, index: int, completion: _core.Completion) -> CompletionOutput:
        tokens, logprobs, cumulative = completion.tokens, None, None
        if self.params.logprobs is not None:
            logprobs = [self._logprobs(position) for position in completion.logprobs]
            cumulative = sum(position[token].logprob for position, token in zip(logprobs, tokens, strict=True))
        stop_reason = completion.stop_string or completion.stop_token
        text = self._text(completion)
        drafts = completion.draft_tokens, completion.accepted_tokens
        return CompletionOutput(
            index,
            text,
            tokens,
            cumulative,
            logprobs,
            completion.finish_reason,
            stop_reason,
            *drafts,
            completion.routed_experts or None,
        )

    def _text(self, completion: _core.Completion) -> str:
        tokens, stop, keep_stop = completion.tokens, completion.stop_string, self.params.include_stop_str_in_output
        if stop is None:
            return self.decode(tokens if keep_stop or completion.finish_reason == "length" else tokens[:-1])
        # The match ends in the last token. An earlier one fell within min_tokens.
        text = self.decode(tokens)
        last_token_start = shared_prefix(self.decode(tokens[:-1]), text)
        match = text.find(stop, max(0, last_token_start - len(stop) + 1))
        return text if match < 0 else text[: match + (len(stop) if keep_stop else 0)]

    def _logprobs(self, position: list[_core.LogProb]) -> Logprobs:
        return {each.token: Logprob(each.logprob, each.rank, self._token_text(each.token)) for each in position}

    def _token_text(self, token: int) -> str | None:
        if self.tokenizer is None or not self.params.detokenize:
            return None
        return continuation(self.tokenizer, self.ids[-1:], [token], skip_special_tokens=False)
