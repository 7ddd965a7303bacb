"""Write: the table that says what became of every record."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from packprep.formats.checksum import describe_file
from packprep.formats.manifest import DOCUMENTS
from packprep.pipeline.observer import Advance
from packprep.pipeline.stages import chunk, plan
from packprep.pipeline.tasks import Receipt, Task

if TYPE_CHECKING:
    from packprep.formats.documents import DocumentRows


@dataclass(frozen=True, kw_only=True)
class WriteDocuments(Task):
    stage = "documents"

    chunk_list: str
    plan_names: tuple[str, ...]

    @property
    def weight(self) -> int:
        return 0

    def run(self, work: Path, out: Path, advance: Advance) -> Receipt:
        from packprep.formats.documents import write_documents

        fates: Counter[str] = Counter()
        write_documents(out / DOCUMENTS, self._rows(work, fates))
        return {"file": asdict(describe_file(out / DOCUMENTS)), "fates": fates}

    def _rows(self, work: Path, tally: Counter[str]) -> Iterator["DocumentRows"]:
        from packprep.formats.documents import FATES, DocumentRows

        cut_files = (work / name / plan.CUT for name in self.plan_names)
        # Only concat cuts, and its groups follow each other, so these ids come in order.
        cuts = (np.fromfile(path, np.int64) for path in cut_files if path.stat().st_size)
        cut = np.empty(0, np.int64)
        for entry, first, records, labels in self._batches(work):
            while (not len(cut) or cut[-1] < first + len(records)) and (
                more := next(cuts, None)
            ) is not None:
                cut = np.concatenate([cut, more])
            own = np.searchsorted(cut, first + len(records))
            records["split"][cut[:own] - first] = True
            cut = cut[own:]

            kept = records["kept"]
            tests = {"dropped": kept == 0, "truncated": kept < records["length"]}
            tests["split"] = records["split"]
            fates = np.select(list(tests.values()), list(map(FATES.index, tests)), 0)
            tally.update(dict(zip(FATES, np.bincount(fates, minlength=4).tolist(), strict=True)))
            lines_before = np.array([lines for _, lines in entry.parts], np.int64)
            yield DocumentRows(
                first_doc=first,
                source=entry.parts[records["part"][0]][0],
                lines=records["line"] + lines_before[records["part"]],
                ids=labels.ids,
                lengths=records["length"],
                packed=kept,
                fates=fates,
                reasons=labels.reasons,
                details=labels.details,
            )

    def _batches(self, work: Path) -> Iterator[tuple[chunk.Chunk, int, np.ndarray, chunk.Labels]]:
        for entry in chunk.read_chunk_list(work / self.chunk_list):
            folder, done = work / entry.name, 0
            with (folder / chunk.LABELS).open("rb") as file:
                for line in file:
                    labels = msgspec.json.decode(line, type=chunk.Labels)
                    stop = done + labels.records
                    if labels.records:
                        records = chunk.read_rows(folder / chunk.RECORDS, chunk.RECORD, done, stop)
                        yield entry, entry.first_doc + done, records, labels
                    done = stop
