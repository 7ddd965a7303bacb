"""Files as byte streams, decompressed according to their first bytes."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from packprep.errors import PackprepError

_CODECS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
BOM = b"\xef\xbb\xbf"


def _codec(file: IO[bytes]) -> Callable[[IO[bytes]], Any] | None:
    head = file.read(10)
    file.seek(0)
    return next((codec for magic, codec in _CODECS.items() if re.match(magic, head)), None)


def is_compressed(path: str) -> bool:
    with Path(path).open("rb") as file:
        return _codec(file) is not None


@contextmanager
def open_stream(path: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yields the decompressed stream and the stored file, whose position measures progress."""
    with Path(path).open("rb") as file:
        codec = _codec(file)
        if codec is None:
            yield file, file
            return
        try:
            with codec(file) as stream:
                yield stream, file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise PackprepError(
                f"{path}: the compressed file is cut off or damaged ({error}). "
                "Download or copy it again."
            ) from error
