"""Order as a pure function of a key and a position."""

import hashlib
from collections.abc import Callable

import numpy as np

_MAX_TABLE = 4**7
# Saved loader states depend on every constant below.
_ROUNDS = 8
_MIN_HALF_BITS = 3  # Narrower networks favour some orders visibly.


def shuffled(positions: np.ndarray, size: int, key: tuple[int, ...]) -> np.ndarray:
    """Positions in an endless stream of passes over range(size), each pass in a new order."""
    passes, values = np.divmod(positions.astype(np.uint64), np.uint64(size))
    # Hashed together, not added: seed 0's second pass must not be seed 1's first.
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    salt = np.uint64(int.from_bytes(digest, "little"))
    half = max(-(-(size - 1).bit_length() // 2), _MIN_HALF_BITS)
    if len(passes) and 4**half <= _MAX_TABLE and (passes == passes[0]).all():
        # A small dataset starts epochs often. One run of the network then serves every step below.
        everything = np.arange(4**half, dtype=np.uint64)
        table = _feistel(everything, _scramble(_scramble(passes[:1]) ^ salt), half).view(np.int64)
        return _walk(values.view(np.int64), size, lambda values, _: table[values])
    keys = _scramble(_scramble(passes) ^ salt)
    return _walk(values, size, lambda values, places: _feistel(values, keys[places], half))


def shuffled_within(positions: np.ndarray, edges: np.ndarray, key: tuple[int, ...]) -> np.ndarray:
    """Each position moves, but stays between the same two edges."""
    windows = np.searchsorted(edges, positions, "right") - 1
    moved = np.empty_like(positions)
    for number in np.unique(windows).tolist():
        own, (start, stop) = windows == number, edges[number : number + 2].tolist()
        moved[own] = start + shuffled(positions[own] - start, stop - start, (*key, number))
    return moved


def _walk(
    values: np.ndarray, size: int, permute: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """The network permutes a power of four; stepping on until below `size` stays one-to-one."""
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = moved = permute(values[pending], pending)
        pending = pending[moved >= size]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, keys: np.ndarray, half: int) -> np.ndarray:
    shift, mask = np.uint64(half), np.uint64((1 << half) - 1)
    left, right = values >> shift, values & mask
    for number in range(_ROUNDS):
        left, right = right, left ^ (_scramble(keys ^ right ^ np.uint64(number << 32)) & mask)
    return (left << shift) | right


def _scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class WindowedPass:
    """One pass over a dataset. Saved loader states depend on this order."""

    def __init__(self, first_rows: np.ndarray, window: int, key: tuple[int, ...]) -> None:
        count = len(first_rows) - 1
        self._window, self._key = window, key
        self._shards = shuffled(np.arange(count), count, key)
        self._places = np.argsort(self._shards)
        self._first_rows = first_rows[self._shards]
        self._starts = np.r_[0, np.cumsum(np.diff(first_rows)[self._shards])]
        self.edges = np.r_[self._starts[:-1:window], self._starts[-1]]

    def row_ids(self, positions: np.ndarray) -> np.ndarray:
        mixed = shuffled_within(positions, self.edges, self._key)
        places = np.searchsorted(self._starts, mixed, "right") - 1
        return np.asarray(self._first_rows[places] + mixed - self._starts[places])

    def window_of(self, shard: int) -> int:
        return int(self._places[shard]) // self._window

    def shards_of(self, window: int) -> list[int]:
        return list(self._shards[window * self._window : (window + 1) * self._window].tolist())
