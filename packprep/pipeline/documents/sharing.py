"""Finds what a document's sequences can share: the starts that they have in common.

    [a b c D] [a b c e F] [a b c e g H]      (capitals are targets)
    [a b c D]       [e F]         [g H]

Sharing ends one token before a sequence's first target, which so is predicted within its segment.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from packprep.pipeline.documents.document import Documents

# Different documents are compared in blocks of this many tokens.
BLOCK = 32
# Attention gathers each segment's keys anew. A sequence stores at least this share of itself, so
# that sharing across documents never takes more keys than 16 rows have.
_LEAST_STORED = 1 / 16


class Link(NamedTuple):
    prefix: int = 0
    # How many sequences back
    parent: int = 0


class Tree:
    """The sequences that are to share a row, added one at a time."""

    def __init__(self) -> None:
        self._sequences: list[np.ndarray] = []
        # (sequence, place, token): the sequence that leaves it there with that token
        self._branches: dict[tuple[int, int, int], int] = {}

    def add(self, tokens: np.ndarray, shareable: int) -> Link:
        own, nearest, common = len(self._sequences), 0, 0
        self._sequences.append(tokens)
        while own:
            common += common_start(tokens[common:], self._sequences[nearest][common:])
            if common == len(tokens):
                break
            branch = self._branches.setdefault((nearest, common, int(tokens[common])), own)
            if branch == own:
                break
            nearest = branch
        prefix = min(common, shareable)
        return Link(prefix, own - nearest if prefix else 0)


class Sharing:
    """Of a batch of documents. A span is some of the batch's tokens."""

    def __init__(self, documents: Documents, kept: Iterable[str]) -> None:
        self._mask, self._tokens = documents.mask, documents.tokens.ids.astype(np.uint64)
        # Tokens are the same only if the `kept` columns that they carry are.
        for name in kept:
            values = documents.columns[name].astype(np.float64).view(np.uint64)
            self._tokens = _mixed(_mixed(self._tokens) ^ values)

    def shareable(self, span: slice) -> int:
        if self._mask is None or span.stop - span.start < 2:
            return 0
        # Without a target, all but its last token
        return int(np.append(self._mask[span.start + 1 : span.stop], True).argmax())

    def add(self, tree: Tree, span: slice) -> Link:
        return tree.add(self._tokens[span], self.shareable(span))

    def links(self, spans: Sequence[slice]) -> list[Link]:
        tree = Tree()
        return [self.add(tree, span) for span in spans]

    def marks(self, span: slice) -> list[int]:
        """A hash of the first block, of the first two, and so on, as far as they can be shared."""
        import xxhash

        most = min(self.shareable(span), int((span.stop - span.start) * (1 - _LEAST_STORED)))
        running, marks = xxhash.xxh3_64(), []
        for start in range(span.start, span.start + most - BLOCK + 1, BLOCK):
            running.update(self._tokens[start : start + BLOCK].data)
            marks.append(running.intdigest())
        return marks


def common_start(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens they both start with."""
    size = min(len(first), len(second))
    return int(np.append(first[:size] != second[:size], True).argmax())


def _mixed(values: np.ndarray) -> np.ndarray:
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        values = (values ^ values >> np.uint64(30)) * np.uint64(factor)
    return values
