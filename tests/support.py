"""Helpers for all tests. They need only numpy, pyarrow and xxhash."""

import os
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from packprep.formats.checksums import compute_block_checksums
from packprep.formats.columns import COLUMNS, dataset_columns
from packprep.formats.manifest import (
    CHECKSUMS,
    MANIFEST,
    ROW_COUNTS,
    Manifest,
    ShardInfo,
    TokenizerInfo,
    read_manifest,
    shard_name,
)
from packprep.formats.row_counts import compute_count_checksums, write_row_counts
from packprep.formats.segments import Segments
from packprep.formats.shard import count_rows, read_shard, write_shard
from packprep.formats.statistics import Spread
from packprep.storage.checksum import describe_file

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"


def shared(name):
    """A file of the real data set that lies beside the repository."""
    if not (SHARED / name).exists():
        pytest.skip(f"real data not found: ../shared/data/{name}")
    return SHARED / name


def sweep(cases, step):
    """Every `step`th of many like cases, or all of them under THOROUGH=1."""
    return cases[:: 1 if os.environ.get("THOROUGH") else step]


def thorough(test):
    """For a slow test. It is collected only under THOROUGH=1."""
    test.__test__ = bool(os.environ.get("THOROUGH"))
    return test


def segment(ids, mask=None, doc=None, offset=0, desirable=None):
    return {"ids": ids, "mask": mask, "doc": doc, "offset": offset, "desirable": desirable}


def write_dataset(folder, rows, seq_len, *, rows_per_shard=1000, align=1, kind="text", **tokenizer):
    """Stores literal rows, each a list of segments: lists of ids, or `segment(...)`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    rows = [[dict(s) if isinstance(s, dict) else segment(s) for s in row] for row in rows]
    every = [s for row in rows for s in row]
    for number, s in enumerate(every):
        s["doc"] = number if s["doc"] is None else s["doc"]
    masked = any(s["mask"] is not None for s in every)
    labelled = any(s["desirable"] is not None for s in every)
    top = max(int(max(s["ids"])) for s in every)

    shards, counts, checksums = [], [], []
    for start in range(0, len(rows), rows_per_shard):
        part = rows[start : start + rows_per_shard]
        flat = [s for row in part for s in row]
        masks = [[1] * len(s["ids"]) if s["mask"] is None else s["mask"] for s in flat]
        ids = np.concatenate([s["ids"] for s in flat]).astype("u2" if top < 2**16 else "u4")
        own = {"doc_ids": "doc", "doc_offsets": "offset"} | (
            {"desirable": "desirable"} if labelled else {}
        )
        segments = Segments(
            np.array([len(s["ids"]) for s in flat]),
            {"input_ids": ids}
            | ({"loss_mask": np.concatenate(masks).astype(bool)} if masked else {}),
            {name: np.array([s[key] for s in flat]) for name, key in own.items()},
        )
        path, offsets = folder / shard_name(len(shards)), np.cumsum([0, *map(len, part)])
        write_shard(path, segments, offsets, COLUMNS)
        counts.append(count_rows(segments, offsets))
        totals = {name: int(counts[-1][name].sum()) for name in ("segments", "tokens", "targets")}
        shards.append(ShardInfo(**asdict(describe_file(path)), rows=len(part), **totals))
        shard = read_shard(folder, shards[-1], dataset_columns(labelled))
        checksums += [shard.compute_checksums(), *compute_block_checksums(folder, shards[-1])]
    write_row_counts(folder / ROW_COUNTS, counts, len(rows))
    files = [describe_file(folder / ROW_COUNTS)]
    checksums += compute_count_checksums(folder, files[0], len(rows))
    (folder / CHECKSUMS).write_bytes(b"".join(checksums))

    defaults = {"name": "literal", "hash": "0", "vocab_hash": "0", "vocab_size": top + 1}
    defaults |= {"bos_id": None, "eos_id": 0, "pad_id": None}
    # The loader reads only two of the statistics.
    stats = read_manifest(ROOT / "tests/fixtures/v1/text").stats
    manifest = Manifest(
        packprep_version="0",
        kind=kind,
        labelled=labelled,
        options={"seq_len": seq_len, "align": align},
        tokenizer=TokenizerInfo(**defaults | tokenizer),
        inputs=[],
        shards=shards,
        files=[*files, describe_file(folder / CHECKSUMS)],
        stats=replace(stats, rows=len(rows), segments_per_row=Spread(1, 1, max(map(len, rows)))),
    )
    (folder / MANIFEST).write_text(manifest.to_json())
    return folder
