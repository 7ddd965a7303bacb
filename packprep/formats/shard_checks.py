"""What the format promises of the rows of one shard."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.formats import columns as known
from packprep.formats.columns import DOC_IDS, DOC_OFFSETS, INPUT_IDS, LOSS_MASK, Column
from packprep.formats.images import INSIDE_IMAGE
from packprep.formats.manifest import Manifest
from packprep.formats.segments import starts_of
from packprep.formats.shard import Shard


class Broken(Exception):
    pass


def require(holds: object, fault: str) -> None:
    if not holds:
        raise Broken(fault)


def check_arrow(path: Path, columns: Sequence[Column]) -> None:
    with pa.memory_map(str(path)) as file:
        batches = list(pa.ipc.open_stream(file))
    require(len(batches) == 1, "it is not one record batch")
    (batch,) = batches
    batch.validate(full=True)
    types = {c.name: [pa.type_for_alias(c.dtype)] for c in columns} | {"cu_seqlens": [pa.int32()]}
    types[INPUT_IDS.name].append(pa.uint16())
    sizes = {}
    for name in filter(types.get, batch.schema.names):
        lists = batch[name]
        require(lists.type in map(pa.list_, types[name]), f"column {name} has type {lists.type}")
        require(not (lists.null_count or lists.values.null_count), f"column {name} has nulls")
        sizes[name] = np.diff(np.frombuffer(lists.buffers()[1], np.int32, len(lists) + 1))
    sizes["cu_seqlens"] = sizes["cu_seqlens"] - 1
    per_token = {column.name for column in columns if column.per == "token"}
    for name, own in sizes.items():
        model = INPUT_IDS.name if name in per_token else DOC_IDS.name
        require((own == sizes[model]).all(), f"column {name} does not match {model} in length")


def check_rows(shard: Shard, manifest: Manifest) -> tuple[np.ndarray, np.ndarray]:
    """Returns each segment's length: as it is stored, and with its prefix."""
    row_offsets, cu_seqlens = np.asarray(shard.segment_offsets), np.asarray(shard.cu_seqlens)
    segments, firsts = np.diff(row_offsets), row_offsets[:-1]
    require(segments.min() > 0, "a row is empty")
    zeros = firsts + np.arange(len(firsts))
    require(not cu_seqlens[zeros].any(), "cu_seqlens does not start at 0")
    ends = cu_seqlens[zeros + segments]
    require((ends == np.diff(shard.token_offsets)).all(), "cu_seqlens misses a row's end")
    lengths = np.delete(np.diff(cu_seqlens), zeros[1:] - 1).astype(np.int64)
    require(lengths.min() > 0, "cu_seqlens does not rise")
    padded = np.add.reduceat(lengths + -lengths % manifest.align, firsts)
    require(padded.max() <= manifest.seq_len, "a row is longer than seq_len")

    places = np.arange(len(lengths)) - np.repeat(firsts, segments)
    whole = lengths + _check_prefixes(shard, lengths, places)
    longest = manifest.options.get("max_doc_len") or manifest.seq_len
    require(whole.max() <= longest, "a segment is longer than max_doc_len")
    _check_documents(shard, manifest, places)
    _check_tokens(shard, manifest, starts_of(lengths))
    return lengths, whole


def _check_prefixes(shard: Shard, lengths: np.ndarray, places: np.ndarray) -> np.ndarray | int:
    """Returns their lengths. `places` are the segments' numbers in their rows."""
    prefixes, parents = (
        shard.per_segment.get(column.name, np.zeros_like(lengths))
        for column in (known.PREFIX_LENGTHS, known.PREFIX_PARENTS)
    )
    linked = (prefixes > 0) & (parents > 0) & (parents <= places)
    require(
        (linked | (prefixes == 0) & (parents == 0)).all(), "a prefix's parent is not in its row"
    )
    held = (prefixes + lengths)[np.arange(len(lengths)) - parents]
    require((prefixes <= held).all(), "a prefix is longer than its parent")
    if linked.any():
        mask = shard.per_token.get(LOSS_MASK.name)
        fine = mask is not None and not mask[:][starts_of(lengths)[linked]].any()
        require(fine, "the token after a prefix is a target")
    return prefixes


def _check_documents(shard: Shard, manifest: Manifest, places: np.ndarray) -> None:
    docs, firsts = shard.per_segment[DOC_IDS.name], np.flatnonzero(places == 0)
    read = manifest.stats.documents.read
    require(docs.min() >= 0 and docs.max() < read, "a doc id is out of range")
    require(shard.per_segment[DOC_OFFSETS.name].min() >= 0, "a doc offset is negative")
    if manifest.pairs:
        together = not ((firsts % 2).any() or len(docs) % 2) and (docs[::2] == docs[1::2]).all()
        require(together, "the sides of a pair are not adjacent")
    new = (places == 0) | (np.diff(docs, prepend=-1) != 0) | manifest.single_sequences
    most = manifest.options.get("max_docs_per_row") or manifest.seq_len
    require(np.add.reduceat(new, firsts, dtype=int).max() <= most, "a row exceeds max_docs_per_row")


def _check_tokens(shard: Shard, manifest: Manifest, starts: np.ndarray) -> None:
    per_token = shard.per_token
    if manifest.tokenizer:
        top = manifest.tokenizer.vocab_size
        require(per_token[INPUT_IDS.name].max() < top, "a token id is outside the vocabulary")
    if (mask := per_token.get(LOSS_MASK.name)) is not None:
        mask = mask[:]
        plain = np.logical_and.reduceat(mask, starts)
        mask[starts] = False
        trained = plain | np.logical_or.reduceat(mask, starts)
        if manifest.groups:  # Some of a group's completions may be empty.
            docs = shard.per_segment[DOC_IDS.name]
            trained = np.isin(docs, docs[trained])
        require(trained.all(), "a segment has no target")
    if (weights := per_token.get(known.LOSS_WEIGHTS.name)) is not None:
        require(0 <= weights.min() <= weights.max() < np.inf, "a weight is negative or not finite")
    if (images := per_token.get(known.IMAGE_IDS.name)) is not None:
        before = np.roll(images != 0, 1)
        before[starts] = False
        whole = images.min() >= INSIDE_IMAGE and before[images == INSIDE_IMAGE].all()
        require(whole, "an image has lost its start")
        require(
            not images.any() or (mask is not None and not images[mask].any()),
            "an image is a target",
        )
