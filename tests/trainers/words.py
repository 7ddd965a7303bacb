"""A tokenizer for the tiny models: the word t7 is id 7."""

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.training import VOCAB


def word_tokenizer():
    words = {f"t{n}": n for n in range(1, VOCAB - 1)} | {"<pad>": 0, "<eos>": VOCAB - 1}
    core = Tokenizer(models.WordLevel(words, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )
