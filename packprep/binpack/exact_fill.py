"""Rows filled to the brim one at a time: the longest item left, then the best of many endings.

Best fit spends the long items first and ends with only short ones, which leave gaps. Here items are
drawn in proportion to how many are left, so the last rows have as much choice as the first.
"""

import numpy as np

from packprep.binpack.histogram import Problem
from packprep.binpack.patterns import Patterns
from packprep.jit import Ints, kernel, offsets_of

# The stock is a table with kind k in line k + 1, padded to a power of two. TREE is a Fenwick tree
# over LEFT, so its last line counts all items. Items are ranked from 0, longest first.
SIZE, LEFT, TREE, IN_ROW = range(4)
# Items are drawn blindly until about this many more would fill the row.
_ENDING = 3.5
_MAX_ENDING = 8
_MODULUS = 2**31 - 1


def exact_fill(problem: Problem, *, tries: int, batch: int) -> Patterns:
    """Tries up to `tries` endings for a pattern, and uses it for at most `batch` rows."""
    lines = np.arange((1 << len(problem.sizes).bit_length()) + 1)
    stock = np.zeros((len(lines), 4), np.int64)
    stock[1 : len(problem.sizes) + 1, SIZE] = problem.sizes
    stock[1 : len(problem.sizes) + 1, LEFT] = problem.counts
    before = offsets_of(stock[1:, LEFT])
    stock[:, TREE] = before - before[lines & (lines - 1)]
    stock[0, LEFT] = 1  # The spare line holds the state of the random numbers.

    # Pages of these that are never written take no memory.
    repeats, offsets, used, copies = (np.zeros(before[-1] + 1, np.int64) for _ in range(4))
    limits = problem.total, problem.capacity, problem.max_items, tries, batch
    endings = np.zeros((2, _MAX_ENDING + 1), np.int64)
    made = _fill(stock, *limits, endings, repeats, offsets, used, copies)
    end = offsets[made]
    return Patterns(repeats[:made], offsets[: made + 1], used[:end] - 1, copies[:end])


@kernel
def _fill(
    stock: Ints,
    total: int,
    capacity: int,
    max_items: int,
    tries: int,
    batch: int,
    endings: Ints,
    repeats: Ints,
    offsets: Ints,
    used: Ints,
    copies: Ints,
) -> int:
    made = end = 0
    while stock[-1, TREE]:
        items = stock[-1, TREE]
        mean, rows = total / items, max(total / capacity, items / max_items)
        # What a row can leave unused without costing another. The scarcer of the two is dearer.
        spare_room, spare_slots = capacity - total / rows, max_items - items / rows
        slot_price = 0.0
        if 2 * spare_slots < max_items:
            slot_price = (spare_room + capacity / 500) / (spare_slots + max_items / 500)

        start, room, slots = end, capacity, max_items
        while slots:
            line = _line_at(stock, _longer_than(stock, room))
            if not line:
                break
            endings[0, 0], chosen = line, 1
            waste = room - stock[line, SIZE] + slot_price * (slots - 1)
            if end > start and slots > 1 and waste > 0:
                wanted = min(room / mean, slots)
                if slot_price and slots > _MAX_ENDING:
                    wanted = max(wanted, slots - spare_slots)
                if wanted > _ENDING:
                    endings[0, 0] = _draw(stock, room, slots, mean, spare_slots)
                else:
                    aims = mean, spare_slots, slot_price
                    chosen = _best_ending(stock, room, slots, aims, waste, tries, endings)
            for i in range(chosen):
                line = endings[0, i]
                if stock[line, IN_ROW] == 0:
                    used[end] = line
                    end += 1
                stock[line, IN_ROW] += 1
                _add(stock, line, np.int64(-1))
                room, slots = room - stock[line, SIZE], slots - 1

        more = batch - 1
        for entry in range(start, end):
            copies[entry], stock[used[entry], IN_ROW] = stock[used[entry], IN_ROW], 0
            more = min(more, stock[used[entry], LEFT] // copies[entry])
        for entry in range(start, end):
            _add(stock, used[entry], -more * copies[entry])
        total -= (more + 1) * (capacity - room)
        repeats[made], offsets[made + 1] = more + 1, end
        made += 1
    return made


@kernel
def _best_ending(
    stock: Ints,
    room: int,
    slots: int,
    aims: tuple[float, float, float],
    least_waste: float,
    tries: int,
    endings: Ints,
) -> int:
    """Improves on the single item in `endings[0]`, and returns how many items that now holds.

    A try draws items one by one. After each, the longest item that still fits makes an ending.
    """
    mean, spare_slots, slot_price = aims
    chosen = 1
    for _ in range(tries):
        free, drawn = room, 0
        while drawn < min(slots - 1, _MAX_ENDING):
            line = _draw(stock, free, slots - drawn, mean, spare_slots)
            _add(stock, line, np.int64(-1))
            endings[1, drawn] = line
            drawn, free = drawn + 1, free - stock[line, SIZE]
            last = endings[1, drawn] = _line_at(stock, _longer_than(stock, free))
            if not last:
                break
            waste = free - stock[last, SIZE] + slot_price * (slots - drawn - 1)
            # Of equal endings the shorter is better: it saves small items for later.
            if waste < least_waste or (waste == least_waste and drawn + 1 < chosen):
                least_waste, chosen = waste, drawn + 1
                for i in range(chosen):
                    endings[0, i] = endings[1, i]
        for i in range(drawn):
            _add(stock, endings[1, i], np.int64(1))
        if least_waste == 0 and chosen == 2:
            break
    return chosen


@kernel
def _draw(stock: Ints, room: int, slots: int, mean: float, spare_slots: float) -> int:
    """The line of a random item that fits, of a size that lets room and slots run out together."""
    first, end = _longer_than(stock, room), stock[-1, TREE]
    if room > mean * slots:
        end = max(first + 1, _longer_than(stock, room // slots - 1))
    elif room < mean * (slots - spare_slots):
        longest = int(2 * room / (slots - spare_slots))
        first = min(end - 1, max(first, _longer_than(stock, longest)))
    stock[0, LEFT] = stock[0, LEFT] * 48271 % _MODULUS
    return _line_at(stock, first + int(stock[0, LEFT] / _MODULUS * (end - first)))


@kernel
def _add(stock: Ints, line: int, number: np.int64) -> None:
    stock[line, LEFT] += number
    while line < len(stock):
        stock[line, TREE] += number
        line += line & -line


@kernel
def _longer_than(stock: Ints, size: int) -> int:
    """How many items are longer than `size`, which is the rank of the longest that is not."""
    line, number, step = 0, 0, len(stock) // 2
    while step:
        if stock[line + step, SIZE] > size:
            line += step
            number += stock[line, TREE]
        step >>= 1
    return number


@kernel
def _line_at(stock: Ints, rank: int) -> int:
    """The line of the item of this rank, or 0 if there are not so many."""
    if rank >= stock[-1, TREE]:
        return 0
    line, step = 0, len(stock) // 2
    while step:
        if stock[line + step, TREE] <= rank:
            line += step
            rank -= stock[line, TREE]
        step >>= 1
    return line + 1
