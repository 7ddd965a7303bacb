"""From records' own ids to their doc ids and shards, a row group of documents.parquet at a time."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packprep.formats.documents import iter_documents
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
    ends = np.cumsum([shard.rows for shard in manifest.shards])
    doc_ids: list[int] = []
    shards: set[int] = set()
    missing, copies = set(ids), set[str]()
    for group in iter_documents(folder, columns=["doc_id", "id", "reason", "rows"]):
        names = compute.utf8_trim_whitespace(group["id"].cast(wanted.type))
        listed = compute.is_in(names, wanted)
        found, names = group.filter(listed), names.filter(listed).to_pylist()
        doc_ids += found["doc_id"].to_pylist()
        missing.difference_update(names)
        reasons = zip(names, found["reason"].to_pylist(), strict=True)
        copies.update(name for name, reason in reasons if reason == DUPLICATE)
        if "rows" in found.column_names:
            rows = compute.list_flatten(found["rows"]).to_pylist()
            shards.update(ends.searchsorted(rows, "right").tolist())
        elif len(found):  # The first release did not record where a document lies.
            shards.update(range(len(ends)))
    return FoundIds(np.array(doc_ids, np.int64), sorted(shards), missing, copies)
