"""Input processing: prompts, sampling parameters and adapters, checked and in the engine's form."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from onefit import _core
from onefit.config.options import unsupported
from onefit.config.sampling import SamplingParams
from onefit.errors import OnefitError, blame
from onefit.files import StrPath
from onefit.images.requests import TEXT_ONLY, PromptImages, RequestImages
from onefit.inference.adapter_chat import read_adapter_chat
from onefit.inference.outputs import RequestState
from onefit.inference.prompt_length import LengthCheck
from onefit.inference.sampling import SamplingCompiler
from onefit.inference.structured import Reasoning
from onefit.models.engine import Engine
from onefit.models.hub import Source
from onefit.models.tokenizer import (
    check_text,
    encode,
    require,
    special_tokens,
    token_ids,
)

Prompt = str | Sequence[int] | Mapping[str, Any]
_Prompt = tuple[str | None, list[int] | None]  # Text, token ids, or both.
Sampling = SamplingParams | Sequence[SamplingParams] | None
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class LoRARequest:
    """One request's adapter: a PEFT folder or a hub name. The files alone tell adapters apart."""

    lora_name: str
    lora_int_id: int
    lora_path: StrPath

    @functools.cached_property
    def folder(self) -> Path:
        return Source(os.fspath(self.lora_path)).with_weights()


Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class InputProcessor:
    """For one engine. `LLM` and its server share it, and so its compiled grammars."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._sampling = SamplingCompiler(engine.tokenizer)

    def core_params(self, params: SamplingParams, reasoning: Reasoning | None = None) -> _core.SamplingParams:
        """With `reasoning`, the constraint starts after it."""
        if stops := params.stop_strings():
            specials = special_tokens(require(self.engine.tokenizer)).values()
            if not params.skip_special_tokens and any(token in stop for stop in stops for token in specials):
                raise unsupported("stop", params.stop, "Put special tokens in stop_token_ids.")
            self.engine.prepare_stops()
        return self._sampling.compile(params, reasoning)

    def requests(
        self,
        prompts: list[_Prompt],
        sampling: Sampling,
        adapters: Adapters,
        defaults: Callable[[], SamplingParams],
        *,
        templated: bool = False,
        sources: Sequence[Sequence[object]] = (),
    ) -> list[RequestState]:
        """A chat template writes its own special tokens. `sources` are those of each prompt's images."""
        sampling = defaults() if sampling is None else sampling
        each_sampling = one_each("sampling_params", SamplingParams, sampling, len(prompts))
        each_adapter = one_each("lora_request", LoRARequest, adapters, len(prompts))
        folders = {each: each.folder for each in set(each_adapter) if each}
        opened = {
            each: (self.engine.open_adapter(folder), read_adapter_chat(folder)) for each, folder in folders.items()
        }
        tokenizer = self.engine.tokenizer
        self._refuse_long_texts(prompts)
        each_images, texts = [], []
        for index, ((text, ids), own) in enumerate(zip(prompts, sources or [()] * len(prompts), strict=True)):
            with blame(f"Prompt {index}"):
                each_images.append(self.open_images(own, prepares_now=False))
                texts += [each_images[-1].write(text or "")] if ids is None else []
        encoded = iter(encode(tokenizer, texts, templated=templated))
        states: list[RequestState] = []
        for (text, ids), given, request, images in zip(prompts, each_sampling, each_adapter, each_images, strict=True):
            params, adapter = given or defaults(), None
            if request:
                adapter, chat = opened[request]
                params = chat.ending(params, tokenizer)
            with blame(f"Prompt {len(states)}"):
                expanded = images.expand(next(encoded) if ids is None else ids)
            states.append(RequestState(text, expanded, params, tokenizer, adapter, images.tiles))
        return states

    def open_images(self, sources: Sequence[object], *, prepares_now: bool) -> PromptImages:
        if not sources:
            return PromptImages()
        if self.engine.images is None:
            raise OnefitError(TEXT_ONLY)
        length = self.engine.core.plan().settings["max_model_len"]
        images: RequestImages = self.engine.images
        return images.open(sources, length, prepares_now=prepares_now)

    def _refuse_long_texts(self, prompts: list[_Prompt]) -> None:
        """Before they are tokenised. The engine checks the exact length."""
        check, length = LengthCheck(self.engine), self.engine.core.plan().settings["max_model_len"]
        for index, (text, ids) in enumerate(prompts):
            if text and ids is None and (excess := check.excess(text, length)):
                raise OnefitError(
                    f"Prompt {index} has {excess}, which leaves no room for a new token within "
                    f"max_model_len={length}. Shorten it, or raise max_model_len."
                )


def one_each(name: str, kind: type[_Item], given: object, count: int) -> list[_Item | None]:
    items: list[Any] = list(given) if isinstance(given, list | tuple) else [given] * count
    if len(items) != count:
        raise OnefitError(f"{count} prompts came with {len(items)} {kind.__name__}. Give one, or one each.")
    for item in items:
        if item is not None and not isinstance(item, kind):
            raise OnefitError(f"{name} must be onefit.{kind.__name__}, not {item!r}.")
    return items


def read_prompt(prompt: Any) -> _Prompt:
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    if not prompt or prompt.keys() - {"prompt", "prompt_token_ids"}:
        raise OnefitError(f"A prompt has the key prompt or prompt_token_ids, not {list(prompt)}. Messages go to chat.")
    if "prompt_token_ids" in prompt:
        return prompt.get("prompt"), token_ids("A prompt that is not text", prompt["prompt_token_ids"])
    return check_text("prompt", prompt["prompt"]), None
