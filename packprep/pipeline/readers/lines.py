"""Files with one record a line: JSON Lines and plain text. Blank lines are passed over."""

import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress, count
from typing import Any

from packprep.pipeline.readers.base import Parsed, Span
from packprep.pipeline.readers.decoding import decode, decode_text, not_blank
from packprep.pipeline.readers.json_records import parse_all
from packprep.pipeline.readers.streams import HEAD_BYTES, Stream, block_reader, cut_lines, open_file


def _split(span: Span, chunk_bytes: int) -> Iterator[tuple[int, int, int]]:
    with open_file(span.path) as file:
        start, size = 0, file.seek(0, io.SEEK_END)
        while start < size:
            file.seek(min(start + chunk_bytes, size) - 1)
            while (rest := file.readline(HEAD_BYTES)) and not rest.endswith(b"\n"):
                pass
            stop = file.tell()
            yield start, stop, stop - start
            start = stop


def _parse(parse_lines: Callable[[list[bytes]], list[Any]], stream: Stream, block: bytes) -> Parsed:
    lines = io.BytesIO(block).readlines()
    filled, numbers = not_blank(lines), count(stream.lines_read + 1)
    stream.lines_read += len(lines)
    return parse_lines(list(compress(lines, filled))), list(compress(numbers, filled))


def _parse_texts(lines: list[bytes]) -> list[Any]:
    # Looking for zeros in each line would double the time that short lines take.
    decoder = decode_text if 0 in b"".join(lines) else decode
    return [
        {"text": text.removesuffix("\n").removesuffix("\r")} if isinstance(text, str) else text
        for text in map(decoder, lines)
    ]


JSON_LINES = replace(block_reader(cut_lines, partial(_parse, parse_all)), split=_split)
# What a Python iterable gave, kept as JSON Lines.
OBJECTS = replace(JSON_LINES, unit="record")
TEXT_LINES = replace(block_reader(cut_lines, partial(_parse, _parse_texts)), split=_split)
