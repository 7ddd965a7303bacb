"""Checksums of stored files."""

import hashlib
from pathlib import Path

import xxhash

from packprep.formats.manifest import FileInfo


def describe_file(path: Path) -> FileInfo:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)
    return FileInfo(
        name=path.name, bytes=path.stat().st_size, checksum=f"xxh3_128:{digest.hexdigest()}"
    )


def checksum_of(data: bytes) -> str:
    return f"xxh3_128:{xxhash.xxh3_128_hexdigest(data)}"
