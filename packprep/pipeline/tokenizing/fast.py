"""fastokens, for BPE."""

import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import Any

import fastokens
import msgspec
import numpy as np

from packprep.pipeline.tokenizing.engine import EngineMismatch
from packprep.pipeline.tokenizing.reference import is_failure
from packprep.pipeline.tokenizing.tokens import Tokens


def diverges(text: str) -> bool:
    """Only the reference folds a long s in contractions, and only fastokens ever takes the
    Mongolian vowel separator for white space."""
    return ("ſ" in text and "'ſ" in text) or "\u180e" in text


def _load(json: str) -> Any:
    try:
        return fastokens.Tokenizer.from_json_str(json)
    except ValueError:
        return fastokens.Tokenizer.from_json_str(_without_gaps(json))


def _without_gaps(json: str) -> str:
    """fastokens needs a token for every id, and conversions from tiktoken leave some out."""
    spec, unguessable = msgspec.json.decode(json), secrets.token_hex(12)
    vocab = spec["model"]["vocab"]
    missing = set(range(min(max(vocab.values()), 2 * len(vocab)))).difference(vocab.values())
    vocab |= {f"\U0010fffd{unguessable}{index}": index for index in missing}
    return msgspec.json.encode(spec).decode()


class FastEngine:
    def __init__(self, json: str, slow: Callable[[list[str], bool], Tokens]) -> None:
        """`slow` encodes what fastokens cannot, or would get wrong."""
        self._slow = slow
        spec = msgspec.json.decode(json, type=dict[str, msgspec.Raw])
        # Neither is used, and fastokens refuses some kinds of each.
        bare = msgspec.json.encode({**spec, "post_processor": None, "decoder": None})
        self._thread = ThreadPoolExecutor(1)
        self._loading = self._thread.submit(_load, bare.decode())

    def loaded(self) -> "FastEngine":
        """Waits for the tokenizer, which can take seconds."""
        self._thread.shutdown()
        if isinstance(error := self._loading.exception(), ValueError):
            raise EngineMismatch(f"it cannot load this tokenizer ({error})") from error
        return self

    def encode(self, texts: list[str], parse: bool) -> Tokens:
        tokenizer = self._loading.result()
        try:
            ids, bounds = tokenizer.encode_batch_flat(texts, split_special_tokens=not parse)
        except BaseException as error:
            # Its regex engine gives up on very long runs.
            if not is_failure(error):
                raise
            if len(texts) == 1:
                return self._slow(texts, parse)
            return Tokens.join([self.encode([text], parse).ids for text in texts])
        tokens = Tokens(np.frombuffer(ids, "<u4"), np.frombuffer(bounds, "<i8"))
        known = compress(range(len(texts)), map(diverges, texts))
        return tokens.replace({i: self._slow([texts[i]], parse).ids for i in known})
