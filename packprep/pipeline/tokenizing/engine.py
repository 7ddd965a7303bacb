"""What an engine is, and how a fast one is held to the reference's ids."""

import zlib
from typing import Protocol

import numpy as np

from packprep.errors import PackprepError
from packprep.pipeline.tokenizing.reference import Reference
from packprep.pipeline.tokenizing.tokens import Tokens

# The reference is up to 40 times slower, so checking this share costs at most 4%.
_CHECKED_SHARE = 1 / 1024
_LEAST_CHECKED = 1 << 10

HARD_TEXTS = [
    "It's John'S, they'LL say; we'd've 'tis x'y ''s",
    "1 12 123 1234 12345 3.14159 1,000,000 ٣٤٥ ²³ Ⅷ ①",
    "  two\t\ttabs \n \n\n  end   ",
    "a\r\nb\r\n\r\n\rc\x0b\x0c\x1c\x85\xa0\u2003\u2028\u3000d\u200b\u200d\ufeff",
    "def f(x):\n        return {'k': [x ** 2]}  # //path/to/\n\n\n",
    "HTTPServer camelCase ǅungla İstanbul straße ÉCOLE e\u0301cole A\u030a \u212b q\u0323\u0307",
    "日本語のテキスト、中文。한국어 \u1112\u1161\u11ab か\u3099",
    "हिन्दी में लिखा, தமிழ், ภาษาไทย, العَرَبِيَّة, עִבְרִית, Ελληνικά, русский",
    "👩\u200d👩\u200d👧 🇳🇴 ❤\ufe0f \U0001fae8 \U000e0041 \U0010ffff \ufffd \x00\x01\x7f",
    "=" * 300 + " " * 300 + "a" * 300 + "\n" * 300 + "9" * 300,
]


class EngineMismatch(PackprepError):
    """The fast engine cannot be trusted with this tokenizer or this input."""


class Engine(Protocol):
    def encode(self, texts: list[str], parse: bool) -> Tokens:
        """`parse` says whether control tokens in the texts become their ids or stay text."""


class Checker:
    """Compares an engine with the reference on hard text, then on a sample of each batch."""

    def __init__(self, engine: Engine, reference: Reference) -> None:
        self._encode, self._reference = engine.encode, reference
        self._probed: set[bool] = set()
        # Characters of the next batch to check beyond the usual sample.
        self.extra = 0

    def check(self, texts: list[str], tokens: Tokens, parse: bool) -> None:
        if parse not in self._probed:
            added = [token.content for token in self._reference.added.values()]
            probes = [*HARD_TEXTS, "".join(added), *(f"a {t}  b{t}c\n{t}\n" for t in added[:32])]
            self._compare(probes, self._encode(probes, parse), parse)
            self._probed.add(parse)
        size = sum(map(len, texts))
        budget, self.extra = max(int(size * _CHECKED_SHARE), _LEAST_CHECKED) + self.extra, 0
        self._check_sample(texts, tokens, parse, budget)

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
