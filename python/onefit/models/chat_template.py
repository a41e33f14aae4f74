"""A chat template taken from another model, with the tokens that it needs."""

import itertools

from onefit.errors import OnefitError
from onefit.files import StrPath
from onefit.models.model import Model, check_handle
from onefit.models.tokenizer import AutoTokenizer, Tokenizer


def clone_chat_template(
    model: Model, tokenizer: Tokenizer, source_tokenizer_path: StrPath, resize_to_multiple_of: int | None = 64
) -> tuple[Model, Tokenizer, list[int]]:
    """As TRL's: changes both in place, and returns them with the ids of the tokens that it added."""
    check_handle(model)
    source = AutoTokenizer.from_pretrained(source_tokenizer_path)
    if not source.chat_template:
        raise OnefitError(f"{source_tokenizer_path} has no chat template.")
    known = tokenizer.get_vocab()
    missing = [token for token in source.added_tokens_decoder.values() if token.content not in known]
    if missing:  # First, since it may be refused.
        model.resize_token_embeddings(len(tokenizer) + len(missing), resize_to_multiple_of)
        tokenizer.add_tokens(list(missing))
        fillers = (name for index in itertools.count() if (name := f"<extra_id_{index}>") not in known)
        while len(tokenizer) < model.config.vocab_size:
            tokenizer.add_tokens(next(fillers))
    tokenizer.chat_template, tokenizer.eos_token = source.get_chat_template(), source.eos_token
    model.set_tokenizer(tokenizer)
    return model, tokenizer, sorted(index for token, index in tokenizer.get_vocab().items() if token not in known)
