"""Finds control tokens, such as <|im_end|>, in text."""

import re
from collections.abc import Iterable
from itertools import groupby
from os.path import commonprefix


class Controls:
    def __init__(self, tokens: Iterable[str]) -> None:
        # Each comes before those that it starts with, so the pattern takes the longest.
        self.tokens = sorted(filter(None, tokens), reverse=True)
        # Some tokenizers have thousands. In groups that start alike, most are never tried.
        groups = [list(group) for _, group in groupby(self.tokens, key=lambda token: token[:2])]
        branches = [f"(?:{'|'.join(map(re.escape, group))})" for group in groups]
        self.pattern = re.compile("|".join(branches) or "(?!)")
        # What each group starts with, by its first character
        self.prefixes: dict[str, list[str]] = {}
        for prefix in map(commonprefix, groups):
            self.prefixes.setdefault(prefix[0], []).append(prefix)

    def occur_in(self, text: str) -> bool:
        # Substring searches are many times faster than the pattern, and rarely find anything.
        for first in self.prefixes:
            if first in text:
                for prefix in self.prefixes[first]:
                    if prefix in text:
                        return self.pattern.search(text) is not None
        return False

    def find(self, text: str) -> list[tuple[int, int]]:
        return [m.span() for m in self.pattern.finditer(text)] if self.occur_in(text) else []
