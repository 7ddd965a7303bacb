"""A dataset's lengths, sources and rows in summary. No shard is read, and memory is bounded."""

import math
from dataclasses import dataclass

import numpy as np

from packprep.formats.checksums import Checksums
from packprep.formats.documents import FATES, iter_documents
from packprep.formats.manifest import Manifest
from packprep.formats.row_counts import ROW_DTYPE, RowCounts
from packprep.storage.paths import Location

# A source's counts: its documents of each fate, then these two.
INPUT, PACKED = len(FATES), len(FATES) + 1
# Per cent of a row. Each band reaches from its figure up to the next.
FILL_BANDS = (0, 50, 75, 90, 95, 99, 100)
_BARS = 64
_HELD_SOURCES = 1000


@dataclass(frozen=True, kw_only=True)
class Lengths:
    # Bin i holds the lengths above edges[i], up to edges[i + 1]. seq_len is one of the edges.
    edges: np.ndarray
    per_doubling: int
    # [bin, fate]
    documents: np.ndarray
    tokens: np.ndarray
    # Those with the most tokens come first. A corpus of very many loses its smallest.
    sources: dict[str, np.ndarray]
    total: np.ndarray


def survey_documents(folder: Location, manifest: Manifest) -> Lengths:
    edges, per_doubling = _edges(manifest)
    documents, tokens = np.zeros((2, len(edges) - 1, len(FATES)), np.int64)
    sources: dict[str, np.ndarray] = {}
    total = np.zeros(PACKED + 1, np.int64)
    for group in iter_documents(folder, columns=["source", "length", "packed_length", "fate"]):
        lengths = np.asarray(group["length"])
        fate, source = (group[n].combine_chunks().dictionary_encode() for n in ("fate", "source"))
        codes = [FATES.index(name) for name in fate.dictionary.to_pylist()]
        fates = np.array(codes)[np.asarray(fate.indices)]
        bins = np.searchsorted(edges, lengths).clip(1, len(edges) - 1) - 1
        np.add.at(documents, (bins, fates), lengths > 0)
        np.add.at(tokens, (bins, fates), lengths)

        names, owners = source.dictionary.to_pylist(), np.asarray(source.indices)
        counts = np.zeros((len(names), PACKED + 1), np.int64)
        np.add.at(counts, (owners, fates), 1)
        np.add.at(counts[:, INPUT], owners, lengths)
        np.add.at(counts[:, PACKED], owners, np.asarray(group["packed_length"]))
        total += counts.sum(axis=0)
        for name, own in zip(names, counts, strict=True):
            sources[name] = sources.get(name, 0) + own
        # The last source may go on in the next group.
        last = names[owners[-1]]
        sources = dict(_largest(sources)[:_HELD_SOURCES]) | {last: sources[last]}
    return Lengths(
        edges=edges,
        per_doubling=per_doubling,
        documents=documents,
        tokens=tokens,
        sources=dict(_largest(sources)),
        total=total,
    )


def _largest(sources: dict[str, np.ndarray]) -> list[tuple[str, np.ndarray]]:
    return sorted(sources.items(), key=lambda entry: -entry[1][INPUT])


def _edges(manifest: Manifest) -> tuple[np.ndarray, int]:
    """On a logarithmic scale, since a corpus's lengths span orders of magnitude."""
    seq_len, lengths = manifest.seq_len, manifest.stats.document_lengths
    low = min(math.ceil(math.log2(lengths["min"] / seq_len)) - 1, -1)
    high = max(math.ceil(math.log2(lengths["max"] / seq_len)), 1)
    # Bins narrower than a token would leave gaps.
    per_doubling = max(1, min(_BARS // (high - low), 8, int(lengths["p50"]) // 4))
    steps = np.arange(low * per_doubling, high * per_doubling + 1)
    return seq_len * 2.0 ** (steps / per_doubling), per_doubling


def survey_rows(folder: Location, manifest: Manifest, first: int) -> tuple[list[int], np.ndarray]:
    """The rows in each band of fill, and the counts of the first rows."""
    bands, head = np.zeros(len(FILL_BANDS), np.int64), np.empty(0, ROW_DTYPE)
    for rows in RowCounts(Checksums(folder, manifest)).pages():
        fills = rows["tokens"].astype(np.int64) * 100 // manifest.seq_len
        bands += np.bincount(np.searchsorted(FILL_BANDS[1:], fills, "right"), minlength=len(bands))
        head = np.concatenate([head, rows[: first - len(head)]])
    return bands.tolist(), head
