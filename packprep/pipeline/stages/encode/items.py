"""Joins a batch's segments into items: those that the packer keeps in one row."""

from itertools import pairwise

import numpy as np

from packprep.formats.columns import PREFIX_LENGTHS, PREFIX_PARENTS
from packprep.pipeline.documents.sharing import BLOCK, Link, Sharing, Tree
from packprep.pipeline.options import Options


def share_within_documents(
    segments: np.ndarray, sharing: Sharing, apart: bool, options: Options, marks_before: int
) -> list[int]:
    """Takes the common starts out of `segments`, and returns the marks of the items.

    Sequences that may lie `apart` are one item for as long as that fits a row.
    """
    spans = [slice(a, a + n) for a, n in segments[["start", "length"]].tolist()]
    rows, marks = [], list[int]()
    for first, last in pairwise([*np.flatnonzero(segments["first"]).tolist(), len(spans)]):
        tree, place, room = Tree(), 0, options.row_capacity
        for span in spans[first:last]:
            length, link = span.stop - span.start, sharing.add(tree, span)
            if apart and place and not (link.prefix and length - link.prefix <= room):
                tree, place, room = Tree(), 0, options.row_capacity
                link = sharing.add(tree, span)
            own = [] if place else sharing.marks(span)
            spared = sharing.shareable(span) if apart else link.prefix + BLOCK * len(own)
            rows.append((*link, place, marks_before + len(marks), len(own), length - spared))
            marks += own
            place += 1
            room -= -(-(length - link.prefix) // options.align) * options.align
    prefixes, parents, *others = np.array(rows, np.int64).reshape(-1, len(Link()) + 4).T
    for name, values in zip(("sequence", "first_mark", "marks", "least"), others, strict=True):
        segments[name] = values
    segments["apart"] = apart
    segments["start"] += prefixes
    segments["length"] -= prefixes
    segments["columns"][PREFIX_LENGTHS.name] = prefixes
    segments["columns"][PREFIX_PARENTS.name] = parents
    return marks
