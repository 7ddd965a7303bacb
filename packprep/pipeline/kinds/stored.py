"""Documents of a built dataset. They need no tokenizing, and keep their history."""

import numpy as np

from packprep.pipeline.documents.document import Documents, History
from packprep.pipeline.readers.dataset import StoredDocument
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.tokenizing.tokens import Tokens


def restore(values: list[StoredDocument], shape: Shape) -> Documents:
    rows = [value.row for value in values]
    sides = [side for value in values for side in value.sides]
    masks = [np.ones(len(ids), bool) if mask is None else mask for _, ids, mask in sides]
    kind = rows[0]["kind"]

    # Turns are not stored, but a trained one ends where its mask does.
    def turn_ends(sequence: int) -> list[int]:
        ends = np.flatnonzero(masks[sequence] & ~np.r_[masks[sequence][1:], False]) + 1
        return [] if kind == "completion" else ends.tolist()

    return Documents(
        tokens=Tokens.join([ids for _, ids, _ in sides]),
        records=np.flatnonzero([bool(value.sides) for value in values]),
        sides=2 if kind == "preference" and not shape.labelled else 1,
        mask=np.concatenate(masks) if masks and kind != "text" else None,
        desirable=np.array([v.desirable for v in values if v.sides], bool)
        if shape.labelled
        else None,
        prompt_length=lambda sequence: int(masks[sequence].argmax()),
        turn_ends=turn_ends,
        history=History(
            sources=[row["source"] for row in rows],
            lines=[row["line"] for row in rows],
            ids=[row["id"] for row in rows],
            lengths=[row["length"] for row in rows],
            reasons={i: row["reason"] for i, row in enumerate(rows) if row["reason"]},
            details={i: row["detail"] for i, row in enumerate(rows) if row["detail"]},
            offsets=np.array([offset for offset, _, _ in sides], np.int64),
        ),
    )
