"""The shard-local shuffle: shards in a random order, and rows shuffled within a few at a time."""

import numpy as np

from packprep.loader.order import shuffled


class WindowedPass:
    """One pass over a dataset. Saved loader states depend on this order."""

    def __init__(self, first_rows: np.ndarray, window: int, key: tuple[int, ...]) -> None:
        count = len(first_rows) - 1
        self._window, self._key = window, key
        self._shards = shuffled(np.arange(count), count, key)
        self._places = np.argsort(self._shards)
        self._first_rows = first_rows[self._shards]
        self._starts = np.r_[0, np.cumsum(np.diff(first_rows)[self._shards])]
        self._edges = np.r_[self._starts[:-1:window], self._starts[-1]]

    def row_ids(self, positions: np.ndarray) -> np.ndarray:
        windows = np.searchsorted(self._edges, positions, "right") - 1
        mixed = np.empty_like(positions)
        for number in np.unique(windows).tolist():
            own, (start, stop) = windows == number, self._edges[number : number + 2].tolist()
            mixed[own] = start + shuffled(
                positions[own] - start, stop - start, (*self._key, number)
            )
        places = np.searchsorted(self._starts, mixed, "right") - 1
        return np.asarray(self._first_rows[places] + mixed - self._starts[places])

    def window_of(self, shard: int) -> int:
        return int(self._places[shard]) // self._window

    def shards_of(self, window: int) -> list[int]:
        return list(self._shards[window * self._window : (window + 1) * self._window].tolist())
