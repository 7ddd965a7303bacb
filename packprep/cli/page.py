"""A dataset's statistics as one page that needs no script and no network."""

import math
from importlib.resources import files
from itertools import pairwise
from typing import Any

import jinja2
import numpy as np

from packprep.cli.figures import percent, share_of
from packprep.cli.report import distance, images, shapes
from packprep.cli.text import printable
from packprep.formats.distributions import (
    FILL_BANDS,
    INPUT,
    PACKED,
    Lengths,
    survey_documents,
    survey_rows,
)
from packprep.formats.documents import FATES
from packprep.formats.manifest import Manifest
from packprep.storage.paths import Location

_SOURCES = 20
_TICKS = 6


def page(folder: Location, manifest: Manifest) -> str:
    stats = manifest.stats
    lengths = survey_documents(folder, manifest)
    bands, counts = survey_rows(folder, manifest, len(stats.first_rows))
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"n": "{:,.0f}".format, "percent": percent, "of": share_of, "css": _css}
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        name=str(folder),
        manifest=manifest,
        stats=stats,
        shapes=shapes(manifest),
        images=images,
        distance=distance(stats),
        fates=[fate for fate, n in zip(FATES, lengths.documents.sum(axis=0), strict=True) if n],
        histograms={
            "documents": _bars(lengths, lengths.documents),
            "tokens": _bars(lengths, lengths.tokens),
        },
        ticks=_ticks(lengths, manifest.seq_len),
        limit=int(np.searchsorted(lengths.edges, manifest.seq_len)) / (len(lengths.edges) - 1),
        rows=[_row(manifest, *row) for row in zip(stats.first_rows, counts, strict=True)],
        bands=_bands(bands),
        sources=_sources(lengths),
    )


def _css(share: float) -> str:
    return f"{100 * share:.3f}%"


def _bars(lengths: Lengths, counts: np.ndarray) -> dict[str, Any]:
    top, ends = int(counts.sum(axis=1).max()), np.floor(lengths.edges).astype(np.int64).tolist()
    bars = [
        {
            "low": low + 1,
            "high": high,
            "count": sum(own),
            "parts": list(zip(FATES, own, strict=True)),
        }
        for (low, high), own in zip(pairwise(ends), counts.tolist(), strict=True)
    ]
    return {"top": top, "bars": bars}


def _ticks(lengths: Lengths, seq_len: int) -> list[tuple[float, str]]:
    """Whole doublings away from seq_len, and clear of the chart's two ends."""
    bins, limit = len(lengths.edges) - 1, int(np.searchsorted(lengths.edges, seq_len))
    step = lengths.per_doubling * math.ceil(bins / lengths.per_doubling / _TICKS)
    places = [i for i in range(limit % step, bins, step) if 0.05 < i / bins < 0.95]
    return [(i / bins, f"{lengths.edges[i]:,.0f}") for i in places if lengths.edges[i] >= 1]


def _row(manifest: Manifest, lengths: list[int], counts: np.void) -> dict[str, Any]:
    """Each segment with its place once aligned, and what the manifest left out of the row."""
    segments, at = [], 0
    for length in lengths:
        segments.append((at, length))
        at += length + -length % manifest.align
    return {
        "segments": segments,
        "tokens": int(counts["tokens"]),
        "rest": (at, int(counts["tokens"]) - sum(lengths), int(counts["segments"]) - len(lengths)),
    }


def _bands(counts: list[int]) -> list[tuple[str, int]]:
    names = [f"{low} to {high}%" for low, high in pairwise(FILL_BANDS)]
    return list(zip([f"under {FILL_BANDS[1]}%", *names[1:], "full"], counts, strict=True))[::-1]


def _sources(lengths: Lengths) -> list[dict[str, Any]]:
    """The largest, and then the others as one without a name."""
    shown = [*lengths.sources.items()][:_SOURCES]
    if (others := lengths.total - sum(counts for _, counts in shown)).any():
        shown.append(("", others))
    return [
        dict(zip(FATES, counts.tolist(), strict=False))
        | {"name": name, "documents": counts[:INPUT].sum(), "tokens": counts[INPUT]}
        | {"lost": counts[INPUT] - counts[PACKED]}
        for name, counts in shown
    ]
