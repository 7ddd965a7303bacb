"""The rows of one built dataset, memory-mapped: any of them in constant time."""

import os
import warnings
from bisect import bisect_right
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from packprep.formats.cache import ShardCache
from packprep.formats.checksums import ChecksumList, Checksums
from packprep.formats.columns import DOC_IDS, IMAGES, Column
from packprep.formats.exclusion import blank_segments
from packprep.formats.id_lookup import FoundIds, find_doc_ids, find_ids
from packprep.formats.images import ImageStore
from packprep.formats.manifest import ShardInfo, read_manifest
from packprep.formats.outline import Outline, read_outlines
from packprep.formats.row_counts import RowCounts
from packprep.formats.segments import Segments
from packprep.formats.shard import Shard, read_shard
from packprep.formats.tokenizer import stored_tokenizer
from packprep.formats.unmapped import UnmappedShard
from packprep.loader.excluded import ExcludedDocuments
from packprep.loader.source import RowLayout, RowSource
from packprep.order.blend import Blend
from packprep.order.shuffle import WindowedPass, shuffled
from packprep.storage.checksum import require_intact
from packprep.storage.paths import Location, Url, as_location

CACHE_BYTES = 20 << 30
# For all datasets of a process together. A mapping holds no descriptor, but Linux allows only
# 65,530 of them, and their page tables take up to a 500th of what is mapped.
MAX_MAPPED_SHARDS, MAX_MAPPED_BYTES = 32_768, 128 << 30
_in_use: "WeakValueDictionary[int, StoredRows]" = WeakValueDictionary()


class StoredRows(RowSource):
    exclusion: ExcludedDocuments | None = None
    sources = ()

    def __init__(
        self,
        path: str | os.PathLike[str],
        shuffle_window: int | None,
        cache_dir: str | os.PathLike[str] | None,
        cache_bytes: int,
    ) -> None:
        location = as_location(path)
        self.path: Location = location if isinstance(location, Url) else location.absolute()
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
            features=manifest.features,
            processor=manifest.processor if IMAGES in manifest.required_features else None,
            max_row_keys=manifest.max_row_keys,
            tokenizer=stored_tokenizer(manifest, str(self.path)),
        )
        self._largest = max(shard.bytes for shard in manifest.shards)
        self._cache = None
        folder = Path(cache_dir).expanduser().absolute() if cache_dir else None
        if isinstance(self.path, Url):
            self._cache = ShardCache(self.path, folder, int(cache_bytes), self._largest)
        self._checksums = Checksums(self.path, manifest, folder)
        self._reset()

    def _reset(self) -> None:
        self._mapped: OrderedDict[int, Shard] = OrderedDict()
        self._unmapped: dict[int, UnmappedShard] = {}
        self._last_opened = self._last_missed = -1
        self._row_checksums: dict[int, ChecksumList] = {}
        self._counts = RowCounts(self._checksums)
        self._samples: dict[int, np.ndarray] = {}
        self.images = ImageStore(self.path, self.manifest)
        self.blend, self.first_ids = Blend(rows=self.stored_rows), [0, self.stored_rows]
        self.prefetches = bool(self._cache and self._window)
        self._passes: dict[tuple[int, ...], WindowedPass] = {}
        self._prefetched: tuple[int, ...] = ()
        _in_use[id(self)] = self

    @property
    def datasets(self) -> "list[StoredRows]":
        return [self]

    def exclude(self, ids: set[str]) -> FoundIds:
        found = find_ids(self.path, self.manifest, ids)
        self._set_exclusion(found)
        return found

    @property
    def excluded_doc_ids(self) -> np.ndarray:
        return self.exclusion.doc_ids if self.exclusion else np.zeros(0, np.int64)

    def exclude_as_well(self, doc_ids: np.ndarray) -> None:
        """Adds the documents that an earlier part of the run excluded."""
        every = np.union1d(self.excluded_doc_ids, doc_ids)
        if len(every) > len(self.excluded_doc_ids):
            self._set_exclusion(find_doc_ids(self.path, self.manifest, every))

    def _set_exclusion(self, found: FoundIds) -> None:
        if len(found.doc_ids):
            self.exclusion = ExcludedDocuments(self.path, self.manifest, found)
            self._reset()

    def row_size(self, unit: str) -> float:
        """The mean rows, tokens or targets of a row as stored, so that `exclude` moves no row."""
        return float(sum(getattr(shard, unit) for shard in self.manifest.shards) / len(self))

    def row_id_at(self, index: int) -> int:
        return index

    def read_image(self, image: int) -> bytes:
        return self.images.read(image)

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

    def window_edges(self, number: int, key: tuple[int, ...]) -> np.ndarray:
        """The places in this pass between which rows may move without using more shards."""
        if not self._window:
            return np.array([0, len(self)])
        return WindowedPass(np.array(self._first_rows), self._window, (*key, number)).edges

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
        if self.exclusion:
            self.exclusion.discount(counts, row_ids, self._shards_of(row_ids))
        return counts

    def _shards_of(self, row_ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_rows, row_ids, "right") - 1

    def row_samples(self, row_ids: np.ndarray) -> np.ndarray:
        numbers = self._shards_of(row_ids)
        needed = set(numbers.tolist())
        if new := list(needed - self._samples.keys()):
            counts = read_outlines(self.path, self.manifest, new, self._count_samples)
            self._samples.update(zip(new, counts, strict=True))
        samples = np.empty(len(row_ids), np.int64)
        for number in needed:
            own = numbers == number
            samples[own] = self._samples[number][row_ids[own] - self._first_rows[number]]
        return samples

    def _count_samples(self, outline: Outline) -> np.ndarray:
        counted = outline.targets > 0
        if self.exclusion:
            counted &= ~self.exclusion.holds(outline.doc_ids)
        return outline.sum_rows(counted)

    def row_documents(self, row_ids: list[int]) -> list[list[int]]:
        """The doc ids in each row, without the excluded ones."""
        by_shard: dict[int, list[int]] = {}
        for row in row_ids:
            by_shard.setdefault(bisect_right(self._first_rows, row) - 1, []).append(row)

        def read(outline: Outline) -> dict[int, list[int]]:
            found = {row: outline.doc_ids_of(row) for row in by_shard[outline.number]}
            if self.exclusion:
                found = {row: own[~self.exclusion.holds(own)] for row, own in found.items()}
            return {row: own.tolist() for row, own in found.items()}

        each = read_outlines(self.path, self.manifest, list(by_shard), read)
        documents = {row: own for found in each for row, own in found.items()}
        return [documents[row] for row in row_ids]

    def _amend(self, rows: Segments, row_ids: list[int], row_segments: list[int]) -> None:
        if self.exclusion:
            excluded = self.exclusion.holds(rows.per_segment[DOC_IDS.name])
            blank_segments(rows, excluded, self.layout.columns)

    def find_row(self, row_id: int) -> tuple[Shard, int]:
        number = bisect_right(self._first_rows, row_id) - 1
        row = row_id - self._first_rows[number]
        if shard := self._mapped.get(number):
            return shard, row
        # A shard is worth mapping again only for a reader that stays in it.
        stays, self._last_missed = self._window or number == self._last_missed, number
        if number in self._unmapped and not stays:
            return self._unmapped[number].read_row(row), 0
        return self._map(number), row

    def recheck_row(self, row_id: int) -> None:
        number = bisect_right(self._first_rows, row_id) - 1
        self._mapped.pop(number, None)
        self._unmapped.pop(number, None)
        self._checksums_of(number).recompute()

    def _checksums_of(self, number: int) -> ChecksumList:
        if number not in self._row_checksums:
            info = self.manifest.shards[number]
            # It does not refer to this object, whose mappings would then outlive their use.
            compute = partial(
                _compute_checksums, self._cache or self.path, info, self.layout.columns
            )
            self._row_checksums[number] = self._checksums.of_rows(info, compute)
        return self._row_checksums[number]

    def _map(self, number: int) -> Shard:
        shard = self._open(number)
        checksums = self._checksums_of(number).read(0, self.manifest.shards[number].rows)
        shard = replace(shard, checksums=checksums.data)
        _make_room()
        self._mapped[number] = shard
        return shard

    def _unmap_oldest(self) -> None:
        number, shard = self._mapped.popitem(last=False)
        if self._cache is None:  # A cache's file may go at any time.
            self._unmapped[number] = UnmappedShard(shard, self._checksums_of(number))

    def _open(self, number: int) -> Shard:
        shards, cache = self.manifest.shards, self._cache
        if cache is None:
            assert isinstance(self.path, Path)
            return read_shard(self.path, shards[number], self.layout.columns)
        shard = cache.open(shards[number], self.layout.columns)
        # An evicted file keeps its disk space for as long as it is mapped. The oldest go first.
        while self._mapped and (
            len(self._mapped) > cache.capacity or not cache.holds(shards[next(iter(self._mapped))])
        ):
            self._unmap_oldest()
        if not self._window and number == self._last_opened + 1 and cache.capacity > 2:
            cache.prefetch(shards[number + 1 : number + 2])
        self._last_opened = number
        return shard

    # Pickling a mapping would copy the whole shard into each worker.
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(
            ("_mapped", "_unmapped", "_row_checksums", "_counts", "_passes", "_samples")
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()


def _compute_checksums(
    place: ShardCache | Location, info: ShardInfo, columns: tuple[Column, ...]
) -> list[np.ndarray]:
    """Of a shard's rows. It raises if the shard differs from the manifest."""
    if isinstance(place, ShardCache):
        return [place.load(info, columns).compute_checksums()]
    assert isinstance(place, Path)
    checksums = read_shard(place, info, columns).compute_checksums()
    require_intact(place / info.name, info, place)
    return [checksums]


def _make_room() -> None:
    """For one more mapping. The dataset that has most gives up its oldest."""
    datasets = [rows for ref in _in_use.valuerefs() if (rows := ref()) is not None]
    while (
        sum(len(rows._mapped) for rows in datasets) >= MAX_MAPPED_SHARDS
        or sum(len(rows._mapped) * rows._largest for rows in datasets) >= MAX_MAPPED_BYTES
    ):
        max(datasets, key=lambda rows: len(rows._mapped))._unmap_oldest()
