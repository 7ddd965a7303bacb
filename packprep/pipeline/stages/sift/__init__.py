"""Sift: drop copies and excluded records, and hold some documents out. No token is moved.

Which are copies, and which have the lowest hashes, is known only once all chunks are encoded.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from packprep.errors import PackprepError
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.inputs.strict import stop_or_warn
from packprep.pipeline.runtime.tasks import Runtime, forget_kept
from packprep.pipeline.runtime.work import write_shared
from packprep.pipeline.stages.encode import Encoded
from packprep.pipeline.stages.encode.files import Origin
from packprep.pipeline.stages.sift.copies import Run, find_copies
from packprep.pipeline.stages.sift.excluded import Matches
from packprep.pipeline.stages.sift.task import Sift
from packprep.pipeline.stages.sift.validation import choose_split


@dataclass(frozen=True)
class Sifted:
    training: Encoded
    validation: Encoded | None
    # The excluded ids that no record has
    not_found: list[str]


def sift(
    runtime: Runtime,
    encoded: Encoded,
    sources: list[Source],
    excluded: Sequence[str],
    scale: float = 1,
) -> Sifted:
    """`scale` takes a count among these documents, which may be a sample, to one in the corpus."""
    options, not_found = encoded.options, []
    if options.drop_duplicates or excluded:
        copies = find_copies(runtime, encoded.chunks) if options.drop_duplicates else None
        listed = write_shared(runtime.work, excluded) if excluded else None
        encoded, named = _rewrite(runtime, encoded, copies, excluded_ids=listed)
        not_found = sorted(set(excluded) - set(named.ids))
        if excluded and not named.records and scale == 1 and options.strict:
            raise PackprepError(
                f"--exclude: no record has any of the {len(excluded):,} ids, such as "
                f"{excluded[0][:60]!r}, so nothing would be left out. Ids come from the column "
                "`id`: name another with --field id=COLUMN. If this data holds none of them, "
                "leave --exclude out, or pass --no-strict."
            )
        encoded = _drop_copies_of(runtime, encoded, named)
    if not options.validation:
        return Sifted(encoded, None, not_found)
    split = write_shared(runtime.work, choose_split(runtime.work, encoded, sources, scale))
    held, _ = _rewrite(runtime, encoded, split=split, held_out=True)
    rest, _ = _rewrite(runtime, encoded, split=split)
    return Sifted(rest, held, not_found)


def _drop_copies_of(runtime: Runtime, encoded: Encoded, named: Matches) -> Encoded:
    copies, any_truncated = Matches(), encoded.ledger.truncated_tokens > 0
    contents = {*named.contents, *filter(None, named.earlier_copies.values())}
    if contents:
        listed = write_shared(runtime.work, sorted(contents))
        encoded, copies = _rewrite(runtime, encoded, excluded_contents=listed)
    if copies.records:
        runtime.observer.note(
            f"--exclude also dropped the exact copies of its records: {copies.records:,}."
        )

    # A record that has been truncated since no longer has the hash of its copy.
    met = {*named.contents, *copies.contents}
    untraced = [
        name
        for name, content in named.earlier_copies.items()
        if content is None or (any_truncated and content not in met)
    ]
    if untraced:
        stop_or_warn(
            encoded.options,
            runtime.observer.warn,
            f"--exclude: an earlier build dropped {len(untraced):,} of the records, such as "
            f"{untraced[0][:60]!r}, as copies of others, which cannot be told now and would stay. "
            "List the ids of those in their place, or build from the original files.",
        )
    return encoded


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
) -> tuple[Encoded, Matches]:
    tasks = [
        Sift(
            chunk=origin.chunk,
            sources=tuple(part.source for part in origin.parts),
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
    matches = Matches()
    with runtime.observer.stage("Sifting", len(tasks), "chunks") as advance:
        receipts = runtime.map(tasks, advance)
        for task, origin, receipt in zip(tasks, encoded.origins, receipts, strict=True):
            chunk = replace(receipt.chunk, sifted=task.name)
            result.add_chunk(Origin(chunk, origin.parts), receipt.records, receipt.ledger)
            matches.update(receipt.matches)
    forget_kept()
    return result, matches
