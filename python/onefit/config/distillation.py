"""TRL's options for on-policy distillation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from onefit.config.online import OnlineConfig


@dataclass(init=False)
class DistillationConfig(OnlineConfig):
    learning_rate: float = 1e-6
    teacher_model_name_or_path: str | None = None
    teacher_model_revision: str | None = None
    teacher_model_init_kwargs: dict[str, Any] | None = field(default=None, repr=False)  # It may hold a token.
    beta: float = 1.0  # 0 is the forward KL, 1 the reverse, and between them lies the Jensen-Shannon divergence.
    shuffle_dataset: bool = True
    max_prompt_length: int | None = None  # A longer prompt keeps its end.
    max_completion_length: int = 512
    disable_dropout: bool = False

    log_completions: bool = False
    num_completions_to_print: int | None = None
    log_unique_prompts: bool = False

    RENAMED: ClassVar[Mapping[str, str]] = {"vllm_max_model_length": "max_model_len"}
    REFUSED: ClassVar[Mapping[str, object]] = {"max_tool_calling_iterations": None}

    def prompt_limit(self) -> int | None:
        return self.max_prompt_length

    def completion_limit(self) -> int:
        return self.max_completion_length

    def teacher_options(self) -> dict[str, Any]:
        """Those of its `from_pretrained`."""
        revision = {"revision": self.teacher_model_revision} if self.teacher_model_revision else {}
        return revision | (self.teacher_model_init_kwargs or {})
