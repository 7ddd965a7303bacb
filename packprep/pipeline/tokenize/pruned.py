"""The reference for a small input, loaded with only the tokens that can occur in that input.

Loading a large vocabulary takes far longer than encoding a hundred chats. But a BPE only ever looks
up parts of its text, so the other tokens and their merges can be left out, and no id changes:

    the text "to be" needs "t", "to", " b" and " be", and has no use for "top" or "eb"

A token is kept if the hash of its first few bytes is also that of some part of the text. Keeping
too many does no harm. Nothing checks the ids afterwards, so the model must see the text's bytes as
they are. The families `bytes` and `digits` have no step that adds to them, and `load_tokens_of`
refuses a text that would be changed.
"""

from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from tokenizers import models

from packprep.pipeline.tokenize.cache import cached
from packprep.pipeline.tokenize.definition import decode_definition, decode_merges, spell_bytes
from packprep.pipeline.tokenize.reference import ReferenceTokenizer

# There is a multiplier for each of the bytes that are hashed.
_MULTIPLIERS = np.full(8, 0x9E3779B1, np.uint32).cumprod(dtype=np.uint32)
_HASH_BITS = 22
# Loading more often than this could take longer than loading the whole vocabulary.
_MAX_LOADS = 4


@dataclass(frozen=True)
class _Vocabulary:
    """A BPE in a form from which a part is quick to take. A field of bytes holds uint32s."""

    # This is the tokenizer.json without merges, and with only the added and one-byte tokens.
    skeleton: str
    tokens: list[str]
    # SmolLM2 has no token for some control characters.
    unknown_bytes: list[int]
    ids: bytes
    hashes: bytes
    # A merge is three indexes into `tokens`: its left side, its right side and its result.
    merges: bytes


class PrunedReference(ReferenceTokenizer):
    """Encodes only those texts correctly for which `load_tokens_of` has returned True."""

    def __init__(self, name: str, json: bytes) -> None:
        self._vocabulary = cached(_Vocabulary, partial(_index_vocabulary, name, json), json)
        super().__init__(name, self._vocabulary.skeleton)
        self._is_hash_seen = np.zeros(1 << _HASH_BITS, bool)
        self._is_loaded = np.zeros(len(self._vocabulary.tokens), bool)
        self._loads = 0

    def load_tokens_of(self, texts: list[str]) -> bool:
        """Loads the tokens that the texts may need, or returns False if they need them all."""
        text = "\n".join(texts)
        # What the normalizer makes of a text depends on where added tokens divide it.
        if not text.isascii() and self.normalize(text) != text:
            return False
        # The model leaves out a byte that has no token, and may then merge its two neighbours.
        data = text.encode()
        if any(byte in data for byte in self._vocabulary.unknown_bytes):
            return False
        width = len(_MULTIPLIERS)
        characters = spell_bytes()[np.frombuffer(data + bytes(width), np.uint8)]
        self._is_hash_seen[_hash_prefixes(sliding_window_view(characters, width))] = True
        is_needed = self._is_hash_seen[np.frombuffer(self._vocabulary.hashes, "<u4")]
        if self._loads and np.array_equal(is_needed, self._is_loaded):
            return True
        if self._loads == _MAX_LOADS:
            return False
        self._tokenizer.model = self._make_model(is_needed)
        self._is_loaded = is_needed
        self._loads += 1
        return True

    def _make_model(self, is_kept: np.ndarray) -> models.BPE:
        tokens = self._vocabulary.tokens
        ids = np.frombuffer(self._vocabulary.ids, "<u4")[is_kept].tolist()
        kept_tokens = [tokens[index] for index in np.flatnonzero(is_kept).tolist()]
        merges = np.frombuffer(self._vocabulary.merges, "<u4").reshape(-1, 3)
        kept_merges = merges[is_kept[merges].all(axis=1)].tolist()
        return models.BPE(
            dict(zip(kept_tokens, ids, strict=True)),
            [(tokens[left], tokens[right]) for left, right, _ in kept_merges],
            ignore_merges=self._tokenizer.model.ignore_merges,
        )


def _index_vocabulary(name: str, json: bytes) -> _Vocabulary:
    # The library gives the added tokens their ids, which need not be those that the file states.
    added = ReferenceTokenizer(name, json.decode()).added
    definition = decode_definition(json)
    model = definition["model"]
    vocab, unknown = model["vocab"], model.get("unk_token")
    tokens = list(vocab)
    index_of = {token: index for index, token in enumerate(tokens)}
    merges: list[int] = []
    for left, right in decode_merges(model):
        merges += index_of[left], index_of[right], index_of[left + right]

    # NumPy cuts the tokens to this width, and pads them with zeros, which change no hash.
    heads = np.array(tokens, f"U{len(_MULTIPLIERS)}").view(np.uint32)
    hashes = _hash_prefixes(heads.reshape(-1, len(_MULTIPLIERS)))[:, -1]
    unknown_bytes = [byte for byte, point in enumerate(spell_bytes()) if chr(point) not in vocab]
    # Merges go by ids, so a token can stand in for another of the same id. No text is safe then.
    if len(set(vocab.values())) < len(vocab):
        unknown_bytes = list(range(256))

    few_tokens = {token: vocab[token] for token in tokens if len(token) == 1 or token == unknown}
    few_tokens |= {token.content: token_id for token_id, token in added.items()}
    skeleton = definition | {"model": model | {"vocab": few_tokens, "merges": []}}
    return _Vocabulary(
        skeleton=msgspec.json.encode(skeleton).decode(),
        tokens=tokens,
        unknown_bytes=unknown_bytes,
        ids=np.array(list(vocab.values()), "<u4").tobytes(),
        hashes=hashes.astype("<u4").tobytes(),
        merges=np.array(merges, "<u4").tobytes(),
    )


def _hash_prefixes(lines: np.ndarray) -> np.ndarray:
    """For each line of code points, hashes its first one, its first two, and so on."""
    return (lines * _MULTIPLIERS).cumsum(axis=1, dtype=np.uint32) >> (32 - _HASH_BITS)
