"""fastokens, held to the reference's ids."""

import zlib
from functools import cached_property

import fastokens
import msgspec
import numpy as np

from packprep.pipeline.tokenizing.allowlist import HARD_TEXTS, diverges
from packprep.pipeline.tokenizing.reference import Reference
from packprep.pipeline.tokenizing.tokens import Tokens

# The reference is some 40 times slower, so checking this share costs about 4%.
_CHECKED_SHARE = 1 / 1024
_LEAST_CHECKED = 1 << 10


class EngineMismatch(Exception):
    """The fast engine cannot be trusted with this tokenizer or this input."""


class FastEngine:
    def __init__(self, json: str, reference: Reference) -> None:
        self._reference = reference
        spec = msgspec.json.decode(json, type=dict[str, msgspec.Raw])
        # Neither is used, and fastokens refuses some kinds of each.
        bare = msgspec.json.encode({**spec, "post_processor": None, "decoder": None})
        try:
            self._tokenizer = fastokens.Tokenizer.from_json_str(bare.decode())
        except ValueError as error:
            raise EngineMismatch(f"it cannot load this tokenizer ({error})") from error
        added = [token.content for token in reference.added.values()]
        probes = [*HARD_TEXTS, "".join(added), *(f"a {t}  b{t}c\n{t}\n" for t in added[:32])]
        for parse in (False, True):
            self._compare(probes, self._encode(probes, parse), parse)

    def encode(self, texts: list[str], parse: bool, extra_checked: int = 0) -> Tokens:
        tokens = self._encode(texts, parse)
        size = sum(map(len, texts))
        budget = max(int(size * _CHECKED_SHARE), _LEAST_CHECKED) + extra_checked
        self._check_sample(texts, tokens, parse, budget)
        return tokens

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """How many bytes of text each id stands for."""
        vocab, added = self._reference.vocab(), self._reference.added
        sizes = np.zeros(max(max(vocab.values()), max(added, default=0)) + 1, np.int64)
        sizes[list(vocab.values())] = list(map(len, vocab))  # One character stands for each byte.
        sizes[list(added)] = [len(token.content.encode()) for token in added.values()]
        return sizes

    def _encode(self, texts: list[str], parse: bool) -> Tokens:
        try:
            ids, bounds = self._tokenizer.encode_batch_flat(texts, split_special_tokens=not parse)
        except BaseException as error:
            # Its regex engine gives up on very long runs, and a Rust panic is no Exception.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            if len(texts) == 1:
                return self._reference.encode(texts, parse)
            return Tokens.join([self._encode([text], parse).ids for text in texts])
        tokens = Tokens(np.frombuffer(ids, "<u4"), np.frombuffer(bounds, "<i8"))
        known = [i for i, text in enumerate(texts) if diverges(text)]
        return tokens.replace({i: self._reference.encode([texts[i]], parse).ids for i in known})

    def _check_sample(self, texts: list[str], tokens: Tokens, parse: bool, budget: int) -> None:
        """The choice follows from the content, so every run checks the same text."""
        seed = zlib.crc32(tokens.bounds.tobytes())
        whole: list[int] = []
        for index in np.random.default_rng(seed).permutation(len(texts)).tolist():
            text = texts[index]
            if len(text) > budget:
                start = seed % (len(text) - budget)
                excerpt = [text[start : start + budget]]
                self._compare(excerpt, self._encode(excerpt, parse), parse)
                break
            whole.append(index)
            budget -= len(text)
        self._compare([texts[i] for i in whole], Tokens.join([tokens[i] for i in whole]), parse)

    def _compare(self, texts: list[str], tokens: Tokens, parse: bool) -> None:
        expected = self._reference.encode(texts, parse)
        for index, text in enumerate(texts):
            if not np.array_equal(tokens[index], expected[index]):
                raise EngineMismatch(f"its ids differ on text that starts {text[:40]!r}")
