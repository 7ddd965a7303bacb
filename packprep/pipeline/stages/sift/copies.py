"""Finds the documents that are exact copies of earlier ones, one share of the hashes at a time."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Runtime, Task
from packprep.pipeline.runtime.work import SIFT, read_shared, write_shared
from packprep.pipeline.stages.encode.by_hash import MOST_SHARES, read_by_hash
from packprep.pipeline.stages.encode.files import CONTENT, CONTENTS, Chunk
from packprep.storage.paths import Location

# The task's file: the copies' doc ids, in order
COPIES, DOC_ID = "copies", np.dtype("i8")
# A task's file, and a range of it
Run = tuple[str, int, int]


@dataclass(frozen=True)
class FindCopies(Task[list[int]]):
    """The receipt says where each chunk's copies start, and where the last one's end."""

    stage, receipt = SIFT, list[int]

    # A shared list of Chunks
    chunks: str
    share: int
    shares: int

    @property
    def weight(self) -> int:
        return 1

    def run(self, work: Location, out: Path, advance: Advance) -> list[int]:
        chunks, found = read_shared(work, self.chunks, list[Chunk]), [np.empty(0, CONTENT)]
        for chunk in (chunk for chunk in chunks if chunk.segments):
            own = read_by_hash(work / chunk.file(CONTENTS), CONTENT, self.share, self.shares).copy()
            own["record"] += chunk.first_doc
            found.append(own)
        every = np.concatenate(found)
        every = every[np.lexsort((every["record"], every["more"], every["hash"]))]
        again = (every["hash"][1:] == every["hash"][:-1]) & (
            every["more"][1:] == every["more"][:-1]
        )
        copies = np.sort(every["record"][1:][again])
        (out / COPIES).write_bytes(copies.tobytes())
        return [
            *np.searchsorted(copies, [chunk.first_doc for chunk in chunks]).tolist(),
            len(copies),
        ]


def find_copies(runtime: Runtime, chunks: list[Chunk]) -> list[tuple[Run, ...]]:
    """For each chunk, where its copies are listed."""
    records = sum(chunk.records for chunk in chunks)
    shares = min(-(-records // runtime.sizes.group_segments), MOST_SHARES)
    shared = write_shared(runtime.work, chunks)
    tasks = [FindCopies(shared, share, shares) for share in range(shares)]
    with runtime.observer.stage("Comparing", shares, "shares") as advance:
        edges = {
            f"{t.name}/{COPIES}": at
            for t, at in zip(tasks, runtime.map(tasks, advance), strict=True)
        }
    return [
        tuple((file, at[n], at[n + 1]) for file, at in edges.items() if at[n] < at[n + 1])
        for n in range(len(chunks))
    ]


def count_copies(runtime: Runtime, chunks: list[Chunk]) -> int:
    return sum(stop - start for runs in find_copies(runtime, chunks) for _, start, stop in runs)
