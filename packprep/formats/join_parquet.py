"""Joins Parquet files of one schema without decoding them, which pyarrow cannot do.

    PAR1 a footer PAR1  +  PAR1 b footer PAR1   ->   PAR1 a b footer PAR1

A footer says where each column's pages start, so those numbers move along with the pages. It is
written in Thrift's compact protocol.
"""

import io
from collections.abc import Iterable
from pathlib import Path

import pyarrow.parquet as pq

_MAGIC = b"PAR1"
# Each as the field numbers that lead to it in parquet.thrift: of a row group, of a column chunk,
# and of its data, index and dictionary pages.
_OFFSETS = {(4, 5), (4, 1, 2), (4, 1, 3, 9), (4, 1, 3, 10), (4, 1, 3, 11)}
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _BINARY, _LIST, _STRUCT = 1, 2, 3, 4, 5, 6, 8, 9, 12


def join_parquet(files: Iterable[bytes], path: Path) -> None:
    """The files must have neither page indexes nor Bloom filters."""
    joined = None
    with path.open("wb") as out:
        out.write(_MAGIC)
        for file in files:
            end = len(file) - 8 - int.from_bytes(file[-8:-4], "little")
            footer = _Mover(file[end:-8], out.tell() - len(_MAGIC)).moved()
            out.write(memoryview(file)[len(_MAGIC) : end])
            alone = _MAGIC + footer + len(footer).to_bytes(4, "little") + _MAGIC
            metadata = pq.read_metadata(io.BytesIO(alone))
            if joined is None:
                joined = metadata
            else:
                joined.append_row_groups(metadata)
        assert joined is not None
        joined.write_metadata_file(whole := io.BytesIO())
        out.write(whole.getbuffer()[len(_MAGIC) :])


class _Mover:
    """Copies a footer, and adds `distance` to its offsets."""

    def __init__(self, footer: bytes, distance: int) -> None:
        self._source, self._copy, self._distance = io.BytesIO(footer), bytearray(), distance

    def moved(self) -> bytes:
        self._value(_STRUCT, ())
        return bytes(self._copy)

    def _value(self, kind: int, path: tuple[int, ...]) -> None:
        if kind in (_I16, _I32, _I64):
            # A signed number n >= 0 is stored as 2n.
            self._number(2 * self._distance if path in _OFFSETS else 0)
        elif kind in (_BYTE, _BINARY):
            self._bytes(1 if kind == _BYTE else self._number())
        elif kind == _LIST:
            count, kind = divmod(self._bytes(1)[0], 16)
            for _ in range(count if count < 15 else self._number()):
                self._value(max(kind, _BYTE), path)  # Here a boolean takes a byte.
        elif kind == _STRUCT:
            field = 0
            while head := self._bytes(1)[0]:
                step, kind = divmod(head, 16)
                field = field + step if step else self._number() // 2
                self._value(kind, (*path, field))
        elif kind not in (_TRUE, _FALSE):
            raise ValueError(f"a Parquet footer holds a value of Thrift's type {kind}")

    def _bytes(self, count: int) -> bytes:
        self._copy += (data := self._source.read(count))
        return data

    def _number(self, added: int = 0) -> int:
        """Seven bits to a byte. An offset of 0 means that there is none, and stays."""
        number = shift = 0
        while (byte := self._source.read(1)[0]) >= 128:
            number, shift = number | (byte - 128) << shift, shift + 7
        number |= byte << shift
        rest = number and number + added
        while rest >= 128:
            rest, low = divmod(rest, 128)
            self._copy.append(low + 128)
        self._copy.append(rest)
        return number
