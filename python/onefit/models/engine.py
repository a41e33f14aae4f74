"""The engine that a trainer, its `llm` and its `model` share."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from onefit import _core
from onefit.console import log, progress_bar
from onefit.errors import OnefitError, blame
from onefit.files import StrPath
from onefit.models.hub import read_json_object
from onefit.models.saves import files_in, note_own_tokenizer, training_state
from onefit.models.tokenizer import Tokenizer, token_bytes
from onefit.models.torch_files import index_adapter


class Frontend(Protocol):
    """What an engine's owners need of the server that shares it with them."""

    url: str

    def pause(self, paused: bool) -> None: ...

    def run_time_slice(self) -> None: ...

    def close(self) -> None: ...


class Engine:
    """The C++ engine with the tokenizer that goes with it."""

    def __init__(self, core: _core.Engine, tokenizer: "Tokenizer | None") -> None:
        self.core = core
        self.tokenizer = tokenizer
        self.trained = False  # Whether the weights may differ from the files that they came from.
        self.training = False
        self.images: Any = None  # Its `RequestImages`, if it has loaded the vision tower.
        self.server: Frontend | None = None
        self._knows_token_bytes = False
        self._adapters: dict[Path, tuple[object, _core.Adapter]] = {}
        self._notes_logged = 0
        self._pid = os.getpid()
        self.log_notes()

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child, which has none of the engine's threads and must close nothing."""
        return os.getpid() != self._pid

    def log_notes(self) -> None:
        notes = self.core.notes()
        for note in notes[self._notes_logged :]:
            log.warning("%s", note)
        self._notes_logged = len(notes)

    def read_weights(self, *, show_progress: bool) -> None:
        """Does nothing the second time."""
        with progress_bar("loading, in MiB", enabled=show_progress) as show:
            self.core.load(lambda done, total: show(done >> 20, total >> 20))
        self.log_notes()

    def load(self, *, show_progress: bool) -> None:
        self.read_weights(show_progress=show_progress)
        for device, usage in self.core.memory().items():
            sizes = (usage.parts["weights"], usage.arena, usage.overhead, usage.others)
            text = "%s: weights take %s, in an arena of %s. Overhead is %s, and other processes hold %s."
            log.info(text, device, *map(_core.format_bytes, sizes))

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        return [] if self.tokenizer is None else token_bytes(self.tokenizer)

    def prepare_stops(self) -> None:
        """Gives the engine its token table, which takes a while to make."""
        if not self._knows_token_bytes:
            self.core.set_token_bytes(self.token_bytes)
            self._knows_token_bytes = True

    def open_adapter(self, folder: Path) -> _core.Adapter:
        """A folder whose files have changed is a new adapter, for which nothing is cached."""
        with blame(f"Cannot read {folder}", OSError):
            files = [path.stat() for path in sorted(folder.glob("adapter_*"))]
        stamp = [(each.st_ino, each.st_size, each.st_mtime_ns) for each in files]
        known = self._adapters.get(folder)
        if known is None or known[0] != stamp:
            known = self._adapters[folder] = (stamp, self.core.open_adapter(folder, index_adapter(folder)))
            for note in known[1].notes():
                log.warning("%s", note)
        return known[1]

    @contextmanager
    def while_training(self) -> Iterator[None]:
        """The server then runs only when the trainer gives it time."""

        def switch(training: bool) -> None:
            self.training = training
            if self.server is not None:
                self.server.pause(training)

        before = self.training
        switch(True)
        try:
            yield
        finally:
            switch(before)

    def save(self, folder: StrPath, *, merged: bool, tokenizer: "Tokenizer | None" = None) -> list[str]:
        """Returns the files that it wrote. A `tokenizer` takes the place of its own."""
        if not os.fspath(folder):
            raise OnefitError("The folder to save to has an empty name.")
        files: list[str] = []
        save = self.core.save_merged if merged else self.core.save
        save(os.path.expanduser(folder), lambda draft: files.extend(self.complete_save(draft, tokenizer)))
        return files

    def complete_save(self, draft: StrPath, tokenizer: "Tokenizer | None" = None) -> list[str]:
        """Adds the tokenizer to a save or a checkpoint that is being built. Returns the files of both."""
        private = training_state(Path(draft))
        if (saved := self.tokenizer if tokenizer is None else tokenizer) is not None:
            # The tokenizers library reports a failed write as a bare Exception.
            with blame(f"Cannot save the tokenizer to {Path(draft).parent}", Exception):
                saved.save_pretrained(draft)
            # A processor of transformers' prefers this file of the base's to the template that was trained with.
            legacy, template = Path(draft) / "chat_template.json", saved.chat_template
            if template and legacy.exists() and read_json_object(legacy).get("chat_template") != template:
                legacy.unlink()
        if tokenizer is None:
            note_own_tokenizer(Path(draft))
        return sorted(files_in(Path(draft)) - private)
