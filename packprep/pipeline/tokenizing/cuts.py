"""Where a text can be cut so that its pieces, encoded apart, give the ids of the whole.

Each rule is for one family of tokenizers, and looks only at the two characters around a place.
"""

import re
import string
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from packprep.pipeline.tokenizing.engine import EngineMismatch
from packprep.pipeline.tokenizing.families import METASPACE, steps
from packprep.pipeline.tokenizing.reference import Reference

_SPACES = " \t\n\r"
_PRINTED = string.ascii_letters + string.digits + string.punctuation
# Each ASCII character is a class of its own. The others share the classes from here on.
_OTHER, _START, _SOLID, _ALONE = range(128, 132)
# No power of two, or the rows of `Cuts.allowed` would compete for the same lines of the cache.
_CLASSES = 1088
# Goes before each text. It is half of a surrogate pair, which valid text never holds.
START = "\udcfe"
_PLANE = 0x10000
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Cuts:
    # By code point. The last entry stands for all that are higher.
    classes: np.ndarray
    # By the classes before and after a place
    allowed: np.ndarray

    def allow(self, before: Iterable[str | int], after: Iterable[str | int]) -> None:
        rows, columns = ([c if isinstance(c, int) else ord(c) for c in s] for s in (before, after))
        self.allowed[np.ix_(rows, columns)] = True

    def forbid(self, pairs: Iterable[tuple[str, str]]) -> None:
        points = np.frombuffer("".join(map("".join, set(pairs))).encode("utf-32-le"), "<u4")
        self.allowed[tuple(self.classes[np.minimum(points, _PLANE)].reshape(-1, 2).T)] = False

    def forbid_after(self, characters: Iterable[str]) -> None:
        self.allowed[self.classes[[min(ord(c), _PLANE) for c in characters]]] = False


def find_cuts(
    family: str, spec: dict[str, Any], reference: Reference, parse: bool, prefixed: bool
) -> Cuts:
    """If the tokenizer is `prefixed`, a space may come in after START or an added token."""
    classes = np.full(_PLANE + 1, _OTHER, np.uint16)
    classes[:_OTHER] = range(_OTHER)
    cuts = Cuts(classes, np.zeros((_CLASSES, _CLASSES), bool))
    _RULES[family](cuts, spec, reference)
    # An added token then lies in one piece, with all the text that it has an effect on.
    for token in reference.added.values():
        spelling = reference.normalize(token.content) if token.normalized else token.content
        cuts.forbid(pairwise(spelling))
    active = reference.active(parse)
    if any(token.lstrip or token.rstrip for token in active):
        cuts.forbid_after(filter(str.isspace, map(chr, range(0x3001))))
    cuts.forbid_after(token.content[-1] for token in active if prefixed or token.rstrip)
    classes[ord(START)] = _START
    cuts.allowed[_START], cuts.allowed[:, _START] = not prefixed, True
    return cuts


def _digits(cuts: Cuts, spec: dict[str, Any], reference: Reference) -> None:
    """GPT-2's pattern never looks back, and looks ahead only from white space."""
    cuts.classes[_points(lambda c: unicodedata.category(c)[0] in "LMNPS")] = _SOLID
    cuts.allow([*_PRINTED, _SOLID], _SPACES)
    cuts.allow(string.ascii_letters, string.punctuation)
    cuts.allow(string.punctuation.replace("'", ""), string.ascii_letters)
    cuts.allow(range(_CLASSES), string.digits)
    cuts.allow(string.digits, range(_CLASSES))


def _wordpiece(cuts: Cuts, spec: dict[str, Any], reference: Reference) -> None:
    """BERT normalizes one character at a time, and no word holds a space or a punctuation mark."""
    if steps(spec["normalizer"])[0]["handle_chinese_chars"]:
        cuts.classes[0x4E00:0xA000] = _ALONE
    # Wide and ideographic punctuation, which is all that divides Japanese kana.
    cuts.classes[list(map(ord, "、。，（）「」："))] = _ALONE
    alone = [*_SPACES, *string.punctuation, _ALONE]
    cuts.allow(range(_CLASSES), alone)
    cuts.allow(alone, range(_CLASSES))


def _sentencepiece(cuts: Cuts, spec: dict[str, Any], reference: Reference) -> None:
    """No token lies across two characters unless some merge joins those two."""
    merges = [m.split(" ") if isinstance(m, str) else m for m in spec["model"]["merges"]]
    if any(_BYTE_TOKEN.fullmatch(part) for merge in merges for part in merge):
        raise EngineMismatch("this tokenizer merges its byte tokens")
    # Characters that share a class only lose cuts.
    cuts.classes[_OTHER:_PLANE] = _SOLID + np.arange(_OTHER, _PLANE) % (_CLASSES - _SOLID)
    cuts.classes[ord(METASPACE)] = ord(" ")
    cuts.allowed[:] = True
    cuts.forbid((left[-1], right[0]) for left, right in merges if left and right)


def _unigram(cuts: Cuts, spec: dict[str, Any], reference: Reference) -> None:
    """Between words only: inside one, the rounding of the score so far settles ties."""
    normalize = reference.normalize
    # The normalizer reads a character and the marks around it as one, and may drop some of them.
    for point in _points(lambda c: unicodedata.category(c) in ("Mn", "Mc", "Me", "Cf")):
        probe = normalize(f"a {chr(point)}b").replace(METASPACE, " ")
        if not (probe.startswith("a ") and probe.endswith("b")):
            raise EngineMismatch(f"this tokenizer's normalizer drops text around U+{point:04X}")
    # A word that ends in one of these still does once normalized. U+0D4E attaches to the space.
    solid = _points(lambda c: unicodedata.category(c)[0] in "LP" and normalize(c) == c != "\u0d4e")
    cuts.classes[solid] = _SOLID
    spaces = [c for c in _SPACES if normalize(f"a{c}b") == "a b"]
    cuts.allow([*(c for c in _PRINTED if normalize(c) == c), _SOLID], spaces)


def _points(wanted: Callable[[str], bool]) -> list[int]:
    return [point for point in range(_OTHER, _PLANE) if wanted(chr(point))]


_RULES = {
    "digits": _digits,
    "wordpiece": _wordpiece,
    "sentencepiece": _sentencepiece,
    "unigram": _unigram,
}
