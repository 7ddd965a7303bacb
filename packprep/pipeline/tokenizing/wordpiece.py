"""BERT's WordPiece: each word is spelled with the longest token that fits, again and again.

"Unaffable" -> "una", "##ffa", "##ble"
"""

import unicodedata

import numpy as np
from tokenizers import Tokenizer

from packprep.pipeline.tokenizing.tokens import Tokens
from packprep.pipeline.tokenizing.trie import Trie

# White space that no text holds once it is spaced
_BETWEEN = "\n"
# What a text can never hold
_SEPARATOR, _UNSURE = "\ud800", "\ud801"


class _Spacing(dict[int, str]):
    """What each character becomes, with a space wherever a word ends: "É" -> "e", "!" -> " ! "."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self[ord(_SEPARATOR)] = _BETWEEN
        self._normalize = tokenizer.normalizer.normalize_str
        self._split = tokenizer.pre_tokenizer.pre_tokenize_str

    def words(self, text: str) -> str:
        return " ".join(word for word, _ in self._split(self._normalize(text)))

    def __missing__(self, point: int) -> str:
        spaced = self.words(f"0{chr(point)}0")[1:-1]
        # Marks that stay may change places with their neighbours. Python may not know new ones.
        moves = any(unicodedata.category(c) in ("Mn", "Mc", "Me", "Cn") for c in spaced)
        self[point] = _UNSURE if moves else spaced
        return self[point]


class WordPiece:
    """For texts that hold no added token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        model, vocab = tokenizer.model, tokenizer.get_vocab(with_added_tokens=False)
        self._spacing, self._trie = _Spacing(tokenizer), Trie(vocab)
        self._settings = (
            model.continuing_subword_prefix,
            model.max_input_chars_per_word,
            vocab[model.unk_token],
        )

    def encode(self, texts: list[str]) -> Tokens:
        spaced = _SEPARATOR.join([*texts, ""]).translate(self._spacing)
        if _UNSURE in spaced:
            pairs = zip(texts, spaced.split(_BETWEEN), strict=False)
            own = [self._spacing.words(text) if _UNSURE in done else done for text, done in pairs]
            spaced = _BETWEEN.join([*own, ""])
        data = np.frombuffer(spaced.encode(), np.uint8)
        return Tokens(*self._trie.longest_first(data, len(texts), *self._settings))
