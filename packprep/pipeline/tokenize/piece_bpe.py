"""Encodes the new pieces of a SentencePiece BPE, as they would be encoded inside a longer text.

No merging is done here. A large vocabulary uses the reference's model, which is loaded anyway. A
small one is respelled as a byte-level BPE, which fastokens runs over twice as fast.

Both libraries spend as long on setting up a text as on merging a word. So the pieces are joined by
a separator that merges with nothing, and the ids are divided again where its id stands.
"""

from itertools import repeat
from typing import Any

import msgspec
import numpy as np
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import Split

from packprep.pipeline.tokenize.definition import decode_merges, spell_bytes
from packprep.pipeline.tokenize.engines import FastokensEngine
from packprep.pipeline.tokenize.families import (
    BYTE_TOKENS,
    METASPACE,
    EngineMismatch,
    join_longer_tokens,
    splits_words,
)
from packprep.pipeline.tokenize.reference import encode_texts
from packprep.pipeline.tokenize.tokens import Tokens

_PIECES_PER_TEXT = 32
# fastokens loads 32,000 tokens in a quarter of a second, but takes five seconds for 262,000.
_MAX_RESPELLED_TOKENS = 100_000


class BpeModel:
    """Encodes pieces that hold no added token and get no prefix space."""

    def __init__(self, tokenizer: Tokenizer, definition: dict[str, Any]) -> None:
        # This shares the reference's model, so nothing more is loaded.
        self._tokenizer = Tokenizer(tokenizer.model)
        if splits_words(definition):
            self._tokenizer.pre_tokenizer = Split(METASPACE, "merged_with_next")
        vocab = definition["model"]["vocab"]
        merged_characters = join_longer_tokens(vocab)
        unmerged = [c for c in map(chr, range(ord(" "))) if c not in merged_characters]
        if not unmerged:
            raise EngineMismatch("this tokenizer merges every control character")
        self._separator = unmerged[0]
        (self._separator_id,) = self._tokenizer.encode(self._separator).ids

        self._fastokens = None
        if len(vocab) <= _MAX_RESPELLED_TOKENS and METASPACE in vocab:
            self._first_fragment = max(vocab.values()) + 1
            json, self._fragments = _respell(definition, self._separator, self._first_fragment)
            self._fastokens = FastokensEngine(json, self._encode_with_reference)

    def encode(self, pieces: list[str]) -> Tokens:
        separator = self._separator
        texts = [
            (separator.join(pieces[i : i + _PIECES_PER_TEXT]) + separator).replace(METASPACE, " ")
            for i in range(0, len(pieces), _PIECES_PER_TEXT)
        ]
        ids = self._encode_texts(texts)
        ends = np.flatnonzero(ids == self._separator_id)
        if len(ends) > len(pieces):
            # Some pieces hold the separator themselves, and only the one after each ends it.
            counts = np.fromiter(map(str.count, pieces, repeat(separator)), np.int64)
            ends = ends[(counts + 1).cumsum() - 1]
        return Tokens(np.delete(ids, ends), np.append(0, ends - np.arange(len(ends))))

    def _encode_texts(self, texts: list[str]) -> np.ndarray:
        if not (self._fastokens and self._fastokens.can_load()):
            return self._encode_with_reference(texts, False).ids
        ids = self._fastokens.encode(texts, False).ids
        # A fragment is left of a character that has no token, and stands for its bytes' tokens.
        places = np.flatnonzero(ids >= self._first_fragment)
        byte_ids = Tokens.from_lists([self._fragments[i] for i in ids[places].tolist()])
        ids = np.insert(ids, np.repeat(places, byte_ids.lengths), byte_ids.ids)
        return ids[ids < self._first_fragment]

    def _encode_with_reference(self, texts: list[str], parse: bool) -> Tokens:
        return encode_texts(self._tokenizer, [text.replace(" ", METASPACE) for text in texts])


def _respell(
    definition: dict[str, Any], separator: str, first_fragment: int
) -> tuple[str, dict[int, list[int]]]:
    """Returns a byte-level tokenizer.json that gives the same ids, and its fragments' byte tokens.

    Its first merges put each known character together from its bytes, and the model's own follow.
    The steps on the way to a character are fragments, which get new ids. A space spells METASPACE.
    """
    vocab = definition["model"]["vocab"]
    alphabet = "".join(map(chr, spell_bytes()))
    # No text reaches the model with a space in it, and no merge can use an empty token.
    spellings = {
        token: token.replace(METASPACE, " ").encode().decode("latin-1").translate(alphabet)
        for token in vocab
        if token and " " not in token
    }
    byte_ids = {alphabet[byte]: vocab[token] for byte, token in enumerate(BYTE_TOKENS)}
    new_vocab = byte_ids | {spellings[t]: vocab[t] for t in spellings.keys() - set(BYTE_TOKENS)}

    fragments: dict[int, list[int]] = {}
    character_merges = {}
    for character in (spelling for token, spelling in spellings.items() if len(token) == 1):
        for size in range(2, len(character) + 1):
            start = character[:size]
            character_merges[start] = f"{start[:-1]} {start[-1]}"
            if start not in new_vocab:
                new_vocab[start] = first_fragment + len(fragments)
                fragments[new_vocab[start]] = [byte_ids[byte] for byte in start]
    merges = list(character_merges.values())
    for left, right in decode_merges(definition["model"]):
        if left in spellings and right in spellings:
            merges.append(f"{spellings[left]} {spellings[right]}")

    escaped = rf"\x{ord(separator):02x}"
    pattern = f" [^ {escaped}]*|[^ {escaped}]+" if splits_words(definition) else f"[^{escaped}]+"
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False, "trim_offsets": False},
    ]
    respelled = {
        "added_tokens": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": new_vocab, "merges": merges},
    }
    return msgspec.json.encode(respelled).decode(), fragments
