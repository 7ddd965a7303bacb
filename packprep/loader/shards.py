"""Finds the shard that holds a row, and decides which shards stay mapped into memory.

A shard is mapped when it is first needed, from the dataset's folder or from the cache of a remote
dataset. Past the limits below the oldest mappings go, and single rows are read from those files.
"""

from bisect import bisect_right
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from packprep.formats.cache import ShardCache
from packprep.formats.checksums import ChecksumList, Checksums
from packprep.formats.columns import Column
from packprep.formats.manifest import ShardInfo
from packprep.formats.shard import Shard, map_shard
from packprep.formats.shard_parts import UnmappedShard, read_header
from packprep.storage.checksum import require_intact
from packprep.storage.paths import Location

# These hold for all datasets of a process together. A mapping needs no file descriptor, but Linux
# allows only 65,530 mappings, and their page tables take up to a 500th of what is mapped.
MAX_MAPPED_SHARDS = 32_768
MAX_MAPPED_BYTES = 128 << 30
_REMOTE_READERS = 32
_open_datasets: "WeakValueDictionary[int, OpenShards]" = WeakValueDictionary()


class OpenShards:
    """The shards of one dataset, as far as this process has opened them."""

    def __init__(self, checksums: Checksums, cache: ShardCache | None, windowed: bool) -> None:
        """A remote dataset has a `cache`. A `windowed` one is read a few shards at a time."""
        self._checksums = checksums
        self._cache = cache
        self._windowed = windowed
        self._infos = checksums.manifest.shards
        self._columns = checksums.manifest.columns
        self._largest_bytes = max(info.bytes for info in self._infos)
        # The id of each shard's first row, and then the number of rows.
        self.first_rows = checksums.manifest.row_offsets
        self._mapped: OrderedDict[int, Shard] = OrderedDict()
        self._unmapped: dict[int, UnmappedShard] = {}
        self._row_checksums: dict[int, ChecksumList] = {}
        self._last_opened = -1
        self._last_missed = -1
        _open_datasets[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with nothing open, since pickling a mapping would copy the whole shard."""
        return type(self), (self._checksums, self._cache, self._windowed)

    def find_rows(self, row_ids: list[int]) -> list[tuple[Shard, int]]:
        """Calls `find_row` for each of these rows."""
        return list(map(self.find_row, row_ids))

    def find_row(self, row_id: int) -> tuple[Shard, int]:
        """Returns a shard that holds the row, and the row's index in it."""
        number = bisect_right(self.first_rows, row_id) - 1
        row = row_id - self.first_rows[number]
        if number in self._mapped:
            return self._mapped[number], row
        # Mapping a shard again pays only if its next rows will be read too.
        more_will_follow = self._windowed or number == self._last_missed
        self._last_missed = number
        if number in self._unmapped and not more_will_follow:
            return self._unmapped[number].read_row(row), 0
        return self._map(number), row

    def recheck_row(self, row_id: int) -> None:
        """Checks the whole shard of a row that failed its check, and raises if it is damaged."""
        number = bisect_right(self.first_rows, row_id) - 1
        self._mapped.pop(number, None)
        self._unmapped.pop(number, None)
        self._checksums_of(number).recompute()

    def _map(self, number: int) -> Shard:
        shard = self._open(number)
        checksums = self._checksums_of(number).read(0, self._infos[number].rows)
        shard = replace(shard, checksums=checksums.data)
        _make_room_for_a_mapping()
        self._mapped[number] = shard
        return shard

    def _open(self, number: int) -> Shard:
        cache = self._cache
        if cache is None:
            assert isinstance(self._checksums.folder, Path)
            return map_shard(self._checksums.folder, self._infos[number], self._columns)

        shard = cache.open(self._infos[number], self._columns)
        # A file that the cache has evicted keeps its disk space for as long as it is mapped.
        while self._mapped:
            oldest = self._infos[next(iter(self._mapped))]
            if len(self._mapped) <= cache.capacity and cache.holds(oldest):
                break
            self._unmap_oldest()
        reads_in_order = not self._windowed and number == self._last_opened + 1
        if reads_in_order and cache.capacity > 2:
            cache.prefetch(self._infos[number + 1 : number + 2])
        self._last_opened = number
        return shard

    def _unmap_oldest(self) -> None:
        number, shard = self._mapped.popitem(last=False)
        if self._cache is None:  # A file in the cache may go at any time, so it is opened anew.
            self._unmapped[number] = UnmappedShard(shard, self._checksums_of(number))

    def _checksums_of(self, number: int) -> ChecksumList:
        if number not in self._row_checksums:
            info = self._infos[number]
            # A bound method would make a cycle, and the mappings would then outlive the dataset.
            origin = self._cache or self._checksums.folder
            compute = partial(_compute_row_checksums, origin, info, self._columns)
            self._row_checksums[number] = self._checksums.of_rows(info, compute)
        return self._row_checksums[number]


class RemoteShards(OpenShards):
    """Fetches single rows from the store. A cache too small for all would fetch whole shards."""

    def find_rows(self, row_ids: list[int]) -> list[tuple[Shard, int]]:
        numbers = [bisect_right(self.first_rows, row_id) - 1 for row_id in row_ids]
        for number in set(numbers) - self._unmapped.keys():
            info, checksums = self._infos[number], self._checksums_of(number)
            # An old dataset's are computed from the whole shard, which only one thread should do.
            checksums.read(0, 1)
            header = read_header(self._checksums.checked_file(info), info, self._columns)
            self._unmapped[number] = UnmappedShard(header, checksums)
        with ThreadPoolExecutor(_REMOTE_READERS) as threads:
            return list(threads.map(self._fetch_row, numbers, row_ids))

    def _fetch_row(self, number: int, row_id: int) -> tuple[Shard, int]:
        url = self._checksums.folder / self._infos[number].name
        return self._unmapped[number].fetch_row(url, row_id - self.first_rows[number]), 0


def _compute_row_checksums(
    origin: ShardCache | Location, info: ShardInfo, columns: tuple[Column, ...]
) -> list[np.ndarray]:
    """Reads the whole shard, and raises if it is not the one that the manifest lists."""
    if isinstance(origin, ShardCache):
        return [origin.load(info, columns).compute_checksums()]
    assert isinstance(origin, Path)
    checksums = map_shard(origin, info, columns).compute_checksums()
    require_intact(origin / info.name, info, origin)
    return [checksums]


def _make_room_for_a_mapping() -> None:
    """While the process is at a limit, the dataset with the most mappings gives up its oldest."""
    # Another thread may open a dataset meanwhile, and only `valuerefs` takes a snapshot.
    snapshot = [reference() for reference in _open_datasets.valuerefs()]
    datasets = [shards for shards in snapshot if shards is not None]
    while (
        sum(len(shards._mapped) for shards in datasets) >= MAX_MAPPED_SHARDS
        or sum(len(shards._mapped) * shards._largest_bytes for shards in datasets)
        >= MAX_MAPPED_BYTES
    ):
        max(datasets, key=lambda shards: len(shards._mapped))._unmap_oldest()
