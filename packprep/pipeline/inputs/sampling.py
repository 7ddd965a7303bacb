"""An even sample of the inputs, in which every record has the same chance."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from packprep.pipeline.inputs.chunks import split
from packprep.pipeline.inputs.source import Part, Source, Thinning
from packprep.pipeline.readers import READERS
from packprep.pipeline.readers.streams import HEAD_BYTES, cut_lines, open_file

# Places at which files of lines are entered
_WINDOWS = 2048
# The fewest files or row groups drawn where they can be read only whole
_UNITS = 64
# Keeps the list to draw from short, however small the sample.
_MOST_UNITS = 1 << 16


@dataclass(frozen=True)
class Sample:
    parts: list[Part]
    # What takes a count in the sample to one in the corpus
    scale: float


def draw(sources: list[Source], wanted: float, seed: int) -> Sample | None:
    """About `wanted` bytes. None if that is everything."""
    lined = [source for source in sources if _has_lines(source)]
    size = max(1, int(wanted / _UNITS), sum(source.bytes for source in sources) // _MOST_UNITS)
    units = [part for s in sources if not _has_lines(s) for part in split(s, size)]
    total = sum(source.bytes for source in lined) + sum(part.span.bytes for part in units)
    if wanted >= total:
        return None
    rng = random.Random(seed)
    parts = [*_windows(lined, wanted / total, rng), *_whole(units, wanted / total, rng)]
    parts.sort(key=lambda part: part.source.number)
    return Sample(parts, total / (sum(p.span.bytes * p.thinning.share for p in parts) or total))


def _has_lines(source: Source) -> bool:
    reader = READERS[source.format]
    return bool(reader.split and reader.cut is cut_lines and source.form.plain)


def _windows(sources: list[Source], share: float, rng: random.Random) -> Iterator[Part]:
    """Takes the lines that start in a window, so that a long line is no likelier than a short."""
    stride = sum(source.bytes for source in sources) / _WINDOWS
    windows = []
    for index in range(_WINDOWS):
        # It wraps around within its stretch, or the stretch's two ends would be drawn less often.
        start = rng.random()
        for edges in ((0, start + share - 1), (start, min(start + share, 1))):
            low, high = (round((index + edge) * stride) for edge in edges)
            windows += [(low, high)] * (low < high)
    base = first = 0
    for source in sources:
        end = base + source.bytes
        while first < len(windows) and windows[first][1] <= base:
            first += 1
        last = first
        while last < len(windows) and windows[last][0] < end:
            last += 1
        if first < last:
            with open_file(source.location) as file:
                for low, high in windows[first:last]:
                    limit = min(high, end) - base
                    if (at := _line_start(file, max(low - base, 0), limit)) < limit:
                        stop = _line_start(file, limit, source.bytes)
                        yield Part(source, source.span(at, stop, stop - at))
        base = end


def _line_start(file: IO[bytes], at: int, limit: int) -> int:
    """The first from `at` onward. The search ends once it has passed `limit`."""
    if at == 0:
        return 0
    file.seek(at - 1)
    while (rest := file.readline(HEAD_BYTES)) and not rest.endswith(b"\n"):
        if file.tell() > limit:
            break
    return file.tell()


def _whole(units: list[Part], share: float, rng: random.Random) -> Iterator[Part]:
    """A large unit is likelier to be drawn, and gives a smaller share of its records for that."""
    total, due = sum(part.span.bytes for part in units) or 1, rng.random()
    for part in units:
        chance = min(1.0, max(share, _UNITS * part.span.bytes / total))
        due += chance
        if due >= 1:
            due -= 1
            yield Part(part.source, part.span, Thinning(share / chance, rng.random()))
