"""What an engine is, the engine for byte-level BPE, and the check that holds any to the reference.

No engine is simply trusted. It first has to encode some hard texts as the reference does, and then
a sample of every batch. Any difference raises EngineMismatch, and the build starts again with the
reference alone. A sample can miss a rare difference, so both libraries are held to tested versions.
"""

import secrets
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import fastokens
import msgspec
import numpy as np

from packprep.pipeline.tokenize.families import EngineMismatch
from packprep.pipeline.tokenize.reference import ReferenceTokenizer, is_library_failure
from packprep.pipeline.tokenize.tokens import Tokens

# The reference is up to 40 times slower, so checking this share of the text costs at most 4%.
_CHECKED_SHARE = 1 / 1024
_MIN_CHECKED_CHARACTERS = 1 << 10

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


class Engine(Protocol):
    """Anything that turns texts into ids: the reference, fastokens or the piece cache."""

    def encode(self, texts: list[str], parse: bool) -> Tokens:
        """`parse` says whether control tokens in the texts become their ids or stay text."""


class FastokensEngine:
    """Encodes with fastokens, and leaves to `fallback` what that cannot do or would get wrong.

    Loading can take seconds, so it goes on in a thread while the caller does other work.
    """

    def __init__(self, json: str, fallback: Callable[[list[str], bool], Tokens]) -> None:
        self._fallback = fallback
        definition = msgspec.json.decode(json, type=dict[str, msgspec.Raw])
        # Neither of these parts is used, and fastokens refuses some types of each.
        bare_json = msgspec.json.encode({**definition, "post_processor": None, "decoder": None})
        self._thread = ThreadPoolExecutor(1)
        self._tokenizer = self._thread.submit(_load_fastokens, bare_json.decode())

    def wait_until_loaded(self) -> None:
        """Raises EngineMismatch if fastokens cannot load the tokenizer."""
        if not self.can_load():
            error = self._tokenizer.exception()
            raise EngineMismatch(f"it cannot load this tokenizer ({error})") from error

    def can_load(self) -> bool:
        """Waits until fastokens has loaded the tokenizer, or has refused it."""
        self._thread.shutdown()
        return not isinstance(self._tokenizer.exception(), ValueError)

    def encode(self, texts: list[str], parse: bool) -> Tokens:
        tokenizer = self._tokenizer.result()
        try:
            ids, bounds = tokenizer.encode_batch_flat(texts, split_special_tokens=not parse)
        except BaseException as error:
            if not is_library_failure(error):
                raise
            # Its regex engine gives up on very long runs. Only the texts at fault fall back.
            if len(texts) == 1:
                return self._fallback(texts, parse)
            return Tokens.join([self.encode([text], parse).ids for text in texts])
        tokens = Tokens(np.frombuffer(ids, "<u4"), np.frombuffer(bounds, "<i8"))
        is_ascii = np.fromiter(map(str.isascii, texts), bool, len(texts))
        doubtful = [i for i in np.flatnonzero(~is_ascii).tolist() if fastokens_may_differ(texts[i])]
        return tokens.replace({i: self._fallback([texts[i]], parse).ids for i in doubtful})


def fastokens_may_differ(text: str) -> bool:
    """Whether the text holds one of the two things that fastokens is known to read differently.

    Only the reference takes a long s for an s in a contraction, and only fastokens ever takes the
    Mongolian vowel separator for white space.
    """
    # Looking for the one character first is much faster than looking for the pair.
    return ("ſ" in text and "'ſ" in text) or "\u180e" in text


def _load_fastokens(json: str) -> Any:
    try:
        return fastokens.Tokenizer.from_json_str(json)
    except ValueError:
        return fastokens.Tokenizer.from_json_str(_fill_unused_ids(json))


def _fill_unused_ids(json: str) -> str:
    """Makes up tokens for the ids that conversions from tiktoken skip. fastokens needs them all."""
    definition = msgspec.json.decode(json)
    vocab = definition["model"]["vocab"]
    # The limit keeps one absurdly high id from using up the memory.
    id_limit = min(max(vocab.values()), 2 * len(vocab))
    unguessable = secrets.token_hex(12)
    for token_id in set(range(id_limit)).difference(vocab.values()):
        vocab[f"\U0010fffd{unguessable}{token_id}"] = token_id
    return msgspec.json.encode(definition).decode()


class EngineChecker:
    """Compares an engine with the reference, on hard texts and then on a sample of each batch."""

    def __init__(self, engine: Engine, reference: ReferenceTokenizer) -> None:
        self._engine = engine
        self._reference = reference
        self._probed_settings: set[bool] = set()

    def check(self, texts: list[str], tokens: Tokens, parse: bool, extra: int) -> None:
        """Raises EngineMismatch at any difference. The sample gets `extra` more characters."""
        if parse not in self._probed_settings:
            self._check_hard_texts(parse)
            self._probed_settings.add(parse)
        usual_size = max(int(sum(map(len, texts)) * _CHECKED_SHARE), _MIN_CHECKED_CHARACTERS)
        self._check_sample(texts, tokens, parse, usual_size + extra)

    def _check_hard_texts(self, parse: bool) -> None:
        added = [token.content for token in self._reference.added.values()]
        texts = [*HARD_TEXTS, "".join(added)]
        texts += [f"a {token}  b{token}c\n{token}\n" for token in added[:32]]
        self._compare(texts, self._engine.encode(texts, parse), parse)

    def _check_sample(self, texts: list[str], tokens: Tokens, parse: bool, characters: int) -> None:
        """Checks random texts whole, and then an excerpt of the first one that is too long."""
        # The seed follows from the content, so every run checks the same text.
        seed = zlib.crc32(tokens.bounds.tobytes())
        sample = []
        for index in np.random.default_rng(seed).permutation(len(texts)):
            text = texts[index]
            if len(text) > characters:
                start = seed % (len(text) - characters)
                excerpt = text[start : start + characters]
                self._compare([excerpt], self._engine.encode([excerpt], parse), parse)
                break
            sample.append(index)
            characters -= len(text)
        self._compare([texts[i] for i in sample], Tokens.join([tokens[i] for i in sample]), parse)

    def _compare(self, texts: list[str], tokens: Tokens, parse: bool) -> None:
        expected = self._reference.encode(texts, parse)
        for index, text in enumerate(texts):
            if not np.array_equal(tokens[index], expected[index]):
                raise EngineMismatch(f"its ids differ on text that starts {text[:40]!r}")
