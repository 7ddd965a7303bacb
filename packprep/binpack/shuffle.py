"""Seeded shuffles by SplitMix64, since NumPy does not promise to keep its streams the same."""

import numpy as np
import xxhash

from packprep.jit import FEW_ITEMS, MAX_INDEX, Indices, Ints, interpreted, kernel


def permutation(n: int, seed: int) -> Ints:
    """0..n-1 in a random order that depends on `n` and `seed` alone."""
    assert n <= MAX_INDEX
    values = np.arange(n, dtype=np.uint32)
    with interpreted(n <= FEW_ITEMS):
        shuffle_runs(values, np.array([0, n], np.int64), seed, "permutation")
    return values.astype(np.int64)


def shuffle_runs(values: Indices, offsets: Ints, seed: int, purpose: str) -> None:
    """Shuffles each `values[offsets[i]:offsets[i + 1]]` in place.

    Each purpose has its own stream, so that shuffles under one seed are independent.
    """
    state = xxhash.xxh64_intdigest(f"{purpose} {int(seed)}".encode())
    _fisher_yates(values, offsets, np.uint64(state), np.empty(256, np.uint32))


@kernel
def _fisher_yates(values: Indices, offsets: Ints, state: np.uint64, draws: Indices) -> None:
    for run in range(len(offsets) - 1):
        part = values[offsets[run] : offsets[run + 1]]
        # Drawing a block ahead lets the swaps wait for memory together.
        for start in range(1, len(part), len(draws)):
            block = part[start : start + len(draws)]
            for i in range(len(block)):
                state += np.uint64(0x9E3779B97F4A7C15)
                bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
                bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
                # A rounded product is the same everywhere, and faster than a remainder.
                draws[i] = np.int64(bits >> np.uint64(11)) * 2.0**-53 * (start + i + 1)
            for i in range(len(block)):
                block[i], part[draws[i]] = part[draws[i]], block[i]
