"""vLLM's sampling parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from onefit import _core
from onefit.config.options import Options, unsupported
from onefit.config.structured import StructuredOutputsParams


@dataclass(init=False)
class SamplingParams(Options):
    n: int = 1
    seed: int | None = None
    temperature: float = 1.0  # Zero is greedy.
    top_k: int = 0  # Zero or -1 keeps all.
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    stop: list[str] | str | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    min_tokens: int = 0
    max_tokens: int | None = 16  # None runs to `max_model_len`.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: Any = None  # StructuredOutputsParams, or a dict of its fields.
    routed_experts: bool = False  # Report the experts that a mixture of experts chose.

    REFUSED: ClassVar[Mapping[str, object]] = {
        "best_of": 1,
        "spaces_between_special_tokens": True,
        **dict.fromkeys(("extra_args", "logits_processors")),
        **dict.fromkeys(("logprob_token_ids", "prompt_logprob_start", "prompt_logprob_token_ids", "output_kind")),
        **dict.fromkeys(("repetition_detection", "skip_reading_prefix_cache", "stream_interval", "watermarking")),
        **dict.fromkeys(("thinking_token_budget", "trace_decode_token_ids", "truncate_prompt_tokens")),
        **dict.fromkeys(("output_text_buffer_length", "routed_experts_prompt_start"), 0),
        **dict.fromkeys(("flat_logprobs", "skip_clone"), False),
    }

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.to_core().check()
        if not all(word.strip() for word in self.bad_words or ()):
            raise unsupported("bad_words", self.bad_words, "A word cannot be blank; ban such tokens with logit_bias.")
        if self.allowed_token_ids == []:
            raise unsupported("allowed_token_ids", [], "It leaves no token to sample. Give None to allow all.")
        if self.structured_outputs is not None:
            StructuredOutputsParams.read(self.structured_outputs)

    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def to_core(self) -> _core.SamplingParams:
        """Without what needs a tokenizer: `bad_words` and `structured_outputs`."""
        return self.fill(
            _core.SamplingParams(),
            stop=self.stop_strings(),
            stop_token_ids=self.stop_token_ids or [],
            allowed_token_ids=self.allowed_token_ids or [],
            logit_bias=self.logit_bias or {},
        )
