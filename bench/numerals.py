import transformers
from tokenizers import Tokenizer, models, pre_tokenizers


def numerals(size: int) -> transformers.PreTrainedTokenizerFast:
    """A tokenizer whose words are their own ids."""
    backend = Tokenizer(models.WordLevel({str(index): index for index in range(size)}, "0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="0", eos_token="1")
