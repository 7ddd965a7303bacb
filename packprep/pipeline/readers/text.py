"""Plain text with a document per paragraph, which a blank line ends, or per file."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from packprep.pipeline.readers import limits
from packprep.pipeline.readers.base import Form, Parsed, Reader, Records, Span, choose_cut
from packprep.pipeline.readers.decoding import RECORD_START, decode_text
from packprep.pipeline.readers.streams import Stream, block_reader

_BREAK = re.compile(rb"\n[ \t\r]*+\n")
# Lines that are not blank, without the last one's end.
_PARAGRAPH = re.compile(rb"(?m)^%b[ \t\r]*+[^\n]++(?:\n[ \t\r]*+[^\n]++)*+" % RECORD_START)


def _document(data: bytes | bytearray) -> Any:
    text = decode_text(data)
    return {"text": text.replace("\r\n", "\n")} if isinstance(text, str) else text


def _cut_paragraphs(data: bytearray, size: int, form: Form) -> int:
    return choose_cut((match.end() for match in _BREAK.finditer(data)), size)


def _parse_paragraphs(stream: Stream, block: bytes) -> Parsed:
    found = list(_PARAGRAPH.finditer(block))
    values = [_document(match[0].removesuffix(b"\r")) for match in found]
    return values, stream.count_lines(block, (match.start() for match in found))


def _read_file(span: Span, columns: Sequence[str] | None, batch_bytes: int) -> Iterator[Records]:
    value = _document(Stream(span).head(limits.RECORD_BYTES + 1))
    yield Records(values=[value], lines=[1], lines_read=1, bytes_read=span.bytes)


PARAGRAPHS = block_reader(_cut_paragraphs, _parse_paragraphs)
WHOLE_FILE = Reader(read=_read_file)
