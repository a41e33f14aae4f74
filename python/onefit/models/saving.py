"""Writing the model that a handle stands for: to a folder, or to the hub."""

import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from onefit import _core
from onefit.config.loading import SaveOptions
from onefit.config.options import report_unneeded
from onefit.files import StrPath
from onefit.models.card import ModelCard
from onefit.models.engine import Engine
from onefit.models.hub_upload import HubUploader
from onefit.models.saves import scripts_tokenizer
from onefit.models.tokenizer import Tokenizer
from onefit.ranks.launchers import find_launch


class Handle(Protocol):
    """What a save asks of a `Model`."""

    name_or_path: str
    is_classifier: bool
    is_merged: bool
    engine: Engine | None

    def check_current(self) -> None: ...
    def find_tokenizer(self) -> "Tokenizer | None": ...
    def has_own_tokenizer(self) -> bool: ...
    def open_for_saving(self, tokenizer: "Tokenizer | None") -> _core.Engine: ...


def save(model: Handle, folder: StrPath, options: SaveOptions) -> None:
    report_unneeded(options.unneeded())
    if options.is_main_process:
        _write(model, folder)


def push(
    model: Handle,
    repo_id: str,
    options: SaveOptions,
    *,
    message: str,
    private: bool | None,
    token: str | None,
    revision: str | None,
    tags: Iterable[str],
) -> str | None:
    """Returns the commit's address, in the process that makes it."""
    report_unneeded(options.unneeded())
    if not options.is_main_process or _is_worker():
        return None
    uploader = HubUploader(repo_id, token=token, private=private, revision=revision)
    with TemporaryDirectory(prefix="onefit-upload-") as folder:
        # The base's tokenizer must not replace the one that a script has pushed before.
        sends_tokenizer = model.has_own_tokenizer() or not uploader.has_tokenizer_for(model.find_tokenizer())
        files = _write(model, folder, with_tokenizer=sends_tokenizer)
        commit = uploader.push(Path(folder), files, message)
    is_adapter = "adapter_config.json" in files
    uploader.push_card(ModelCard(model.name_or_path, is_adapter, tags=tags, is_classifier=model.is_classifier))
    return commit


def _write(model: Handle, folder: StrPath, *, with_tokenizer: bool = True) -> list[str]:
    """Returns the files that it wrote."""
    model.check_current()
    tokenizer = model.find_tokenizer() if model.engine is None else model.engine.tokenizer
    kept = scripts_tokenizer(Path(os.path.expanduser(folder)), tokenizer)
    if model.engine is not None and model.engine.trained:
        return model.engine.save(folder, merged=model.is_merged, tokenizer=kept)
    if _is_worker():
        return []
    tokenizer = tokenizer if kept is None else kept
    with closing(model.open_for_saving(tokenizer)) as core:
        return Engine(core, tokenizer if with_tokenizer else None).save(folder, merged=model.is_merged, tokenizer=kept)


def _is_worker() -> bool:
    """Under a launcher every rank runs the script, and only the first writes."""
    launch = find_launch()
    return launch is not None and launch.rank > 0
