"""A tokenizer as GGUF's keys. llama.cpp has each pipeline built in and picks it by a name, so any other is refused.

The name follows from the pipeline that onefit runs, and not from the model's family.
"""

import json
import re
from pathlib import Path
from typing import Any

import gguf

from onefit.console import log
from onefit.errors import OnefitError, blame
from onefit.models.hub import read_json_object
from onefit.models.tokenizer import Tokenizer

Json = dict[str, Any]

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3, _QWEN2 = "Split " + _WORDS % r"\p{N}{1,3}", "Split " + _WORDS % r"\p{N}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"Split [^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K = re.sub(r"(?<=M\}\][+*])(?=\|)", _ENDING, _TEKKEN).replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_QWEN3_5 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")  # Marks join letters.
# By the steps of the pipeline, and whether a word of the vocabulary is taken whole (`ignore_merges`).
_PRE_TOKENIZERS = {
    (("ByteLevel with words",), False): "gpt-2",
    (("Digits", "ByteLevel with words"), False): "smollm",
    ((_LLAMA3, "ByteLevel"), True): "llama-bpe",
    ((_LLAMA3, "ByteLevel"), False): "dbrx",
    ((_TEKKEN, "ByteLevel"), True): "tekken",
    ((_O200K, "ByteLevel"), True): "gpt-4o",
    ((_QWEN2, "ByteLevel"), False): "qwen2",
    (("NFC", _QWEN2, "ByteLevel"), False): "qwen2",
    (("NFC", _QWEN3_5, "ByteLevel"), False): "qwen35",
}
# SentencePiece's pipelines, each with whether a space is put before the text and after every added token.
_SPACE_PREFIX = {
    ("Escape spaces",): False,
    ("Escape spaces", "Split at spaces"): False,  # Gemma's, where none is left to split at.
    ("Prepend a space", "Escape spaces"): True,
    ("Metaspace never",): False,
    ("Metaspace first",): False,  # See `_check_first_word`.
}
_UNSTRIPPED_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """`size` is the number of the embedding's rows, which llama.cpp takes from the list of tokens."""
    pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
    model, added = pipeline["model"], [token for token in pipeline["added_tokens"] if token["id"] < size]
    if model["type"] != "BPE":
        raise OnefitError(f"the tokenizer is a {model['type']} model, and only BPE has a GGUF form.")
    for field in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(field):
            raise OnefitError(f"the tokenizer has {field}={model[field]!r}, which llama.cpp lacks.")
    steps = (*_steps(pipeline["normalizer"]), *_steps(pipeline["pre_tokenizer"]))
    sentencepiece = bool(model["byte_fallback"]) and not model["ignore_merges"] and steps in _SPACE_PREFIX
    chat = _sample_chat(tokenizer)

    tokens = [f"[PAD{index}]" for index in range(size)]
    kinds = [gguf.TokenType.UNUSED] * size
    for piece, index in model["vocab"].items():
        if index < size:
            is_byte = sentencepiece and _BYTE.fullmatch(piece)
            tokens[index], kinds[index] = piece, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for token in added:
        tokens[token["id"]], kinds[token["id"]] = token["content"], _kind_of_added(token, sentencepiece)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    if sentencepiece:
        if steps == ("Metaspace first",):
            _check_first_word(chat, added)
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(_SPACE_PREFIX[steps])
        writer.add_token_scores(_scores(model, tokens, kinds))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_name_pre_tokenizer(steps, model))
        if "NFC" in steps:
            log.warning("In llama.cpp, give prompts in Unicode's NFC. The tokenizer would normalise them here.")
        if _TEKKEN in steps:
            log.warning(
                "llama.cpp knows upper and lower case only in ASCII, and so splits a few other words differently."
            )
        # llama.cpp demands a merge. With no others, nothing can make the two sides of this one.
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or ["no merges"])
    _add_stripping(writer, added)
    _add_start_token(writer, tokenizer, chat)
    for add, index in (
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
    ):
        if index is not None and index < size:
            add(index)
    if isinstance(template := tokenizer.chat_template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
    elif template:
        writer.add_chat_template(template)


def add_end_tokens(writer: gguf.GGUFWriter, tokenizer: Tokenizer, folder: Path) -> None:
    """Those of the tokenizer and of the model that is saved in `folder`."""
    path = folder / "generation_config.json"
    saved = read_json_object(path if path.exists() else folder / "config.json").get("eos_token_id")
    listed = [tokenizer.eos_token_id, *(saved if isinstance(saved, list) else [saved])]
    ends = list(dict.fromkeys(index for index in listed if index is not None))
    keys = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    if not 1 <= len(ends) <= len(keys):
        raise OnefitError(f"the model's eos_token_id are {ends}, and a GGUF file holds from 1 to {len(keys)}.")
    for add, index in zip(keys, ends, strict=False):
        add(index)


def _steps(step: Json | None) -> list[str]:
    """Names the steps of a normalizer or a pre-tokenizer. One that llama.cpp does not have keeps its JSON."""
    match step:
        case None:
            return []
        case {"normalizers": parts} | {"pretokenizers": parts}:
            return [name for part in parts for name in _steps(part)]
        case {"type": "NFC"}:
            return ["NFC"]
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": words}:
            return ["ByteLevel with words" if words else "ByteLevel"]
        case {"type": "Digits", "individual_digits": True}:
            return ["Digits"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [f"Split {pattern}"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return [f"Split {pattern}"]  # OLMo's spelling. No pattern that is known here leaves gaps to remove.
        case {"type": "Split", "pattern": {"String": " "}, "invert": False}:
            return ["Split at spaces"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": space} if space == _SPACE:
            return ["Escape spaces"]
        case {"type": "Prepend", "prepend": space} if space == _SPACE:
            return ["Prepend a space"]
        case {"type": "Metaspace", "replacement": space, "prepend_scheme": scheme, "split": False} if space == _SPACE:
            return [f"Metaspace {scheme}"]
    return [json.dumps(step, ensure_ascii=False)]


def _name_pre_tokenizer(steps: tuple[str, ...], model: Json) -> str:
    if steps == ("ByteLevel",) and not model["merges"]:
        return "gpt-2"  # Each byte is a token, however the text is split.
    if (name := _PRE_TOKENIZERS.get((steps, model["ignore_merges"]))) is None:
        raise OnefitError(
            f"no pre-tokenizer of llama.cpp is known to split text as this tokenizer does: {'; '.join(steps)}; "
            f"ignore_merges={model['ignore_merges']}."
        )
    return name


def _kind_of_added(token: Json, sentencepiece: bool) -> gguf.TokenType:
    if token["special"]:
        return gguf.TokenType.CONTROL
    # Merges make Gemma's runs of spaces, and only in a normal token does llama.cpp print them as spaces.
    return gguf.TokenType.NORMAL if sentencepiece and _SPACE in token["content"] else gguf.TokenType.USER_DEFINED


def _scores(model: Json, tokens: list[str], kinds: list[gguf.TokenType]) -> list[float]:
    """SentencePiece joins any two neighbours that make a token, the best score first. So each way must be a merge."""
    merges = {(left, right): rank for rank, (left, right) in enumerate(model["merges"])}
    pieces = {token for token, kind in zip(tokens, kinds, strict=True) if kind == gguf.TokenType.NORMAL}

    def score(token: str) -> float:
        halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        pairs = [pair for pair in halves if pieces.issuperset(pair)]
        if missing := [pair for pair in pairs if pair not in merges]:
            raise OnefitError(f"the tokenizer does not merge {missing[0]}, and llama.cpp's SentencePiece would.")
        return -float(min((merges[pair] for pair in pairs), default=len(merges)))

    return [score(token) if token in pieces else 0.0 for token in tokens]


def _sample_chat(tokenizer: Tokenizer) -> str | None:
    if not tokenizer.chat_template:
        return None
    with blame("the chat template fails on one message of a user", Exception):  # A template can raise anything.
        return str(tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False))


def _check_first_word(chat: str | None, added: list[Json]) -> None:
    """llama.cpp puts a space after every added token too, or nowhere. Nowhere is right if a text starts with one."""
    if chat is None or not chat.startswith(tuple(token["content"] for token in added)):
        raise OnefitError(
            "the tokenizer puts a space before the first word only (Metaspace with prepend_scheme='first'), which "
            "llama.cpp cannot do. It would agree only on a chat template that starts with a special token."
        )
    log.warning("In llama.cpp, start a prompt that is not a chat with a space. The tokenizer would add it here.")


def _add_stripping(writer: gguf.GGUFWriter, added: list[Json]) -> None:
    """No key says that a token takes the white space beside it. llama.cpp knows that of Phi-3, by the model's name."""
    names = {token["content"] for token in added}
    as_phi3 = names - _UNSTRIPPED_IN_PHI3 == {token["content"] for token in added if token["rstrip"]}
    as_phi3 &= names >= {*_UNSTRIPPED_IN_PHI3, "</s>"}
    if as_phi3:
        writer.add_name("Phi-3")
    for token in added:
        for field in ("lstrip", "single_word") if as_phi3 else ("lstrip", "single_word", "rstrip"):
            if token[field]:
                raise OnefitError(f"the token {token['content']} has {field}, which a GGUF file cannot say.")


def _add_start_token(writer: gguf.GGUFWriter, tokenizer: Tokenizer, chat: str | None) -> None:
    start = tokenizer.bos_token_id
    bare, whole = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
    if whole not in (bare, [start, *bare]):
        found = tokenizer.convert_ids_to_tokens(whole)
        raise OnefitError(f"the tokenizer makes {found} of 'a'. It may add its bos_token to a text, and no other.")
    adds = whole != bare
    if adds and chat is not None and not chat.startswith(str(tokenizer.bos_token)):
        # llama.cpp would add it to chats too.
        log.warning("In llama.cpp, start a prompt that is not a chat with %s.", tokenizer.bos_token)
        adds = False
    writer.add_add_bos_token(adds)
    writer.add_add_eos_token(False)
    # Without this key, llama.cpp would take an ordinary token for it.
    if (index := tokenizer.eos_token_id if start is None else start) is not None:
        writer.add_bos_token_id(index)
