"""A tokenizer works on a word as a whole, at about a second and 40 MB for each million letters."""

import re

LONGEST_WORD = 10_000_000
HUGE_WORD = (
    f"the text holds a word of over {LONGEST_WORD:,} characters, the limit. "
    "Break it up with spaces, or split the record."
)

# BPE also parts letters, digits and punctuation, or can be joined from windows anywhere.
_OF_BPE = (r"[^\s0-9!-/:-@\[-`{-~]*", r"[^\s0-9A-Za-z]*", r"\d*", r"\s*")
_OF_OTHERS = (r"\S*", r"\s*")


def has_huge_word(text: str, bpe: bool) -> bool:
    """Such a word would lie across a multiple of the limit, so only those places are looked at."""
    for run in map(re.compile, _OF_BPE if bpe else _OF_OTHERS):
        for place in range(LONGEST_WORD, len(text), LONGEST_WORD):
            end = run.match(text, place, place + LONGEST_WORD + 1).end()  # type: ignore[union-attr]
            if end > LONGEST_WORD and run.fullmatch(text, end - LONGEST_WORD - 1, end):
                return True
    return False
