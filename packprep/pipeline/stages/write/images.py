"""The task that writes one pack of images: those whose ids lie in its share, each once."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from packprep.formats.images import write_pack
from packprep.formats.manifest import image_pack_names
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Runtime, Task
from packprep.pipeline.runtime.work import WRITE, read_shared, write_shared
from packprep.pipeline.stages.encode.by_hash import MOST_SHARES, read_by_hash
from packprep.pipeline.stages.encode.files import IMAGE_USE, IMAGES, USES, Chunk
from packprep.storage.checksum import FileInfo, describe_file
from packprep.storage.paths import Location, Url, read_range

_PACK_BYTES = 256 << 20
_READ_AT_ONCE = 16


@dataclass(frozen=True)
class ImagePack:
    # The images' bytes, and their index
    files: list[FileInfo]
    images: int
    uses: int


@dataclass(frozen=True)
class WriteImages(Task[ImagePack]):
    stage, receipt = WRITE, ImagePack

    # A shared list of Chunks
    chunks: str
    pack: int
    packs: int

    @property
    def weight(self) -> int:
        return 0

    def run(self, work: Location, out: Path, advance: Advance) -> ImagePack:
        chunks = read_shared(work, self.chunks, list[Chunk])
        each = [read_by_hash(work / c.file(USES), IMAGE_USE, self.pack, self.packs) for c in chunks]
        uses, owners = np.concatenate(each), np.arange(len(each)).repeat([*map(len, each)])
        firsts = np.unique(uses["hash"], return_index=True)[1].tolist()

        def read(use: int) -> tuple[int, bytes]:
            hashed, _, start, size = uses[use].tolist()
            return hashed >> 1, read_range(
                work / chunks[owners[use]].file(IMAGES), start, start + size
            )

        def images() -> Iterator[tuple[int, bytes]]:
            with ThreadPoolExecutor(_READ_AT_ONCE) as threads:
                for at in range(0, len(firsts), _READ_AT_ONCE):
                    each = threads.map if isinstance(work, Url) else map
                    yield from each(read, firsts[at : at + _READ_AT_ONCE])

        count = write_pack(out, self.pack, images())
        return ImagePack(
            [describe_file(out / n) for n in image_pack_names(self.pack)], count, len(uses)
        )


def image_tasks(runtime: Runtime, chunks: list[Chunk]) -> list[WriteImages]:
    if not (chunks := [chunk for chunk in chunks if chunk.image_bytes]):
        return []
    packs = min(-(-sum(chunk.image_bytes for chunk in chunks) // _PACK_BYTES), MOST_SHARES)
    shared = write_shared(runtime.work, chunks)
    return [WriteImages(shared, pack, packs) for pack in range(packs)]
