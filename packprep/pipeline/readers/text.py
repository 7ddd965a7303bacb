"""Plain text with a document per paragraph or per file."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from packprep.pipeline.readers import limits
from packprep.pipeline.readers.base import Form, Reader, Records, Span, Unreadable, choose_cut
from packprep.pipeline.readers.decoding import RECORD_START, decode
from packprep.pipeline.readers.streams import Stream

_BREAK = re.compile(rb"\n[ \t\r]*+\n")
# Lines that are not blank, without the last one's end.
_PARAGRAPH = re.compile(rb"(?m)^%b[ \t\r]*+[^\n]++(?:\n[ \t\r]*+[^\n]++)*+" % RECORD_START)


def parse_text(data: bytes | bytearray) -> Any:
    text = decode(data)
    return text if isinstance(text, Unreadable) else {"text": text.replace("\r\n", "\n")}


def _cut_paragraphs(data: bytearray, size: int, form: Form) -> int:
    return choose_cut((match.end() for match in _BREAK.finditer(data)), size)


def _read_paragraphs(
    span: Span, columns: Sequence[str] | None, batch_bytes: int
) -> Iterator[Records]:
    stream, count = Stream(span), 0

    def batch(block: bytes) -> Records:
        nonlocal count
        values, lines, at = [], [], 0
        for match in _PARAGRAPH.finditer(block):
            count += block.count(b"\n", at, match.start())
            at = match.start()
            values.append(parse_text(match[0].removesuffix(b"\r")))
            lines.append(count + 1)
        count += block.count(b"\n", at)
        return Records(values=values, lines=lines, lines_read=count, bytes_read=stream.bytes_read)

    yield from map(batch, stream.blocks(_cut_paragraphs, batch_bytes))


def _read_file(span: Span, columns: Sequence[str] | None, batch_bytes: int) -> Iterator[Records]:
    data = bytearray()
    for piece in Stream(span).text(batch_bytes):
        data += piece
        if len(data) > limits.RECORD_BYTES:
            break
    value = parse_text(data)
    del data
    yield Records(values=[value], lines=[1], lines_read=1, bytes_read=span.bytes)


PARAGRAPHS = Reader(cut=_cut_paragraphs, read=_read_paragraphs)
WHOLE_FILE = Reader(read=_read_file)
