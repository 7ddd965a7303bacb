"""Documents that must no longer be trained on. They keep their places, as padding.

stored      [a b c] [d e]     exclude the first:
input_ids    0 0 0   d e
doc_ids       -1      2
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from packprep.formats.columns import INPUT_IDS, LOSS_MASK, PREFIX_LENGTHS, PREFIX_PARENTS, Column
from packprep.formats.id_lookup import FoundIds
from packprep.formats.manifest import Manifest
from packprep.formats.outline import Outline, read_outlines
from packprep.formats.segments import Segments, ranges, starts_of
from packprep.storage.paths import Location


@dataclass(frozen=True, kw_only=True, eq=False)
class Exclusion:
    """Known from the start, so that every rank can count a step's targets without its rows."""

    doc_ids: np.ndarray
    # The rows that hold them, and what each of those loses. Both lists of ids are sorted.
    row_ids: np.ndarray
    targets: np.ndarray
    segments: np.ndarray

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.doc_ids.tobytes()).hexdigest()[:12]

    def holds(self, doc_ids: np.ndarray) -> np.ndarray:
        return _find(doc_ids, self.doc_ids)[0]

    def discount(self, counts: np.ndarray, row_ids: np.ndarray) -> None:
        found, places = _find(row_ids, self.row_ids)
        counts["targets"][found] -= self.targets[places[found]]
        counts["segments"][found] -= self.segments[places[found]]


def find_exclusion(folder: Location, manifest: Manifest, found: FoundIds) -> Exclusion | None:
    """None if no row holds any of these records."""
    doc_ids, shards = found.doc_ids, found.shards

    def losses(outline: Outline) -> np.ndarray:
        excluded = _find(outline.doc_ids, doc_ids)[0]
        if not excluded.any():
            return np.zeros((3, 0), np.int64)
        segments, targets = outline.sum_rows(excluded), outline.sum_rows(outline.targets * excluded)
        (rows,) = segments.nonzero()
        return np.stack([outline.first_row + rows, targets[rows], segments[rows]])

    each = [own for own in read_outlines(folder, manifest, shards, losses) if own.size]
    if not each:
        return None
    rows, targets, segments = np.hstack(each)
    return Exclusion(doc_ids=doc_ids, row_ids=rows, targets=targets, segments=segments)


def blank_segments(rows: Segments, excluded: np.ndarray, columns: Sequence[Column]) -> None:
    """Gives those segments every column's padding, but for what others have as their prefix."""
    if not excluded.any():
        return
    lengths, per_token, per_segment = rows
    tokens = excluded.repeat(lengths)
    per_token.setdefault(LOSS_MASK.name, ~tokens)
    where = {column.name: tokens if column.per == "token" else excluded for column in columns}
    if PREFIX_LENGTHS.name in per_segment:
        prefixes = per_segment[PREFIX_LENGTHS.name]
        needed = _needed(excluded, prefixes, per_segment[PREFIX_PARENTS.name])
        where[INPUT_IDS.name] = unused = tokens.copy()
        unused[ranges(starts_of(lengths), (needed - prefixes).clip(min=0))] = False
        where[PREFIX_LENGTHS.name] = where[PREFIX_PARENTS.name] = excluded & (needed == 0)
    for column in columns:
        values = (per_token if column.per == "token" else per_segment).get(column.name)
        if values is not None:
            values[where[column.name]] = column.padding


def _needed(excluded: np.ndarray, prefixes: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """How much of each segment's whole sequence is the prefix of a segment that is trained."""
    needed = np.zeros(len(excluded), np.int64)
    for child in prefixes.nonzero()[0][::-1].tolist():  # Parents come before their children.
        length = min(prefixes[child], needed[child]) if excluded[child] else prefixes[child]
        needed[child - parents[child]] = max(needed[child - parents[child]], length)
    return needed


def _find(values: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each value is in the sorted array, and if so where."""
    places = among.searchsorted(values).clip(max=len(among) - 1)
    return among[places] == values, places
