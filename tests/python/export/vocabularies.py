"""Small trained tokenizers, with each pipeline that has a GGUF form."""

import json
import random

import tiny
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5
from transformers.tokenization_utils_base import generate_merges

SIZE = 1024  # No vocabulary here is larger.
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_PIECES = [
    *("The", "sea", "wide", "it's", "WE'LL", "'re", "naïve", "Straße", "море", "海洋", "🌊", "x_1", "camelCase"),
    "हिंदी",  # It has marks that NFC leaves apart.
    *("1", "2024", "1234567", "3.14", "²", ".", "...", "!?", "(", ")", "$", " ", " ", " ", "   ", "\n", "\n\n", "\t"),
]


def texts(count, seed, extra=()):
    generator = random.Random(seed)
    return ["".join(generator.choices([*_PIECES, *extra], k=12)) for _ in range(count)]


def _wrapped(backend, added=(), adds_start=False):
    backend.add_special_tokens([*added, tiny.PAD, tiny.START, tiny.END])
    backend.add_tokens([AddedToken("<think>", normalized=False)])
    if adds_start:
        start = (tiny.START, backend.token_to_id(tiny.START))
        backend.post_processor = processors.TemplateProcessing(f"{tiny.START} $A", special_tokens=[start])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=tiny.START, eos_token=tiny.END, chat_template=tiny.CHAT_TEMPLATE
    )


def byte_level(*steps, normalizer=None, ignore_merges=False, adds_start=False):
    """It is trained with no splitting, so that its merges cross every boundary that a wrong pipeline would miss."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator(texts(500, seed=0), trainer)
    trained = json.loads(backend.to_str())["model"]
    vocab = trained["vocab"] | {"zebra": len(trained["vocab"])}  # No merge makes it.
    backend.model = models.BPE(vocab, list(map(tuple, trained["merges"])), ignore_merges=ignore_merges)
    backend.normalizer, backend.pre_tokenizer, backend.decoder = normalizer, Sequence(list(steps)), decoders.ByteLevel()
    return _wrapped(backend, adds_start=adds_start)


def with_regex(pattern, **options):
    return byte_level(Split(Regex(pattern), "isolated"), ByteLevel(add_prefix_space=False, use_regex=False), **options)


def sentencepiece(normalizer=None, pre_tokenizer=None, dropped_merges=0, **options):
    """Its merges are those that transformers makes of a SentencePiece model."""
    backend = Tokenizer(models.BPE())
    corpus = [text.replace(" ", SPACE).replace("🌊", "") for text in texts(500, seed=0)]
    backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=600, show_progress=False))
    trained = backend.get_vocab()
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(trained, key=trained.get)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = generate_merges(vocab, {piece: -index for piece, index in vocab.items()})
    backend.model = models.BPE(vocab, merges[dropped_merges:], byte_fallback=True)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    return _wrapped(backend, **options)


def first_word(**options):
    return sentencepiece(None, Metaspace(prepend_scheme="first", split=False), **options)


def _phi3():
    stripping = [AddedToken(name, rstrip=True, normalized=False) for name in ("</s>", tiny.START, tiny.END)]
    tokenizer = first_word(added=["<unk>", "<s>", *stripping])
    state = json.loads(tokenizer.backend_tokenizer.to_str())
    for token in state["added_tokens"]:
        token["rstrip"] = token["content"] not in ("<unk>", "<s>", tiny.PAD)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(state)), eos_token=tiny.END, chat_template=tiny.CHAT_TEMPLATE
    )


_LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ESCAPE = normalizers.Replace(" ", SPACE)
BYTE_LEVEL = {
    "gpt-2": lambda: byte_level(ByteLevel(add_prefix_space=False)),
    "smollm": lambda: byte_level(Digits(individual_digits=True), ByteLevel(add_prefix_space=False)),
    "llama-bpe": lambda: with_regex(_LLAMA3, ignore_merges=True, adds_start=True),
    "dbrx": lambda: with_regex(_LLAMA3),
    "dbrx as OLMo spells it": lambda: byte_level(
        Split(Regex(_LLAMA3), "removed", invert=True), ByteLevel(add_prefix_space=False, use_regex=False)
    ),
    "tekken": lambda: with_regex(_TEKKEN, ignore_merges=True),
    "qwen2": lambda: with_regex(QWEN2, normalizer=normalizers.NFC()),
    "qwen2 without NFC": lambda: with_regex(QWEN2),
    "qwen35": lambda: with_regex(QWEN3_5, normalizer=normalizers.NFC()),
}
SENTENCEPIECE = {
    "gemma": lambda: sentencepiece(_ESCAPE, Split(" ", "merged_with_previous"), adds_start=True),
    "unsplit": lambda: sentencepiece(_ESCAPE),
    "legacy": lambda: sentencepiece(normalizers.Sequence([normalizers.Prepend(SPACE), _ESCAPE]), adds_start=True),
    "never": lambda: sentencepiece(None, Metaspace(prepend_scheme="never", split=False)),
    "first": first_word,
    "phi3": _phi3,
}


def make_model(folder, tokenizer):
    tiny.make_model(folder, "llama", layers=1, vocab=SIZE, eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(folder)
    return folder
