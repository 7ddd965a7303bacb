"""The task that writes documents.parquet: the table that says what became of every record."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from packprep.formats.manifest import DOCUMENTS
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Task
from packprep.pipeline.runtime.work import WRITE, read_shared
from packprep.pipeline.stages.encode import files
from packprep.pipeline.stages.pack.task import CUT, OFFSET
from packprep.storage.checksum import FileInfo, describe_file
from packprep.storage.paths import Location

if TYPE_CHECKING:
    from packprep.formats.documents import DocumentRows


@dataclass(frozen=True)
class TableReceipt:
    file: FileInfo
    fates: Counter[str]


@dataclass(frozen=True, kw_only=True)
class WriteTable(Task[TableReceipt]):
    stage, receipt = WRITE, TableReceipt

    # A shared list of Origins.
    origins: str
    # Each pack task that cut documents, and how many.
    cuts: tuple[tuple[str, int], ...]

    @property
    def weight(self) -> int:
        return 0

    def run(self, work: Location, out: Path, advance: Advance) -> TableReceipt:
        from packprep.formats.documents import write_documents

        fates: Counter[str] = Counter()
        write_documents(out / DOCUMENTS, self.rows(work, fates))
        return TableReceipt(describe_file(out / DOCUMENTS), fates)

    def rows(self, work: Location, tally: Counter[str]) -> Iterator["DocumentRows"]:
        from packprep.formats.documents import FATES, DocumentRows

        cuts = [_SortedIds(work / name / CUT, count) for name, count in self.cuts]
        first = 0
        for origin, records, texts in self._batches(work):
            split, kept = records["split"].copy(), records["kept"]
            for cut in cuts:
                split[cut.take_below(first + len(records)) - first] = True
            tests = {"dropped": kept == 0, "truncated": kept < records["length"], "split": split}
            fates = np.select(list(tests.values()), list(map(FATES.index, tests)), 0)
            tally.update(dict(zip(FATES, np.bincount(fates, minlength=4).tolist(), strict=True)))
            used, codes = np.unique(records["part"], return_inverse=True)
            before = [0 if texts.sources else origin.lines_before[part] for part in used]
            yield DocumentRows(
                first_doc=first,
                sources=[(texts.sources or origin.paths)[part] for part in used],
                source_codes=codes,
                lines=records["line"] + np.array(before, np.int64)[codes],
                ids=texts.ids,
                kind=texts.kind,
                lengths=records["length"],
                packed=kept,
                fates=fates,
                reasons=texts.reasons,
                details=texts.details,
            )
            first += len(records)

    def _batches(
        self, work: Location
    ) -> Iterator[tuple[files.Origin, np.ndarray, files.RecordTexts]]:
        for origin in read_shared(work, self.origins, list[files.Origin]):
            with (
                (work / origin.chunk.file(files.TEXTS)).open("rb") as lines,
                (work / origin.chunk.file(files.RECORDS)).open("rb") as file,
            ):
                for line in lines:
                    texts = msgspec.json.decode(line, type=files.RecordTexts)
                    data = file.read(texts.records * files.RECORD.itemsize)
                    yield origin, np.frombuffer(data, files.RECORD), texts


class _SortedIds:
    """A file of ascending ids, read a little at a time."""

    def __init__(self, file: Location, count: int) -> None:
        self._file, self._count, self._read = file, count, 0
        self._held = np.empty(0, OFFSET)

    def take_below(self, limit: int) -> np.ndarray:
        while self._read < self._count and not (len(self._held) and self._held[-1] >= limit):
            start, self._read = self._read, min(self._read + 8192, self._count)
            more = files.read_array(self._file, OFFSET, start, self._read)
            self._held = np.concatenate([self._held, more])
        taken, self._held = np.split(self._held, [np.searchsorted(self._held, limit)])
        return taken
