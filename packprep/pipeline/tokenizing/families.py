"""Which fast engine can serve a tokenizer, by rules that the tests hold against the reference."""

import re
from typing import Any

METASPACE = "▁"

# What fastokens and the reference read alike in a pattern. They differ on `\w`, `$` and `{1,3}+`.
_CATEGORIES = ("L", "Lu", "Ll", "Lt", "Lm", "Lo", "M", "N", "Nd", "P", "S", "Z")
CLASSES = [r"\s", r"\S", r"\d", *(rf"\p{{{name}}}" for name in _CATEGORIES)]
CONTRACTIONS = ["(?i:'s|'t|'re|'ve|'m|'ll|'d)", "(?i:[sdmt]|ll|ve|re)"]
# Kimi's. With it, fastokens picks the one of its regex engines that agrees on what Han is.
_WITHOUT_HAN = r"&&[^\p{Han}]]"
_CLASS = "|".join(map(re.escape, CLASSES))
_ESCAPED = r"\\[rnt!-/:-;=?@\[-^{-~]"
_SET = rf"\[\^?(?:{_CLASS}|{_ESCAPED}|(?!&&|--|~~)[^\\\[\]])+\]"
_ATOM = "|".join([*map(re.escape, CONTRACTIONS), _CLASS, _ESCAPED, _SET, r"[^\\\[\](){}|?*+.^$]"])
_ITEM = rf"(?:{_ATOM})(?:[?*+]\+?|\{{[1-9](?:,[1-9])?\}})?|\(\?!\\S\)"
_ITEMS = re.compile(rf"(?:{_ITEM}|\|)*+")
_OPTIONAL = re.compile(rf"(?:(?:{_ATOM})[?*]\+?|\(\?!\\S\))*+(?:\||\Z)")


def _metaspace(scheme: str, split: bool) -> dict[str, Any]:
    return {"type": "Metaspace", "replacement": METASPACE, "prepend_scheme": scheme, "split": split}


def _split(text: str, behavior: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"String": text}, "behavior": behavior, "invert": False}


def _replace(content: str, **pattern: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": pattern, "content": content}


NORMALIZERS: list[list[dict[str, Any]]] = [[], [{"type": "NFC"}]]
DIGITS_THEN_BYTES: list[dict[str, Any]] = [
    {"type": "Digits", "individual_digits": True},
    {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
]
_MODEL_EXTRAS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")

_MARK_SPACES = _replace(METASPACE, String=" ")
_AT_SPACES = _split(" ", "MergedWithPrevious")
# (normalizers, pre-tokenizers)
SENTENCEPIECE_FORMS: list[tuple[list[dict[str, Any]], list[dict[str, Any]]]] = [
    ([{"type": "Prepend", "prepend": METASPACE}, _MARK_SPACES], []),
    ([_MARK_SPACES], []),
    ([_MARK_SPACES], [_AT_SPACES]),
    *(
        ([], [_metaspace(s, split)])
        for s in ("first", "always", "never")
        for split in (False, True)
    ),
]
# Each may follow a precompiled character map.
UNIGRAM_NORMALIZERS = [
    [],
    [_replace(" ", Regex=" {2,}")],
    [
        {"type": "Strip", "strip_left": False, "strip_right": True},
        _replace(METASPACE, Regex=" {2,}"),
    ],
]
UNIGRAM_PRE_TOKENIZERS = [
    [_metaspace("always", True)],
    [{"type": "WhitespaceSplit"}, _metaspace("always", True)],
]


class NoFamily(Exception):
    """Only the reference serves this tokenizer. The message says what stands in the way."""


def family_of(spec: dict[str, Any]) -> str:
    """One of bytes, digits, sentencepiece, unigram and wordpiece."""
    model, added = spec["model"], spec["added_tokens"]
    normalizers, splitters = steps(spec.get("normalizer")), steps(spec.get("pre_tokenizer"))
    _require(not any(token["single_word"] for token in added), "added tokens for whole words only")
    # Old files do not name their model.
    if "merges" in model:
        for key in _MODEL_EXTRAS:
            _require(not model.get(key), f"the setting {key}")
        if not model.get("byte_fallback"):
            _require(normalizers in NORMALIZERS, _named("normalizer", normalizers))
            _check_byte_level(splitters)
            return "digits" if splitters == DIGITS_THEN_BYTES and not normalizers else "bytes"
        _require(not model.get("ignore_merges"), "the setting ignore_merges")
        _require(all(f"<0x{n:02X}>" in model["vocab"] for n in range(256)), "bytes with no token")
        family, known = "sentencepiece", (normalizers, splitters) in SENTENCEPIECE_FORMS
    elif isinstance(model["vocab"], list):
        _require(not model.get("byte_fallback"), "a Unigram model with byte_fallback")
        _require(model.get("unk_id") is not None, "a Unigram model with no unknown token")
        rest = normalizers[[step["type"] for step in normalizers[:1]] == ["Precompiled"] :]
        family = "unigram"
        known = rest in UNIGRAM_NORMALIZERS and splitters in UNIGRAM_PRE_TOKENIZERS
    else:
        _require("max_input_chars_per_word" in model, "a model of whole words")
        _require(model.get("unk_token") in model["vocab"], "no unknown token")
        kinds = [step["type"] for step in normalizers + splitters]
        family, known = "wordpiece", kinds == ["BertNormalizer", "BertPreTokenizer"]
    _require(known, f"{_named('normalizer', normalizers)} and {_named('pre-tokenizer', splitters)}")
    if family != "sentencepiece" and normalizers:
        # Any text that is normalized to one would match, so a cut could fall inside it.
        _require(not any(token["normalized"] for token in added), "normalized added tokens")
    return family


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoFamily(f"it has {otherwise}")


def _named(what: str, own: list[dict[str, Any]]) -> str:
    return f"the {what} {' + '.join(step['type'] for step in own)}" if own else f"no {what}"


def _check_byte_level(splitters: list[dict[str, Any]]) -> None:
    """Any number of steps that only cut the text, and then one that makes it bytes."""
    kinds = [step["type"] for step in splitters]
    cut_only = set(kinds[:-1]) <= {"Split", "Digits"}
    _require(cut_only and kinds[-1:] == ["ByteLevel"], _named("pre-tokenizer", splitters))
    _require(not splitters[-1]["add_prefix_space"], "the setting add_prefix_space")
    for step in splitters:
        pattern = step.get("pattern", {})
        _require(pattern.get("String") != "", "an empty pattern")
        if "Regex" in pattern:
            _check_pattern(pattern["Regex"])


def _check_pattern(pattern: str) -> None:
    """Alternatives of simple items, none of which can match an empty text."""
    if _WITHOUT_HAN in pattern:
        pattern = pattern.replace(_WITHOUT_HAN, "]").replace(r"\p{Han}", r"\p{L}")
    rest = pattern[_ITEMS.match(pattern).end() :]  # type: ignore[union-attr]
    _require(not rest, f"a pattern that regex engines may read differently from `{rest[:12]}` on")
    bars = [item.end() for item in re.finditer(rf"{_ITEM}|\|", pattern) if item[0] == "|"]
    empty = any(_OPTIONAL.match(pattern, start) for start in [0, *bars])
    _require(not empty, "a pattern that matches an empty text")


def adds_prefix(spec: dict[str, Any]) -> bool:
    """Whether a space goes before a text, and perhaps after each added token."""
    own = steps(spec.get("normalizer")) + steps(spec.get("pre_tokenizer"))
    return any(s["type"] == "Prepend" or s.get("prepend_scheme", "never") != "never" for s in own)


def without_prefix(spec: dict[str, Any]) -> dict[str, Any]:
    """A SentencePiece BPE tokenizer that adds no space, in steps that fastokens has."""
    by_words = any(step.get("split") for step in steps(spec.get("pre_tokenizer")))
    splitter = _split(METASPACE, "MergedWithNext") if by_words else None
    return spec | {"normalizer": _MARK_SPACES, "pre_tokenizer": splitter}


def steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer or pre-tokenizer as a flat list, with each setting spelled in one way."""
    if component is None:
        return []
    if component["type"] == "Sequence":
        inner = component.get("normalizers") or component.get("pretokenizers") or []
        return [step for part in inner for step in steps(part)]
    if component["type"] == "Metaspace" and component["replacement"] == METASPACE:
        usual = "always" if component.get("add_prefix_space", True) else "never"
        return [_metaspace(component.get("prepend_scheme", usual), component.get("split", True))]
    if component["type"] == "ByteLevel":
        component = {"use_regex": True} | component
    return [{name: value for name, value in component.items() if name != "trim_offsets"}]
