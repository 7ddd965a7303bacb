"""Megatron's token files, with every document whole and in the order of the input.

Megatron joins documents and cuts its own samples, and finds boundaries by the end token alone. A
piece of a split document has none, so the pieces are put together again: one pass over the shards
measures the documents, and a second writes each piece at its place.

    rows   [c d $] [x $] [a b]     ->     a b c d $ x $
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from packprep.errors import UsageError
from packprep.export.blocks import Block, Source
from packprep.formats.columns import DOC_IDS, DOC_OFFSETS
from packprep.formats.manifest import Manifest

PREFIX = "text_document"
# Magic, version, type code, sequences, entries in the list of documents' first sequences
_HEADER = struct.Struct("<9sQBQQ")
_TYPE_CODES = {"<u2": 8, "<i4": 4}
# Of each document, by id: its tokens, the offset at which they end, and that end's place in .bin
_EXTENT = np.dtype([("length", "i8"), ("end", "i8"), ("place", "i8")])
_STEP = 1 << 20


def check(manifest: Manifest) -> None:
    masked = any(own.targets != own.tokens - own.segments for own in manifest.shards)
    if masked or manifest.groups:
        raise UsageError(
            "Megatron's files have no loss mask, so it would train on this dataset's prompts too. "
            "Use PackedLoader and batch.for_megatron()."
        )


def write(source: Source, folder: Path) -> None:
    scratch = folder / "extents"  # On disk, since a corpus may have billions of documents.
    extents, kind = _measure(source, scratch)
    _write_index(folder / f"{PREFIX}.idx", extents, kind)
    tokenizer = source.manifest.tokenizer
    end_token = tokenizer.eos_id if tokenizer else None
    with (folder / f"{PREFIX}.bin").open("wb", buffering=0) as file:
        for block in source:
            docs, ends = _pieces(block)
            ids, bounds, own = block.input_ids.astype(kind), block.cu_seqlens, extents[docs]
            places = (own["place"] - own["end"] + ends - np.diff(bounds)) * kind.itemsize
            for piece, place in zip(np.split(ids, bounds[1:-1]), places.tolist(), strict=True):
                if os.pwrite(file.fileno(), piece.data, place) < piece.nbytes:
                    raise OSError(f"{folder}: the disk is full.")
            last = np.zeros(len(ids), bool)
            last[bounds[1:][ends == own["end"]] - 1] = True
            if end_token is None and last.any():  # With no tokenizer, the documents show theirs.
                end_token = int(ids[last][0])
            if ((ids == end_token) != last).any():
                raise _unmarked_boundaries(source.manifest)
    scratch.unlink()


def _pieces(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Each segment's document, and where in it the segment ends."""
    lengths, _, per_segment = block.segments
    return per_segment[DOC_IDS.name], per_segment[DOC_OFFSETS.name] + lengths


def _measure(source: Source, scratch: Path) -> tuple[np.ndarray, np.dtype]:
    extents, largest = np.memmap(scratch, _EXTENT, "w+", shape=1), 0
    for block in source:
        docs, ends = _pieces(block)
        if docs.max() >= len(extents):
            extents = np.memmap(scratch, _EXTENT, "r+", shape=int(docs.max()) + 1)
        np.add.at(extents["length"], docs, block.segments.lengths)
        np.maximum.at(extents["end"], docs, ends)
        largest = max(largest, int(block.input_ids.max()))
    total = 0
    for part in _parts(extents):
        part["place"] = total + part["length"].cumsum()
        total = part["place"][-1]
    if largest >= 1 << 31:
        raise UsageError(f"Megatron's files cannot hold the id {largest:,}.")
    return extents, np.dtype("<u2" if largest < 1 << 16 else "<i4")


def _write_index(path: Path, extents: np.ndarray, kind: np.dtype) -> None:
    def kept() -> Iterator[np.ndarray]:  # The id of a dropped document has no tokens.
        return (part[part["length"] > 0] for part in _parts(extents))

    count = sum(map(len, kept()))
    with path.open("wb") as file:
        file.write(_HEADER.pack(b"MMIDIDX\0\0", 1, _TYPE_CODES[kind.str], count, count + 1))
        file.writelines(part["length"].astype("<i4").data for part in kept())
        file.writelines(((part["place"] - part["length"]) * kind.itemsize).data for part in kept())
        for start in range(0, count + 1, _STEP):
            file.write(np.arange(start, min(start + _STEP, count + 1), dtype="<i8").data)


def _parts(extents: np.ndarray) -> Iterator[np.ndarray]:
    return (extents[start : start + _STEP] for start in range(0, len(extents), _STEP))


def _unmarked_boundaries(manifest: Manifest) -> UsageError:
    way_out = "Build from text with --overflow split"
    if manifest.kind == "tokens":
        way_out = "End each record's ids with one token that is used for nothing else"
    return UsageError(
        "Some documents do not end with the end token, or hold it earlier. Megatron finds "
        f"boundaries by that token alone, so it would join or cut those documents. {way_out}, or "
        "use batch.for_megatron()."
    )
