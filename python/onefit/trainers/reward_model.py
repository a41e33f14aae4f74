"""Prepares the inputs of a reward model, which runs inside the engine."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from onefit import _core
from onefit.config.engine import EngineConfig
from onefit.data.chat import is_conversation, read_messages
from onefit.data.conversations import ConversationWriter
from onefit.data.prompts import Sample
from onefit.models.model import Model
from onefit.models.tokenizer import Tokenizer, encode, token_ids


class RewardModelEncoder:
    """A reward model in one trainer. It reads a prompt with its completion in its own template and tokens."""

    def __init__(self, model: Model, tokenizer: "Tokenizer | None", variables: Mapping[str, Any]) -> None:
        self._model = model
        self._tokenizer = model.find_tokenizer() if tokenizer is None else tokenizer
        self._writer = ConversationWriter(self._tokenizer, variables)
        self._longest = 0

    def admit(self, example: Sample, new_tokens: int) -> None:
        """Refuses a row of which the template would lose a part, and makes room for it with so many more tokens."""
        self._longest = max(self._longest, len(self.sequences([example], check=True)[0]) + new_tokens)

    def core_options(self, config: EngineConfig) -> _core.ModelOptions:
        """The value is read at the last token that is not padding. As in TRL, the tokenizer gives the pad id."""
        options, tokenizer = self._model.frozen_options(config), self._tokenizer
        named = () if tokenizer is None else (tokenizer.pad_token_id, tokenizer.eos_token_id)
        pad = next((each for each in named if each is not None), getattr(self._model.config, "pad_token_id", None))
        options.config_overrides = "" if pad is None else json.dumps({"pad_token_id": pad})
        options.max_input_length = self._longest
        return options

    def sequences(self, samples: Sequence[Sample], *, check: bool = False) -> list[list[int]]:
        """Token ids stay as they are."""

        def text_of(sample: Sample) -> str | None:
            if is_conversation(sample.prompt):
                messages = read_messages("prompt", [*sample.prompt, *sample.completion])
                return self._writer.render(sample.row, messages, check=check)
            return f"{sample.prompt}{sample.completion}" if isinstance(sample.prompt, str) else None

        texts = [text_of(sample) for sample in samples]
        encoded = iter(encode(self._tokenizer, [text for text in texts if text is not None], templated=True))
        return [
            token_ids("prompt", sample.prompt) + sample.ids if text is None else next(encoded)
            for sample, text in zip(samples, texts, strict=True)
        ]
