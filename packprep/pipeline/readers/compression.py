"""gzip, zstd, bzip2 and xz, told by content and read to the last byte."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh\d(?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
    # pzstd starts with a skippable frame.
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# This much of a file's start tells its compression.
MAGIC_BYTES = 10


class Damaged(Exception):
    """The compressed data is cut off or corrupt."""


def compression_of(head: bytes) -> str | None:
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def decompress(file: IO[bytes], compression: str, size: int) -> Iterator[bytes]:
    """Pieces of about `size` bytes, however far the data expands."""
    if compression == "gzip":
        return _gzip(file, size)
    if compression == "zstd":
        return _streams(file, _Zstd, size)
    return _streams(
        file, lzma.LZMADecompressor if compression == "xz" else bz2.BZ2Decompressor, size
    )


def _gzip(file: IO[bytes], size: int) -> Iterator[bytes]:
    try:
        with gzip.open(file) as stream:
            yield from iter(partial(stream.read, size), b"")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise Damaged(error) from error


def _streams(file: IO[bytes], start: Callable[[], Any], size: int) -> Iterator[bytes]:
    # bz2.open and lzma.open take a damaged second stream for the end of the file.
    rest = b""
    while data := rest or file.read(1 << 16):
        if not (data := data.lstrip(b"\0")):  # Padding between streams
            rest = b""
            continue
        stream = start()
        while not stream.eof:
            if stream.needs_input and not (data := data or file.read(1 << 16)):
                raise Damaged("it ends in the middle of a stream")
            try:
                piece, data = stream.decompress(data, size), b""
            except (OSError, lzma.LZMAError) as error:
                raise Damaged(error) from error
            if piece:
                yield piece
        rest = stream.unused_data


class _Zstd:
    """One frame, with the interface of the others. zstandard's own reader accepts a cut file."""

    # Input is the only way to bound the output: this much can become 32 MB.
    _STEP = 1024

    def __init__(self) -> None:
        import zstandard

        self._error = zstandard.ZstdError
        self._frame = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
        self._input = memoryview(b"")

    @property
    def eof(self) -> bool:
        return self._frame.eof

    @property
    def needs_input(self) -> bool:
        return not self._input

    @property
    def unused_data(self) -> bytes:
        return self._frame.unused_data + self._input

    def decompress(self, data: bytes, size: int) -> bytes:
        self._input = memoryview(data) if data else self._input
        pieces = []
        while self._input and size > 0 and not self.eof:
            step, self._input = self._input[: self._STEP], self._input[self._STEP :]
            try:
                pieces.append(self._frame.decompress(step))
            except self._error as error:
                raise Damaged(error) from error
            size -= len(pieces[-1])
        return b"".join(pieces)
