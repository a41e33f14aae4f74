"""What the options and the data of a trainer change in the tokenizer, which is saved with the model."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onefit import _core
from onefit.console import log
from onefit.data.conversations import ConversationWriter
from onefit.data.streams import Fed, Feed
from onefit.errors import OnefitError, blame
from onefit.models.chat_template import clone_chat_template
from onefit.models.model import Model
from onefit.models.tokenizer import Tokenizer, require


def set_special_tokens(tokenizer: "Tokenizer | None", **tokens: str | None) -> None:
    for name, token in tokens.items():
        if token is not None:
            if token not in require(tokenizer).get_vocab():
                raise OnefitError(f"{name}={token!r} is not in the tokenizer's vocabulary. Name one of its tokens.")
            setattr(tokenizer, name, token)


def set_chat_template(model: Model, tokenizer: "Tokenizer | None", path: str | None) -> None:
    """From a Jinja file, or else from the model of that name."""
    if path is None:
        return
    file = Path(os.path.expanduser(path))
    if file.is_file() or file.suffix in (".jinja", ".j2"):
        with blame("chat_template_path must be a Jinja file", OSError, UnicodeError):
            require(tokenizer).chat_template = file.read_text(encoding="utf-8-sig")
        return
    with blame("chat_template_path"):
        if added := clone_chat_template(model, require(tokenizer), path)[2]:
            model.train_new_tokens(added)
            log.info("The template of %s brings %d new tokens, which are trained.", path, len(added))


@contextmanager
def stopping_at_end_of_turn(
    feed: Feed[Fed], writer: ConversationWriter, model: _core.ModelOptions, *, trains_end: bool, keep_eos: bool = False
) -> Iterator[Feed[Fed]]:
    """Makes the template's end-of-turn token end generation, which for a base model it does not.

    The engine is to read the yielded feed within the block. Only then does the tokenizer change, so no row's tokens
    are affected. `trains_end` says that the end of a turn comes from the template, and is not sampled.
    """
    if added := _new_end_token(writer, model, trains_end):
        model.end_tokens = [*model.end_tokens, require(writer.tokenizer).get_added_vocab()[added]]

    def watched() -> list[Fed]:
        rows = feed()
        if late := _new_end_token(writer, model, trains_end):
            raise OnefitError(
                f"The chat template ends a turn with {late}, at which this model does not stop yet. That is settled "
                "by the first rows, and they hold no conversation. Put one first in train_dataset."
            )
        return rows

    yield feed if writer.first_layout() else watched
    if added:
        log.info("The chat template ends a turn with %s, so that token now ends generation too.", added)
    if added and not keep_eos:
        require(writer.tokenizer).eos_token = added  # An adapter's folder has no other place for it.


def _new_end_token(writer: ConversationWriter, model: _core.ModelOptions, trains_end: bool) -> str | None:
    """The end-of-turn token of the conversations so far, unless it ends generation already."""
    if (form := writer.first_layout()) is None:
        return None
    tokenizer = require(writer.tokenizer)
    if form.end_token is not None:
        token = tokenizer.get_added_vocab()[form.end_token]
        return None if token in [*model.end_tokens, *_saved_end_tokens(model)] else form.end_token
    closes_with_eos = tokenizer.eos_token is not None and tokenizer.eos_token in form.closing + form.epilogue
    if trains_end and not closes_with_eos and (tag := re.search(r"<[^<>\s]+>", form.closing)):
        raise OnefitError(
            f"The chat template ends a turn with {tag[0]}, which is no token of this tokenizer, so the trained model "
            "would never stop. Write {{ eos_token }} after it or in its place."
        )
    return None


def _saved_end_tokens(model: _core.ModelOptions) -> list[object]:
    """As transformers reads them. The engine reports a damaged file."""
    for name in ("generation_config.json", "config.json"):
        with suppress(OSError, ValueError, AttributeError):
            ids = json.loads((model.folder / name).read_bytes()).get("eos_token_id")
            return ids if isinstance(ids, list) else [ids]
    return []
