"""Documents of a built dataset. They need no tokenizing, and keep their history."""

import numpy as np

from packprep.formats.columns import INPUT_IDS, LOSS_MASK
from packprep.formats.segments import ranges, starts_of, take
from packprep.pipeline.documents.document import Documents, History
from packprep.pipeline.readers.dataset import StoredSpan, numbers_of
from packprep.pipeline.tokenizing.tokens import Tokens


def restore(values: list[tuple[StoredSpan, int]]) -> Documents:
    stored, docs = values[0][0], np.array([index for _, index in values])
    rows = stored.table.slice(docs[0], docs[-1] + 1 - docs[0])
    counts = stored.bounds[docs + 1] - stored.bounds[docs]
    own = stored.order[ranges(stored.bounds[docs], counts)]
    pieces = take(stored.segments, own, stored.token_starts[own], stored.segments.lengths[own])
    records, kind = np.flatnonzero(counts), rows["kind"][0].as_py()

    # Only text is ever split. Its pieces are one sequence again.
    sequences = np.ones_like(records) if kind == "text" else counts[records]
    firsts = starts_of(counts)[records] if kind == "text" else np.arange(len(own))
    bounds = np.append(starts_of(pieces.lengths)[firsts], pieces.lengths.sum())
    columns = pieces.per_token | {name: each[firsts] for name, each in pieces.per_segment.items()}
    # Where only lengths were read, the ids take no memory.
    ids = columns.pop(INPUT_IDS.name, np.broadcast_to(np.uint32(0), bounds[-1]))
    if kind == "text":
        columns.pop(LOSS_MASK.name, None)
    masks = Tokens(columns.get(LOSS_MASK.name, np.broadcast_to(True, len(ids))), bounds)

    # Turns are not stored, but a trained one ends where its mask does.
    def turn_ends(sequence: int) -> list[int]:
        ends = np.flatnonzero(masks[sequence] & ~np.r_[masks[sequence][1:], False]) + 1
        return [] if kind == "completion" else ends.tolist()

    def texts(name: str) -> list[str | None]:
        if name not in rows.schema.names or rows[name].null_count == len(rows):
            return [None] * len(docs)
        every = rows[name].to_pylist()
        return [every[index] for index in (docs - docs[0]).tolist()]

    lines = numbers_of(rows["line"]) if "line" in rows.schema.names else np.zeros(len(rows), int)
    return Documents(
        kind=kind,
        tokens=Tokens(ids, bounds),
        records=records,
        sequence_counts=sequences,
        columns=columns,
        prompt_length=lambda sequence: int(masks[sequence].argmax()),
        turn_ends=turn_ends,
        read_image=stored.images.read,
        apart=stored.apart and kind != "text",
        history=History(
            sources=[source or "" for source in texts("source")],
            lines=lines[docs - docs[0]],
            ids=texts("id"),
            lengths=numbers_of(rows["length"])[docs - docs[0]],
            reasons={i: text for i, text in enumerate(texts("reason")) if text},
            details={i: text for i, text in enumerate(texts("detail")) if text},
        ),
    )
