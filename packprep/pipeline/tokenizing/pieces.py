"""Words repeat, so this engine cuts text into pieces and encodes each distinct piece once.

"to be, to be" is cut into "to", " be", ",", " to" and " be", and the last is only looked up.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np

from packprep.pipeline.tokenizing.allowlist import METASPACE, steps
from packprep.pipeline.tokenizing.controls import Controls
from packprep.pipeline.tokenizing.cuts import find_cuts
from packprep.pipeline.tokenizing.engine import Engine
from packprep.pipeline.tokenizing.piece_table import PieceTable
from packprep.pipeline.tokenizing.reference import Reference
from packprep.pipeline.tokenizing.tokens import Tokens
from packprep.pipeline.tokenizing.unigram import Unigram
from packprep.pipeline.tokenizing.windows import WINDOW

_Encoding = Callable[[list[str]], Tokens]
_JOINED = 32
_ASCII_RUN = re.compile("[0-9A-Za-z]+")


class PieceEngine:
    def __init__(self, family: str, json: str, reference: Reference, slow: Engine) -> None:
        """`slow` encodes the new pieces, and whatever cannot be cut."""
        self._family, self._reference, self._slow = family, reference, slow
        spec = msgspec.json.decode(json)
        self._cuts = find_cuts(family, spec, reference)
        self._normalizes = bool(steps(spec.get("normalizer")))
        self._longest_word = spec["model"].get("max_input_chars_per_word")
        self._prefix = _take_prefix(spec) if family == "sentencepiece" else None
        if self._prefix:
            bare = msgspec.json.encode(spec | {"added_tokens": []}).decode()
            self._unprefixed = Reference(reference.name, bare)
        self._encodings: dict[bool, _Encoding] = {}

    def encode(self, texts: list[str], parse: bool) -> Tokens:
        if parse not in self._encodings:
            self._encodings[parse] = self._make_encoding(parse)
        return self._encodings[parse](texts)

    def _make_encoding(self, parse: bool) -> _Encoding:
        active = self._reference.active(parse)
        slow: _Encoding = partial(self._slow.encode, parse=parse)
        # These match more than their own spelling, so a cut could fall inside one.
        if any(t.lstrip or t.rstrip or (t.normalized and self._normalizes) for t in active):
            return slow
        has_added = Controls(token.content for token in active).occur_in
        if prefix := self._prefix:
            learn = self._joining(partial(self._unprefixed.encode, parse=parse))
            table = PieceTable(self._cuts, learn)
            # The text after an added token may get a prefix too.
            return _diverting(lambda texts: table.encode(list(map(prefix, texts))), has_added, slow)
        if self._family == "sentencepiece":
            slow = self._joining(slow)
        if self._family == "unigram":
            model = Unigram(self._reference.tokenizer(parse))
            slow = _diverting(model.encode, has_added, slow)
        if self._family == "wordpiece":
            slow = _shortening(slow, self._longest_word + 1, has_added)
        return PieceTable(self._cuts, slow).encode

    def _joining(self, encode: _Encoding) -> _Encoding:
        """Each text costs the reference as much as a word does, so pieces go to it in strings."""
        allowed, glue = self._cuts.allowed, encode(["\0"]).ids
        if not (allowed[0].all() and allowed[:, 0].all() and len(glue) == 1):
            return encode

        def joined(pieces: list[str]) -> Tokens:
            starts = range(0, len(pieces), _JOINED)
            ids = encode(["\0".join([*pieces[at : at + _JOINED], ""]) for at in starts]).ids
            ends = np.flatnonzero(ids == glue[0])
            if len(ends) != len(pieces):
                return encode(pieces)
            return Tokens(np.delete(ids, ends), np.append(0, ends - np.arange(len(ends))))

        return joined


def _diverting(usual: _Encoding, unfit: Callable[[str], bool], other: _Encoding) -> _Encoding:
    """The texts that are unfit for `usual` go to `other`."""

    def encode(texts: list[str]) -> Tokens:
        chosen = [index for index, text in enumerate(texts) if unfit(text)]
        if not chosen:
            return usual(texts)
        apart, rest = other([texts[index] for index in chosen]), texts.copy()
        for index in chosen:
            rest[index] = ""
        return usual(rest).replace({index: apart[i] for i, index in enumerate(chosen)})

    return encode


def _shortening(encode: _Encoding, too_long: int, has_added: Callable[[str], bool]) -> _Encoding:
    """A word that is too long is one unknown token, and the reference cannot take it in windows."""

    def shorten(text: str) -> str:
        short = _ASCII_RUN.sub(lambda run: run[0][:too_long], text)
        return text if has_added(text) or has_added(short) else short

    return lambda texts: encode([shorten(text) if len(text) > WINDOW else text for text in texts])


def _take_prefix(spec: dict[str, Any]) -> Callable[[str], str] | None:
    """Removes the step that puts a space before a text, and returns it as a function."""
    normalizers, splitters = steps(spec.get("normalizer")), steps(spec.get("pre_tokenizer"))
    if normalizers and normalizers[0]["type"] == "Prepend":
        spec["normalizer"] = normalizers[1]
        return lambda text: text and " " + text
    if splitters and splitters[0].get("prepend_scheme", "never") != "never":
        spec["pre_tokenizer"] = splitters[0] | {"prepend_scheme": "never"}
        return lambda text: text if text[:1] in ("", " ", METASPACE) else " " + text
    return None
