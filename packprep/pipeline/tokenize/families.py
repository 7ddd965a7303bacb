"""Says which fast engine can serve a tokenizer, and where the piece cache may cut its text.

    family           the tokenizers                        its engine
    bytes            byte-level BPE: GPT-2, Llama 3, Qwen  fastokens
    digits           SmolLM2's byte-level BPE              the piece cache
    sentencepiece    BPE with byte fallback: Llama 2       the piece cache
    unigram          T5, XLM-R                             the piece cache
    wordpiece        BERT                                  the piece cache

A tokenizer belongs to a family only if every step in its definition, the content of tokenizer.json,
is one that the tests hold against the reference. Any other is left to the reference. So are small
inputs (see `Encoder`), and Unigram's chats (see `_choose_engine` in stages/preflight.py).

A new family for the piece cache needs its steps in `find_family`, its cuts in `_FAMILY_CUTS`, and
a model for its new pieces in `_PieceEncoder`.
"""

import re
import string
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from packprep.errors import PackprepError
from packprep.pipeline.tokenize.reference import ReferenceTokenizer

# A step is one normalizer or one pre-tokenizer, as tokenizer.json spells it.
_Step = dict[str, Any]

# SentencePiece writes a space as this character.
METASPACE = "▁"
# It writes a character that has no token with these, one for each byte.
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


class NoFamily(Exception):
    """Only the reference serves this tokenizer. The message says what stands in the way."""


class EngineMismatch(PackprepError):
    """The family's engine cannot be trusted with this tokenizer or this input after all."""


def _metaspace_step(prepend: str, split: bool) -> _Step:
    return {
        "type": "Metaspace",
        "replacement": METASPACE,
        "prepend_scheme": prepend,
        "split": split,
    }


def _split_step(text: str, behavior: str) -> _Step:
    return {"type": "Split", "pattern": {"String": text}, "behavior": behavior, "invert": False}


def _replace_step(content: str, **pattern: str) -> _Step:
    return {"type": "Replace", "pattern": pattern, "content": content}


BYTE_LEVEL_NORMALIZERS: list[list[_Step]] = [[], [{"type": "NFC"}]]
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_DIGITS_PRE_TOKENIZERS = [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL]

_MARK_SPACES = _replace_step(METASPACE, String=" ")
# Each form is a list of normalizers and a list of pre-tokenizers.
SENTENCEPIECE_FORMS: list[tuple[list[_Step], list[_Step]]] = [
    ([{"type": "Prepend", "prepend": METASPACE}, _MARK_SPACES], []),
    ([_MARK_SPACES], []),
    ([_MARK_SPACES], [_split_step(" ", "MergedWithPrevious")]),
    ([], [_metaspace_step("first", split=False)]),
    ([], [_metaspace_step("first", split=True)]),
    ([], [_metaspace_step("always", split=False)]),
    ([], [_metaspace_step("always", split=True)]),
    ([], [_metaspace_step("never", split=False)]),
    ([], [_metaspace_step("never", split=True)]),
]

# Each of these may follow a precompiled character map.
UNIGRAM_NORMALIZERS = [
    [],
    [_replace_step(" ", Regex=" {2,}")],
    [
        {"type": "Strip", "strip_left": False, "strip_right": True},
        _replace_step(METASPACE, Regex=" {2,}"),
    ],
]
UNIGRAM_PRE_TOKENIZERS = [
    [_metaspace_step("always", split=True)],
    [{"type": "WhitespaceSplit"}, _metaspace_step("always", split=True)],
]


def find_family(definition: dict[str, Any]) -> str:
    """Returns the name of the tokenizer's family, or raises NoFamily."""
    model = definition["model"]
    added_tokens = definition["added_tokens"]
    normalizers = _list_steps(definition.get("normalizer"))
    pre_tokenizers = _list_steps(definition.get("pre_tokenizer"))
    if any(token["single_word"] for token in added_tokens):
        raise NoFamily("it has added tokens for whole words only")

    # Old files do not name their model, so it is known by its keys.
    if "merges" in model:
        for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if model.get(setting):
                raise NoFamily(f"it has the setting {setting}")
        if not model.get("byte_fallback"):
            _check_byte_level(normalizers, pre_tokenizers)
            splits_digits = pre_tokenizers == _DIGITS_PRE_TOKENIZERS and not normalizers
            return "digits" if splits_digits else "bytes"
        if model.get("ignore_merges"):
            raise NoFamily("it has the setting ignore_merges")
        if any(token not in model["vocab"] for token in BYTE_TOKENS):
            raise NoFamily("it has bytes with no token")
        family = "sentencepiece"
        steps_are_known = (normalizers, pre_tokenizers) in SENTENCEPIECE_FORMS
    elif isinstance(model["vocab"], list):
        if model.get("byte_fallback"):
            raise NoFamily("it has a Unigram model with byte_fallback")
        if model.get("unk_id") is None:
            raise NoFamily("it has a Unigram model with no unknown token")
        family = "unigram"
        has_map = _types_of(normalizers[:1]) == ["Precompiled"]
        after_map = normalizers[1:] if has_map else normalizers
        steps_are_known = (
            after_map in UNIGRAM_NORMALIZERS and pre_tokenizers in UNIGRAM_PRE_TOKENIZERS
        )
    else:
        if "max_input_chars_per_word" not in model:
            raise NoFamily("it has a model of whole words")
        if model.get("unk_token") not in model["vocab"]:
            raise NoFamily("it has no unknown token")
        family = "wordpiece"
        step_types = _types_of(normalizers + pre_tokenizers)
        steps_are_known = step_types == ["BertNormalizer", "BertPreTokenizer"]

    if not steps_are_known:
        raise NoFamily(
            f"it has {_describe('normalizer', normalizers)} "
            f"and {_describe('pre-tokenizer', pre_tokenizers)}"
        )
    # Such a token matches any text that is normalized to it, so a cut could fall inside it.
    if family != "sentencepiece" and normalizers and any(t["normalized"] for t in added_tokens):
        raise NoFamily("it has normalized added tokens")
    return family


def _list_steps(component: dict[str, Any] | None) -> list[_Step]:
    """Flattens a normalizer or a pre-tokenizer into steps, with each setting spelled in one way."""
    if component is None:
        return []
    if component["type"] == "Sequence":
        parts = component.get("normalizers") or component.get("pretokenizers") or []
        return [step for part in parts for step in _list_steps(part)]
    if component["type"] == "Metaspace" and component["replacement"] == METASPACE:
        default = "always" if component.get("add_prefix_space", True) else "never"
        prepend = component.get("prepend_scheme", default)
        return [_metaspace_step(prepend, component.get("split", True))]
    if component["type"] == "ByteLevel":
        component = {"use_regex": True} | component
    return [{name: value for name, value in component.items() if name != "trim_offsets"}]


def _types_of(steps: list[_Step]) -> list[str]:
    return [step["type"] for step in steps]


def _describe(component: str, steps: list[_Step]) -> str:
    return f"the {component} {' + '.join(_types_of(steps))}" if steps else f"no {component}"


def _check_byte_level(normalizers: list[_Step], pre_tokenizers: list[_Step]) -> None:
    """fastokens serves steps that only split the text, followed by one that makes it bytes."""
    if normalizers not in BYTE_LEVEL_NORMALIZERS:
        raise NoFamily(f"it has {_describe('normalizer', normalizers)}")
    types = _types_of(pre_tokenizers)
    if types[-1:] != ["ByteLevel"] or not set(types[:-1]) <= {"Split", "Digits"}:
        raise NoFamily(f"it has {_describe('pre-tokenizer', pre_tokenizers)}")
    if pre_tokenizers[-1]["add_prefix_space"]:
        raise NoFamily("it has the setting add_prefix_space")
    for step in pre_tokenizers:
        pattern = step.get("pattern", {})
        if pattern.get("String") == "":
            raise NoFamily("it has an empty pattern")
        if "Regex" in pattern:
            _check_pattern(pattern["Regex"])


# What follows is a grammar of the patterns that fastokens and the reference read alike. They differ
# on `\w`, `$` and `{1,3}+`, among others.
_CATEGORIES = ("L", "Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "Nd", "P", "S", "Z")
CHARACTER_CLASSES = [r"\s", r"\S", r"\d", *(rf"\p{{{name}}}" for name in _CATEGORIES)]
CONTRACTIONS = ["(?i:'s|'t|'re|'ve|'m|'ll|'d)", "(?i:[sdmt]|ll|ve|re)"]
_CLASS = "|".join(map(re.escape, CHARACTER_CLASSES))
_ESCAPED_CHARACTER = r"\\[rnt!-/:-;=?@\[-^{-~]"
_PLAIN_CHARACTER = r"[^\\\[\](){}|?*+.^$]"
# A set, in brackets, has no sets inside it and no operators such as `&&`.
_SET = rf"\[\^?(?:{_CLASS}|{_ESCAPED_CHARACTER}|(?!&&|--|~~)[^\\\[\]])+\]"
_ATOM = "|".join(
    [*map(re.escape, CONTRACTIONS), _CLASS, _ESCAPED_CHARACTER, _SET, _PLAIN_CHARACTER]
)
_QUANTIFIER = r"[?*+]\+?|\{[1-9](?:,[1-9])?\}"
_LOOKAHEAD = re.escape(r"(?!\S)")
_TERM_OR_BAR = re.compile(rf"(?:{_ATOM})(?:{_QUANTIFIER})?|{_LOOKAHEAD}|\|")
_OPTIONAL_ALTERNATIVE = re.compile(rf"(?:(?:{_ATOM})[?*]\+?|{_LOOKAHEAD})*+(?:\||\Z)")
# Kimi's pattern has this. It makes fastokens use the regex engine that agrees on what Han is.
_WITHOUT_HAN = r"&&[^\p{Han}]]"


def _check_pattern(pattern: str) -> None:
    """A pattern must be alternatives of simple terms, and none may match an empty text."""
    if _WITHOUT_HAN in pattern:
        pattern = pattern.replace(_WITHOUT_HAN, "]").replace(r"\p{Han}", r"\p{L}")
    alternative_starts = [0]
    position = 0
    while term := _TERM_OR_BAR.match(pattern, position):
        position = term.end()
        if term[0] == "|":
            alternative_starts.append(position)
    if position < len(pattern):
        rest = pattern[position : position + 12]
        raise NoFamily(f"it has a pattern that regex engines may read differently from `{rest}` on")
    if any(_OPTIONAL_ALTERNATIVE.match(pattern, start) for start in alternative_starts):
        raise NoFamily("it has a pattern that matches an empty text")


def adds_prefix_space(family: str, definition: dict[str, Any]) -> bool:
    """Whether this is a SentencePiece BPE that puts a space before a text or after added tokens."""
    if family != "sentencepiece":
        return False
    steps = _list_steps(definition.get("normalizer")) + _list_steps(definition.get("pre_tokenizer"))
    return any(
        step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never"
        for step in steps
    )


def splits_words(definition: dict[str, Any]) -> bool:
    """Whether this SentencePiece BPE encodes every word by itself."""
    return any(step.get("split") for step in _list_steps(definition.get("pre_tokenizer")))


def define_without_digits(definition: dict[str, Any]) -> dict[str, Any]:
    """Returns the definition for the `digits` family's pieces that hold no digit or added token."""
    # Without the step for digits, fastokens is several times as quick.
    return definition | {"added_tokens": [], "pre_tokenizer": _BYTE_LEVEL | {"trim_offsets": False}}


# The piece cache puts this before every text. It is half of a surrogate pair, which no valid text
# holds.
TEXT_START = "\udcfe"

# A cut rule sorts characters into classes. Every ASCII character has a class to itself, whose
# number is its code. Other characters are in class _OTHER unless a family's rule moves them.
_OTHER, _TEXT_START_CLASS, _FIRST_FREE_CLASS = 128, 129, 130
# With a power of two here, the lines of `CutRule.allowed` would compete for the processor's cache.
_NUM_CLASSES = 1088
_ALL_CLASSES = range(_NUM_CLASSES)
# Code points from here on, beyond Unicode's first plane, are not told apart.
_PLANE_END = 0x10000
_WHITE_SPACE = " \t\n\r"
_VISIBLE_ASCII = string.ascii_letters + string.digits + string.punctuation
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class CutRule:
    """Says where a text can be cut so that its pieces, encoded separately, give the whole's ids.

    It looks only at the two characters around a place. With code points a and b, a cut is allowed
    if `allowed[classes[a], classes[b]]`. The last entry of `classes` serves all higher code points.
    """

    classes: np.ndarray
    allowed: np.ndarray

    def allow(self, before: Iterable[str | int], after: Iterable[str | int]) -> None:
        """Allows cuts between these two sets of classes. An ASCII character names its class."""
        lines = [entry if isinstance(entry, int) else ord(entry) for entry in before]
        columns = [entry if isinstance(entry, int) else ord(entry) for entry in after]
        self.allowed[np.ix_(lines, columns)] = True

    def forbid_within(self, text: str) -> None:
        """Forbids a cut between any two characters that stand side by side in the text."""
        classes = self._classes_of(text)
        self.allowed[classes[:-1], classes[1:]] = False

    def forbid_after(self, characters: Iterable[str]) -> None:
        """Forbids any cut right after one of these characters."""
        self.allowed[self._classes_of("".join(characters))] = False

    def _classes_of(self, text: str) -> np.ndarray:
        code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        return self.classes[np.minimum(code_points, _PLANE_END)]


def make_cut_rule(
    family: str, definition: dict[str, Any], reference: ReferenceTokenizer, parse: bool
) -> CutRule:
    """Makes the rule for a tokenizer of one of the piece cache's families."""
    classes = np.full(_PLANE_END + 1, _OTHER, np.uint16)
    classes[:_OTHER] = range(_OTHER)
    rule = CutRule(classes, np.zeros((_NUM_CLASSES, _NUM_CLASSES), bool))
    _FAMILY_CUTS[family](rule, definition, reference)

    # An added token must lie in one piece, together with all the text that it has an effect on:
    # the white space that it strips, and the word that gets a prefix space for following it.
    for token in reference.added.values():
        spelling = reference.normalize(token.content) if token.normalized else token.content
        rule.forbid_within(spelling)
    active_tokens = reference.active_tokens(parse)
    if any(token.lstrip or token.rstrip for token in active_tokens):
        # U+3000 is the last white space in Unicode.
        rule.forbid_after(filter(str.isspace, map(chr, range(0x3001))))
    adds_space = adds_prefix_space(family, definition)
    rule.forbid_after(token.content[-1] for token in active_tokens if adds_space or token.rstrip)

    # TEXT_START begins a piece. If a text gets a prefix space, its first word stays in that piece.
    classes[ord(TEXT_START)] = _TEXT_START_CLASS
    rule.allowed[_TEXT_START_CLASS, :] = not adds_space
    rule.allowed[:, _TEXT_START_CLASS] = True
    return rule


def _allow_digits_cuts(
    rule: CutRule, definition: dict[str, Any], reference: ReferenceTokenizer
) -> None:
    """Cuts where GPT-2's pattern does. It never looks back, and looks ahead only from a space."""
    visible = _FIRST_FREE_CLASS
    rule.classes[_find_code_points(lambda c: unicodedata.category(c)[0] in "LMNPS")] = visible
    rule.allow([*_VISIBLE_ASCII, visible], _WHITE_SPACE)
    rule.allow(string.ascii_letters, string.punctuation)
    rule.allow(string.punctuation.replace("'", ""), string.ascii_letters)
    rule.allow(_ALL_CLASSES, string.digits)
    rule.allow(string.digits, _ALL_CLASSES)


def _allow_sentencepiece_cuts(
    rule: CutRule, definition: dict[str, Any], reference: ReferenceTokenizer
) -> None:
    """Cuts between any two characters that stand side by side in no token."""
    tokens = join_longer_tokens(definition["model"]["vocab"])
    if _BYTE_TOKEN.search(tokens):
        raise EngineMismatch("this tokenizer merges its byte tokens")
    # The characters are spread over the free classes. Those that share one only lose some cuts.
    num_free_classes = _NUM_CLASSES - _FIRST_FREE_CLASS
    code_points = np.arange(_OTHER, _PLANE_END)
    rule.classes[code_points] = _FIRST_FREE_CLASS + code_points % num_free_classes
    rule.classes[ord(METASPACE)] = ord(" ")
    rule.classes[ord(TEXT_START)] = _TEXT_START_CLASS
    rule.allowed[:] = True
    rule.forbid_within(tokens)


def join_longer_tokens(vocab: dict[str, int]) -> str:
    """Returns the tokens that a SentencePiece BPE can make by merging, each after a TEXT_START."""
    never_merged = {
        token
        for token in BYTE_TOKENS
        if not any(token[:cut] in vocab and token[cut:] in vocab for cut in range(1, len(token)))
    }
    return TEXT_START.join(["", *(t for t in vocab if len(t) > 1 and t not in never_merged)])


def _allow_unigram_cuts(
    rule: CutRule, definition: dict[str, Any], reference: ReferenceTokenizer
) -> None:
    """Cuts between words only. Inside a word, the rounding of the score so far settles ties."""
    normalize = reference.normalize
    # The normalizer reads a character and the marks around it as one, and may drop some of them.
    for mark in _find_code_points(lambda c: unicodedata.category(c) in ("Mn", "Mc", "Me", "Cf")):
        probe = normalize(f"a {chr(mark)}b").replace(METASPACE, " ")
        if not (probe.startswith("a ") and probe.endswith("b")):
            raise EngineMismatch(f"this tokenizer's normalizer drops text around U+{mark:04X}")

    def still_ends_word(character: str) -> bool:
        """Whether a word that ends in this character still does once it is normalized."""
        attaches_to_space = character == "\u0d4e"
        is_letter_or_punctuation = unicodedata.category(character)[0] in "LP"
        return (
            is_letter_or_punctuation and not attaches_to_space and normalize(character) == character
        )

    word_end = _FIRST_FREE_CLASS
    rule.classes[_find_code_points(still_ends_word)] = word_end
    ascii_word_ends = [c for c in _VISIBLE_ASCII if normalize(c) == c]
    spaces = [c for c in _WHITE_SPACE if normalize(f"a{c}b") == "a b"]
    rule.allow([*ascii_word_ends, word_end], spaces)


def _allow_wordpiece_cuts(
    rule: CutRule, definition: dict[str, Any], reference: ReferenceTokenizer
) -> None:
    """Cuts around what is never part of a longer word. BERT normalizes one character at a time."""
    separate = _FIRST_FREE_CLASS
    if _list_steps(definition["normalizer"])[0]["handle_chinese_chars"]:
        rule.classes[0x4E00:0xA000] = separate
    # This wide and ideographic punctuation is all that divides Japanese kana.
    rule.classes[list(map(ord, "、。，（）「」："))] = separate
    separators = [*_WHITE_SPACE, *string.punctuation, separate]
    rule.allow(_ALL_CLASSES, separators)
    rule.allow(separators, _ALL_CLASSES)


_FAMILY_CUTS = {
    "digits": _allow_digits_cuts,
    "sentencepiece": _allow_sentencepiece_cuts,
    "unigram": _allow_unigram_cuts,
    "wordpiece": _allow_wordpiece_cuts,
}


def _find_code_points(condition: Callable[[str], bool]) -> list[int]:
    """Returns the first plane's code points, beyond ASCII, whose characters meet a condition."""
    return [point for point in range(_OTHER, _PLANE_END) if condition(chr(point))]
