"""Which files of a folder are a save's, and what an interrupted save has left."""

import time
from pathlib import Path

from onefit.errors import OnefitError
from onefit.models.tokenizer import Tokenizer, find_tokenizer, has_tokens_of

_CONFIGS = ("config.json", "adapter_config.json")
# As src/checkpoint/replace.cpp names them, each with how to restore the old save.
_REPLACED = {
    ".onefit-replaced.part": "To get the earlier one back, move the files in {} up into the folder",
    ".onefit-replaced": "The earlier one is whole in {}; open that, or copy it elsewhere",
}
# What the engine writes of a model. The rest of a checkpoint may hold prompts and completions.
_OF_A_MODEL = ("config.json", "*_config.json", "model.safetensors", "adapter_model.safetensors", "chat_template.json")

_IMPORTED_AT = time.time_ns()
_own_tokenizers: set[tuple[int, int, int]] = set()  # The stamps of those that this process has saved with a model.


def _tokenizer_stamp(folder: Path) -> tuple[int, int, int] | None:
    """Its time comes first. A rename does not change it."""
    try:
        status = (folder / "tokenizer_config.json").stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ino, status.st_size


def note_own_tokenizer(draft: Path) -> None:
    if stamp := _tokenizer_stamp(draft):
        _own_tokenizers.add(stamp)


def scripts_tokenizer(folder: Path, own: "Tokenizer | None") -> "Tokenizer | None":
    """The one that this script has saved into the folder itself, if it has all the tokens of the model's `own`.

    In transformers a model's `save_pretrained` leaves the tokenizer alone, so scripts save the two in either order.
    """
    stamp = _tokenizer_stamp(folder)
    if stamp is None or stamp[0] < _IMPORTED_AT or stamp in _own_tokenizers:
        return None
    try:
        saved = find_tokenizer(folder)
    except OnefitError:  # A damaged one must not cost the model.
        return None
    if saved is not None and own is not None and not has_tokens_of(saved.get_vocab(), own):
        return None
    return saved


def files_in(draft: Path) -> set[str]:
    return {path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file()}


def training_state(draft: Path) -> set[str]:
    """All but the model, of a save or a checkpoint that is being built and has no tokenizer yet."""
    return {name for name in files_in(draft) if not any(map(Path(name).match, _OF_A_MODEL))}


def check_save_finished(folder: Path) -> None:
    for name, remedy in _REPLACED.items():
        if any((folder / name / config).exists() and not (folder / config).exists() for config in _CONFIGS):
            raise OnefitError(f"A save into {folder} was interrupted. {remedy.format(folder / name)}.")
