"""The rows of one built dataset, memory-mapped: any of them in constant time."""

import warnings
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.manifest import MANIFEST, TOKENIZER, read_manifest
from packprep.formats.row_counts import RowCounts
from packprep.formats.shard import Shard, read_shard
from packprep.loader.cache import ShardCache
from packprep.loader.order import WindowedPass, shuffled
from packprep.loader.source import RowLayout, RowSource
from packprep.storage.paths import Location, Url

# A mapping holds no descriptor, but Linux allows a process only 65,530 mappings.
MAX_MAPPED_SHARDS = 1024


class StoredRows(RowSource):
    def __init__(
        self, path: Location, shuffle_window: int | None, cache_dir: Path | None, cache_bytes: int
    ) -> None:
        self.path = path
        self.manifest = manifest = read_manifest(self.path)
        self._first_rows = [0, *accumulate(shard.rows for shard in manifest.shards)]
        self.stored_rows = self._first_rows[-1]
        self.tokenizer, self.fingerprint = manifest.tokenizer, manifest.fingerprint
        self._window = shuffle_window
        if shuffle_window:  # A state saved under one order means nothing under another.
            self.fingerprint += f"-window{shuffle_window}"
        self.layout = RowLayout(
            seq_len=manifest.seq_len,
            align=manifest.align,
            max_segments=manifest.stats.segments_per_row.max,
            pairs=manifest.pairs,
            labelled=manifest.labelled,
            kept=manifest.kept_columns,
        )
        self._cache = None
        if isinstance(self.path, Url):
            largest = max(shard.bytes for shard in manifest.shards)
            self._cache = ShardCache(self.path, cache_dir, cache_bytes, largest)
        self._reset()

    def _reset(self) -> None:
        self._mapped: dict[int, Shard] = {}
        self._last_opened = -1
        self._stamp: tuple[int, int] | None = None
        self._counts = RowCounts(self.path, len(self))
        self._passes: dict[tuple[int, ...], WindowedPass] = {}
        self._prefetched: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.stored_rows

    def row_id_at(self, index: int) -> int:
        return index

    def tokenizer_json(self) -> bytes | None:
        file = self.path / TOKENIZER
        return file.read_bytes() if file.is_file() else None

    def row_ids(self, positions: np.ndarray, key: tuple[int, ...] | None) -> np.ndarray:
        if key is None:
            self._passes = {}
            return positions % len(self)
        if not self._window:
            self._warn_if_thrashing(len(self.manifest.shards))
            return shuffled(positions, len(self), key)
        self._warn_if_thrashing(min(self._window, len(self.manifest.shards)))
        passes, places = np.divmod(positions, len(self))
        known, self._passes, ids = self._passes, {}, np.empty_like(positions)
        for number in np.unique(passes).tolist():
            name = (*key, number)
            order = known.get(name) or WindowedPass(np.array(self._first_rows), self._window, name)
            ids[passes == number] = order.row_ids(places[passes == number])
            self._passes[name] = order
        return ids

    def _warn_if_thrashing(self, needed: int) -> None:
        if self._cache and self._cache.capacity < needed:
            warnings.warn(
                f"{self.path}: the shuffle draws on {needed:,} shards at once but the cache holds "
                f"{self._cache.capacity:,}, so shards will be downloaded again and again. Raise "
                f"cache_bytes, or pass shuffle_window={max(1, self._cache.capacity // 3)}.",
                stacklevel=1,
            )

    def prefetch(self, row_ids: np.ndarray) -> None:
        if not (self._cache and self._window and self._passes and len(row_ids)):
            return
        name, order = next(iter(self._passes.items()))
        window = order.window_of(bisect_right(self._first_rows, row_ids[0]) - 1)
        if self._prefetched != (*name, window):
            self._prefetched = (*name, window)
            # Slower readers may still be in the last window, which must not be evicted.
            ahead = [window, window + 1][: max(0, self._cache.capacity // self._window - 1)]
            shards = self.manifest.shards
            self._cache.prefetch(shards[n] for w in ahead for n in order.shards_of(w))

    def row_counts(self, row_ids: np.ndarray) -> np.ndarray:
        counts = self._counts.take(row_ids)
        self._require_unchanged()
        return counts

    def _require_unchanged(self) -> None:
        """Files are opened late and by name, so a rebuild would slip in other rows."""
        if isinstance(self.path, Url):
            return  # Every download is held to its checksum.
        file = self.path / MANIFEST
        try:
            status = file.stat()
            stamp = status.st_ino, status.st_mtime_ns
        except (FileNotFoundError, NotADirectoryError):
            stamp = None
        if stamp is None or stamp != self._stamp:
            if stamp is None or read_manifest(self.path).shards != self.manifest.shards:
                raise PackprepError(
                    f"{self.path} was rebuilt or removed while in use. Open it again."
                )
            self._stamp = stamp

    def find_row(self, row_id: int) -> tuple[Shard, int]:
        number = bisect_right(self._first_rows, row_id) - 1
        return self._mapped.get(number) or self._map(number), row_id - self._first_rows[number]

    def _map(self, number: int) -> Shard:
        shard = self._open(number)
        for oldest in list(self._mapped)[: max(0, len(self._mapped) + 1 - MAX_MAPPED_SHARDS)]:
            self._mapped.pop(oldest, None)
        self._mapped[number] = shard
        return shard

    def _open(self, number: int) -> Shard:
        shards, cache = self.manifest.shards, self._cache
        if cache is None:
            self._require_unchanged()
            return read_shard(Path(str(self.path)), shards[number], self.layout.columns)
        shard = cache.open(shards[number], self.layout.columns)
        # An evicted file keeps its disk space for as long as it is mapped.
        self._mapped = {n: s for n, s in self._mapped.items() if cache.holds(shards[n])}
        if not self._window and number == self._last_opened + 1 and cache.capacity > 2:
            cache.prefetch(shards[number + 1 : number + 2])
        self._last_opened = number
        return shard

    # Pickling a mapping would copy the whole shard into each worker.
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_mapped", "_counts", "_passes"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()
