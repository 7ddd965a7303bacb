import random

import numpy as np
import pytest

from packprep.binpack.bounds import lower_bound
from packprep.binpack.histogram import group_by_length
from packprep.binpack.pack import pack
from packprep.binpack.proof import priced_bound
from tests.binpack.reference import brute_force, random_case


@pytest.mark.parametrize(
    ("sizes", "counts", "max_items", "rows"),
    [
        ([], [], None, 0),
        ([9, 3], [0, 0], None, 0),
        ([1], [25], None, 3),  # by the total
        ([6], [5], None, 5),  # no two share a row
        ([4], [9], None, 5),  # no three do
        ([4, 7], [5, 3], None, 6),  # no 4 joins a 7
        ([1, 10], [7, 2], 3, 5),  # the limit on items, beside rows that are full
        ([4, 7, 4], [2, 3, 3], None, 6),  # histograms joined without merging
    ],
)
def test_the_cheap_bound_at_capacity_10(sizes, counts, max_items, rows):
    assert lower_bound(sizes, counts, 10, max_items) == rows


def test_no_bound_exceeds_the_brute_force_optimum():
    rng = random.Random(5)
    raised = 0
    for _ in range(2000):
        lengths, capacity, max_items = random_case(rng, 10)
        fewest = brute_force(lengths, capacity, max_items)
        cheap = lower_bound(lengths, [1] * len(lengths), capacity, max_items)
        packing = pack(lengths, capacity, max_items=max_items)
        assert -(-sum(lengths) // capacity) <= cheap <= packing.lower_bound <= fewest
        assert packing.num_rows == fewest
        raised += packing.lower_bound > cheap
    assert raised > 10  # or the linear program's proof was never put to the test


def test_a_priced_bound_is_true_whatever_the_prices():
    rng = random.Random(6)
    tight = 0
    for _ in range(1000):
        lengths, capacity, max_items = random_case(rng, 9)
        problem, _ = group_by_length(np.array(lengths), capacity, max_items or capacity)
        sizes = sorted({rng.choice(lengths), *rng.choices(range(1, capacity + 1), k=3)})[::-1]
        prices = [rng.choice([size / capacity, rng.uniform(-1, 3), 0.0]) for size in sizes]
        bound = priced_bound(problem, np.array(sizes), np.array(prices), steps=1000)
        fewest = brute_force(lengths, capacity, max_items)
        assert bound <= fewest
        tight += bound == fewest
    assert tight > 300
