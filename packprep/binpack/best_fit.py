"""Best-fit decreasing, placing whole groups of equal items into whole groups of equal rows."""

import numpy as np

from packprep.binpack.histogram import Problem
from packprep.binpack.patterns import Patterns
from packprep.jit import Ints, kernel

# A group of equal rows: its parent's items plus COPIES of KIND. Group 0 is the empty row.
PARENT, KIND, COPIES, ROWS, ROOM, SLOTS = range(6)


def best_fit(problem: Problem) -> Patterns:
    kinds, items = len(problem.sizes), int(problem.counts.sum())
    # A kind adds at most two live groups and extends each live one once; every group takes an item.
    live = 2 * kinds + 2
    groups = np.empty((min(items, kinds * live) + 1, 6), np.int64)
    groups[0] = 0, 0, 0, items, problem.capacity, problem.max_items
    scratch = np.zeros((2, live), np.int64)
    groups = groups[: _place(problem.sizes, problem.counts, groups, scratch[0], scratch[1])]

    used = np.flatnonzero(groups[:, ROWS])
    used = used[used > 0].astype(np.int64)
    offsets = np.zeros(len(used) + 1, np.int64)
    chain = np.empty(min(items, len(used) * kinds), np.int64)
    _trace(groups, used, offsets, chain)
    # Reversed, so that each row lists its longest item first.
    chain = chain[: offsets[-1]][::-1]
    return Patterns(
        groups[used[::-1], ROWS],
        offsets[-1] - offsets[::-1],
        groups[chain, KIND],
        groups[chain, COPIES],
    )


@kernel
def _place(sizes: Ints, counts: Ints, groups: Ints, stack: Ints, heap: Ints) -> int:
    """Returns the number of groups.

    Groups with room for the current size lie on a stack, tightest on top. The others wait in a
    heap, roomiest first. Sizes only fall, so whatever joins the stack is tighter than all on it:
    the best fit is always the top, and nothing is indexed by capacity.
    """
    made, top, waiting = 1, 0, 0
    for kind in range(len(sizes)):
        size, left = sizes[kind], counts[kind]
        while waiting and groups[heap[0], ROOM] >= size:
            top += 1
            stack[top] = heap[0]
            waiting -= 1
            last, at = heap[waiting], 0
            while 2 * at + 1 < waiting:
                child = 2 * at + 1
                if groups[heap[child + 1], ROOM] > groups[heap[child], ROOM]:
                    child += child + 1 < waiting
                if groups[heap[child], ROOM] <= groups[last, ROOM]:
                    break
                heap[at], at = heap[child], child
            heap[at] = last

        while left:
            old = stack[top]
            copies = min(groups[old, ROOM] // size, groups[old, SLOTS], left)
            rows = min(groups[old, ROWS], left // copies)
            left -= rows * copies
            groups[old, ROWS] -= rows
            if top and groups[old, ROWS] == 0:
                top -= 1
            new, made = made, made + 1
            room, slots = groups[old, ROOM] - copies * size, groups[old, SLOTS] - copies
            groups[new, PARENT], groups[new, KIND], groups[new, COPIES] = old, kind, copies
            groups[new, ROWS], groups[new, ROOM], groups[new, SLOTS] = rows, room, slots
            if slots and room >= size:
                top += 1
                stack[top] = new
            elif slots and room >= sizes[-1]:
                at, waiting = waiting, waiting + 1
                while at and groups[heap[(at - 1) // 2], ROOM] < room:
                    heap[at], at = heap[(at - 1) // 2], (at - 1) // 2
                heap[at] = new
    return made


@kernel
def _trace(groups: Ints, used: Ints, offsets: Ints, chain: Ints) -> None:
    end = 0
    for pattern in range(len(used)):
        group = used[pattern]
        while group:
            chain[end] = group
            end += 1
            group = groups[group, PARENT]
        offsets[pattern + 1] = end
