"""The exports that are Parquet or Arrow tables. Each writes one file for each shard."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from packprep.errors import UsageError
from packprep.export.arrays import ExportReader, FlatRows
from packprep.formats.columns import DOC_IDS, DOC_OFFSETS, IGNORE, Column
from packprep.formats.manifest import Manifest, ShardInfo, digest
from packprep.formats.segments import aligned, ranges, starts_of

# transformers' Trainer would ignore a packed row's boundaries. It collates every column that the
# model has an argument for, so it fails on this text. Trainers that know boundaries never read it.
_GUARD_COLUMN = "inputs_embeds"
_GUARD_TEXT = "Packed rows. Unless your trainer reads their boundaries, export --to documents."
# An export writes these columns, or trainers give them a meaning.
_TAKEN_NAMES = {
    *("input_ids", "labels", "position_ids", "seq_lengths", "doc_id", "doc_offset", _GUARD_COLUMN),
    *("attention_mask", "completion_mask", "assistant_masks"),
}
# Each thread holds a whole shard, so their number bounds the memory.
_MOST_THREADS = 4


def write_row_table(reader: ExportReader, folder: Path) -> None:
    """Writes Parquet with a record for each row, whose `seq_lengths` keep its segments apart."""

    def make_table(rows: FlatRows) -> pa.Table:
        token_offsets = rows.cu_seqlens[rows.row_offsets]
        columns = {
            "input_ids": _int32_lists(token_offsets, rows.input_ids),
            "labels": _int32_lists(token_offsets, rows.labels),
            "position_ids": _int32_lists(token_offsets, rows.position_ids),
            "seq_lengths": _int32_lists(rows.row_offsets, rows.segments.lengths),
            _GUARD_COLUMN: _guard_values(len(token_offsets) - 1),
        }
        for column, values in _kept_columns(reader.manifest, rows):
            offsets = token_offsets if column.per == "token" else rows.row_offsets
            columns[column.name] = pa.ListArray.from_arrays(offsets, values)
        return pa.table(columns)

    _write_files(reader, folder, make_table)


def write_sequence_table(reader: ExportReader, folder: Path) -> None:
    """Writes Parquet with a record for each segment, for a trainer that packs or pads them."""

    def make_table(rows: FlatRows) -> pa.Table:
        token_offsets = rows.cu_seqlens
        columns = {
            "input_ids": _int32_lists(token_offsets, rows.input_ids),
            "labels": _int32_lists(token_offsets, rows.labels),
            "doc_id": pa.array(rows.segments.per_segment[DOC_IDS.name], pa.int64()),
            "doc_offset": pa.array(rows.segments.per_segment[DOC_OFFSETS.name], pa.int64()),
        }
        for column, values in _kept_columns(reader.manifest, rows):
            if column.per == "token":
                values = pa.ListArray.from_arrays(token_offsets, values)
            columns[column.name] = values
        return pa.table(columns)

    _write_files(reader, folder, make_table)


def write_megatron_bridge(reader: ExportReader, folder: Path) -> None:
    """Writes Parquet with a record for each row, as Megatron-Bridge packs for fine-tuning.

    Its loader takes all of a segment but the last token as input, and all but the first as labels.

        input_ids      a b c d e
        loss_mask      1 1 0 1 0      whether the next token is a target
        seq_start_id   0     3
    """
    manifest = reader.manifest
    padding = (manifest.tokenizer and manifest.tokenizer.eos_id) or 0

    def make_table(rows: FlatRows) -> pa.Table:
        lengths = rows.segments.lengths
        # A segment of one token has no target, and would give the kernels an empty sequence.
        is_kept = lengths > 1
        is_kept_token = is_kept.repeat(lengths)
        row_offsets = np.unique(np.append(0, is_kept.cumsum())[rows.row_offsets])
        # Context parallelism needs each segment's input to be aligned, so EOS tokens follow it.
        padded_lengths = aligned(lengths[is_kept] - 1, manifest.align) + 1
        starts = starts_of(padded_lengths)
        slots = ranges(starts, lengths[is_kept])

        input_ids = np.full(padded_lengths.sum(), padding, np.int64)
        input_ids[slots] = rows.input_ids[is_kept_token]
        is_target = np.zeros(len(input_ids), np.int8)
        is_target[slots] = rows.labels[is_kept_token] != IGNORE
        token_offsets = np.append(starts, len(input_ids))[row_offsets]
        starts_in_row = starts - token_offsets[:-1].repeat(np.diff(row_offsets))
        columns = {
            "input_ids": _int32_lists(token_offsets, input_ids),
            "loss_mask": pa.ListArray.from_arrays(token_offsets, np.roll(is_target, -1)),
            "seq_start_id": _int32_lists(row_offsets, starts_in_row),
            _GUARD_COLUMN: _guard_values(len(row_offsets) - 1),
        }
        return pa.table(columns)

    _write_files(reader, folder, make_table)


def write_llamafactory_sequences(reader: ExportReader, folder: Path) -> None:
    """Writes a saved dataset with a record for each segment, which LLaMA-Factory pads."""

    def make_table(rows: FlatRows) -> pa.Table:
        columns = {
            "input_ids": _int32_lists(rows.cu_seqlens, rows.input_ids),
            "attention_mask": _int32_lists(rows.cu_seqlens, np.ones_like(rows.input_ids)),
            "labels": _int32_lists(rows.cu_seqlens, rows.labels),
        }
        return pa.table(columns)

    _write_saved_dataset(reader, folder, make_table, "llamafactory-documents")


def write_llamafactory_rows(reader: ExportReader, folder: Path) -> None:
    """Writes a saved dataset with a record for each row, as LLaMA-Factory's neat packing does."""
    # Its collator pads everything but the positions to a multiple of 8, so the rows must already
    # have such a width. They also end in at least one pad, as those that it packs itself do.
    width = (reader.manifest.seq_len // 8 + 1) * 8

    def make_table(rows: FlatRows) -> pa.Table:
        row_tokens = np.diff(rows.cu_seqlens[rows.row_offsets])
        is_token = np.arange(width) < row_tokens[:, None]

        def pad(values: np.ndarray, padding: int = 0) -> pa.Array:
            grid = np.full(is_token.shape, padding, np.int32)
            grid[is_token] = values
            return _int32_lists(np.arange(len(grid) + 1) * width, grid.ravel())

        columns = {
            "input_ids": pad(rows.input_ids),
            "attention_mask": pad(rows.segment_ids),
            "position_ids": pad(rows.position_ids),
            "labels": pad(rows.labels, IGNORE),
        }
        return pa.table(columns)

    _write_saved_dataset(reader, folder, make_table, "llamafactory")


def _write_saved_dataset(
    reader: ExportReader, folder: Path, make_table: Callable[[FlatRows], pa.Table], form: str
) -> None:
    """Writes what `Dataset.save_to_disk` would."""
    names = _write_files(reader, folder, make_table, as_parquet=False)
    state = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": digest([form, reader.manifest.fingerprint]),
        "_format_kwargs": {},
        "_output_all_columns": False,
        "_format_columns": None,
        "_format_type": None,
        "_split": None,
    }
    (folder / "state.json").write_text(json.dumps(state, indent=1))
    (folder / "dataset_info.json").write_text("{}")  # `datasets` takes the types from the files.


def _write_files(
    reader: ExportReader,
    folder: Path,
    make_table: Callable[[FlatRows], pa.Table],
    as_parquet: bool = True,
) -> list[str]:
    """Converts each shard to a Parquet or Arrow file, and returns the files' names."""
    pattern = "train-{:05}-of-{:05}.parquet" if as_parquet else "data-{:05}-of-{:05}.arrow"
    open_writer = _open_parquet if as_parquet else pa.ipc.new_stream
    shards = reader.manifest.shards
    names = [pattern.format(number, len(shards)) for number in range(len(shards))]

    def write_file(name: str, info: ShardInfo) -> None:
        tables = map(make_table, reader.read_shard(info))
        first_table = next(tables)
        with open_writer(str(folder / name), first_table.schema) as writer:
            writer.write_table(first_table)
            for table in tables:
                writer.write_table(table)

    with ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS)) as threads:
        # An error cancels the shards that have not begun, and the pool waits for the others.
        list(threads.map(write_file, names, shards))
    return names


def _open_parquet(path: str, schema: pa.Schema) -> pq.ParquetWriter:
    # Without a dictionary, zstd finds the phrases that recur, so files are smaller and quicker.
    return pq.ParquetWriter(
        path, schema, compression="zstd", use_dictionary=False, write_batch_size=1 << 16
    )


def _int32_lists(offsets: np.ndarray, values: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(offsets, pa.array(values, pa.int32()))


def _guard_values(count: int) -> pa.Array:
    """Each is a list, because transformers' default collator passes over a bare string."""
    return pa.repeat(pa.scalar([_GUARD_TEXT]), count)


def _kept_columns(manifest: Manifest, rows: FlatRows) -> Iterator[tuple[Column, pa.Array]]:
    stored = rows.segments.per_token | rows.segments.per_segment
    for column in manifest.kept_columns:
        if column.name in _TAKEN_NAMES:
            raise UsageError(
                f"Trainers would take the kept column `{column.name}` for one of their own. "
                "Rename it in the records, or build without it."
            )
        yield column, pa.array(stored[column.name].astype(column.dtype))
