"""Megatron's token files, with every document whole and in the order of the input.

Megatron joins documents and cuts samples from them. Its attention goes by the index, but its loss
knows a boundary by the end token alone. A piece of a split document has none, so the pieces are put
together again: one pass over the shards measures the documents, and a second writes each piece at
its place.

    rows   [c d $] [x $] [a b]     ->     a b c d $ x $
"""

import os
import struct
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from packprep.errors import UsageError
from packprep.export.arrays import ExportReader, FlatRows
from packprep.formats.columns import DOC_IDS, DOC_OFFSETS
from packprep.formats.manifest import Manifest
from packprep.formats.statistics import PARTLY_SEEN

FILE_STEM = "text_document"
# The index starts with a mark, a version, the ids' type, and its counts of sequences and documents.
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_TYPE_CODES = {"<u2": 8, "<i4": 4}
# A document's extent is its number of tokens, and where they end in it and in the file of tokens.
# The first two differ if it was truncated at its start.
_EXTENT = np.dtype([("length", "i8"), ("end_in_document", "i8"), ("end_in_file", "i8")])
_DOCUMENTS_AT_ONCE = 1 << 20


def refuse_masked_dataset(manifest: Manifest) -> None:
    """Raises if the dataset has tokens that must not be trained."""
    is_masked = any(shard.targets != shard.tokens - shard.segments for shard in manifest.shards)
    if is_masked or manifest.groups:
        raise UsageError(
            "Megatron's files have no loss mask, so it would train on this dataset's prompts too. "
            "Export --to megatron-bridge, or use PackedLoader and batch.for_megatron()."
        )


def write_token_files(reader: ExportReader, folder: Path) -> None:
    """Writes the tokens (.bin) and their index (.idx)."""
    if PARTLY_SEEN in reader.manifest.stats.notes:
        raise UsageError(
            "--skip-seen has left gaps in some documents, and Megatron's files would join the "
            "pieces around them. Export --to megatron-bridge."
        )
    scratch = folder / "extents"  # They stay on disk: a corpus may have billions of documents.
    extents, dtype = _measure_documents(reader, scratch)
    _write_index(folder / f"{FILE_STEM}.idx", extents, dtype)
    _write_tokens(folder / f"{FILE_STEM}.bin", reader, extents, dtype)
    scratch.unlink()


def _measure_documents(reader: ExportReader, scratch: Path) -> tuple[np.ndarray, np.dtype]:
    """Returns the extents by doc id, and the narrowest type that holds the token ids."""
    extents = np.memmap(scratch, _EXTENT, "w+", shape=1)
    largest_id = 0
    for rows in reader:
        doc_ids, ends = _segment_ends(rows)
        if doc_ids.max() >= len(extents):
            extents = np.memmap(scratch, _EXTENT, "r+", shape=int(doc_ids.max()) + 1)
        np.add.at(extents["length"], doc_ids, rows.segments.lengths)
        np.maximum.at(extents["end_in_document"], doc_ids, ends)
        largest_id = max(largest_id, int(rows.input_ids.max()))
    tokens_before = 0
    for part in _in_parts(extents):
        part["end_in_file"] = tokens_before + part["length"].cumsum()
        tokens_before = part["end_in_file"][-1]
    if largest_id >= 2**31:
        raise UsageError(f"Megatron's files cannot hold the id {largest_id:,}.")
    return extents, np.dtype("<u2" if largest_id < 2**16 else "<i4")


def _write_index(path: Path, extents: np.ndarray, dtype: np.dtype) -> None:
    """Writes the sequences' lengths, their first bytes, and each document's first sequence."""

    def packed_parts() -> Iterator[np.ndarray]:
        # A dropped document has a doc id, but no tokens.
        return (part[part["length"] > 0] for part in _in_parts(extents))

    count = sum(map(len, packed_parts()))
    with path.open("wb") as file:
        file.write(_INDEX_HEADER.pack(b"MMIDIDX\0\0", 1, _TYPE_CODES[dtype.str], count, count + 1))
        for part in packed_parts():
            file.write(part["length"].astype("<i4").data)
        for part in packed_parts():
            file.write(((part["end_in_file"] - part["length"]) * dtype.itemsize).data)
        # Every document is one sequence.
        for start in range(0, count + 1, _DOCUMENTS_AT_ONCE):
            stop = min(start + _DOCUMENTS_AT_ONCE, count + 1)
            file.write(np.arange(start, stop, dtype="<i8").data)


def _write_tokens(path: Path, reader: ExportReader, extents: np.ndarray, dtype: np.dtype) -> None:
    """Writes each segment at its place. The end token must be at documents' ends, and only so."""
    tokenizer = reader.manifest.tokenizer
    end_token = tokenizer.eos_id if tokenizer else None
    with path.open("wb", buffering=0) as file:
        for rows in reader:
            ids = rows.input_ids.astype(dtype)
            cu_seqlens = rows.cu_seqlens
            doc_ids, ends = _segment_ends(rows)
            documents = extents[doc_ids]
            tokens_after = documents["end_in_document"] - ends
            starts = documents["end_in_file"] - tokens_after - rows.segments.lengths
            data = ids.data  # This is much quicker to slice than the array.
            pieces = (data[first:last] for first, last in pairwise(cu_seqlens.tolist()))
            for piece, start in zip(pieces, (starts * dtype.itemsize).tolist(), strict=True):
                if os.pwrite(file.fileno(), piece, start) < piece.nbytes:
                    raise OSError(f"{path.parent}: the disk is full.")

            ends_document = np.zeros(len(ids), bool)
            ends_document[cu_seqlens[1:][tokens_after == 0] - 1] = True
            if end_token is None and ends_document.any():
                end_token = int(ids[ends_document][0])  # Without a tokenizer, the data tells it.
            if ((ids == end_token) != ends_document).any():
                raise _unmarked_boundaries(reader.manifest)


def _segment_ends(rows: FlatRows) -> tuple[np.ndarray, np.ndarray]:
    """Each segment's doc id, and where in that document the segment ends."""
    lengths, _, per_segment = rows.segments
    return per_segment[DOC_IDS.name], per_segment[DOC_OFFSETS.name] + lengths


def _in_parts(extents: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(extents), _DOCUMENTS_AT_ONCE):
        yield extents[start : start + _DOCUMENTS_AT_ONCE]


def _unmarked_boundaries(manifest: Manifest) -> UsageError:
    if manifest.kind != "tokens":
        fix = "Build from text with --overflow split"
    elif manifest.tokenizer and manifest.tokenizer.eos_id is not None:
        fix = f"End each record's ids with {manifest.tokenizer.eos_id}, and use it nowhere else"
    else:
        fix = "End each record's ids with one token that is used for nothing else"
    return UsageError(
        "Some documents do not end with the end token, or hold it earlier. Megatron's loss finds "
        f"boundaries by that token alone, so it would join or cut those documents. {fix}, or "
        "export --to megatron-bridge."
    )
