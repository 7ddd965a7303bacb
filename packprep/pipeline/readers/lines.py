"""Files with one record a line: JSON Lines and plain text."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

from packprep.pipeline.readers.base import Reader, Records, Span
from packprep.pipeline.readers.decoding import are_filled
from packprep.pipeline.readers.json_records import parse_all
from packprep.pipeline.readers.streams import HEAD_BYTES, Stream, cut_lines, open_file
from packprep.pipeline.readers.text import parse_text


def _split(path: str, chunk_bytes: int, name: str) -> Iterator[tuple[int, int, int]]:
    with open_file(path) as file:
        start, size = 0, file.seek(0, io.SEEK_END)
        while start < size:
            file.seek(min(start + chunk_bytes, size) - 1)
            while (rest := file.readline(HEAD_BYTES)) and not rest.endswith(b"\n"):
                pass
            stop = file.tell()
            yield start, stop, stop - start
            start = stop


def _read(
    parse: Callable[[list[bytes]], list[Any]],
    span: Span,
    columns: Sequence[str] | None,
    batch_bytes: int,
) -> Iterator[Records]:
    stream, count = Stream(span), 0

    def batch(block: bytes) -> Records:
        nonlocal count
        raw = io.BytesIO(block).readlines()
        filled = are_filled(raw)
        before, count = count, count + len(raw)
        return Records(
            values=parse(list(compress(raw, filled))),
            lines=list(compress(range(before + 1, count + 1), filled)),
            lines_read=count,
            bytes_read=stream.bytes_read,
        )

    # Not a loop here, which would keep a huge record's bytes alive while it is tokenized.
    yield from map(batch, stream.blocks(cut_lines, batch_bytes))


def _parse_texts(lines: list[bytes]) -> list[Any]:
    return [parse_text(line.removesuffix(b"\n").removesuffix(b"\r")) for line in lines]


JSON_LINES = Reader(split=_split, cut=cut_lines, read=partial(_read, parse_all))
# What a Python iterable gave, kept as JSON Lines.
OBJECTS = replace(JSON_LINES, unit="record")
TEXT_LINES = Reader(split=_split, cut=cut_lines, read=partial(_read, _parse_texts))
