"""Damage that Pillow decodes without complaint, found from a file's bytes.

An unfinished download or a bad disk leaves a stretch of zeros in a file. JPEG and WebP have no
checksum, and their decoders turn those zeros into stripes or a flat colour.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

# Shorter runs of zeros occur by chance.
_ZEROS = bytes(64)
# A JPEG scan that refines a regular pattern can hold up to 1,000 zero bits in a row.
_MORE_ZEROS = bytes(192)
# The WebP encoder writes a zero byte for about 10,000 pixels of one colour.
_PIXELS_PER_ZERO = 2000
# An encoder may write a few bytes past the end of a lossless WebP's picture.
_SPARE_BYTES = 16

_JPEG_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
_PROGRESSIVE_FRAME, _HUFFMAN_TABLES, _END_OF_IMAGE, _START_OF_SCAN = 0xC2, 0xC4, 0xD9, 0xDA


class ScanWithZeros(NamedTuple):
    """Where in a JPEG's coded data a run of zeros begins, and where that data ends."""

    first_zero: int
    stop: int
    # Whether an encoder could have written the zeros for an area of one colour
    may_be_flat: bool


def jpeg_scans_with_zeros(file: bytes) -> Iterator[ScanWithZeros]:
    if _ZEROS not in file:
        return
    first_symbols: dict[int, int] = {}
    progressive = False
    for marker, header, start, stop in _jpeg_segments(file):
        if marker == _PROGRESSIVE_FRAME:
            progressive = True
        elif marker == _HUFFMAN_TABLES:
            first_symbols.update(_first_symbols(header))
        elif marker == _START_OF_SCAN:
            run = _MORE_ZEROS if progressive and _refines(header) else _ZEROS
            first_zero = file.find(run, start, stop)
            if first_zero >= 0:
                has_end_marker = stop < len(file)
                flat = _zeros_spell_flat(header, first_symbols, progressive)
                yield ScanWithZeros(first_zero, stop, flat and has_end_marker)


def _jpeg_segments(file: bytes) -> Iterator[tuple[int, bytes, int, int]]:
    """Each one's marker and header, and the range of the coded data that follows it."""
    found = _JPEG_MARKER.search(file, 2)
    while found and found[0][1] != _END_OF_IMAGE:
        marker, at = found[0][1], found.end()
        end = at + int.from_bytes(file[at : at + 2])
        found = _JPEG_MARKER.search(file, end)
        yield marker, file[at + 2 : end], end, found.start() if found else len(file)


def _first_symbols(tables: bytes) -> Iterator[tuple[int, int]]:
    """A table is its number, 16 counts of codes, and then its symbols."""
    while len(tables) > 17:
        yield tables[0], tables[17]
        tables = tables[17 + sum(tables[1:17]) :]


def _refines(scan: bytes) -> bool:
    """Whether a progressive scan adds a bit to values that an earlier one gave."""
    return scan[-1] >> 4 > 0


def _zeros_spell_flat(scan: bytes, first_symbols: dict[int, int], progressive: bool) -> bool:
    """Zero bits spell each Huffman table's first symbol, and the symbol 0 means "no change".

    Tables for a block's mean are numbered from 0, and those for its detail from 16.
    """
    selectors = scan[2:-3:2]
    tables = [selector >> 4 for selector in selectors]
    if not progressive:
        tables += [16 + (selector & 0x0F) for selector in selectors]
    elif scan[-3] > 0:
        # A scan of detail passes over a flat area by its length, not block by block.
        return False
    elif _refines(scan):
        # A scan that refines the means holds plain bits, which may well be all zero.
        return True
    return all(first_symbols.get(table) == 0 for table in tables)


def webp_has_zeros(file: bytes, pixels: int) -> bool:
    """Whether a lossy picture has more zeros in a row than one flat colour would give."""
    too_many = _ZEROS + bytes(pixels // _PIXELS_PER_ZERO)
    return too_many in _webp_chunk(file, b"VP8 ")


def lossless_webp_cut_short(file: bytes) -> bytes | None:
    """If a lossless picture holds a run of zeros: a file of it without its last bytes."""
    data = _webp_chunk(file, b"VP8L")
    if _ZEROS not in data:
        return None
    size = (len(data) - _SPARE_BYTES) // 2 * 2
    return struct.pack("<4sI8sI", b"RIFF", size + 12, b"WEBPVP8L", size) + data[:size]


def _webp_chunk(file: bytes, wanted: bytes) -> bytes:
    at = 12
    while at + 8 <= len(file):
        kind, size = struct.unpack_from("<4sI", file, at)
        if kind == wanted:
            return file[at + 8 : at + 8 + size]
        at += 8 + size + size % 2
    return b""


def avif_has_zeros(file: bytes) -> bool:
    """The coded picture comes last, unless padding follows it, and never ends in zeros."""
    return file.endswith(_ZEROS) and not file.rstrip(b"\0").endswith(b"free")


def png_chunks(file: bytes) -> Iterator[tuple[bytes, memoryview, bool]]:
    """Each one's kind and data, and whether its checksum holds."""
    view, at = memoryview(file), 8
    while at + 12 <= len(file):
        size, kind = struct.unpack_from(">I4s", file, at)
        end = at + 8 + size
        intact = zlib.crc32(view[at + 4 : end]).to_bytes(4) == file[end : end + 4]
        yield kind, view[at + 8 : end], intact
        at = end + 4
