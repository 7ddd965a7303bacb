"""What an engine is, and how a fast one is held to the reference's ids."""

import zlib
from typing import Protocol

import numpy as np

from packprep.errors import PackprepError
from packprep.pipeline.tokenizing.allowlist import HARD_TEXTS
from packprep.pipeline.tokenizing.reference import Reference
from packprep.pipeline.tokenizing.tokens import Tokens

# The reference is up to 40 times slower, so checking this share costs at most 4%.
_CHECKED_SHARE = 1 / 1024
_LEAST_CHECKED = 1 << 10


class EngineMismatch(PackprepError):
    """The fast engine cannot be trusted with this tokenizer or this input."""


class Engine(Protocol):
    def encode(self, texts: list[str], parse: bool) -> Tokens:
        """`parse` says whether control tokens in the texts become their ids or stay text."""


class CheckedEngine:
    """Compares an engine with the reference on hard text, then on a sample of each batch."""

    def __init__(self, engine: Engine, reference: Reference) -> None:
        self._encode, self._reference = engine.encode, reference
        self._probed: set[bool] = set()

    def encode(self, texts: list[str], parse: bool, extra_checked: int = 0) -> Tokens:
        if parse not in self._probed:
            added = [token.content for token in self._reference.added.values()]
            probes = [*HARD_TEXTS, "".join(added), *(f"a {t}  b{t}c\n{t}\n" for t in added[:32])]
            self._compare(probes, self._encode(probes, parse), parse)
            self._probed.add(parse)
        tokens = self._encode(texts, parse)
        size = sum(map(len, texts))
        budget = max(int(size * _CHECKED_SHARE), _LEAST_CHECKED) + extra_checked
        self._check_sample(texts, tokens, parse, budget)
        return tokens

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
