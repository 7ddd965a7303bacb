"""From sources to chunks of work. They depend on the input alone, never on the machine."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

from packprep.pipeline.inputs.source import EXPANSION, LARGE_SHARE, Part, Source
from packprep.pipeline.inputs.spool import divide
from packprep.pipeline.progress.observer import Observer
from packprep.pipeline.readers import READERS
from packprep.storage.paths import Location

# Decompressors and stores release the interpreter's lock.
_THREADS = 8
# Opening a file and recording its origin costs as much as reading this much text.
_FILE_BYTES = 256
# A chunk is the parts that one task reads.
Chunks = list[tuple[Part, ...]]


def make_chunks(
    sources: list[Source], chunk_bytes: int, work: Location, observer: Observer
) -> Chunks:
    """Large files are cut and small ones gathered."""
    cuttable = [source for source in sources if _can_split(source, chunk_bytes)]
    cut = _in_threads(lambda source: split(source, _share(source, chunk_bytes)), cuttable)
    found = {source.number: own for source, own in zip(cuttable, cut, strict=True)}
    parts = [part for s in sources for part in found.get(s.number, [Part(s, s.span())])]
    return gather(_divide_large(parts, chunk_bytes, work, observer), chunk_bytes)


def gather(parts: list[Part], chunk_bytes: int) -> Chunks:
    chunks: list[list[Part]] = []
    size = 0
    for part in parts:
        weight = max(part.span.bytes * part.source.effort, _FILE_BYTES)
        if size + weight > chunk_bytes or not chunks:
            chunks.append([])
            size = 0
        chunks[-1].append(part)
        size += weight
    return [tuple(chunk) for chunk in chunks]


def _share(source: Source, chunk_bytes: int) -> int:
    """How much of it makes a chunk."""
    return max(chunk_bytes // source.effort, 1)


def _can_split(source: Source, chunk_bytes: int) -> bool:
    reader = READERS[source.format]
    # Only a text file's size is sure to say how much is in it.
    small = reader.cut is not None and source.bytes <= _share(source, chunk_bytes)
    return reader.split is not None and source.form.plain and not small


def split(source: Source, size: int) -> list[Part]:
    """Into parts of about `size` bytes, if that can be done without reading it through."""
    places = READERS[source.format].split
    if not (places and source.form.plain):
        return [Part(source, source.span())]
    return [Part(source, source.span(*place)) for place in places(source.span(), size)]


def _weight(part: Part) -> int:
    return part.span.bytes * part.source.effort * (EXPANSION if part.span.form.compression else 1)


def _divide_large(
    parts: list[Part], chunk_bytes: int, work: Location, observer: Observer
) -> list[Part]:
    least = max(2 * chunk_bytes, LARGE_SHARE * sum(map(_weight, parts)))
    large = [i for i, part in enumerate(parts) if _weight(part) > least and _can_divide(part)]
    if not large:
        return parts
    stopping = threading.Event()
    with observer.stage("Dividing", sum(parts[i].span.bytes for i in large), "bytes") as advance:

        def step(amount: int) -> None:
            if stopping.is_set():
                raise CancelledError
            advance(amount)

        def pieces(index: int) -> list[Part]:
            source, span = parts[index].source, parts[index].span
            size = _share(source, chunk_bytes)
            return [Part(source, piece) for piece in divide(source, span, size, work, step)]

        divided = dict(zip(large, _in_threads(pieces, large, stopping), strict=True))
    return [piece for i, part in enumerate(parts) for piece in divided.get(i, [part])]


def _can_divide(part: Part) -> bool:
    reader = READERS[part.span.format]
    # Lines that `split` left together are one long record.
    return bool(reader.steps or (reader.cut and not (reader.split and part.span.form.plain)))


def _in_threads(
    function: Callable[[Any], Any], items: Sequence[Any], stopping: threading.Event | None = None
) -> list[Any]:
    """In order. After an error or Ctrl-C, `stopping` asks the calls that are under way to end."""
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS) as threads:
        try:
            return list(threads.map(function, items))
        finally:
            if stopping:
                stopping.set()
