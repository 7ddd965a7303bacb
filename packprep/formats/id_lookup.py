"""From records' own ids to their doc ids and shards, a row group of documents.parquet at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packprep.formats.documents import iter_documents, read_footer
from packprep.formats.manifest import Manifest
from packprep.formats.statistics import DUPLICATE
from packprep.storage.paths import Location


class FoundIds(NamedTuple):
    # Sorted
    doc_ids: np.ndarray
    # Those that may hold the documents
    shards: list[int]
    # The ids that no record has, and those of records that were dropped as copies
    missing: set[str]
    copies: set[str]


def find_ids(folder: Location, manifest: Manifest, ids: set[str]) -> FoundIds:
    """Spaces around a record's id do not count."""
    from pyarrow import compute

    wanted = pa.array([own.encode(errors="backslashreplace") for own in ids], pa.large_string())
    doc_ids: list[int] = []
    shards: set[int] = set()
    missing, copies = set(ids), set[str]()
    for group in _groups(folder, manifest, ["doc_id", "id", "reason", "rows"]):
        names = compute.utf8_trim_whitespace(group["id"].cast(wanted.type))
        listed = compute.is_in(names, wanted)
        found, names = group.filter(listed), names.filter(listed).to_pylist()
        doc_ids += found["doc_id"].to_pylist()
        missing.difference_update(names)
        reasons = zip(names, found["reason"].to_pylist(), strict=True)
        copies.update(name for name, reason in reasons if reason == DUPLICATE)
        shards.update(_shards_of(found, manifest))
    return FoundIds(np.array(doc_ids, np.int64), sorted(shards), missing, copies)


def find_doc_ids(folder: Location, manifest: Manifest, doc_ids: np.ndarray) -> FoundIds:
    """As `find_ids`, for doc ids that are known and sorted."""
    shards: set[int] = set()
    for group in _groups(folder, manifest, ["doc_id", "rows"]):
        found = group.filter(np.isin(group["doc_id"], doc_ids))
        shards.update(_shards_of(found, manifest))
    return FoundIds(doc_ids, sorted(shards), set(), set())


def _groups(folder: Location, manifest: Manifest, columns: list[str]) -> Iterator[pa.Table]:
    return iter_documents(folder, columns=columns, footer=read_footer(folder, manifest))


def _shards_of(documents: pa.Table, manifest: Manifest) -> list[int]:
    from pyarrow import compute

    if not len(documents):
        return []
    if "rows" not in documents.column_names:  # The first release did not record them.
        return list(range(len(manifest.shards)))
    ends = np.cumsum([shard.rows for shard in manifest.shards])
    return list(ends.searchsorted(compute.list_flatten(documents["rows"]), "right").tolist())
