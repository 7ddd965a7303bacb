"""Many token sequences in one flat array."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    # Sequence i is ids[bounds[i]:bounds[i + 1]].
    bounds: np.ndarray

    @classmethod
    def join(cls, sequences: Sequence[Sequence[int] | np.ndarray]) -> "Tokens":
        arrays = [np.asarray(sequence, np.uint32) for sequence in sequences]
        ids = np.concatenate(arrays) if arrays else np.empty(0, np.uint32)
        return cls(ids, np.cumsum([0, *map(len, arrays)], dtype=np.int64))

    @classmethod
    def from_lists(cls, lists: list[list[int]]) -> "Tokens":
        """Quicker than `join` for many short sequences."""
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
        if not sequences:
            return self
        lengths, parts, done = self.lengths, [], 0
        for index in sorted(sequences):
            parts += [self.ids[done : self.bounds[index]], np.asarray(sequences[index], np.uint32)]
            lengths[index], done = len(parts[-1]), self.bounds[index + 1]
        return Tokens(np.concatenate([*parts, self.ids[done:]]), np.append(0, lengths.cumsum()))

    def has(self, which: np.ndarray, ids: list[int], at_end: bool = False) -> np.ndarray:
        """Per sequence, whether it is chosen and starts with `ids`, or else ends with them."""
        found = which & (self.lengths >= len(ids))
        starts = self.bounds[1:] - len(ids) if at_end else self.bounds[:-1]
        for place, own in enumerate(ids):
            found[found] = self.ids[starts[found] + place] == own
        return found

    def wrap(
        self,
        which: np.ndarray,
        before: list[int],
        after: list[int],
        eos: int,
        ended: np.ndarray | None = None,
    ) -> "Tokens":
        """Frames the chosen, non-empty sequences, with no token that one already has there."""
        starts, ends = self.bounds[:-1][which], self.bounds[1:][which]
        values = np.tile(np.array([*before, *after, eos], self.ids.dtype), (len(starts), 1))
        places = np.repeat([starts, ends], [len(before), len(after) + 1], axis=0).T
        wanted = np.ones(values.shape, bool)
        wanted[self.has(which, before)[which], : len(before)] = False
        wanted[self.has(which, after, at_end=True)[which], len(before) : -1] = False
        wanted[:, -1] = (after[-1] if after else self.ids[ends - 1]) != eos
        if ended is not None:
            wanted[ended[which], len(before) :] &= np.array([*after, eos]) != eos
        added = np.zeros(len(self.bounds), np.int64)
        added[1:][which] = wanted.sum(axis=1)
        ids = np.insert(self.ids, places[wanted], values[wanted])
        return Tokens(ids, self.bounds + np.cumsum(added))
