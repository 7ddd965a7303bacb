"""Batches made from literal segments, with no dataset behind them.

A segment is a dict of `ids`, and perhaps `mask`, `weights`, `images`, `doc`, `source`, and `prefix`
with `parent`.
"""

import numpy as np

from packprep.formats.segments import Segments
from packprep.loader.assemble import assemble
from packprep.loader.source import RowLayout
from tests.training import VOCAB, flat

_PER_TOKEN = {
    "ids": ("input_ids", "u4", None),
    "mask": ("loss_mask", bool, True),
    "weights": ("loss_weights", "f4", 1),
    "images": ("image_ids", "i8", 0),
}
_PER_SEGMENT = {
    "doc": ("doc_ids", "i8"),
    "offset": ("doc_offsets", "i8"),
    "source": ("source_ids", "i8"),
    "prefix": ("prefix_lengths", "i4"),
    "parent": ("prefix_parents", "i4"),
}
_FEATURES = {"weights": "loss_weights", "images": "images", "prefix": "shared_prefixes"}


def batch_of(rows, *, align=1, static_rows=None, step=None, pixels=None, **layout):
    pieces = flat(rows)
    given = {"ids", "doc", "offset"} | {
        k for p in pieces for k, own in p.items() if own is not None
    }
    per_token = {
        name: np.array([x for p in pieces for x in p.get(key) or [fill] * len(p["ids"])], dtype)
        for key, (name, dtype, fill) in _PER_TOKEN.items()
        if key in given
    }
    per_segment = {
        name: np.array([piece.get(key) or 0 for piece in pieces], dtype)
        for key, (name, dtype) in _PER_SEGMENT.items()
        if key in given
    }
    features = frozenset(name for key, name in _FEATURES.items() if key in given)
    seq_len = layout.setdefault("seq_len", 64 if "prefix" in given else 32)
    usual = {"max_segments": 5, "pairs": False, "labelled": False, "features": features}
    layout = RowLayout(align=align, max_row_keys=3 * seq_len, **usual | layout)
    lengths = np.array([len(piece["ids"]) for piece in pieces], np.int64)
    segments = Segments(lengths, per_token, per_segment)
    return assemble(segments, layout, static_rows, step, pixels, list(map(len, rows)))


def random_trees(count, seed=0):
    """Rows of 3 to 5 segments, most of which start with some of an earlier one's sequence."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        row, sizes = [], []
        for number in range(rng.integers(3, 6)):
            length = int(rng.integers(1, 13))
            parent = int(rng.integers(1, number + 1)) if number and rng.random() < 0.85 else 0
            prefix = int(rng.integers(1, sizes[-parent] + 1)) if parent else 0
            mask = [False, *(rng.random(length - 1) < 0.7)]
            ids = rng.integers(1, VOCAB, length).tolist()
            row.append({"ids": ids, "mask": mask, "prefix": prefix, "parent": parent})
            sizes.append(prefix + length)
        rows.append(row)
    return rows


def whole_sequences(rows):
    """The segments with their prefixes written out. A prefix's tokens are not targets again."""
    whole = []
    for piece in flat(rows):
        prefix = whole[-piece["parent"]]["ids"][: piece["prefix"]] if piece.get("prefix") else []
        mask = piece.get("mask") or [True] * len(piece["ids"])
        whole.append({"ids": prefix + piece["ids"], "mask": [False] * len(prefix) + mask})
    return whole
