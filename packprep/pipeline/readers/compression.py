"""gzip, zstd, bzip2 and xz, told by content and read to the last byte."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh\d(?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
    # pzstd starts with a skippable frame.
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
)
SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# This much of a file's start tells its compression.
MAGIC_BYTES = 10
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    # `zstd --long` writes windows beyond the usual limit.
    "zstd": partial(
        zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
}


class Damaged(Exception):
    """The compressed data is cut off or corrupt."""


def compression_of(head: bytes) -> str | None:
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def decompress(file: IO[bytes], compression: str, size: int) -> Iterator[bytes]:
    """Pieces of about `size` bytes, however far the data expands."""
    if compression == "gzip":
        return _gzip(file, size)
    return _streams(file, _DECOMPRESSORS[compression], size)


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
            except (OSError, lzma.LZMAError, zstd.ZstdError) as error:
                raise Damaged(error) from error
            if piece:
                yield piece
        rest = stream.unused_data
