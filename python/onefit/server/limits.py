"""What one request may cost. Each limit is checked before the work that it bounds."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from onefit.config.sampling import SamplingParams
from onefit.errors import OnefitError
from onefit.inference.prompt_length import LengthCheck
from onefit.inference.structured import TokenFilter, TokenMask
from onefit.models.engine import Engine
from onefit.models.tokenizer import encode

MAX_TOKENIZED = 2**17  # What /tokenize and /detokenize take, if the model's own length is less.

_MAX_VALUES, _MAX_DEPTH, _MAX_KEY_LENGTH = 2**16, 64, 1024
_MAX_PROMPT_LOGPROBS, _MAX_UNSTREAMED_LOGPROBS = 2**18, 2**20

# A token mask is computed between steps, so every request waits for it. Its honest cost grows with the vocabulary:
# up to 50 ns a token, for a grammar that goes character by character.
_MASK_SECONDS, _MASK_SECONDS_A_TOKEN, _SPARE_MASK_SECONDS = 1e-4, 1.5e-7, 0.5


def check_shape(fields: Mapping[str, Any]) -> None:
    """Templates and schema compilers take far longer over a value than the JSON parser does, the more so deep down."""
    left = _MAX_VALUES
    for name, value in fields.items():
        level = [{name: value}]
        for _ in range(_MAX_DEPTH + 1):
            level = [each for each in level if isinstance(each, dict | list)]
            if (left := left - sum(map(len, level))) < 0:
                raise OnefitError(f"{name} is too large: a request may hold {_MAX_VALUES:,} JSON values. Send fewer.")
            if any(len(key) > _MAX_KEY_LENGTH for each in level if isinstance(each, dict) for key in each):
                raise OnefitError(f"{name} has a key of more than {_MAX_KEY_LENGTH:,} characters. Shorten it.")
            level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
            if not level:
                break
        else:
            raise OnefitError(f"{name} is nested more than {_MAX_DEPTH} levels deep. Flatten it.")


def check_logprobs(
    params: SamplingParams, prompts: list[list[int]], max_model_len: int, *, streams: bool
) -> int | None:
    """Each one is a JSON object, and each completion repeats those of its prompt. A lone completion has no limit.

    Gives the most new tokens that the response may hold. With no `max_tokens` they can only be counted as they come.
    """
    if params.n * len(prompts) == 1:
        return None
    if params.prompt_logprobs is not None:
        count = params.n * sum(map(len, prompts)) * (params.prompt_logprobs + 1)
        if count > _MAX_PROMPT_LOGPROBS:
            raise OnefitError(
                f"prompt_logprobs, or logprobs with echo, come to {count:,} entries over all completions, and a "
                f"request may have {_MAX_PROMPT_LOGPROBS:,}. Lower n, or send fewer prompts at a time."
            )
    if params.logprobs is None or streams:
        return None
    limit = _MAX_UNSTREAMED_LOGPROBS // (params.logprobs + 1)
    if params.max_tokens is not None:
        check_new_tokens(params.n * sum(min(params.max_tokens, max_model_len - len(ids)) for ids in prompts), limit)
    return limit


def check_new_tokens(count: int, limit: int | None) -> None:
    if limit is not None and count > limit:
        raise OnefitError(
            f"logprobs of {count:,} tokens over all completions are more than the {_MAX_UNSTREAMED_LOGPROBS:,} "
            "entries that a response may hold. Lower n, give a lower max_tokens, or set stream."
        )


class PromptEncoder:
    """The tokenizer never gets a text that cannot be of use."""

    def __init__(self, engine: Engine, max_model_len: int) -> None:
        self._tokenizer = engine.tokenizer
        self._max_model_len = max_model_len
        self._length = LengthCheck(engine)

    def prompt(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if excess := self._length.excess(text, self._max_model_len):
            raise self._too_long(excess)
        return self.checked(encode(self._tokenizer, [text], templated=not add_special_tokens)[0])

    def checked(self, ids: list[int]) -> list[int]:
        if len(ids) >= self._max_model_len:
            raise self._too_long(f"{len(ids)} tokens")
        return ids

    def any_text(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Clients count tokens to learn what to cut, so this may be longer than the model's context."""
        limit = max(MAX_TOKENIZED, self._max_model_len)
        if excess := self._length.excess(text, limit):
            raise OnefitError(f"The prompt has {excess}, and this route takes {limit:,} tokens. Send it in parts.")
        return encode(self._tokenizer, [text], templated=not add_special_tokens)[0]

    def _too_long(self, size: str) -> OnefitError:
        """In the words by which agents know to shorten a conversation."""
        return OnefitError(
            f"The prompt has {size}, which leaves no room for a new token. This model's maximum context length is "
            f"{self._max_model_len} tokens. Shorten the prompt."
        )


class TimedConstraint:
    """Fails a request whose token masks have taken half a second more than their share. It counts CPU time, so a busy
    machine fails no one, and time that was saved is not kept, so a long completion cannot save up for a long stall."""

    def __init__(self, start_filter: Callable[[], TokenFilter], vocabulary: int) -> None:
        self._start_filter = start_filter
        self._share = _MASK_SECONDS + vocabulary * _MASK_SECONDS_A_TOKEN
        self._spare = _SPARE_MASK_SECONDS

    def __call__(self) -> TokenFilter:
        token_filter: TokenFilter | None = None

        def next_mask(last_token: int | None) -> TokenMask:
            nonlocal token_filter
            if self._spare < 0:
                return TokenMask(b"", False, "it takes too long to follow. Make it simpler or less ambiguous.")
            began = time.thread_time()
            token_filter = token_filter or self._start_filter()
            mask = token_filter(last_token)
            self._spare = min(_SPARE_MASK_SECONDS, self._spare + self._share - (time.thread_time() - began))
            return mask

        return next_mask
