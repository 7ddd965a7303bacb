"""Literal datasets that have a documents.parquet, and all of a run's ranks in one process."""

from dataclasses import replace
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from packprep import PackedLoader
from packprep.formats.manifest import read_manifest
from packprep.storage.checksum import describe_file
from tests.support import write_dataset
from tests.training import flat, through_json


def write_named(folder, rows, seq_len, **options):
    """As `write_dataset`, with a table like the first release's. Document 7 has the id "d7"."""
    write_dataset(folder, rows, seq_len, **options)
    docs = range(max(piece["doc"] for piece in flat(rows)) + 1)
    table = {"doc_id": docs, "id": [f"d{doc}" for doc in docs], "line": [doc + 1 for doc in docs]}
    table |= {"source": [f"{folder.name}.jsonl"] * len(docs), "reason": [None] * len(docs)}
    table = pa.table(table)
    pq.write_table(table, folder / "documents.parquet", row_group_size=16)
    manifest = read_manifest(folder)
    files = [*manifest.files, describe_file(folder / "documents.parquet")]
    (folder / "manifest.json").write_text(replace(manifest, files=files).to_json())
    return folder


def all_ranks(dataset, world_size, rows_per_batch, state=None, allow_changes=False, **options):
    loaders = [
        PackedLoader(dataset, rows_per_batch, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(through_json(state), allow_changes=allow_changes)
    return loaders


def next_step(loaders):
    return flat(islice(loader, loader.accumulation_steps) for loader in loaders)


def sources_and_docs(batches):
    each = (zip(b.source_ids.tolist(), b.doc_ids.tolist(), strict=True) for b in batches)
    return [(source, doc) for source, doc in flat(each) if doc >= 0]
