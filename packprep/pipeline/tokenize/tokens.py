"""The plain types that the pipeline shares with its tokenizer. None needs a tokenizer loaded."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

import numpy as np

# This stands for the text before a piece. No vocabulary has it, so it merges with nothing.
EARLIER_TEXT = "\U0010fffe"


@dataclass(frozen=True)
class Tokens:
    """Many sequences of ids in one flat array. Sequence i is `ids[bounds[i]:bounds[i + 1]]`."""

    ids: np.ndarray
    bounds: np.ndarray

    @classmethod
    def join(cls, sequences: Sequence[Sequence[int] | np.ndarray]) -> "Tokens":
        """Lays the sequences end to end."""
        arrays = [np.asarray(sequence, np.uint32) for sequence in sequences]
        ids = np.concatenate(arrays) if arrays else np.empty(0, np.uint32)
        return cls(ids, np.cumsum([0, *map(len, arrays)], dtype=np.int64))

    @classmethod
    def from_lists(cls, lists: list[list[int]]) -> "Tokens":
        """Does the same as `join`, and is quicker for many short lists."""
        bounds = np.cumsum([0, *map(len, lists)], dtype=np.int64)
        return cls(np.fromiter(chain.from_iterable(lists), np.uint32, bounds[-1]), bounds)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.ids[self.bounds[index] : self.bounds[index + 1]]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.bounds)

    def replace(self, sequences: dict[int, np.ndarray]) -> "Tokens":
        """Returns a copy in which the sequences at these indexes are replaced."""
        if not sequences:
            return self
        lengths = self.lengths
        parts = []
        copied_up_to = 0
        for index in sorted(sequences):
            parts.append(self.ids[copied_up_to : self.bounds[index]])
            parts.append(np.asarray(sequences[index], np.uint32))
            lengths[index] = len(sequences[index])
            copied_up_to = self.bounds[index + 1]
        parts.append(self.ids[copied_up_to:])
        return Tokens(np.concatenate(parts), np.append(0, lengths.cumsum()))

    def start_with(self, ids: list[int]) -> np.ndarray:
        """Says of each sequence whether it starts with these ids."""
        return self._match(ids, self.bounds[:-1])

    def end_with(self, ids: list[int]) -> np.ndarray:
        """Says of each sequence whether it ends with these ids."""
        return self._match(ids, self.bounds[1:] - len(ids))

    def _match(self, ids: list[int], starts: np.ndarray) -> np.ndarray:
        matches = self.lengths >= len(ids)
        for offset, token_id in enumerate(ids):
            matches[matches] = self.ids[starts[matches] + offset] == token_id
        return matches


@dataclass(frozen=True)
class TokenPlaces:
    """Encoded texts, and the tokens at some places in them. A place lies between two characters.

    For each place, `ended` counts its text's tokens that end by it, and `started` counts those that
    start before it. They differ where a token lies across the place. In "Say| hel|lo", one token
    has ended by place 5, and two have started before it.
    """

    tokens: Tokens
    ended: np.ndarray
    started: np.ndarray


class ControlTokens:
    """Finds control tokens, such as <|im_end|>, in text."""

    def __init__(self, tokens: Iterable[str]) -> None:
        # A token comes before those that it starts with, so the pattern takes the longest match.
        self.tokens = sorted(filter(None, tokens), reverse=True)
        # Some tokenizers have thousands. If they are grouped by their start, most are never tried.
        branches = [
            f"(?:{'|'.join(map(re.escape, group))})"
            for _, group in groupby(self.tokens, key=lambda token: token[:2])
        ]
        never_matches = "(?!)"
        self.pattern = re.compile("|".join(branches) or never_matches)
        self.initials = {token[0] for token in self.tokens}

    def occur_in(self, text: str) -> bool:
        """Whether the text holds any of the tokens."""
        # Looking for one character is many times faster than trying the pattern.
        for initial in self.initials:
            if initial in text:
                return self.pattern.search(text) is not None
        return False

    def count_texts(self, texts: list[str]) -> int:
        """How many of the texts hold any of the tokens."""
        # Most texts lack the first character of any token, and so are spared a call.
        if len(self.initials) == 1:
            (initial,) = self.initials
            texts = [text for text in texts if initial in text]
        return sum(map(self.occur_in, texts))

    def find(self, text: str) -> list[tuple[int, int]]:
        """Returns the start and end of every token in the text."""
        if not self.occur_in(text):
            return []
        return [match.span() for match in self.pattern.finditer(text)]
