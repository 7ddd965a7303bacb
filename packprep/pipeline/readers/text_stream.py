r"""From a file's stored bytes to the text of its records, for every format that is text.

    stored bytes --decompress--> bytes --recode--> UTF-8 --cut--> blocks of whole records

`TextStream` does the first two steps and `BlockReader` the third. Each record is then decoded
alone, so that a bad byte costs only the record that holds it:

    b"\xef\xbb\xbfcaf\xc3\xa9" -> "café"        b"caf\xe9" -> Unreadable

An encoding is never guessed. It is the one that a byte order mark names, or else --encoding, or
else UTF-8.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from abc import abstractmethod
from codecs import BOM_UTF8
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, count
from typing import IO, Any, NamedTuple

from packprep.errors import PackprepError
from packprep.pipeline.readers.base import (
    HEAD_BYTES,
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Reader,
    Records,
    Span,
    Unreadable,
)
from packprep.storage.paths import as_location, is_url

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# This much of a file's start tells its compression.
MAGIC_BYTES = 10
_COMPRESSION_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh\d(?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
    # The second form is a skippable frame, with which pzstd starts.
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    # `zstd --long` writes windows beyond the usual limit.
    "zstd": partial(
        zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
}
_COMPRESSED_READ_BYTES = 1 << 16
_MAX_READ_BYTES = 4 << 20

# These codecs keep the mark, whose bytes count where a file is cut into chunks. UTF-32 comes
# before UTF-16, because one of its marks starts with one of UTF-16's.
_ENCODING_OF_MARK = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# A pattern for records begins with this. Any record may start with a byte order mark, since `cat`
# leaves one for each file that it joins.
RECORD_START = rb"(?:%b)*+" % BOM_UTF8
# In a JSON array, a bracket or a comma also comes before the record.
_BEFORE_RECORD = re.compile(RECORD_START + rb"\[?,?\s*")

# This error handler puts a lone surrogate in place of bytes that cannot be decoded. That is invalid
# in UTF-8 too, so `decode` later refuses its record. Python's handlers either lose the error, or
# raise on damaged UTF-16 and so take the later records with it.
_KEEP_INVALID = "packprep.keep_invalid"
codecs.register_error(_KEEP_INVALID, lambda error: ("\udfff", error.end))
# This stands in for a line that was too long to keep. No record that can be decoded starts so.
_LONG_LINE = b"\xffline too long"

_BINARY_TEST_BYTES = 4096
_CONTROL_OR_INVALID = re.compile("[\x01-\x08\x0e-\x19\udfff]")
# A lone zero, or a few that pad a field, is text. This finds the zeros that are not: those of
# UTF-16 read as UTF-8, and those that a crash or an unfinished download leaves.
_STRAY_ZEROS = re.compile(r"(?m)(?:^|[^\0])\0[^\0]\0(?!\0)|\0{16}|^\0+\r?$")
# Messages carry this caution, because the flag would garble every file that is already right.
ENCODING_HINT = "--encoding is for inputs that all have one encoding"


class TextStream:
    """A span's content, wherever and however its file is stored, and how far it has been read."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.bytes_read = 0
        # Whoever takes a block from `BlockReader.blocks` adds its lines, as a parser counts them
        # anyway. Errors take their line from this.
        self.lines_read = 0
        # This is set once the block at hand is the last of its file.
        self.at_end = False

    def decompressed(self, size: int) -> Iterator[bytes]:
        """The span's bytes, about `size` at a time."""
        span = self.span
        size = min(size, _MAX_READ_BYTES)
        if span.form.compression:
            with open_file(span.path, read_ahead=max(size, HEAD_BYTES)) as file:
                try:
                    for data in decompress(file, span.form.compression, size):
                        self.bytes_read = file.tell()
                        yield data
                except DecompressionError as error:
                    raise damaged_compression(span, error) from error
        else:
            with open_file(span.path, read_ahead=4096) as file:
                file.seek(span.start)
                while data := file.read(min(size, span.stop - span.start - self.bytes_read)):
                    self.bytes_read += len(data)
                    yield data

    def text(self, size: int) -> Iterator[bytes]:
        """The span as UTF-8 whose lines all end in a line feed, about `size` bytes at a time."""
        text = to_utf8(self.decompressed(size), self.span.form.encoding)
        return returns_to_line_feeds(text) if self.span.form.newline == "\r" else text

    def head(self, size: int) -> bytearray:
        """The first `size` bytes of the text."""
        buffer = bytearray()
        _fill(buffer, self.text(size), size)
        del buffer[size:]
        return buffer

    def count_lines(self, block: bytes, offsets: Iterable[int]) -> list[int]:
        """Adds a block's lines to those read, and returns the line of each offset in it."""
        lines = []
        previous = 0
        for offset in offsets:
            self.lines_read += block.count(b"\n", previous, offset)
            lines.append(self.lines_read + 1)
            previous = offset
        self.lines_read += block.count(b"\n", previous)
        return lines

    def error_in_first_record(self, cause: str, text: bytes | bytearray) -> PackprepError:
        """The error for the record that starts `text`, which follows the lines read."""
        before = _BEFORE_RECORD.match(text, 0, HEAD_BYTES)[0]  # type: ignore[index]
        return self.span.error(cause, self.lines_read + before.count(b"\n") + 1)


class BlockReader(Reader):
    """Reads a text format in blocks. A subclass says where records end, and parses a block."""

    @abstractmethod
    def find_cut(self, stream: TextStream, text: bytearray, size: int) -> int:
        """Where to end a block of `text`, which starts with a record.

        That is the end of the last record within `size` bytes, or else the end of the first
        record, or 0 if even that record is not whole.
        """

    @abstractmethod
    def parse(self, stream: TextStream, block: bytes) -> tuple[list[Any], Sequence[int]]:
        """The block's records and their lines. It must add the block's lines to the stream's."""

    def read(
        self, span: Span, columns: Sequence[str] | None, batch_bytes: int
    ) -> Generator[Records]:
        stream = TextStream(span)
        # A loop variable for the block would keep a huge record's bytes while it is tokenized.
        for values, lines in map(partial(self.parse, stream), self.blocks(stream, batch_bytes)):
            yield Records(
                values=values,
                lines=lines,
                lines_read=stream.lines_read,
                bytes_read=stream.bytes_read,
            )

    def blocks(self, stream: TextStream, size: int) -> Iterator[bytes]:
        """Blocks of about `size` bytes that hold whole records. The last is whatever is left."""
        text = stream.text(size)
        buffer = bytearray()
        # The slack keeps a span that is just over `size` in one block.
        usual_fill = size + size // 2
        fill = usual_fill
        while True:
            _fill(buffer, text, fill)
            cut = self.find_cut(stream, buffer, size) if len(buffer) >= usual_fill else 0
            if cut:
                yield _pop_front(buffer, cut)
                fill = usual_fill
            elif len(buffer) < fill:
                break
            elif len(buffer) <= MAX_RECORD_BYTES:
                # Doubling keeps the cost of a long record linear.
                fill = min(2 * len(buffer), MAX_RECORD_BYTES + 1)
            else:
                yield self.skip_long_record(stream, buffer, text)
                fill = usual_fill
        stream.at_end = stream.span.ends_file
        if buffer:
            yield _pop_front(buffer, len(buffer))

    def skip_long_record(
        self, stream: TextStream, buffer: bytearray, rest: Iterator[bytes]
    ) -> bytes:
        """A block in place of the record that overflows `buffer`, if its end can be found."""
        hint = "If it is not meant to be so long, look for a stray quote or check --format."
        raise stream.error_in_first_record(f"{TOO_LARGE.cause} {hint}", buffer)


class ParsedLines(NamedTuple):
    """A block's records, the line of each, and how many lines it has, including blank ones."""

    values: list[Any]
    lines: Sequence[int]
    line_count: int


class LineReader(BlockReader):
    """Reads a format with one record on each line that is not blank."""

    splittable = True

    @abstractmethod
    def parse_lines(self, lines: list[bytes]) -> list[Any]:
        """The record of each line."""

    @abstractmethod
    def parse_at_once(self, span: Span, block: bytes, first_line: int) -> ParsedLines | None:
        """Parses a block far more quickly than line by line, or gives None if it is unusual."""

    def find_cut(self, stream: TextStream, text: bytearray, size: int) -> int:
        line_feed = text.rfind(b"\n", 0, size)
        if line_feed < 0:
            line_feed = text.find(b"\n", size)
        return line_feed + 1

    def parse(self, stream: TextStream, block: bytes) -> tuple[list[Any], Sequence[int]]:
        first_line = stream.lines_read + 1
        # A larger block holds a huge record, which may be past a limit.
        is_small = len(block) <= _MAX_READ_BYTES
        parsed = self.parse_at_once(stream.span, block, first_line) if is_small else None
        if parsed:
            stream.lines_read += parsed.line_count
            return parsed.values, parsed.lines
        lines = io.BytesIO(block).readlines()
        numbers = count(first_line)
        stream.lines_read += len(lines)
        # Unlike `strip`, `isspace` copies nothing. It is false for an empty line, hence the space.
        filled = [not (line.removeprefix(BOM_UTF8) or b" ").isspace() for line in lines]
        return self.parse_lines(list(compress(lines, filled))), list(compress(numbers, filled))

    def skip_long_record(
        self, stream: TextStream, buffer: bytearray, rest: Iterator[bytes]
    ) -> bytes:
        buffer.clear()
        with_line_end = next((data for data in rest if b"\n" in data), b"")
        buffer += with_line_end.partition(b"\n")[2]
        return _LONG_LINE + b"\n"

    def split(self, file: Span, size: int) -> list[Span]:
        spans = []
        with open_file(file.path) as opened:
            end = opened.seek(0, io.SEEK_END)
            start = 0
            while start < end:
                stop = next_line_start(opened, min(start + size, end), end)
                spans.append(replace(file, start=start, stop=stop, bytes=stop - start))
                start = stop
        return spans


def next_line_start(file: IO[bytes], offset: int, limit: int) -> int:
    """The first start of a line from `offset` on. The search gives up once it is past `limit`."""
    if offset == 0:
        return 0
    file.seek(offset - 1)
    while data := file.readline(HEAD_BYTES):
        if data.endswith(b"\n") or file.tell() > limit:
            break
    return file.tell()


def choose_cut(record_ends: Iterable[int], size: int) -> int:
    """The answer to `BlockReader.find_cut`, from the ends of the records in order."""
    cut = 0
    for end in record_ends:
        if end > size:
            return cut or end
        cut = end
    return cut


def _fill(buffer: bytearray, text: Iterator[bytes], size: int) -> None:
    while len(buffer) < size and (data := next(text, None)) is not None:
        buffer += data


def _pop_front(buffer: bytearray, size: int) -> bytes:
    # A slice of the buffer itself would be one more copy of a huge record.
    with memoryview(buffer) as view:
        block = bytes(view[:size])
    del buffer[:size]
    return block


# Opening and decompressing


class DecompressionError(Exception):
    """The compressed data is cut off or corrupt."""


def open_file(path: str, read_ahead: int = HEAD_BYTES) -> IO[bytes]:
    """Opens a local file or a URL. One request to a store fetches at least `read_ahead` bytes."""
    if is_url(path):
        unbuffered = as_location(path).open("rb").detach()  # type: ignore[attr-defined]
        return io.BufferedReader(unbuffered, read_ahead)
    return open(path, "rb")  # noqa: PTH123


def compression_of(head: bytes) -> str | None:
    """The compression that a file's first bytes show: "gzip", "bzip2", "xz", "zstd" or None."""
    match = _COMPRESSION_MAGIC.match(head)
    return match.lastgroup if match else None


def read_decompressed(path: str, size: int) -> Iterator[bytes]:
    """The content of a file that may be compressed, about `size` bytes at a time."""
    with open_file(path, read_ahead=size) as file:
        compression = compression_of(file.read(MAGIC_BYTES))
        file.seek(0)
        if compression:
            yield from decompress(file, compression, size)
        else:
            yield from iter(partial(file.read, size), b"")


def decompress(file: IO[bytes], compression: str, size: int) -> Iterator[bytes]:
    """The file's content, at most `size` bytes at a time, however far the data expands."""
    if compression != "gzip":
        yield from _decompress_streams(file, _DECOMPRESSORS[compression], size)
        return
    try:
        with gzip.open(file) as opened:
            yield from iter(partial(opened.read, size), b"")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DecompressionError(error) from error


def _decompress_streams(
    file: IO[bytes], new_decompressor: Callable[[], Any], size: int
) -> Iterator[bytes]:
    """Reads one compressed stream after another, to the file's last byte.

    `bz2.open` and `lzma.open` would take a damaged second stream for the end of the file, and
    `zstd.open` would refuse zeros that pad the streams.
    """
    data = b""
    while data := data or file.read(_COMPRESSED_READ_BYTES):
        data = data.lstrip(b"\0")
        if not data:
            continue
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not data:
                data = file.read(_COMPRESSED_READ_BYTES)
                if not data:
                    raise DecompressionError("it ends in the middle of a stream")
            try:
                content = decompressor.decompress(data, size)
            except (OSError, lzma.LZMAError, zstd.ZstdError) as error:
                raise DecompressionError(error) from error
            data = b""
            if content:
                yield content
        data = decompressor.unused_data


def damaged_compression(span: Span, why: object) -> PackprepError:
    """The error for a file that cannot be decompressed."""
    return span.error(
        f"the compressed file is cut off or damaged ({why}). Download or copy it again."
    )


# Decoding


def encoding_of_mark(head: bytes) -> str | None:
    """The encoding that a file's byte order mark names, if it starts with one."""
    for mark, encoding in _ENCODING_OF_MARK.items():
        if head.startswith(mark):
            return encoding
    return None


def is_binary(head: bytes, encoding: str) -> bool:
    """Whether the zeros at a file's start show that it is not text in this encoding."""
    head = head[:_BINARY_TEST_BYTES]
    text = codecs.getincrementaldecoder(encoding)(_KEEP_INVALID).decode(head)
    if "\0" not in text:
        return False
    # Fixed-width exports leave a few zeros in text. Hindi in UTF-16 has few too, but every other
    # byte of it reads as a tab.
    zeros = text.count("\0")
    breaks = len(re.findall(r"[\t-\r]", text))
    if zeros >= len(head) / 8 or zeros + breaks >= len(head) / 2:
        return True
    return _CONTROL_OR_INVALID.search(text) is not None


def to_utf8(content: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Recodes a file's content. What is invalid in its encoding stays invalid in UTF-8."""
    if encoding == "utf-8":
        return iter(content)
    texts = codecs.iterdecode(content, encoding, _KEEP_INVALID)
    return (text.encode(errors="surrogatepass") for text in texts)


def returns_to_line_feeds(text: Iterable[bytes]) -> Iterator[bytes]:
    """Ends every line in a line feed, for a file whose lines end in a carriage return."""
    after_return = False
    for data in text:
        rest = data.removeprefix(b"\n") if after_return else data
        after_return = data.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def decode(record: bytes | bytearray) -> str | Unreadable:
    """The text of one record, without the byte order marks that start it."""
    if len(record) > MAX_RECORD_BYTES:
        return TOO_LARGE
    try:
        return record.decode().lstrip("\ufeff")
    except UnicodeDecodeError as error:
        invalid = error.object[error.start : error.start + 2]
    if record.startswith(_LONG_LINE):
        return TOO_LARGE
    is_surrogate = b"\xed\xa0" <= invalid <= b"\xed\xbf"
    if is_surrogate:
        return Unreadable("a character is not valid in the file's encoding. Check --encoding.")
    return Unreadable(
        f"byte 0x{invalid[0]:02x} is not valid UTF-8. If this whole file has another encoding, "
        f"convert it, as in `iconv -f cp1252 -t utf-8 OLD > NEW`. {ENCODING_HINT}."
    )


def decode_refusing_binary(record: bytes | bytearray) -> str | Unreadable:
    """Like `decode`, for the formats in which no parser would notice binary data."""
    text = decode(record)
    if isinstance(text, Unreadable) or 0 not in record:
        return text
    if _STRAY_ZEROS.search(text) or _CONTROL_OR_INVALID.search(text):
        return Unreadable(
            "it holds zero bytes, as binary data, UTF-16 and the end of a damaged file do. "
            "Remove that part, or convert it to the encoding that the file starts in."
        )
    return text
