"""Finds control tokens in text."""

import re
from collections import defaultdict
from collections.abc import Iterable
from os.path import commonprefix


class Controls:
    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = sorted(filter(None, tokens), key=lambda token: (-len(token), token))
        self.pattern = re.compile("|".join(map(re.escape, self.tokens)) or "(?!)")
        families = defaultdict(list)
        for token in self.tokens:
            families[token[:2]].append(token)
        self._prefixes = [commonprefix(family) for family in families.values()]  # noqa: RUF071

    def occur_in(self, text: str) -> bool:
        # Substring searches are many times faster than the pattern, and rarely find anything.
        for prefix in self._prefixes:
            if prefix[0] in text and prefix in text:
                return self.pattern.search(text) is not None
        return False
