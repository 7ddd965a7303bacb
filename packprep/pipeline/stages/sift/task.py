"""Writes a chunk's lists anew, with some documents dropped, or with only one side of the split."""

from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from packprep.formats.columns import DOC_IDS, Column
from packprep.formats.statistics import DUPLICATE, EXCLUDED
from packprep.pipeline.accounting.ledger import Ledger
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Task, keep
from packprep.pipeline.runtime.work import SIFT, read_shared
from packprep.pipeline.stages.encode import files
from packprep.pipeline.stages.encode.by_hash import read_by_hash, write_by_hash
from packprep.pipeline.stages.encode.images import distinct_bytes
from packprep.pipeline.stages.encode.tally import tally_records, tally_segments
from packprep.pipeline.stages.sift.copies import DOC_ID, Run
from packprep.storage.paths import Location


@dataclass(frozen=True, kw_only=True)
class SiftReceipt:
    # Its `sifted` folder is for the driver to fill in.
    chunk: files.Chunk
    ledger: Ledger
    # Of each part
    records: list[int]
    # Those of the excluded ids that it holds
    found: list[str]
    # Those of them that are copies of an earlier record
    found_copies: list[str]


@dataclass(frozen=True, kw_only=True)
class Sift(Task[SiftReceipt]):
    stage, receipt = SIFT, SiftReceipt

    chunk: files.Chunk
    parts: int
    columns: list[Column]
    align: int
    # To drop: where the doc ids of copies are listed, and a shared list of ids
    copies: tuple[Run, ...] = ()
    excluded: str | None = None
    # Documents whose prompts hash to less than this are held out. Keep those, or all the others.
    threshold: int = 0
    held_out: bool = False

    @property
    def weight(self) -> int:
        return 1

    def run(self, work: Location, out: Path, advance: Advance) -> SiftReceipt:
        chunk, ledger, first = self.chunk, Ledger(), 0
        found, found_copies = set[str](), set[str]()
        copies, excluded = self._copies(work), self._excluded(work)
        # For each record: its new number, or -1 if it has no segments here
        numbers, listed = np.full(chunk.records, -1), 0
        by_part = np.zeros(self.parts, np.int64)
        with (
            self._new(out, files.RECORDS).open("wb") as table,
            self._new(out, files.TEXTS).open("wb") as lines,
        ):
            for records, texts in files.read_records(work, chunk):
                own, records = slice(first, first + len(records)), records.copy()
                named = _among(texts.ids or [], excluded) if excluded else {}
                found.update(named.values())
                found_copies.update(
                    name
                    for i, name in named.items()
                    if copies[first + i] or texts.reasons.get(i) == DUPLICATE
                )
                _drop(records, texts, list(named), EXCLUDED)
                _drop(records, texts, np.flatnonzero(copies[own]).tolist(), DUPLICATE)
                held = (records["kept"] > 0) & (records["prompt"] < np.uint64(self.threshold))
                (stay,) = (held == self.held_out).nonzero()
                records, texts, first = records[stay], texts.only(stay.tolist()), own.stop
                numbers[own][stay] = np.where(
                    records["kept"] > 0, listed + np.arange(len(stay)), -1
                )
                listed += len(stay)
                by_part += np.bincount(records["part"], minlength=self.parts)
                tally_records(ledger, records, texts)
                if len(stay):
                    table.write(records)
                    lines.write(msgspec.json.encode(texts) + b"\n")

        dtype = files.segment_dtype(self.columns)
        segments = np.frombuffer((work / chunk.file(files.SEGMENTS)).read_bytes(), dtype)
        segments = segments[numbers[segments["columns"][DOC_IDS.name]] >= 0]
        segments["columns"][DOC_IDS.name] = numbers[segments["columns"][DOC_IDS.name]]
        self._new(out, files.SEGMENTS).write_bytes(segments.tobytes())
        tally_segments(ledger, segments, self.align)
        chunk = replace(chunk, records=listed, segments=len(segments))
        if chunk.image_bytes:
            uses = read_by_hash(work / chunk.file(files.USES), files.IMAGE_USE)
            uses = uses[numbers[uses["record"]] >= 0]
            uses["record"] = numbers[uses["record"]]
            write_by_hash(self._new(out, files.USES), uses)
            chunk = replace(chunk, image_bytes=distinct_bytes(uses))
        return SiftReceipt(
            chunk=chunk,
            ledger=ledger,
            records=by_part.tolist(),
            found=sorted(found),
            found_copies=sorted(found_copies),
        )

    def _new(self, out: Path, name: str) -> Path:
        return out / f"{name}-{self.chunk.suffix}"

    def _copies(self, work: Location) -> np.ndarray:
        """For each record, whether it is one."""
        copies = np.zeros(self.chunk.records, bool)
        for file, start, stop in self.copies:
            copies[files.read_array(work / file, DOC_ID, start, stop) - self.chunk.first_doc] = True
        return copies

    def _excluded(self, work: Location) -> set[str]:
        name = self.excluded
        return keep("excluded", name, lambda: read_shared(work, name, set[str]) if name else set())


def _among(ids: list[str | None], excluded: set[str]) -> dict[int, str]:
    """By index. Spaces around an id do not count, here as in the file."""
    return {i: name for i, own in enumerate(ids) if own and (name := own.strip()) in excluded}


def _drop(records: np.ndarray, texts: files.RecordTexts, indexes: list[int], reason: str) -> None:
    """One that was dropped already keeps its reason."""
    texts.reasons |= {index: reason for index in indexes if index not in texts.reasons}
    records["kept"][indexes] = records["needed"][indexes] = 0
