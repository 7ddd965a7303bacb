"""Write: the table that says what became of every record."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from packprep.formats.manifest import DOCUMENTS
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Receipt, Task, read_shared
from packprep.pipeline.stages import chunk, plan
from packprep.storage.checksum import describe_file
from packprep.storage.paths import Location

if TYPE_CHECKING:
    from packprep.formats.documents import DocumentRows


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where an encoded chunk's records came from."""

    name: str
    # For each of its parts: the file, and the lines of that file before the part.
    paths: list[str]
    lines_before: list[int]


@dataclass(frozen=True, kw_only=True)
class WriteDocuments(Task):
    stage = "documents"

    # A shared list of Origins.
    origins: str
    # Each plan that cut documents, and how many.
    cuts: tuple[tuple[str, int], ...]

    @property
    def weight(self) -> int:
        return 0

    def run(self, work: Location, out: Path, advance: Advance) -> Receipt:
        from packprep.formats.documents import write_documents

        fates: Counter[str] = Counter()
        write_documents(out / DOCUMENTS, self.rows(work, fates))
        return {"file": asdict(describe_file(out / DOCUMENTS)), "fates": fates}

    def rows(self, work: Location, tally: Counter[str]) -> Iterator["DocumentRows"]:
        from packprep.formats.documents import FATES, DocumentRows

        cuts = [_SortedIds(work / name / plan.CUT, count) for name, count in self.cuts]
        first = 0
        for origin, records, labels in self._batches(work):
            split, kept = records["split"].copy(), records["kept"]
            for cut in cuts:
                split[cut.take_below(first + len(records)) - first] = True
            tests = {"dropped": kept == 0, "truncated": kept < records["length"], "split": split}
            fates = np.select(list(tests.values()), list(map(FATES.index, tests)), 0)
            tally.update(dict(zip(FATES, np.bincount(fates, minlength=4).tolist(), strict=True)))
            used, codes = np.unique(records["part"], return_inverse=True)
            before = [0 if labels.sources else origin.lines_before[part] for part in used]
            yield DocumentRows(
                first_doc=first,
                sources=[(labels.sources or origin.paths)[part] for part in used],
                source_codes=codes,
                lines=records["line"] + np.array(before, np.int64)[codes],
                ids=labels.ids,
                kind=labels.kind,
                lengths=records["length"],
                packed=kept,
                fates=fates,
                reasons=labels.reasons,
                details=labels.details,
            )
            first += len(records)

    def _batches(self, work: Location) -> Iterator[tuple[Origin, np.ndarray, chunk.Labels]]:
        for origin in read_shared(work, self.origins, list[Origin]):
            folder = work / origin.name
            with (
                (folder / chunk.LABELS).open("rb") as lines,
                (folder / chunk.RECORDS).open("rb") as file,
            ):
                for line in lines:
                    labels = msgspec.json.decode(line, type=chunk.Labels)
                    data = file.read(labels.records * chunk.RECORD.itemsize)
                    yield origin, np.frombuffer(data, chunk.RECORD), labels


class _SortedIds:
    """A file of ascending ids, read a little at a time."""

    def __init__(self, file: Location, count: int) -> None:
        self._file, self._count, self._read = file, count, 0
        self._held = np.empty(0, plan.OFFSET)

    def take_below(self, limit: int) -> np.ndarray:
        while self._read < self._count and not (len(self._held) and self._held[-1] >= limit):
            start, self._read = self._read, min(self._read + 8192, self._count)
            more = chunk.read_rows(self._file, plan.OFFSET, start, self._read)
            self._held = np.concatenate([self._held, more])
        taken, self._held = np.split(self._held, [np.searchsorted(self._held, limit)])
        return taken
