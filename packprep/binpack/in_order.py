"""The strategies that keep the input's order."""

import numpy as np

from packprep.jit import Ints, kernel


def fill_in_order(lengths: Ints, capacity: int, max_items: int, *, cut: bool) -> tuple[Ints, ...]:
    """The order, row offsets and piece sizes. With `cut`, a row's last item is cut to fit."""
    cuts = int(lengths.sum()) // capacity if cut else 0
    order, sizes, row_offsets = (np.empty(len(lengths) + cuts + 1, np.int64) for _ in range(3))
    pieces, rows = _fill(lengths, capacity, max_items, cut, order, sizes, row_offsets)
    return order[:pieces], row_offsets[: rows + 1].copy(), sizes[:pieces]


@kernel
def _fill(
    lengths: Ints,
    capacity: int,
    max_items: int,
    cut: bool,
    order: Ints,
    sizes: Ints,
    row_offsets: Ints,
) -> tuple[int, int]:
    pieces = rows = room = slots = 0
    for item in range(len(lengths)):
        left = lengths[item]
        while left:
            if slots == 0 or room < (1 if cut else left):
                row_offsets[rows] = pieces
                rows, room, slots = rows + 1, capacity, max_items
            size = min(left, room)
            order[pieces], sizes[pieces] = item, size
            pieces, left, room, slots = pieces + 1, left - size, room - size, slots - 1
    row_offsets[rows] = pieces
    return pieces, rows
