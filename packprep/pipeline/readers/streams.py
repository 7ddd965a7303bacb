"""A span as UTF-8 text in blocks of whole records, wherever and however its file is stored."""

import codecs
import io
from collections.abc import Iterator
from typing import IO

from packprep.pipeline.readers import limits
from packprep.pipeline.readers.base import END, Cut, Form, Span, Unreadable
from packprep.pipeline.readers.compression import Damaged, decompress
from packprep.storage.paths import as_location, is_url

BOM = codecs.BOM_UTF8
# Stands in for a line that was too long to keep. It is not UTF-8, so no real record equals it.
LONG_LINE = b"\xffline too long\n"
HEAD_BYTES = 1 << 16
_MOST_AT_ONCE = 4 << 20

# What cannot be decoded becomes invalid UTF-8, so that it is reported with its record.
codecs.register_error("packprep", lambda error: ("\udfff", error.end))


class Unbounded(Exception):
    """Raised by a Cut that gives up looking for the end of the first record."""


def open_file(path: str, ahead: int = HEAD_BYTES) -> IO[bytes]:
    """`ahead` is the least that one request to a store fetches."""
    if is_url(path):
        return io.BufferedReader(as_location(path).open("rb").detach(), ahead)  # type: ignore[attr-defined]
    return open(path, "rb")  # noqa: PTH123


def cut_lines(data: bytearray, size: int, form: Form) -> int:
    return data.rfind(b"\n", 0, size) + 1 or data.find(b"\n", size) + 1


def explain_bytes(error: UnicodeDecodeError) -> Unreadable:
    bad = error.object[error.start : error.start + 2]
    if error.object.startswith(LONG_LINE[:-1]):
        return limits.TOO_LARGE
    if b"\xed\xa0" <= bad <= b"\xed\xbf":
        return Unreadable("a character is not valid in the file's encoding. Check --encoding.")
    return Unreadable(
        f"byte 0x{bad[0]:02x} is not valid UTF-8. Save the file as UTF-8, or name its encoding, "
        "as in --encoding cp1252."
    )


def damaged(span: Span, why: object) -> Exception:
    return span.error(
        f"the compressed file is cut off or damaged ({why}). Download or copy it again."
    )


class Stream:
    def __init__(self, span: Span) -> None:
        self.span = span
        # Stored bytes passed so far
        self.bytes_read = 0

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
            left = END if span.stop == END else span.stop - span.start
            while piece := file.read(min(size, left - self.bytes_read)):
                self.bytes_read += len(piece)
                yield piece

    def text(self, size: int) -> Iterator[bytes]:
        """As UTF-8. A byte order mark is still there."""
        form, pieces = self.span.form, self.raw(size)
        if form.encoding != "utf-8":
            decoded = codecs.iterdecode(pieces, form.encoding, "packprep")
            pieces = (piece.encode(errors="surrogatepass") for piece in decoded)
        return _from_old_mac(pieces) if form.newline == "\r" else pieces

    def blocks(self, cut: Cut, size: int) -> Iterator[bytes]:
        """Whole records, about `size` bytes at a time. The last block is whatever is left."""
        buffer, pieces = bytearray(), self.text(size)
        # The slack keeps a span that is just over `size` in one block.
        wanted = usual = size + size // 2
        lines = 0
        while True:
            while len(buffer) < wanted and (piece := next(pieces, None)) is not None:
                buffer += piece
            ended = len(buffer) < wanted
            try:
                end = cut(buffer, size, self.span.form) if len(buffer) >= usual else 0
            except Unbounded as error:
                raise self.span.error(str(error), lines + _first_line(buffer)) from None
            if end:
                lines += 0 if cut is cut_lines else buffer.count(b"\n", 0, end)
                yield _take(buffer, end)
                wanted = usual
            elif ended:
                if buffer:
                    yield _take(buffer, len(buffer))
                return
            elif len(buffer) <= limits.RECORD_BYTES:
                # Doubling keeps the cost of a long record linear.
                wanted = min(2 * len(buffer), limits.RECORD_BYTES + 1)
            elif cut is cut_lines:
                buffer.clear()
                yield LONG_LINE
                rest = next((piece for piece in pieces if b"\n" in piece), b"")
                buffer += rest.partition(b"\n")[2]
                wanted = usual
            else:
                hint = "If it is not meant to be so long, look for a stray quote or check --format."
                raise self.span.error(
                    f"{limits.TOO_LARGE.cause} {hint}", lines + _first_line(buffer)
                )


def _first_line(buffer: bytearray) -> int:
    """In a JSON array, a bracket or a comma comes before the record."""
    start = bytes(buffer[:HEAD_BYTES]).removeprefix(BOM)
    record = start.removeprefix(b"[").removeprefix(b",").lstrip()
    return 1 + start.count(b"\n", 0, len(start) - len(record))


def _take(buffer: bytearray, size: int) -> bytes:
    with memoryview(buffer) as view:
        block = bytes(view[:size])
    del buffer[:size]
    return block


def _from_old_mac(pieces: Iterator[bytes]) -> Iterator[bytes]:
    after_return = False
    for piece in pieces:
        rest = piece.removeprefix(b"\n") if after_return else piece
        after_return = piece.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
