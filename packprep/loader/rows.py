"""The rows behind a dataset: which are where, what they count, and checked copies of them.

`RowSource` is all that the loader asks of a dataset. `StoredRows` is the source of one built
dataset, and `MixedRows`, in mix.py, joins several of those.
"""

import copy
import operator
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from packprep.formats.cache import ShardCache
from packprep.formats.checksums import Checksums
from packprep.formats.columns import DOC_IDS, IMAGE_IDS, IMAGES, Column, dataset_columns
from packprep.formats.documents import FoundIds, find_doc_ids, find_ids
from packprep.formats.manifest import StoredTokenizer, read_manifest, stored_tokenizer
from packprep.formats.row_counts import RowCounts
from packprep.formats.segments import Segments
from packprep.formats.shard import DamagedRow, Shard, copy_rows
from packprep.formats.shard_parts import SegmentTable, read_segment_tables
from packprep.images.store import ImageStore
from packprep.loader.blanking import Exclusion, blank_segments
from packprep.loader.shards import OpenShards, RemoteShards
from packprep.ordering.order import WINDOW_SUFFIX, MixSchedule
from packprep.ordering.shuffle import ShuffleKey, Shuffler, group_indexes
from packprep.storage.paths import Location, Url, as_location

if TYPE_CHECKING:
    from torch import Tensor

CACHE_BYTES = 20 << 30


@dataclass(frozen=True, kw_only=True)
class RowLayout:
    """What holds for every row of a dataset or a mix. The manifest describes each entry."""

    seq_len: int
    align: int
    max_segments: int
    pairs: bool
    labelled: bool
    kept: tuple[Column, ...] = ()
    features: frozenset[str] = frozenset()
    processor: dict[str, Any] | None = field(default=None, hash=False)
    max_row_keys: int = 0
    tokenizer: StoredTokenizer | None = None

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """The columns that these rows may have."""
        return dataset_columns(self.labelled, self.kept, self.features)

    @cached_property
    def feature_columns(self) -> tuple[Column, ...]:
        """Those of the columns that belong to a feature."""
        return tuple(column for column in self.columns if column.feature)


class RowSource(ABC):
    """A stored dataset or a mix. Row ids count through its stored datasets, one after another."""

    layout: RowLayout
    schedule: MixSchedule
    # This identifies the rows and their order. Excluding documents does not change it.
    fingerprint: str
    # What was mixed, which may be other mixes. A stored dataset has no parts.
    parts: Sequence["RowSource"] = ()
    # The parts' names, if the user has given them any.
    names: Sequence[str] = ()
    # The id of each stored dataset's first row.
    first_ids: Sequence[int] = (0,)

    def __len__(self) -> int:
        """The number of rows in an epoch."""
        return self.schedule.rows

    @property
    def tokenizer(self) -> StoredTokenizer | None:
        """The tokenizer that made the ids, if the build had one."""
        return self.layout.tokenizer

    @property
    @abstractmethod
    def datasets(self) -> "list[StoredRows]":
        """The stored datasets, through all mixes of mixes."""

    @abstractmethod
    def row_ids(self, draws: np.ndarray, key: ShuffleKey | None) -> np.ndarray:
        """Returns the row of each draw, counting through all passes. No key means no shuffle."""

    @abstractmethod
    def row_counts(self, row_ids: np.ndarray) -> np.ndarray:
        """Returns a `ROW_DTYPE` record for each row, less the excluded targets and segments."""

    @abstractmethod
    def row_samples(self, row_ids: np.ndarray) -> np.ndarray:
        """Returns how many of each row's segments have a target."""

    @abstractmethod
    def prefetch(self, row_ids: np.ndarray) -> None:
        """Says that the loader has come to these rows, so that downloads can run ahead of it."""

    @abstractmethod
    def _find_shards(self, row_ids: list[int]) -> list[tuple[Shard, int]]:
        """Returns a shard that holds each row, and the row's index in it."""

    @abstractmethod
    def _recheck_row(self, row_id: int) -> None:
        """Checks the whole shard of a row that failed its check, and raises if it is damaged."""

    @abstractmethod
    def _amend(self, rows: Segments, row_ids: list[int], row_segments: list[int]) -> None:
        """Changes a copy of these rows wherever a batch must differ from what is stored."""

    def layout_between(self, start: int, stop: int) -> RowLayout:
        """Returns a layout that holds for the rows at these positions of the schedule."""
        return self.layout

    @property
    def phase_seq_lens(self) -> list[int]:
        """The longest row that each phase of the schedule may have."""
        return [self.layout.seq_len]

    def _row_id_at(self, index: int) -> int:
        return index

    def row_at(self, index: int) -> Segments:
        """Returns a copy of the row that `dataset[index]` stands for."""
        index = operator.index(index)
        rows = self.schedule.rows
        if not -rows <= index < rows:
            raise IndexError(f"There is no row {index:,}: the dataset has {rows:,} rows.")
        ((row, _),) = self.read_batches([self._row_id_at(index % rows)])
        return row

    def read_rows(self, *batches: list[int]) -> list[Segments]:
        """Returns, for each list of row ids, a copy of those rows end to end."""
        return [rows for rows, _ in self.read_batches(*batches)]

    def read_batches(self, *batches: list[int]) -> list[tuple[Segments, list[int]]]:
        """As `read_rows`, and gives with each copy the number of segments in each of its rows."""
        copies, all_row_segments = self._copy_checked(batches)
        results = []
        start = 0
        for rows, row_ids in zip(copies, batches, strict=True):
            row_segments = all_row_segments[start : start + len(row_ids)]
            start += len(row_ids)
            self._amend(rows, row_ids, row_segments)
            results.append((rows, row_segments))
        return results

    def _copy_checked(self, batches: Sequence[list[int]]) -> tuple[list[Segments], list[int]]:
        """A row that fails gets a second chance: its checksum or a cached copy may be at fault."""
        row_ids = list(chain(*batches))
        sizes = list(map(len, batches))
        rechecked = set()
        while True:
            try:
                shards = self._find_shards(row_ids)
                return copy_rows(shards, self.layout.columns, self.layout.seq_len, sizes)
            except DamagedRow as error:
                if error.index in rechecked:
                    raise
                index = error.index
            rechecked.add(index)
            self._recheck_row(row_ids[index])

    def read_image(self, image: int) -> bytes:
        """Returns the image's file. Its id is a hash of the file, so any dataset's copy will do."""
        holders = (dataset for dataset in self.datasets if image in dataset.images)
        # If none holds it, the first one raises the error.
        return next(holders, self.datasets[0]).images.read(image)

    def make_pixels(self, rows: Segments) -> "dict[str, Tensor] | None":
        """Returns the processor's outputs for these rows, or None for a dataset of text."""
        if self.layout.processor is None:
            return None
        from packprep.images.batch import make_batch_pixels  # This loads torch.

        ids = rows.per_token.get(IMAGE_IDS.name, np.zeros(0))
        files = [self.read_image(image) for image in ids[ids > 0].tolist()]
        return make_batch_pixels(self.layout.processor, files)


class StoredRows(RowSource):
    """The rows of one built dataset, any of them in constant time. Its positions are its draws."""

    # Whether the user has said that their loop attends to shared prefixes.
    honours_shared_prefixes = False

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
        self.layout = RowLayout(
            seq_len=manifest.seq_len,
            align=manifest.align,
            max_segments=manifest.stats.segments_per_row.max,
            pairs=manifest.pairs,
            labelled=manifest.labelled,
            kept=manifest.kept_columns,
            features=manifest.features,
            processor=manifest.processor if IMAGES in manifest.features else None,
            max_row_keys=manifest.max_row_keys,
            tokenizer=stored_tokenizer(manifest, str(self.path)),
        )
        self.schedule = MixSchedule(rows=manifest.rows)
        self.fingerprint = manifest.fingerprint
        if shuffle_window:  # A state that was saved under one order means nothing under another.
            self.fingerprint += f"{WINDOW_SUFFIX}{shuffle_window}"
        self._window = shuffle_window

        cache_folder = Path(cache_dir).expanduser().absolute() if cache_dir else None
        self._cache = None
        if isinstance(self.path, Url):
            largest_bytes = max(shard.bytes for shard in manifest.shards)
            self._cache = ShardCache(self.path, cache_folder, int(cache_bytes), largest_bytes)
        self._checksums = Checksums(self.path, manifest, cache_folder)
        self.shards = OpenShards(self._checksums, self._cache, windowed=bool(shuffle_window))
        self.images = ImageStore(self.path, manifest)
        self.exclusion: Exclusion | None = None
        self.prefetches = bool(self._cache and shuffle_window)

        self._shuffler = Shuffler(self.shards.first_rows, shuffle_window)
        # The window that was last prefetched.
        self._prefetched: tuple[ShuffleKey, int] | None = None
        # For each shard that has been counted, the samples in each of its rows.
        self._samples: dict[int, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what was read or computed so far, which a worker has no use for."""
        state: dict[str, Any] = self.__dict__ | {"_prefetched": None, "_samples": {}}
        state.pop("_counts", None)
        return state

    @property
    def datasets(self) -> "list[StoredRows]":
        return [self]

    # Order

    def row_size(self, unit: str) -> float:
        """Returns the mean rows, tokens or targets of a row, excluded documents included."""
        return float(sum(getattr(shard, unit) for shard in self.manifest.shards) / len(self))

    def row_ids(self, draws: np.ndarray, key: ShuffleKey | None) -> np.ndarray:
        if key is not None:
            self._warn_if_cache_is_too_small()
        return self._shuffler.row_ids(draws, key)

    def window_edges(self, pass_number: int, key: ShuffleKey) -> np.ndarray:
        """Returns the offsets in a pass between which rows can move without using more shards."""
        return self._shuffler.window_edges(pass_number, key)

    def _warn_if_cache_is_too_small(self) -> None:
        shards = len(self.manifest.shards)
        needed = min(self._window or shards, shards)
        if self._cache and self._cache.capacity < needed:
            warnings.warn(
                f"{self.path}: the shuffle draws on {needed:,} shards at once but the cache holds "
                f"{self._cache.capacity:,}, so shards will be downloaded again and again. Raise "
                f"cache_bytes, or pass shuffle_window={max(1, self._cache.capacity // 3)}.",
                stacklevel=1,
            )

    def prefetch(self, row_ids: np.ndarray) -> None:
        # Where a plan spans two passes, these rows may be of either, and the wrong one's windows
        # would push the right one's out of the cache.
        if not (self._cache and self._window and len(self._shuffler.passes) == 1 and len(row_ids)):
            return
        ((pass_key, windowed_pass),) = self._shuffler.passes.items()
        window = windowed_pass.window_of(int(self._shards_of(row_ids[:1])[0]))
        if self._prefetched == (pass_key, window):
            return
        self._prefetched = (pass_key, window)
        # The cache must keep room for the window before, which slower readers may still be in.
        spare_windows = self._cache.capacity // self._window - 1
        for ahead in range(min(spare_windows, 2)):
            numbers = windowed_pass.shards_of(window + ahead)
            self._cache.prefetch([self.manifest.shards[number] for number in numbers])

    # What is known of rows without reading their tokens

    @cached_property
    def _counts(self) -> RowCounts:
        return RowCounts(self._checksums)

    def row_counts(self, row_ids: np.ndarray) -> np.ndarray:
        counts = self._counts.take(row_ids)
        if self.exclusion:
            self.exclusion.discount(counts, row_ids, self._shards_of(row_ids))
        return counts

    def row_samples(self, row_ids: np.ndarray) -> np.ndarray:
        indexes_by_shard = dict(group_indexes(self._shards_of(row_ids)))
        uncounted = [number for number in indexes_by_shard if number not in self._samples]
        if uncounted:
            counts = read_segment_tables(self.path, self.manifest, uncounted, self._count_samples)
            self._samples.update(zip(uncounted, counts, strict=True))
        samples = np.empty(len(row_ids), np.int64)
        for number, indexes in indexes_by_shard.items():
            rows = row_ids[indexes] - self.shards.first_rows[number]
            samples[indexes] = self._samples[number][rows]
        return samples

    def _count_samples(self, table: SegmentTable) -> np.ndarray:
        is_sample = table.targets > 0
        if self.exclusion:
            is_sample &= ~self.exclusion.excludes(table.doc_ids)
        return table.sum_rows(is_sample)

    def row_documents(self, row_ids: np.ndarray) -> list[list[int]]:
        """Returns the doc ids in each row, without the excluded ones."""
        indexes_by_shard = dict(group_indexes(self._shards_of(row_ids)))
        documents: list[list[int]] = [[] for _ in row_ids]

        def fill_in(table: SegmentTable) -> None:
            for index in indexes_by_shard[table.number]:
                doc_ids = table.doc_ids_of(int(row_ids[index]))
                if self.exclusion:
                    doc_ids = doc_ids[~self.exclusion.excludes(doc_ids)]
                documents[index] = doc_ids.tolist()

        read_segment_tables(self.path, self.manifest, list(indexes_by_shard), fill_in)
        return documents

    def _shards_of(self, row_ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.shards.first_rows, row_ids, "right") - 1

    # Reading

    @property
    def remote_bytes(self) -> int:
        """The room that all the shards would take in the cache."""
        return sum(shard.bytes for shard in self.manifest.shards) if self._cache else 0

    def for_scattered_reads(self, kept: tuple[Column, ...], remote_bytes: int) -> "StoredRows":
        """Returns the rows as stored, for a reader that needs every shard all the time.

        Their `kept` columns get these types. The reader has `remote_bytes` of shards in all.
        """
        rows = copy.copy(self)
        rows.exclusion = None
        rows.layout = replace(self.layout, kept=kept)
        if self._cache and self._cache.limit < remote_bytes:
            rows.shards = RemoteShards(self._checksums, self._cache, windowed=False)
        else:
            rows.shards = OpenShards(self._checksums, self._cache, windowed=False)
        return rows

    def _find_shards(self, row_ids: list[int]) -> list[tuple[Shard, int]]:
        return self.shards.find_rows(row_ids)

    def _recheck_row(self, row_id: int) -> None:
        self.shards.recheck_row(row_id)

    def _amend(self, rows: Segments, row_ids: list[int], row_segments: list[int]) -> None:
        if self.exclusion:
            excluded = self.exclusion.excludes(rows.per_segment[DOC_IDS.name])
            blank_segments(rows, excluded, self.layout.columns)

    # Excluded documents

    @property
    def excluded_doc_ids(self) -> np.ndarray:
        """The doc ids that have been turned into padding, in order."""
        return self.exclusion.doc_ids if self.exclusion else np.zeros(0, np.int64)

    def exclude_records(self, ids: set[str]) -> FoundIds:
        """Excludes the records that have these ids in the input, and says which it found."""
        found = find_ids(self.path, self.manifest, ids)
        self._set_exclusion(found)
        return found

    def exclude_as_well(self, doc_ids: np.ndarray) -> None:
        """Excludes these doc ids too, which an earlier part of the run had excluded."""
        all_doc_ids = np.union1d(self.excluded_doc_ids, doc_ids)
        if len(all_doc_ids) > len(self.excluded_doc_ids):
            self._set_exclusion(find_doc_ids(self.path, self.manifest, all_doc_ids))

    def _set_exclusion(self, found: FoundIds) -> None:
        if len(found.doc_ids):
            self.exclusion = Exclusion(self.path, self.manifest, found)
            self._samples = {}
