"""Where fastokens is known to give the ids of tokenizers, and where it is known not to."""

from typing import Any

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


# The tests try every entry with every normalizer.
PRE_TOKENIZERS = {
    "gpt2": [_bytes(True)],
    "smollm2": [{"type": "Digits", "individual_digits": True}, _bytes(True)],
    **{name: [_split(pattern), _bytes(False)] for name, pattern in PATTERNS.items()},
}
NORMALIZERS: list[list[dict[str, Any]]] = [[], [{"type": "NFC"}]]
_MODEL_EXTRAS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")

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


def suits_fast_engine(spec: dict[str, Any]) -> bool:
    model = spec["model"]
    return (
        model.get("type", "BPE" if "merges" in model else None) == "BPE"
        and not any(model.get(key) for key in _MODEL_EXTRAS)
        and not any(token["single_word"] for token in spec["added_tokens"])
        and _steps(spec.get("normalizer"), "normalizers") in NORMALIZERS
        and _steps(spec.get("pre_tokenizer"), "pretokenizers") in PRE_TOKENIZERS.values()
    )


def diverges(text: str) -> bool:
    """Only the reference folds a long s to "s" when it matches contractions."""
    return "ſ" in text and "'ſ" in text


def _steps(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    if component["type"] == "Sequence":
        return [step for inner in component[key] for step in _steps(inner, key)]
    if component["type"] == "ByteLevel":
        component = {"use_regex": True} | component
    return [{name: value for name, value in component.items() if name != "trim_offsets"}]
