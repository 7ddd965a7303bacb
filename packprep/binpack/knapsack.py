"""The most valuable rows, given a value for each length. It works in integers, so it can prove."""

import numpy as np

from packprep.jit import Floats, Ints, kernel

# A table entry is a value with the kind added last in its low bits, so one maximum updates both.
_KIND_BITS = 16
MAX_KINDS = (1 << _KIND_BITS) - 1
_TOP_VALUE = 2.0**45
_MAX_LAYERS = 16


def layers_for(max_items: int) -> int:
    """A table for each number of items. High limits are ignored, which only weakens a bound."""
    return max_items if max_items <= _MAX_LAYERS else 1


class Knapsack:
    """Rows of `cells`, from any number of items of each of `widths`, which run widest first."""

    def __init__(self, widths: Ints, cells: int, max_items: int) -> None:
        assert len(widths) <= MAX_KINDS
        self.widths, self.cells = widths, cells
        fitting = cells // int(widths[-1])
        self.limited = max_items < fitting and max_items <= _MAX_LAYERS
        self.max_items = max_items if self.limited else fitting
        self.table = np.zeros((max_items if self.limited else 1, cells + 1), np.int64)
        self.steps = 0

    def solve(self, prices: Floats) -> tuple[Ints, Ints]:
        """The prices as integers, and by those, the value of the best row that holds each kind."""
        prices = np.maximum(prices, 0)
        # No row is worth more than one full of the densest kind, so nothing overflows.
        scale = _TOP_VALUE / (self.cells * (prices / self.widths).max())
        values = (prices * scale).astype(np.int64)
        self.table.fill(0)
        self.steps += self.table.size + _tabulate(self.widths, values, self.table, self.limited)
        return values, values + (self.table[-1, self.cells - self.widths] >> _KIND_BITS)

    def rows(self, kinds: Ints) -> Ints:
        """For each of `kinds`, how many of every kind its best row holds."""
        rows = np.zeros((len(kinds), len(self.widths)), np.int64)
        _trace(self.widths, self.table, self.limited, kinds, rows)
        return rows


@kernel
def _tabulate(widths: Ints, values: Ints, table: Ints, limited: bool) -> int:
    """`table[k, c]` is the best in c cells with up to k items, or any number if not `limited`."""
    # The table completes rows that already hold one item.
    steps, end = 0, table.shape[1] - widths[-1]
    for layer in range(int(limited), len(table)):
        before, after = table[layer - int(limited)], table[layer]
        best_narrower = 0
        for kind in range(len(widths) - 1, -1, -1):
            width, value = widths[kind], values[kind]
            # Needless if one narrower item is worth as much or, without a limit, if several are.
            rival = best_narrower if limited else after[width] >> _KIND_BITS
            if width >= end or value <= rival:
                continue
            best_narrower = value
            gain = (value << _KIND_BITS) + kind + 1
            # In stretches that cannot overlap, which the compiler vectorizes.
            stride = end if limited else width
            for start in range(width, end, stride):
                source, target = before[start - width :], after[start : min(start + stride, end)]
                for c in range(len(target)):
                    target[c] = max(target[c], (source[c] & ~MAX_KINDS) + gain)
                steps += len(target) + 32
    return steps


@kernel
def _trace(widths: Ints, table: Ints, limited: bool, kinds: Ints, rows: Ints) -> None:
    for row in range(len(kinds)):
        kind, room, layer = kinds[row], table.shape[1] - 1, len(table) - 1
        while kind >= 0:
            rows[row, kind] += 1
            room -= widths[kind]
            kind = (table[layer, room] & MAX_KINDS) - 1
            layer -= int(limited)
