"""A built dataset's segments, sorted by the span of documents that each belongs to.

Packing scattered each span over hundreds of shards. So every shard is first copied with its
segments in the order of their spans, and a span then reads one piece of each copy.

    shard   [7 2 9 | 3 8 1]   ->   [2 3 1] [7 9 8]      for the spans 0 to 5 and 5 to 10
"""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from packprep.formats.segments import Segments
from packprep.pipeline.readers.base import Pieces
from packprep.storage.paths import Url, as_location, read_range

COPY = "copy"
# An entry of the index: the task that made the copy, and the piece's bytes in it
PIECE = np.dtype([("task", "S38"), ("start", "i8"), ("stop", "i8")])


def encode_piece(segments: Segments) -> bytes:
    return msgspec.msgpack.encode(segments, enc_hook=lambda own: (own.dtype.str, own.tobytes()))


def read_pieces(pieces: Pieces) -> list[Segments]:
    work, size = as_location(pieces.work), PIECE.itemsize
    index = read_range(work / pieces.index, pieces.start * size, pieces.stop * size)

    def read(entry: tuple[bytes, int, int]) -> Segments:
        task, start, stop = entry
        data = read_range(work / task.decode() / COPY, start, stop)
        lengths, *tables = msgspec.msgpack.decode(data)
        columns = ({name: _array(*own) for name, own in table.items()} for table in tables)
        return Segments(_array(*lengths), *columns)

    with ThreadPoolExecutor(16 if isinstance(work, Url) else 1) as threads:
        return list(threads.map(read, np.frombuffer(index, PIECE).tolist()))


def _array(dtype: str, data: bytes) -> np.ndarray:
    return np.frombuffer(data, dtype)
