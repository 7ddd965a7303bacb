"""Finds control tokens, such as <|im_end|>, in text."""

import re
from collections.abc import Iterable
from itertools import groupby


class Controls:
    def __init__(self, tokens: Iterable[str]) -> None:
        # Each comes before those that it starts with, so the pattern takes the longest.
        self.tokens = sorted(filter(None, tokens), reverse=True)
        # Some tokenizers have thousands. In groups that start alike, most are never tried.
        groups = [list(group) for _, group in groupby(self.tokens, key=lambda token: token[:2])]
        branches = [f"(?:{'|'.join(map(re.escape, group))})" for group in groups]
        self.pattern = re.compile("|".join(branches) or "(?!)")
        self.initials = {token[0] for token in self.tokens}

    def occur_in(self, text: str) -> bool:
        # Looking for one character is many times faster than the pattern.
        for initial in self.initials:
            if initial in text:
                return self.pattern.search(text) is not None
        return False

    def find(self, text: str) -> list[tuple[int, int]]:
        return [m.span() for m in self.pattern.finditer(text)] if self.occur_in(text) else []
