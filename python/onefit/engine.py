"""The engine that a trainer, its `llm` and its `model` share, and the options that place it."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import ClassVar, Literal

from onefit import _core
from onefit.console import log, progress_bar
from onefit.errors import OnefitError, blame
from onefit.options import Options, unsupported
from onefit.tokenizer import Tokenizer, require, token_bytes

StrPath = str | os.PathLike[str]

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


@dataclass(init=False)
class EngineConfig(Options):
    """The options that `LLM` and every training config share."""

    device: str | list[str] | None = None
    target: str | None = None  # Plan for this card in place of a device. Nothing can run.
    memory_budget: int | str | None = None
    gpu_memory_utilization: float | None = None
    dtype: str = "auto"
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_logprobs: int = 20
    enable_prefix_caching: bool = True
    seed: int = 0
    wait_for_memory: float = 0
    find_limits: bool = False  # Adds to the plan the longest row and the most sequences that the budget allows.

    RENAMED: ClassVar[Mapping[str, str]] = {"torch_dtype": "dtype"}
    UNNEEDED = frozenset({"trust_remote_code"})
    REFUSED: ClassVar[Mapping[str, object]] = {"tensor_parallel_size": 1}

    def named_device(self) -> str | None:
        device = ",".join(self.device) if isinstance(self.device, list) else self.device
        if device and "," in device:
            raise unsupported("device", self.device, "Name one device.")
        return None if device == "auto" else device

    def engine_options(self, default_device: str | None, **overrides: object) -> _core.EngineOptions:
        return self.fill(
            _core.EngineOptions(),
            device=self.named_device() or default_device or "",
            target=self.target or "",
            memory_budget=None if self.memory_budget is None else parse_size(self.memory_budget),
            on_wait=_tell_wait,
            **overrides,
        )


def _tell_wait(reason: str) -> None:
    """Each call also lets Python see Ctrl-C."""
    if reason:
        log.warning("Waiting for memory. %s", reason)


def parse_size(size: int | str) -> int:
    text = str(size)
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS:
        raise unsupported("memory_budget", size, 'Give bytes, or a size such as "24GiB" or "500MB".')
    return int(Decimal(match[1]) * _UNITS[match[2]])


class Engine:
    """The C++ engine with the tokenizer that goes with it."""

    def __init__(self, core: _core.Engine, tokenizer: "Tokenizer | None") -> None:
        self.core = core
        self.tokenizer = tokenizer
        self.trained = False  # Whether the weights may differ from the files that they came from.
        self._knows_token_bytes = False
        self._notes_told = 0
        self.tell_notes()

    def tell_notes(self) -> None:
        notes = self.core.notes()
        for note in notes[self._notes_told :]:
            log.warning("%s", note)
        self._notes_told = len(notes)

    def read_weights(self, *, show_progress: bool) -> None:
        """Does nothing the second time."""
        with progress_bar("loading, in MiB", enabled=show_progress) as show:
            self.core.load(lambda done, total: show(done >> 20, total >> 20))
        self.tell_notes()

    def load(self, *, show_progress: bool) -> None:
        self.read_weights(show_progress=show_progress)
        for device, usage in self.core.memory().items():
            sizes = (usage.parts["weights"], usage.arena, usage.overhead, usage.others)
            text = "%s: weights take %s, in an arena of %s. Overhead is %s, and other processes hold %s."
            log.info(text, device, *map(_core.format_bytes, sizes))

    def prepare_stops(self, params: Iterable[_core.SamplingParams]) -> None:
        """Gives the engine its token table when stop strings are first used, as the table takes a while to make."""
        if not self._knows_token_bytes and any(each.stop for each in params):
            self.core.set_token_bytes(token_bytes(require(self.tokenizer)))
            self._knows_token_bytes = True

    def save(self, folder: StrPath, *, merged: bool) -> None:
        if not os.fspath(folder):
            raise OnefitError("The folder to save to has an empty name.")
        folder = Path(folder).expanduser()
        (self.core.save_merged if merged else self.core.save)(folder)
        self.save_tokenizer(folder)

    def save_tokenizer(self, folder: StrPath) -> None:
        if self.tokenizer is not None:
            with blame(f"Cannot save the tokenizer to {folder}", OSError):
                self.tokenizer.save_pretrained(folder)
