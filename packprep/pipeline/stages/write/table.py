"""The tasks that write documents.parquet: the table that says what became of every record."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from packprep.formats.checksums import compute_block_checksums
from packprep.formats.manifest import CHECKSUMS, DOCUMENTS
from packprep.pipeline.accounting.ledger import FateLedger
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Task
from packprep.pipeline.runtime.work import WRITE
from packprep.pipeline.stages.encode import Encoded, files
from packprep.pipeline.stages.pack import Packed
from packprep.pipeline.stages.pack.task import PLACE, PLACES
from packprep.storage.checksum import FileInfo, describe_file
from packprep.storage.paths import Location

if TYPE_CHECKING:
    from packprep.formats.documents import DocumentRows


@dataclass(frozen=True)
class Listed:
    """A chunk, and where the places of its segments are."""

    origin: files.Origin
    # (pack task, start, stop, the task's first row)
    places: list[tuple[str, int, int, int]]


# By the input as it was typed
Fates = dict[str, FateLedger]


@dataclass(frozen=True, kw_only=True)
class WriteTable(Task[Fates]):
    """Writes the rows of some consecutive chunks."""

    stage, receipt = WRITE, Fates

    chunks: list[Listed]

    @property
    def weight(self) -> int:
        return 0

    def run(self, work: Location, out: Path, advance: Advance) -> Fates:
        from packprep.formats.documents import write_documents

        inputs: Fates = defaultdict(FateLedger)
        write_documents(out / DOCUMENTS, self.rows(work, inputs))
        return inputs

    def rows(self, work: Location, inputs: Fates) -> Iterator["DocumentRows"]:
        """Counts them into `inputs`, a defaultdict."""
        for listed in self.chunks:
            origin, first = listed.origin, listed.origin.chunk.first_doc
            segments, rows, bounds = _read_places(work, listed)
            for records, texts in files.read_records(work, origin.chunk):
                start = first - origin.chunk.first_doc
                stop = start + len(records)
                fates = _fates(records, segments[start:stop])
                _count(inputs, origin, records, fates)
                own = bounds[start : stop + 1]
                yield _describe(
                    origin, records, texts, fates, first, rows[own[0] : own[-1]], own - own[0]
                )
                first += len(records)


@dataclass(frozen=True)
class JoinTable(Task[FileInfo]):
    stage, receipt = WRITE, FileInfo

    # The names of the tasks that wrote them
    parts: list[str]

    @property
    def weight(self) -> int:
        return 0

    def run(self, work: Location, out: Path, advance: Advance) -> FileInfo:
        from packprep.formats.join_parquet import join_parquet

        join_parquet(
            ((work / part / DOCUMENTS).read_bytes() for part in self.parts), out / DOCUMENTS
        )
        info = describe_file(out / DOCUMENTS)
        (out / CHECKSUMS).write_bytes(np.concatenate([*compute_block_checksums(out, info)]).data)
        return info


def table_tasks(encoded: Encoded, packed: Packed, records: int) -> list[WriteTable]:
    """Each has about that many `records`."""
    places, first_row = defaultdict(list), 0
    for task, receipt in packed:
        for chunk, (start, stop) in zip(task.block, pairwise(receipt.by_chunk), strict=True):
            if start < stop:
                places[chunk.first_doc].append((task.name, start, stop, first_row))
        first_row += receipt.ledger.rows
    origins = (origin for origin in encoded.origins if origin.chunk.records)
    return [
        WriteTable(chunks=[Listed(origin, places[origin.chunk.first_doc]) for origin in own])
        for _, own in groupby(origins, lambda origin: origin.chunk.first_doc // records)
    ]


def _read_places(work: Location, listed: Listed) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """How many segments each record has; their rows, each once; and where each record's start."""
    docs, rows = [np.arange(0)], [np.arange(0)]
    for task, start, stop, first_row in listed.places:
        places = files.read_array(work / task / PLACES, PLACE, start, stop)
        docs.append(places["doc"] - listed.origin.chunk.first_doc)
        rows.append(places["row"] + first_row)
    doc, row, records = np.concatenate(docs), np.concatenate(rows), listed.origin.chunk.records
    order = np.lexsort((row, doc)) if (np.diff(doc) < 1).any() else slice(None)
    doc, row = doc[order], row[order]
    new = (np.diff(doc, prepend=-1) != 0) | (np.diff(row, prepend=-1) != 0)
    bounds = np.append(0, np.cumsum(np.bincount(doc[new], minlength=records)))
    return np.bincount(doc, minlength=records), row[new], bounds


def _fates(records: np.ndarray, segments: np.ndarray) -> np.ndarray:
    from packprep.formats.documents import FATES

    kept, split = records["kept"], segments > records["sequences"]
    tests = {"dropped": kept == 0, "truncated": kept < records["length"], "split": split}
    return np.select(list(tests.values()), list(map(FATES.index, tests)), 0)


def _count(inputs: Fates, origin: files.Origin, records: np.ndarray, fates: np.ndarray) -> None:
    from packprep.formats.documents import FATES

    # Parts follow each other, and so do those of one input.
    starts = np.flatnonzero(np.diff(records["part"], prepend=-1))
    names = [origin.parts[part].given for part in records["part"][starts].tolist()]
    changes = [n for n, name in enumerate(names) if not n or name != names[n - 1]]
    edges = [*starts[changes].tolist(), len(records)]
    for change, start, stop in zip(changes, edges, edges[1:], strict=False):
        ledger, own, kept = inputs[names[change]], fates[start:stop], records["kept"][start:stop]
        ledger.fates.update(dict(zip(FATES, np.bincount(own, minlength=4).tolist(), strict=True)))
        ledger.input_tokens += int(records["length"][start:stop].sum())
        ledger.kept_tokens += int(kept.sum())
        ledger.split_tokens += int(kept[own == FATES.index("split")].sum())


def _describe(
    origin: files.Origin,
    records: np.ndarray,
    texts: files.RecordTexts,
    fates: np.ndarray,
    first_doc: int,
    rows: np.ndarray,
    row_bounds: np.ndarray,
) -> "DocumentRows":
    from packprep.formats.documents import DocumentRows

    used, codes = np.unique(texts.source_codes or records["part"], return_inverse=True)
    if texts.sources:
        sources, before = [texts.sources[n] for n in used], [0] * len(used)
    else:
        sources = [origin.parts[n].path for n in used]
        before = [origin.parts[n].lines_before for n in used]
    return DocumentRows(
        first_doc=first_doc,
        sources=sources,
        source_codes=codes,
        lines=records["line"] + np.array(before, np.int64)[codes],
        ids=texts.ids,
        kind=texts.kind,
        lengths=records["length"],
        packed=records["kept"],
        fates=fates,
        reasons=texts.reasons,
        details=texts.details,
        rows=rows,
        row_bounds=row_bounds,
    )
