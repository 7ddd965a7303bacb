"""The pre-tokenizers of the byte-level families in use, and made-up ones of the same parts."""

from packprep.pipeline.tokenizing.families import CLASSES, CONTRACTIONS

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"


def _cased_words(ending, also=""):
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{also}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{also}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def to_bytes(use_regex):
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}


def split(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


_KIMI_WORDS = _cased_words(_ENDINGS + "?", r"&&[^\p{Han}]")
PATTERNS = {
    "llama3, glm": rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}",
    "qwen2": rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}|{_MARKS}[\r\n]*|{_SPACES}",
    "qwen3.5": rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": rf"{_cased_words(_ENDINGS + '?')}|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_SPACES}",
    "tekken": rf"{_cased_words('')}|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}",
    "kimi": rf"[\p{{Han}}]+|{_KIMI_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}",
    "tiktoken's cl100k": r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
}
_DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
    "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
SPLITTERS = {
    "gpt2": [to_bytes(True)],
    "smollm2": [{"type": "Digits", "individual_digits": True}, to_bytes(True)],
    "deepseek": [*map(split, _DEEPSEEK), to_bytes(False)],
    "olmo, phi-4": [split(PATTERNS["llama3, glm"], "Removed", True), to_bytes(False)],
    **{name: [split(pattern), to_bytes(False)] for name, pattern in PATTERNS.items()},
}
_BEHAVIORS = ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
_ATOMS = [*CLASSES, *CONTRACTIONS, *"as '/中-", r"\.", r"\n", r"[\r\n]", "[a-t0]", r"[^\s\p{L}]"]
_COUNTS = ["", "", "+", "+", "?", "*", "++", "?+", "{1,3}", "{2}"]


def made_up(rng):
    def words():
        items = [rng.choice(_ATOMS) + rng.choice(_COUNTS) for _ in range(rng.randint(1, 3))]
        return "".join(items) + rng.choice(["", "", "", r"(?!\S)"])

    def step():
        if rng.random() < 0.1:
            return {"type": "Digits", "individual_digits": rng.random() < 0.5}
        pattern = "|".join(words() for _ in range(rng.randint(1, 3)))
        made = split(pattern, rng.choice(_BEHAVIORS), rng.random() < 0.3)
        return made | {"pattern": {"String": rng.choice("s .")}} if rng.random() < 0.1 else made

    return [*(step() for _ in range(rng.randint(1, 2))), to_bytes(rng.random() < 0.2)]
