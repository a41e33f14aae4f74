"""vLLM's `speculative_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from onefit import _core
from onefit.config.options import Options, report_unneeded
from onefit.errors import OnefitError

_METHODS = {"ngram_gpu": "ngram", "qwen3_5_mtp": "mtp", "qwen3_next_mtp": "mtp"}  # vLLM's other names.


@dataclass(init=False)
class SpeculativeConfig(Options):
    """The keys of that dict."""

    method: Literal["ngram", "draft_model", "mtp", "ngram_gpu", "qwen3_5_mtp", "qwen3_next_mtp"] | None = None
    model: Any = None  # The draft model: a name or a folder.
    revision: str | None = None
    num_speculative_tokens: int = 4
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    adaptive: bool = True  # Drafts only as far as that pays.

    UNNEEDED = frozenset({"disable_by_batch_size", "disable_padded_drafter_batch", "enforce_eager", "max_model_len"})
    REFUSED: ClassVar[Mapping[str, object]] = {
        "draft_tensor_parallel_size": 1,
        "parallel_drafting": False,
        **dict.fromkeys(("quantization", "speculative_token_tree")),
    }

    def draft_model(self) -> object:
        """None if the method has none. vLLM also takes "ngram" for the model's name."""
        return None if self.model in ("ngram", "[ngram]") else self.model

    def core_options(self) -> _core.SpeculativeOptions:
        """All but the draft model's."""
        report_unneeded(self.unneeded())
        if self.method is None and self.model is None:
            raise OnefitError('give a method, which is "ngram", "mtp" or "draft_model", or a draft model.')
        method = self.method or ("draft_model" if self.draft_model() else "ngram")
        options = _core.SpeculativeOptions()
        least, most = self.prompt_lookup_min, self.prompt_lookup_max
        if most is None:
            most = max(options.prompt_lookup_max, least or 0)
        return self.fill(
            options,
            method=_METHODS.get(method, method),
            model=options.model,
            prompt_lookup_min=min(options.prompt_lookup_min, most) if least is None else least,
            prompt_lookup_max=most,
        )
