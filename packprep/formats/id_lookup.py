"""From records' own ids to their doc ids and shards, a row group of documents.parquet at a time."""

import numpy as np
import pyarrow as pa

from packprep.formats.documents import iter_documents
from packprep.formats.manifest import Manifest
from packprep.storage.paths import Location


def find_ids(
    folder: Location, manifest: Manifest, ids: set[str]
) -> tuple[np.ndarray, list[int], set[str]]:
    """Their sorted doc ids, the shards that may hold them, and the ids that no record has."""
    from pyarrow import compute

    wanted = pa.array([own.encode(errors="backslashreplace") for own in ids], pa.large_string())
    ends = np.cumsum([shard.rows for shard in manifest.shards])
    doc_ids: list[int] = []
    shards: set[int] = set()
    missing = set(ids)
    for group in iter_documents(folder, columns=["doc_id", "id", "rows"]):
        found = group.filter(compute.is_in(group["id"].cast(wanted.type), wanted))
        doc_ids += found["doc_id"].to_pylist()
        missing.difference_update(found["id"].to_pylist())
        if "rows" in found.column_names:
            rows = compute.list_flatten(found["rows"]).to_pylist()
            shards.update(ends.searchsorted(rows, "right").tolist())
        elif len(found):  # The first release did not record where a document lies.
            shards.update(range(len(ends)))
    return np.array(doc_ids, np.int64), sorted(shards), missing
