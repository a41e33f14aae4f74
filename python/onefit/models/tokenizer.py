"""Text to tokens and back, through the tokenizers of transformers."""

import os
import re
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from onefit.console import without_rope_advice
from onefit.errors import OnefitError, blame
from onefit.models.remote_code import check_tokenizer_code

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_CONTEXT_TOKENS = 8
_SENTENCEPIECE_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_LEVEL_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"


class AutoTokenizer:
    @staticmethod
    def from_pretrained(name_or_path: str | os.PathLike[str], **options: Any) -> Tokenizer:
        """As in transformers, but no folder's code is run, and a wrong class in the config is mended."""
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It advises installing PyTorch.
        import transformers
        from transformers.models.auto.tokenization_auto import get_tokenizer_config

        trusted = options.pop("trust_remote_code", False)
        name = os.path.expanduser(name_or_path)
        # The tokenizers library reports a damaged file as a bare Exception.
        with blame(f"Cannot load the tokenizer of {name_or_path}", Exception), without_rope_advice():
            if trusted:
                check_tokenizer_code(name, get_tokenizer_config(name, **options))
            try:
                tokenizer: Tokenizer = transformers.AutoTokenizer.from_pretrained(
                    name, trust_remote_code=False, **options
                )
            except ValueError:  # If it needs the folder's code, transformers advises trust_remote_code.
                check_tokenizer_code(name, get_tokenizer_config(name, **options))
                raise
            if _misreads_vocabulary(tokenizer):  # This class takes tokenizer.json as it is.
                tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name, **options)
        tokenizer.init_kwargs.pop("auto_map", None)  # A saved copy would not have that code.
        return tokenizer


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    return "ByteLevel" in str(tokenizer.backend_tokenizer.decoder)  # Alone, or in a sequence of decoders.


def _misreads_vocabulary(tokenizer: Tokenizer) -> bool:
    """Whether it writes a space as SentencePiece does for a byte-level vocabulary, or the other way round.

    transformers builds the pipeline from the class that a config names, and some configs name the wrong one.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        return False
    find = tokenizer.backend_tokenizer.model.token_to_id
    if _is_byte_level(tokenizer):
        return find(_SENTENCEPIECE_SPACE) is not None and find("<0x0A>") is not None
    return find(_SENTENCEPIECE_SPACE) is None and find(_BYTE_LEVEL_SPACE) is not None


def find_tokenizer(*folders: Path) -> "Tokenizer | None":
    """The tokenizer of the first folder that has one."""
    for folder in folders:
        if any((folder / name).exists() for name in _VOCABULARY_FILES):
            return AutoTokenizer.from_pretrained(folder)
    return None


def has_tokens_of(vocabulary: dict[str, int], tokenizer: Tokenizer) -> bool:
    """Whether it has all of them, under the same ids."""
    return bool(tokenizer.get_vocab().items() <= vocabulary.items())


def check_tokenizer(name: str, value: Any) -> "Tokenizer | None":
    if value is not None and not hasattr(value, "backend_tokenizer"):
        raise OnefitError(
            f"{name} must be a tokenizer from AutoTokenizer, with a tokenizer.json, not {type(value).__name__}."
        )
    if value is not None and _misreads_vocabulary(value):
        raise OnefitError(
            f"{name} would lose white space: it is a {type(value).__name__}, which does not fit its vocabulary. "
            "Open the tokenizer of the original model with onefit.AutoTokenizer, and pass that."
        )
    tokenizer: Tokenizer | None = value
    return tokenizer


def require(tokenizer: "Tokenizer | None") -> Tokenizer:
    if tokenizer is None:
        raise OnefitError("Text needs a tokenizer, and the model's folder has none. Pass one, or give token ids.")
    return tokenizer


def encode(tokenizer: "Tokenizer | None", texts: list[str], *, templated: bool) -> list[list[int]]:
    """In one call, which uses every core. Text from a chat template has its special tokens already."""
    if not texts:
        return []
    tokenizer = require(tokenizer)
    encoded = tokenizer(texts, add_special_tokens=not templated, return_attention_mask=False, verbose=False)
    ids: list[list[int]] = encoded["input_ids"]
    if templated or (start := tokenizer.bos_token) is None:
        return ids
    # A text that brings its own start token keeps only that one.
    brings_start = [text.startswith(start) for text in texts]
    if not any(brings_start) or tokenizer("", verbose=False)["input_ids"][:1] != [tokenizer.bos_token_id]:
        return ids
    return [each[1:] if brings else each for brings, each in zip(brings_start, ids, strict=True)]


def ended(tokenizer: "Tokenizer | None", text: str) -> str:
    """The text with the end token after it, so that the model learns to stop."""
    end = require(tokenizer).eos_token
    if end is None:
        raise OnefitError("The tokenizer has no end token to close the text with. Set its eos_token.")
    return text if text.endswith(end) else f"{text}{end}"


def token_ids(name: str, value: Any) -> list[int]:
    """A list, array or tensor of whole numbers that fit the engine's 32 bits."""
    try:
        return array("i", value.tolist() if hasattr(value, "tolist") else value).tolist()
    except (TypeError, OverflowError) as error:
        raise OnefitError(f"{name} must be a list of token ids ({error}).") from None


def check_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise OnefitError(f"{name} must be text, not {type(value).__name__}.")
    if not value.isascii() and (found := re.search(r"[\ud800-\udfff]", value)):  # Encoding it would copy it.
        raise OnefitError(f"{name} is not valid Unicode: it has half a surrogate pair at character {found.start()}.")
    return value


def special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    return {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}


def shared_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest common prefix, by bisection so that the comparing is done in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def continuation(tokenizer: Tokenizer, prompt: list[int], tokens: list[int], *, skip_special_tokens: bool) -> str:
    """The text that `tokens` add to a prompt. Decoded alone, they could lose a leading space."""
    context = prompt[-_CONTEXT_TOKENS:]
    decode = tokenizer.backend_tokenizer.decode  # As vLLM does: with no clean-up of spaces, and little overhead.
    before, after = (decode(ids, skip_special_tokens=skip_special_tokens) for ids in (context, context + tokens))
    text: str = after[shared_prefix(before, after) :]
    return text


def token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """The bytes that each id adds to a text; special tokens add none. A token may hold part of a character."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {symbol: byte for byte, symbol in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
    byte_level = _is_byte_level(tokenizer)
    added = tokenizer.added_tokens_decoder

    def bytes_of(index: int, piece: str) -> bytes:
        if index in added and added[index].special:
            return b""
        if byte_level:
            return piece.encode() if index in added else bytes(byte_of[symbol] for symbol in piece)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace(_SENTENCEPIECE_SPACE, " ").encode()

    table = {index: bytes_of(index, piece) for piece, index in tokenizer.get_vocab().items()}
    return [table.get(index, b"") for index in range(max(table) + 1)]
