"""Puts items that start alike into the same rows, and takes out what they then have in common.

An item's marks are hashes of its first block of tokens, of its first two, and so on. Sorted by
their marks, items are the leaves of a tree, in order:

    system A, user 1  --+
    system A, user 2  --+-- A ----+
    system B, user 3  ------------+-- (nothing)

From the leaves up, what lies below each fork is packed into rows that hold the fork's tokens once.
Those bundles go to the packer in place of the items.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from packprep.formats.columns import PREFIX_LENGTHS, PREFIX_PARENTS
from packprep.formats.segments import ranges, starts_of
from packprep.pipeline.documents.sharing import BLOCK

# Of a fork's bundles, only the emptiest try again at the fork above, which keeps the time linear.
_TRY_AGAIN = 256
# (lengths, capacity) -> (order, row_offsets)
Packer = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Starts:
    """Item i's marks are `marks[firsts[i]:][:counts[i]]`."""

    marks: np.ndarray
    firsts: np.ndarray
    counts: np.ndarray

    def in_order(self) -> np.ndarray:
        """The items that start as some other does, sorted by their marks."""
        (marked,) = self.counts.nonzero()
        _, which, uses = np.unique(self.marks[self.firsts[marked]], False, True, True)
        items = marked[uses[which] > 1]
        spans = zip(self.firsts[items].tolist(), self.counts[items].tolist(), strict=True)
        keys = [self.marks[first : first + count].tobytes() for first, count in spans]
        return items[sorted(range(len(keys)), key=keys.__getitem__)]

    def common(self, items: np.ndarray) -> np.ndarray:
        """The tokens that each of these has in common with the one before it."""
        own, before = items[1:], items[:-1]
        low, high = np.zeros(len(own), np.int64), np.minimum(self.counts[own], self.counts[before])
        while len(unsure := np.flatnonzero(low < high)):
            middle = (low[unsure] + high[unsure] + 1) // 2
            ours, theirs = (self.marks[self.firsts[i[unsure]] + middle - 1] for i in (own, before))
            low[unsure] = np.where(ours == theirs, middle, low[unsure])
            high[unsure] = np.where(ours == theirs, high[unsure], middle - 1)
        return np.append(0, low)[: len(items)] * BLOCK


def bundle(
    sizes: np.ndarray, leaves: np.ndarray, common: np.ndarray, capacity: int, packer: Packer
) -> tuple[np.ndarray, np.ndarray]:
    """Each item's bundle, and each bundle's size. `common` is of the `leaves`, in order."""
    size, leader = sizes.tolist(), list(range(len(sizes)))

    def merge(members: list[int], depth: int) -> list[int]:
        """A bundle goes by the number of one of its items."""
        rest = [size[member] - depth for member in members]
        rows = [range(len(members))]
        if sum(rest) > capacity - depth:
            order, offsets = packer(np.array(rest), capacity - depth)
            rows = [own.tolist() for own in np.split(order, offsets[1:-1])]
        for row in rows:
            size[members[row[0]]] = depth + sum(rest[place] for place in row)
            for place in row:
                leader[members[place]] = members[row[0]]
        return sorted((members[row[0]] for row in rows), key=size.__getitem__)[:_TRY_AGAIN]

    # The forks on the way to the current leaf: (depth, the bundles below it so far)
    forks: list[tuple[int, list[int]]] = [(0, [])]
    for leaf, depth in zip(leaves.tolist(), [*common[1:].tolist(), 0], strict=False):
        below = [leaf]
        while forks[-1][0] > depth:
            deeper, members = forks.pop()
            below = merge(members + below, deeper)
        if forks[-1][0] < depth:
            forks.append((depth, []))
        forks[-1][1].extend(below)

    leaders = np.array(leader)
    while (leaders != leaders[leaders]).any():
        leaders = leaders[leaders]
    distinct, bundles = np.unique(leaders, return_inverse=True)
    return bundles, np.array(size)[distinct]


def link(placed: np.ndarray, counts: np.ndarray, common: np.ndarray) -> None:
    """Takes `common` tokens out of each item's first segment. `counts` are the items' segments."""
    firsts, parents = starts_of(counts), np.arange(len(counts))
    # The nearest item that holds the prefix's last token itself, so that chains stay short
    for item in np.flatnonzero(common).tolist():
        parent = item - 1
        while common[parent] >= common[item]:
            parent = parents[parent]
        parents[item] = parent
    placed["start"][firsts] += common
    placed["length"][firsts] -= common
    placed["columns"][PREFIX_LENGTHS.name][firsts] = common
    placed["columns"][PREFIX_PARENTS.name][firsts] = firsts - firsts[parents]
    # What is linked is one item from now on.
    joined = np.diff(firsts[common == 0], append=len(placed))
    placed["sequence"] = ranges(np.zeros_like(joined), joined)
