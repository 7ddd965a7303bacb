"""The families of tokenizers for which a fast engine is known to give the reference's ids."""

from typing import Any

METASPACE = "▁"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased_words(ending: str) -> str:
    return f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"


# Any other pattern goes to the reference: the two regex engines read `\w`, for one, differently.
PATTERNS = {
    "llama3": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}",
    "qwen2": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_MARKS}[\r\n]*|{_SPACES}",
    "qwen3.5": rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": rf"{_cased_words(_CONTRACTIONS + '?')}|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_SPACES}",
    "tekken": rf"{_cased_words('')}|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}",
}


def _bytes(use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _metaspace(scheme: str, split: bool) -> dict[str, Any]:
    return {"type": "Metaspace", "replacement": METASPACE, "prepend_scheme": scheme, "split": split}


def _replace(content: str, **pattern: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": pattern, "content": content}


# The tests try every entry with every normalizer.
PRE_TOKENIZERS = {
    "gpt2": [_bytes(True)],
    "smollm2": [{"type": "Digits", "individual_digits": True}, _bytes(True)],
    **{name: [_split(pattern), _bytes(False)] for name, pattern in PATTERNS.items()},
}
NORMALIZERS: list[list[dict[str, Any]]] = [[], [{"type": "NFC"}]]
_MODEL_EXTRAS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")

_MARK_SPACES = _replace(METASPACE, String=" ")
_AT_SPACES = _split("") | {"pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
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


def family_of(spec: dict[str, Any]) -> str | None:
    """One of bytes, digits, sentencepiece, unigram and wordpiece, or None."""
    if any(token["single_word"] for token in spec["added_tokens"]):
        return None
    model = spec["model"]
    normalizers, splitters = steps(spec.get("normalizer")), steps(spec.get("pre_tokenizer"))
    # Old files do not name their model.
    if "merges" in model:
        if any(model.get(key) for key in _MODEL_EXTRAS):
            return None
        if model.get("byte_fallback"):
            spaced = (normalizers, splitters) in SENTENCEPIECE_FORMS
            whole = all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256))
            return "sentencepiece" if spaced and whole and not model.get("ignore_merges") else None
        if normalizers in NORMALIZERS and splitters in PRE_TOKENIZERS.values():
            digits = splitters == PRE_TOKENIZERS["smollm2"] and not normalizers
            return "digits" if digits else "bytes"
    elif isinstance(model["vocab"], list):
        plain = model.get("unk_id") is not None and not model.get("byte_fallback")
        rest = normalizers[[step["type"] for step in normalizers[:1]] == ["Precompiled"] :]
        if plain and rest in UNIGRAM_NORMALIZERS and splitters in UNIGRAM_PRE_TOKENIZERS:
            return "unigram"
    elif "max_input_chars_per_word" in model:
        kinds = [step["type"] for step in normalizers + splitters]
        return "wordpiece" if kinds == ["BertNormalizer", "BertPreTokenizer"] else None
    return None


def diverges(text: str) -> bool:
    """Only the reference folds a long s to "s" when it matches contractions."""
    return "ſ" in text and "'ſ" in text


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
