"""Writes a chunk's lists anew, with some documents dropped, or with only one side of the split."""

from dataclasses import dataclass, replace
from functools import partial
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
from packprep.pipeline.stages.sift.excluded import Matches, describe_content
from packprep.pipeline.stages.sift.validation import Split
from packprep.storage.paths import Location


@dataclass(frozen=True, kw_only=True)
class SiftReceipt:
    # Its `sifted` folder is for the driver to fill in.
    chunk: files.Chunk
    ledger: Ledger
    # Of each part
    records: list[int]
    matches: Matches


@dataclass(frozen=True, kw_only=True)
class Sift(Task[SiftReceipt]):
    stage, receipt = SIFT, SiftReceipt

    chunk: files.Chunk
    # The input of each of its parts
    sources: tuple[int, ...]
    columns: list[Column]
    align: int
    # To drop: where the doc ids of copies are listed, and shared lists of ids and of contents
    copies: tuple[Run, ...] = ()
    excluded_ids: str | None = None
    excluded_contents: str | None = None
    # A shared Split, and which of its two sides to keep
    split: str | None = None
    held_out: bool = False

    @property
    def weight(self) -> int:
        return 1

    def run(self, work: Location, out: Path, advance: Advance) -> SiftReceipt:
        chunk, ledger, matches, first = self.chunk, Ledger(), Matches(), 0
        copies, held = self._copies(work), self._held(work)
        contents = self._contents(work)
        excluded_ids = _shared_set(work, "excluded ids", self.excluded_ids)
        excluded_contents = _shared_set(work, "excluded contents", self.excluded_contents)
        # For each record: its new number, or -1 if it has no segments here
        numbers, listed = np.full(chunk.records, -1), 0
        by_part = np.zeros(len(self.sources), np.int64)
        with (
            self._new(out, files.RECORDS).open("wb") as table,
            self._new(out, files.TEXTS).open("wb") as lines,
        ):
            for records, texts in files.read_records(work, chunk):
                batch, records = slice(first, first + len(records)), records.copy()
                drop = partial(_drop, records, texts, contents[batch])
                if excluded_ids:
                    named = _with_ids(texts, excluded_ids)
                    drop(named, EXCLUDED)
                    matches.add(texts, named)
                if excluded_contents:
                    alike = _with_contents(records, contents[batch], excluded_contents)
                    drop(alike, EXCLUDED)
                    matches.add(texts, alike)
                drop(np.flatnonzero(copies[batch]).tolist(), DUPLICATE)

                (stay,) = (held[batch] == self.held_out).nonzero()
                records, texts, first = records[stay], texts.only(stay.tolist()), batch.stop
                numbers[batch][stay] = np.where(
                    records["kept"] > 0, listed + np.arange(len(stay)), -1
                )
                listed += len(stay)
                by_part += np.bincount(records["part"], minlength=len(self.sources))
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
        return SiftReceipt(chunk=chunk, ledger=ledger, records=by_part.tolist(), matches=matches)

    def _new(self, out: Path, name: str) -> Path:
        return out / f"{name}-{self.chunk.suffix}"

    def _copies(self, work: Location) -> np.ndarray:
        """For each record, whether it is one."""
        copies = np.zeros(self.chunk.records, bool)
        for file, start, stop in self.copies:
            copies[files.read_array(work / file, DOC_ID, start, stop) - self.chunk.first_doc] = True
        return copies

    def _held(self, work: Location) -> np.ndarray:
        """For each record, whether it is held out."""
        if (name := self.split) is None:
            return np.zeros(self.chunk.records, bool)
        split = keep("split", name, lambda: read_shared(work, name, Split))
        return split.holds_out(work, self.chunk, self.sources)

    def _contents(self, work: Location) -> np.ndarray:
        """For each record, the hash of its tokens and images, if this task may drop it."""
        contents = np.zeros(self.chunk.records, np.uint64)
        if self.chunk.segments and (self.copies or self.excluded_ids or self.excluded_contents):
            listed = read_by_hash(work / self.chunk.file(files.CONTENTS), files.CONTENT)
            contents[listed["record"]] = listed["hash"]
        return contents


def _shared_set(work: Location, slot: str, name: str | None) -> set[str]:
    return keep(slot, name, lambda: read_shared(work, name, set[str]) if name else set())


def _with_ids(texts: files.RecordTexts, ids: set[str]) -> list[int]:
    """Spaces around an id do not count, here as in the file."""
    return [index for index, name in enumerate(texts.ids or ()) if name and name.strip() in ids]


def _with_contents(records: np.ndarray, contents: np.ndarray, wanted: set[str]) -> list[int]:
    packed = np.flatnonzero(records["kept"]).tolist()
    return [index for index in packed if describe_content(contents[index]) in wanted]


def _drop(
    records: np.ndarray,
    texts: files.RecordTexts,
    contents: np.ndarray,
    indexes: list[int],
    reason: str,
) -> None:
    """One that was dropped already keeps its reason."""
    for index in indexes:
        if index not in texts.reasons:
            texts.reasons[index] = reason
            texts.details[index] = describe_content(contents[index])
    records["kept"][indexes] = records["needed"][indexes] = 0
