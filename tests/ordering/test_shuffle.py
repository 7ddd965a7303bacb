"""The shuffle is a permutation that needs no index, looks random, and never changes."""

from collections import Counter

import numpy as np
import pytest

from packprep.ordering.shuffle import shuffled


@pytest.mark.parametrize("size", [1, 2, 3, *(2**n + d for n in (4, 6, 7, 12) for d in (-1, 0, 1))])
def test_every_pass_is_a_permutation(size):
    for one_pass in shuffled(np.arange(3 * size), size, (5,)).reshape(3, size):
        assert sorted(one_pass) == list(range(size))


def test_any_position_of_a_huge_dataset_needs_no_index():
    positions = np.arange(10**12, 10**12 + 1000)
    rows = shuffled(positions, 10**13, (0,))
    assert len(set(rows)) == 1000 and 0 <= rows.min() < 10**12 and 9 * 10**12 < rows.max() < 10**13
    assert shuffled(positions[7:8], 10**13, (0,)) == rows[7]


@pytest.mark.parametrize("size", [1, 10, 65, 5000])
def test_a_position_s_row_does_not_depend_on_those_asked_for_with_it(size):
    alone = [shuffled(np.arange(size) + done * size, size, (3, 1)) for done in range(3)]
    assert np.concatenate(alone).tolist() == shuffled(np.arange(3 * size), size, (3, 1)).tolist()


def test_a_few_scattered_draws_get_the_rows_that_they_get_among_all():
    draws = np.arange(0, 60_000, 997)
    assert (shuffled(draws, 65, (2,)) == shuffled(np.arange(60_000), 65, (2,))[draws]).all()


def test_no_two_seeds_or_epochs_share_an_order():
    orders = [shuffled(np.arange(150), 50, (seed,)).reshape(3, 50) for seed in range(5)]
    assert len({tuple(order) for order in np.concatenate(orders)}) == 15


def test_small_orders_are_all_about_as_likely():
    counts = Counter(map(tuple, shuffled(np.arange(4 * 12_000), 4, (0,)).reshape(-1, 4)))
    assert len(counts) == 24 and 400 < min(counts.values()) <= max(counts.values()) < 600


def test_neighbours_are_scattered():
    order = shuffled(np.arange(20_000), 20_000, (0,))
    assert abs(np.corrcoef(order, np.arange(20_000))[0, 1]) < 0.03
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.03


def test_the_order_that_saved_states_rely_on_does_not_change():
    assert shuffled(np.arange(10), 10, (0,)).tolist() == [7, 1, 3, 6, 0, 2, 9, 5, 4, 8]
