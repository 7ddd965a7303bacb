"""Shuffles that need no index in memory: a draw's row follows from the draw and a key alone.

A dataset is read in passes, and each pass is another permutation. For 4 rows and the key (0, 0):

    draw    0 1 2 3 | 4 5 6 7
    row     2 0 1 3 | 0 3 1 2

Saved loader states depend on every constant and every operation in this file.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

# A seed, followed by numbers that tell one shuffle under that seed from another.
ShuffleKey = tuple[int, ...]

_ROUNDS = 8
_MIN_HALF_BITS = 3  # A narrower network favours some orders visibly.
# Tables with this many entries in a round take less time to make than a few draws do without them.
_SMALL_TABLE = 4096


def shuffled(draws: np.ndarray, size: int, key: ShuffleKey) -> np.ndarray:
    """Returns the row at each draw, in endless passes over `size` rows."""
    passes, offsets = np.divmod(draws.astype(np.int64), size)
    if not len(draws):
        return offsets
    # The key and the pass are hashed, since a sum would give seed 1 the second pass of seed 0.
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    salt = np.uint64(int.from_bytes(digest, "little"))
    bits = (size - 1).bit_length()
    half_bits = max((bits + 1) // 2, _MIN_HALF_BITS)

    first_pass, last_pass = int(passes.min()), int(passes.max())
    if (last_pass - first_pass + 1) << half_bits > _SMALL_TABLE + 2 * len(draws):
        hash_halves = partial(_hash_halves, half_bits)
        return _permute(offsets, _pass_keys(passes, salt), size, half_bits, hash_halves)

    # There are so few halves that all are hashed ahead, which saves most of the calls to NumPy.
    keys = _pass_keys(np.arange(first_pass, last_pass + 1), salt)[:, None]
    rounds = np.arange(_ROUNDS)[:, None, None]
    tables = list(_hash_halves(half_bits, rounds, keys, np.arange(1 << half_bits)))

    def look_up(number: int, table_starts: np.ndarray, halves: np.ndarray) -> np.ndarray:
        return tables[number].take(table_starts + halves)

    return _permute(offsets, (passes - first_pass) << half_bits, size, half_bits, look_up)


def shuffled_within(offsets: np.ndarray, edges: np.ndarray, key: ShuffleKey) -> np.ndarray:
    """Shuffles offsets in a pass, so that each stays between the same two `edges`."""
    moved = np.empty_like(offsets)
    for window, indexes in group_indexes(np.searchsorted(edges, offsets, "right") - 1):
        start, stop = edges[window : window + 2].tolist()
        moved[indexes] = start + shuffled(offsets[indexes] - start, stop - start, (*key, window))
    return moved


class WindowedPass:
    """One pass under `shuffle_window`: it shuffles the shards, and then each window's rows.

    shards    [2 0] [3 1]        with a window of 2, no more than two are needed at a time
    """

    def __init__(self, first_rows: np.ndarray, window_shards: int, key: ShuffleKey) -> None:
        """`first_rows` has the id of each shard's first row, and then the number of rows."""
        shard_count = len(first_rows) - 1
        self._window_shards = window_shards
        self._key = key
        self._shards = shuffled(np.arange(shard_count), shard_count, key)
        self._shard_turns = np.argsort(self._shards)
        self._first_rows = first_rows[self._shards]
        # The offsets in the pass at which each shard starts, and at which each window does.
        self._shard_starts = np.append(0, np.diff(first_rows)[self._shards].cumsum())
        self.edges = np.append(self._shard_starts[:-1:window_shards], self._shard_starts[-1])

    def row_ids(self, offsets: np.ndarray) -> np.ndarray:
        """Returns the row at each of these offsets in the pass."""
        moved = shuffled_within(offsets, self.edges, self._key)
        turns = np.searchsorted(self._shard_starts, moved, "right") - 1
        return np.asarray(self._first_rows[turns] + moved - self._shard_starts[turns])

    def window_of(self, shard: int) -> int:
        """Returns the number of the window in which this pass reads the shard."""
        return int(self._shard_turns[shard]) // self._window_shards

    def shards_of(self, window: int) -> list[int]:
        """Returns the window's shards, or none if the pass has no such window."""
        start = window * self._window_shards
        return list(self._shards[start : start + self._window_shards].tolist())


class Shuffler:
    """The passes over one dataset, which are shuffled whole or `window` shards at a time."""

    def __init__(self, first_rows: Sequence[int], window: int | None) -> None:
        """`first_rows` has the id of each shard's first row, and then the number of rows."""
        self._first_rows = first_rows
        self._rows = first_rows[-1]
        self._window = window
        # The windowed passes that `row_ids` last used.
        self.passes: dict[ShuffleKey, WindowedPass] = {}

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"passes": {}}

    def row_ids(self, draws: np.ndarray, key: ShuffleKey | None) -> np.ndarray:
        """Returns the row of each draw, counting through all passes. No key means no shuffle."""
        if key is None:
            self.passes = {}
            return draws % self._rows
        if not self._window:
            return shuffled(draws, self._rows, key)

        pass_numbers, offsets = np.divmod(draws, self._rows)
        row_ids = np.empty_like(draws)
        passes = {}
        for pass_number, indexes in group_indexes(pass_numbers):
            pass_key = (*key, pass_number)
            passes[pass_key] = self._windowed_pass(pass_key)
            row_ids[indexes] = passes[pass_key].row_ids(offsets[indexes])
        self.passes = passes
        return row_ids

    def window_edges(self, pass_number: int, key: ShuffleKey) -> np.ndarray:
        """Returns the offsets in a pass between which rows can move without using more shards."""
        if not self._window:
            return np.array([0, self._rows])
        return self._windowed_pass((*key, pass_number)).edges

    def _windowed_pass(self, key: ShuffleKey) -> WindowedPass:
        assert self._window is not None
        if key in self.passes:
            return self.passes[key]
        return WindowedPass(np.array(self._first_rows), self._window, key)


def group_indexes(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each distinct value with its indexes: [7, 3, 7] gives (3, [1]) and (7, [0, 2])."""
    if not len(values):
        return
    keys = values - values.min()
    keys = keys.astype(np.min_scalar_type(keys.max()))  # NumPy sorts narrow types much faster.
    order = keys.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(keys[order])) + 1
    for start, stop in pairwise([0, *starts.tolist(), len(order)]):
        yield int(values[order[start]]), order[start:stop]


def _permute(
    values: np.ndarray,
    keys: np.ndarray,
    size: int,
    half_bits: int,
    hash_halves: Callable[[int, np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """A Feistel network. `hash_halves` is given a round's number, and keys with their halves.

    It permutes the numbers of `2 * half_bits` bits. So each value goes through it again and again
    until it is below `size`, which stays one-to-one.
    """
    pending = np.arange(len(values))
    while len(pending):
        left, right = np.divmod(values[pending], 1 << half_bits)
        pending_keys = keys[pending]
        for number in range(_ROUNDS):
            left, right = right, left ^ hash_halves(number, pending_keys, right)
        values[pending] = moved = (left << half_bits) | right
        pending = pending[moved >= size]
    return values


def _pass_keys(passes: np.ndarray, salt: np.uint64) -> np.ndarray:
    return _scramble(_scramble(passes.view(np.uint64)) ^ salt)


def _hash_halves(
    half_bits: int, round_number: int | np.ndarray, keys: np.ndarray, halves: np.ndarray
) -> np.ndarray:
    hashes = _scramble(keys ^ (halves ^ (round_number << 32)).view(np.uint64))
    return hashes.view(np.int64) & ((1 << half_bits) - 1)


def _scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
