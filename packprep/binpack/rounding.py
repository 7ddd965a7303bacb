"""Whole rows of real items, from patterns of rounded lengths."""

import numpy as np

from packprep.binpack.histogram import Problem
from packprep.binpack.patterns import Patterns
from packprep.jit import Ints, kernel, offsets_of

SIZE, LEFT, IN_ROW, NEXT = range(4)


def fill_places(problem: Problem, columns: Ints, place_sizes: Ints, wanted: Ints) -> Patterns:
    """At most `wanted[p]` rows, each with `columns[p, k]` places of `place_sizes[k]`.

    A place takes the longest item that fits in it and in what earlier places left unused. That wins
    back what rounding up lost, and leaves shorter items for later.
    """
    columns, wanted = columns[wanted > 0], wanted[wanted > 0]
    places = np.repeat(np.tile(place_sizes, len(columns)), columns.ravel())
    plan = wanted, problem.capacity - columns @ place_sizes, offsets_of(columns.sum(axis=1)), places
    # A last kind, of size 0, ends every search.
    stock = np.zeros((len(problem.sizes) + 1, 4), np.int64)
    stock[:-1, SIZE], stock[:-1, LEFT] = problem.sizes, problem.counts
    stock[:, NEXT] = np.arange(len(stock))

    repeats, offsets, kinds = (np.zeros(problem.counts.sum() + 1, np.int64) for _ in range(3))
    made = _fill_places(stock, problem.max_items, *plan, repeats, offsets, kinds)
    end = offsets[made]
    return Patterns(repeats[:made], offsets[: made + 1], kinds[:end], np.ones(end, np.int64))


@kernel
def _fill_places(
    stock: Ints,
    max_items: int,
    wanted: Ints,
    slack: Ints,
    first_place: Ints,
    places: Ints,
    repeats: Ints,
    offsets: Ints,
    kinds: Ints,
) -> int:
    made = end = 0
    for column in range(len(wanted)):
        rows = wanted[column]
        while rows:
            start, room = end, slack[column]
            for place in range(first_place[column], first_place[column + 1]):
                room += places[place]
                kind = _longest_within(stock, room)
                if stock[kind, SIZE] and end - start < max_items:
                    kinds[end] = kind
                    stock[kind, IN_ROW] += 1
                    end, room = end + 1, room - stock[kind, SIZE]
            if end == start:
                break
            number = rows
            for entry in range(start, end):
                number = min(number, stock[kinds[entry], LEFT] // stock[kinds[entry], IN_ROW])
            for entry in range(start, end):
                stock[kinds[entry], LEFT] -= number
                stock[kinds[entry], IN_ROW] = 0
            repeats[made], offsets[made + 1] = number, end
            made, rows = made + 1, rows - number
    return made


@kernel
def _longest_within(stock: Ints, room: int) -> int:
    kind, high = 0, len(stock) - 1
    while kind < high:
        middle = (kind + high) // 2
        if stock[middle, SIZE] > room:
            kind = middle + 1
        else:
            high = middle
    while stock[kind, SIZE] and stock[kind, LEFT] == stock[kind, IN_ROW]:
        if stock[kind, LEFT]:
            kind += 1
        else:  # Used up for good, so leave a shortcut past it.
            stock[kind, NEXT] = stock[max(stock[kind, NEXT], kind + 1), NEXT]
            kind = stock[kind, NEXT]
    return kind
