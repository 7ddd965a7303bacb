"""The page of `stats --html`: a dataset's statistics in charts that need no script or network.

This file works out the figures, from the manifest, documents.parquet and rows.npy, and page.html
lays them out. No shard is read, and memory does not follow the dataset's size.
"""

import math
from collections.abc import Iterator
from importlib.resources import files
from itertools import pairwise
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa

from packprep.cli.common import (
    describe_images,
    describe_optimality,
    describe_shapes,
    percent,
    printable,
    share_of,
)
from packprep.cli.shares import Table
from packprep.errors import PackprepError, UsageError
from packprep.formats.checksums import Checksums
from packprep.formats.documents import iter_documents
from packprep.formats.manifest import Manifest
from packprep.formats.row_counts import RowCounts
from packprep.formats.segments import aligned, starts_of
from packprep.formats.statistics import FATES
from packprep.storage.paths import Location

# Every page has this near its start.
_PAGE_MARK = b": packprep report</title>"
# A band of fill reaches from one of these percentages up to the next.
_FILL_BANDS = (0, 50, 75, 90, 95, 99, 100)
_MOST_BARS = 64
_MOST_TICKS = 6
_SOURCES_SHOWN = 20
# A corpus may have millions of files, so only the largest are counted by name.
_SOURCES_COUNTED = 1000
# A source has these counts: its documents of each fate, its tokens, and those that were lost.
_SOURCE_COUNTS = (*FATES, "tokens", "lost")
_TOKENS = _SOURCE_COUNTS.index("tokens")
_LOST = _SOURCE_COUNTS.index("lost")


def write_page(file: Location, page: str) -> None:
    """Writes the page. It replaces an earlier one, but no other file."""
    try:
        if not _is_replaceable(file):
            raise UsageError(
                f"{file} is not a page that packprep wrote, so it will not be replaced. "
                "Give --html another file name."
            )
        file.write_bytes(page.encode())
    except OSError as error:
        raise PackprepError(
            f"{file}: {error.strerror or error}. Give --html a file in a folder that you can write."
        ) from error


def _is_replaceable(file: Location) -> bool:
    if not file.is_file():
        return True
    with file.open("rb") as opened:
        start = opened.read(1 << 16)
    return not start or _PAGE_MARK in start


def render_page(folder: Location, datasets: dict[Location, Manifest], tables: list[Table]) -> str:
    """The page of one dataset, or of a recipe's tables and then of each of its sources."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "n": "{:,.0f}".format,
        "percent": percent,
        "of": share_of,
        "css": "{:.3%}".format,
    }
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        name=str(folder),
        tables=tables,
        datasets=[_work_out_figures(*dataset) for dataset in datasets.items()],
        describe_images=describe_images,
    )


def _work_out_figures(folder: Location, manifest: Manifest) -> dict[str, Any]:
    lengths = _LengthChart(manifest)
    sources = _SourceTable()
    for group in iter_documents(folder, columns=["source", "length", "packed_length", "fate"]):
        names, codes = _categories_of(group["fate"])
        fates = np.array([FATES.index(name) for name in names])[codes]
        lengths.add(np.asarray(group["length"]), fates)
        sources.add(group, fates)
    row_counts = RowCounts(Checksums(folder, manifest))
    return {
        "name": folder.name,
        "manifest": manifest,
        "stats": manifest.stats,
        "shapes": describe_shapes(manifest),
        "optimality": describe_optimality(manifest.stats),
        "lengths": lengths,
        "bands": _fill_bands(row_counts, manifest.seq_len),
        "rows": list(_first_rows(row_counts, manifest)),
        "sources": sources.rows(),
    }


def _categories_of(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """The distinct strings in a column, and each value's index among them."""
    encoded = column.combine_chunks().dictionary_encode()
    return encoded.dictionary.to_pylist(), np.asarray(encoded.indices)


class _LengthChart:
    """Counts documents and their tokens, by length and fate.

    The scale is logarithmic, since lengths span orders of magnitude. Bar i has the lengths above
    `edges[i]`, up to `edges[i + 1]`. One of the edges is seq_len.
    """

    def __init__(self, manifest: Manifest) -> None:
        seq_len, lengths = manifest.seq_len, manifest.stats.document_lengths
        halvings = max(1 - math.ceil(math.log2(lengths["min"] / seq_len)), 1)
        doublings = max(math.ceil(math.log2(lengths["max"] / seq_len)), 1)
        # Bars that are narrower than a token would leave gaps, so short documents get fewer.
        most = min(_MOST_BARS // (halvings + doublings), 8, int(lengths["p50"]) // 4)
        self.bars_per_doubling = max(most, 1)
        self.bars = (halvings + doublings) * self.bars_per_doubling
        self.seq_len_edge = halvings * self.bars_per_doubling
        steps = np.arange(self.bars + 1) - self.seq_len_edge
        self.edges = seq_len * 2.0 ** (steps / self.bars_per_doubling)
        self.counts = {
            unit: np.zeros((self.bars, len(FATES)), np.int64) for unit in ("documents", "tokens")
        }

    def add(self, lengths: np.ndarray, fates: np.ndarray) -> None:
        bars = np.searchsorted(self.edges, lengths).clip(1, self.bars) - 1
        np.add.at(self.counts["documents"], (bars, fates), lengths > 0)
        np.add.at(self.counts["tokens"], (bars, fates), lengths)

    def fates(self) -> list[str]:
        """The fates that the chart shows."""
        totals = self.counts["documents"].sum(axis=0)
        return [fate for fate, total in zip(FATES, totals, strict=True) if total]

    def bars_of(self, unit: str) -> list[dict[str, Any]]:
        """Each bar's range of lengths, its count, and the part of that for each fate."""
        spans = pairwise(np.floor(self.edges).astype(np.int64).tolist())
        bars = []
        for (low, high), counts in zip(spans, self.counts[unit].tolist(), strict=True):
            parts = list(zip(FATES, counts, strict=True))
            bars.append({"low": low + 1, "high": high, "count": sum(counts), "parts": parts})
        return bars

    def ticks(self) -> Iterator[tuple[float, float]]:
        """Yields (position, length) at whole doublings from seq_len, clear of the chart's ends."""
        step = self.bars_per_doubling * math.ceil(self.bars / self.bars_per_doubling / _MOST_TICKS)
        for edge in range(self.seq_len_edge % step, self.bars, step):
            if 0.05 < edge / self.bars < 0.95 and self.edges[edge] >= 1:
                yield edge / self.bars, self.edges[edge]


class _SourceTable:
    """Counts documents and tokens by the file that they came from."""

    def __init__(self) -> None:
        self.by_name: dict[str, np.ndarray] = {}
        self.total = np.zeros(len(_SOURCE_COUNTS), np.int64)

    def add(self, group: pa.Table, fates: np.ndarray) -> None:
        names, sources = _categories_of(group["source"])
        lengths = np.asarray(group["length"])
        counts = np.zeros((len(names), len(_SOURCE_COUNTS)), np.int64)
        np.add.at(counts, (sources, fates), 1)
        np.add.at(counts[:, _TOKENS], sources, lengths)
        np.add.at(counts[:, _LOST], sources, lengths - np.asarray(group["packed_length"]))
        self.total += counts.sum(axis=0)
        for name, source_counts in zip(names, counts, strict=True):
            self.by_name[name] = self.by_name.get(name, 0) + source_counts
        # The last source is kept whatever its size, since it may go on in the next group.
        last = names[sources[-1]]
        self.by_name = self._largest(_SOURCES_COUNTED) | {last: self.by_name[last]}

    def rows(self) -> list[dict[str, Any]]:
        """The largest sources, and then all others as one without a name."""
        shown = self._largest(_SOURCES_SHOWN)
        others = self.total - sum(shown.values())
        if others.any():
            shown[""] = others
        return [
            dict(zip(_SOURCE_COUNTS, counts.tolist(), strict=True))
            | {"name": name, "documents": counts[: len(FATES)].sum()}
            for name, counts in shown.items()
        ]

    def _largest(self, count: int) -> dict[str, np.ndarray]:
        return dict(sorted(self.by_name.items(), key=lambda entry: -entry[1][_TOKENS])[:count])


def _fill_bands(row_counts: RowCounts, seq_len: int) -> list[tuple[str, int]]:
    """Each band's label and number of rows, from the fullest down."""
    totals = np.zeros(len(_FILL_BANDS), np.int64)
    for counts in row_counts.pages():
        fills = counts["tokens"].astype(np.int64) * 100 // seq_len
        bands = np.searchsorted(_FILL_BANDS[1:], fills, "right")
        totals += np.bincount(bands, minlength=len(totals))
    labels = [f"{low} to {high}%" for low, high in pairwise(_FILL_BANDS[1:])]
    labels = [f"under {_FILL_BANDS[1]}%", *labels, "full"]
    return list(zip(labels, totals.tolist(), strict=True))[::-1]


def _first_rows(row_counts: RowCounts, manifest: Manifest) -> Iterator[dict[str, Any]]:
    """Where the segments of the first rows lie. The manifest lists only some of a crowded row's."""
    first_rows = manifest.stats.first_rows
    all_counts = row_counts.take(np.arange(len(first_rows)))
    for lengths, counts in zip(first_rows, all_counts, strict=True):
        slots = aligned(np.array(lengths), manifest.align)
        yield {
            "segments": list(zip(starts_of(slots).tolist(), lengths, strict=True)),
            "tokens": int(counts["tokens"]),
            "unlisted_start": int(slots.sum()),
            "unlisted_tokens": int(counts["tokens"]) - sum(lengths),
            "unlisted_segments": int(counts["segments"]) - len(lengths),
        }
