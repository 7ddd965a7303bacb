"""Sift: drop copies and excluded records, and hold some documents out. No token is moved.

Which are copies, and which have the lowest hashes, is known only once all chunks are encoded.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from packprep.errors import PackprepError
from packprep.pipeline.runtime.tasks import Runtime, forget_kept
from packprep.pipeline.runtime.work import write_shared
from packprep.pipeline.stages.encode import Encoded
from packprep.pipeline.stages.encode.files import RECORD, RECORDS, Origin, read_array
from packprep.pipeline.stages.sift.copies import Run, find_copies
from packprep.pipeline.stages.sift.task import Sift


@dataclass(frozen=True)
class Sifted:
    training: Encoded
    validation: Encoded | None
    # Of the excluded ids: those of no record, and those of a copy of an earlier record
    not_found: list[str]
    later_copies: list[str]


def sift(runtime: Runtime, encoded: Encoded, excluded: Sequence[str], scale: float = 1) -> Sifted:
    """`scale` takes a count among these documents, which may be a sample, to one in the corpus."""
    options, found, found_copies = encoded.options, set[str](), set[str]()
    if options.drop_duplicates or excluded:
        copies = find_copies(runtime, encoded.chunks) if options.drop_duplicates else None
        listed = write_shared(runtime.work, excluded) if excluded else None
        encoded, found, found_copies = _rewrite(runtime, encoded, copies, excluded=listed)
    not_found = [name for name in excluded if name not in found]
    if not options.validation:
        return Sifted(encoded, None, not_found, sorted(found_copies))
    threshold = _threshold(runtime, encoded, options.validation, scale)
    held, *_ = _rewrite(runtime, encoded, threshold=threshold, held_out=True)
    rest, *_ = _rewrite(runtime, encoded, threshold=threshold)
    return Sifted(rest, held, not_found, sorted(found_copies))


def require_both_sides(sifted: Sifted) -> None:
    if (held := sifted.validation) is None:
        return
    asked, rest = held.options.validation, sum(c.segments for c in sifted.training.chunks)
    if held.docs and not rest:
        raise PackprepError(
            f"--validation {asked} takes all {held.docs:,} documents, since those with the same "
            "prompt stay together. Give a smaller one."
        )
    if rest and not held.docs:
        kept = sum(sifted.training.ledger.kept_lengths.counts.values())
        raise PackprepError(
            f"--validation {asked} takes none of the {kept:,} documents that are packed. "
            "Give a larger share, or a count."
        )


def _rewrite(
    runtime: Runtime, encoded: Encoded, copies: list[tuple[Run, ...]] | None = None, **how: Any
) -> tuple[Encoded, set[str], set[str]]:
    """Also returns the excluded ids that were met, and those of them that are later copies."""
    tasks = [
        Sift(
            chunk=origin.chunk,
            parts=len(origin.parts),
            columns=encoded.columns,
            align=encoded.options.align,
            copies=copies[number] if copies else (),
            **how,
        )
        for number, origin in enumerate(encoded.origins)
    ]
    result = Encoded(
        options=encoded.options,
        columns=encoded.columns,
        dtypes=encoded.dtypes,
        top_id=encoded.top_id,
    )
    if not how.get("held_out"):  # These are not counted record by record.
        result.ledger.notes.update(encoded.ledger.notes)
        result.ledger.unread.update(encoded.ledger.unread)
    found, found_copies = set[str](), set[str]()
    with runtime.observer.stage("Sifting", len(tasks), "chunks") as advance:
        receipts = runtime.map(tasks, advance)
        for task, origin, receipt in zip(tasks, encoded.origins, receipts, strict=True):
            chunk = replace(receipt.chunk, sifted=task.name)
            result.add_chunk(Origin(chunk, origin.parts), receipt.records, receipt.ledger)
            found.update(receipt.found)
            found_copies.update(receipt.found_copies)
    forget_kept()
    return result, found, found_copies


def _threshold(runtime: Runtime, encoded: Encoded, validation: str | int, scale: float) -> int:
    """A share of all hashes, whatever the corpus holds; or else just above the lowest few."""
    if isinstance(validation, str):
        return min(int(Fraction(validation.removesuffix("%")) / 100 * 2**64), 2**64 - 1)
    lowest, count = np.empty(0, np.uint64), max(1, round(validation / scale))
    for chunk in (chunk for chunk in encoded.chunks if chunk.segments):
        records = read_array(runtime.work / chunk.file(RECORDS), RECORD, 0, chunk.records)
        lowest = np.sort(np.append(lowest, records["prompt"][records["kept"] > 0]))[:count]
    return min(int(lowest.max(initial=0)) + 1, 2**64 - 1)
