"""A span as UTF-8 text in blocks of whole records, wherever and however its file is stored.

`Stream.raw` decompresses, `text` recodes, `blocks` ends where the format's Cut says.
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import IO

from packprep.pipeline.readers import limits
from packprep.pipeline.readers.base import Cut, Form, Parsed, Reader, Records, Span
from packprep.pipeline.readers.compression import Damaged, decompress
from packprep.pipeline.readers.decoding import RECORD_START, to_utf8
from packprep.storage.paths import as_location, is_url

HEAD_BYTES = 1 << 16
_MOST_AT_ONCE = 4 << 20
# In a JSON array, a bracket or a comma comes before the record.
_BEFORE_RECORD = re.compile(RECORD_START + rb"\[?,?\s*")


class Unbounded(Exception):
    """Raised by a Cut that gives up looking for the end of the first record."""


def open_file(path: str, ahead: int = HEAD_BYTES) -> IO[bytes]:
    """`ahead` is the least that one request to a store fetches."""
    if is_url(path):
        return io.BufferedReader(as_location(path).open("rb").detach(), ahead)  # type: ignore[attr-defined]
    return open(path, "rb")  # noqa: PTH123


def cut_lines(data: bytearray, size: int, form: Form) -> int:
    return data.rfind(b"\n", 0, size) + 1 or data.find(b"\n", size) + 1


def damaged(span: Span, why: object) -> Exception:
    return span.error(
        f"the compressed file is cut off or damaged ({why}). Download or copy it again."
    )


class Stream:
    def __init__(self, span: Span) -> None:
        self.span = span
        # Stored bytes passed so far, and lines parsed
        self.bytes_read = self.lines_read = 0
        # The block at hand is what was left at the end of the file.
        self.at_end = False

    def raw(self, size: int) -> Iterator[bytes]:
        """Decompressed, in pieces of about `size` bytes."""
        span, size = self.span, min(size, _MOST_AT_ONCE)
        with open_file(span.path, max(size, HEAD_BYTES) if span.form.compression else 4096) as file:
            if span.form.compression:
                try:
                    for piece in decompress(file, span.form.compression, size):
                        self.bytes_read = file.tell()
                        yield piece
                except Damaged as error:
                    raise damaged(span, error) from error
                return
            file.seek(span.start)
            while piece := file.read(min(size, span.stop - span.start - self.bytes_read)):
                self.bytes_read += len(piece)
                yield piece

    def text(self, size: int) -> Iterator[bytes]:
        """As UTF-8, with a line feed in each line end."""
        pieces = to_utf8(self.raw(size), self.span.form.encoding)
        return from_old_mac(pieces) if self.span.form.newline == "\r" else pieces

    def head(self, size: int) -> bytearray:
        """The first `size` bytes of the text."""
        buffer = bytearray()
        _fill(buffer, self.text(size), size)
        del buffer[size:]
        return buffer

    def blocks(self, cut: Cut, size: int) -> Iterator[bytes]:
        """Whole records, about `size` bytes at a time. The last block is whatever is left."""
        buffer, pieces = bytearray(), self.text(size)
        # The slack keeps a span that is just over `size` in one block.
        wanted = usual = size + size // 2
        lines = 0
        while True:
            _fill(buffer, pieces, wanted)
            try:
                end = cut(buffer, size, self.span.form) if len(buffer) >= usual else 0
            except Unbounded as error:
                raise self._error(str(error), lines, buffer) from None
            if end:
                lines += 0 if cut is cut_lines else buffer.count(b"\n", 0, end)
                yield _take(buffer, end)
                wanted = usual
            elif len(buffer) < wanted:
                self.at_end = self.span.last
                if buffer:
                    yield _take(buffer, len(buffer))
                return
            elif len(buffer) <= limits.RECORD_BYTES:
                # Doubling keeps the cost of a long record linear.
                wanted = min(2 * len(buffer), limits.RECORD_BYTES + 1)
            elif cut is cut_lines:
                buffer.clear()
                yield limits.LONG_LINE + b"\n"
                rest = next((piece for piece in pieces if b"\n" in piece), b"")
                buffer += rest.partition(b"\n")[2]
                wanted = usual
            else:
                hint = "If it is not meant to be so long, look for a stray quote or check --format."
                raise self._error(f"{limits.TOO_LARGE.cause} {hint}", lines, buffer)

    def _error(self, cause: str, lines_before: int, buffer: bytearray) -> Exception:
        before = _BEFORE_RECORD.match(buffer, 0, HEAD_BYTES)[0]  # type: ignore[index]
        return self.span.error(cause, lines_before + before.count(b"\n") + 1)

    def count_lines(self, block: bytes, starts: Iterable[int]) -> list[int]:
        """Passes the block, and gives the line of each of these places in it."""
        lines, at = [], 0
        for start in starts:
            self.lines_read += block.count(b"\n", at, start)
            lines.append(self.lines_read + 1)
            at = start
        self.lines_read += block.count(b"\n", at)
        return lines


def block_reader(cut: Cut, parse: Callable[[Stream, bytes], Parsed]) -> Reader:
    def read(span: Span, columns: Sequence[str] | None, batch_bytes: int) -> Iterator[Records]:
        stream = Stream(span)
        # A loop over the blocks would keep a huge record's bytes alive while it is tokenized.
        for values, lines in map(partial(parse, stream), stream.blocks(cut, batch_bytes)):
            lines_read, bytes_read = stream.lines_read, stream.bytes_read
            yield Records(values=values, lines=lines, lines_read=lines_read, bytes_read=bytes_read)

    return Reader(cut=cut, read=read)


def _fill(buffer: bytearray, pieces: Iterator[bytes], size: int) -> None:
    while len(buffer) < size and (piece := next(pieces, None)) is not None:
        buffer += piece


def _take(buffer: bytearray, size: int) -> bytes:
    with memoryview(buffer) as view:
        block = bytes(view[:size])
    del buffer[:size]
    return block


def from_old_mac(pieces: Iterable[bytes]) -> Iterator[bytes]:
    after_return = False
    for piece in pieces:
        rest = piece.removeprefix(b"\n") if after_return else piece
        after_return = piece.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
