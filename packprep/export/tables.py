"""The exports that `datasets` reads: a file for each shard."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from packprep.errors import UsageError
from packprep.export.blocks import Block, Source
from packprep.formats.columns import DOC_IDS, DOC_OFFSETS, IGNORE, Column
from packprep.formats.manifest import digest

Columns = dict[str, pa.Array]


def write_rows(source: Source, folder: Path) -> None:
    def columns(block: Block) -> Columns:
        rows, tokens = block.row_offsets, block.cu_seqlens[block.row_offsets]
        own = {name: _lists(tokens, getattr(block, name)) for name in _PER_TOKEN}
        own["seq_lengths"] = _lists(rows, block.segments.lengths)
        for column, values in _kept(source, block):
            own[column.name] = pa.ListArray.from_arrays(
                tokens if column.per == "token" else rows, values
            )
        return own

    _write_files(source, folder, "train-{:05}-of-{:05}.parquet", _parquet, columns)


def write_documents(source: Source, folder: Path) -> None:
    def columns(block: Block) -> Columns:
        tokens, per_segment = block.cu_seqlens, block.segments.per_segment
        own = {name: _lists(tokens, getattr(block, name)) for name in ("input_ids", "labels")}
        own["doc_id"] = pa.array(per_segment[DOC_IDS.name], pa.int64())
        own["doc_offset"] = pa.array(per_segment[DOC_OFFSETS.name], pa.int64())
        for column, values in _kept(source, block):
            per_token = column.per == "token"
            own[column.name] = pa.ListArray.from_arrays(tokens, values) if per_token else values
        return own

    _write_files(source, folder, "train-{:05}-of-{:05}.parquet", _parquet, columns)


def write_llamafactory(source: Source, folder: Path) -> None:
    """What `Dataset.save_to_disk` would write, with the columns of LLaMA-Factory's neat packing."""
    # Its collator pads to a multiple of 8, but not the positions. Its own rows end in a pad too.
    width = source.manifest.seq_len // 8 * 8 + 8

    def columns(block: Block) -> Columns:
        filled = np.arange(width) < np.diff(block.cu_seqlens[block.row_offsets])[:, None]

        def padded(values: np.ndarray, padding: int = 0) -> pa.Array:
            grid = np.full(filled.shape, padding, np.int32)
            grid[filled] = values
            return _lists(np.arange(len(grid) + 1) * width, grid.ravel())

        return {
            "input_ids": padded(block.input_ids),
            "attention_mask": padded(block.segment_ids),
            "position_ids": padded(block.position_ids),
            "labels": padded(block.labels, IGNORE),
        }

    names = _write_files(source, folder, "data-{:05}-of-{:05}.arrow", pa.ipc.new_stream, columns)
    state = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": digest(["llamafactory", source.manifest.fingerprint]),
        "_format_kwargs": {},
        "_output_all_columns": False,
    } | dict.fromkeys(("_format_columns", "_format_type", "_split"))
    (folder / "state.json").write_text(json.dumps(state, indent=1))
    (folder / "dataset_info.json").write_text("{}")  # The features follow from the files.


_PER_TOKEN = ("input_ids", "labels", "position_ids")
# Trainers give these a meaning, or the export writes them.
_TAKEN = {*_PER_TOKEN, "seq_lengths", "doc_id", "doc_offset", "attention_mask"}
_TAKEN |= {"completion_mask", "assistant_masks"}


def _write_files(
    source: Source,
    folder: Path,
    pattern: str,
    open_writer: Callable[[str, pa.Schema], Any],
    columns: Callable[[Block], Columns],
) -> list[str]:
    shards = source.manifest.shards
    names = [pattern.format(number, len(shards)) for number in range(len(shards))]
    for name, info in zip(names, shards, strict=True):
        tables = (pa.table(columns(block)) for block in source.blocks(info))
        first = next(tables)
        with open_writer(str(folder / name), first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
    return names


def _parquet(path: str, schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(path, schema, compression="zstd")


def _lists(offsets: np.ndarray, values: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(offsets, pa.array(values, pa.int32()))


def _kept(source: Source, block: Block) -> Iterator[tuple[Column, pa.Array]]:
    stored = block.segments.per_token | block.segments.per_segment
    for column in source.manifest.kept_columns:
        if column.name in _TAKEN:
            raise UsageError(
                f"Trainers would take the kept column `{column.name}` for one of their own. "
                "Rename it in the records, or build without it."
            )
        yield column, pa.array(stored[column.name].astype(column.dtype))
