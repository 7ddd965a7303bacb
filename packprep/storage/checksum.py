"""Checksums of stored files."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from packprep.errors import PackprepError
from packprep.storage.paths import Location


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    name: str
    bytes: int
    checksum: str


def describe_file(path: Path) -> FileInfo:
    return FileInfo(name=path.name, bytes=path.stat().st_size, checksum=checksum_of_file(path))


def checksum_of_file(path: Location) -> str:
    import xxhash  # Loading local shards does without it.

    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)  # type: ignore[call-overload]
    return f"xxh3_128:{digest.hexdigest()}"


def checksum_of(data: bytes) -> str:
    import xxhash

    return f"xxh3_128:{xxhash.xxh3_128_hexdigest(data)}"


def require_intact(file: Location, info: FileInfo, folder: object) -> None:
    """Before a copy in which no one could find the damage. `folder` is where the file came from."""
    if checksum_of_file(file) != info.checksum:
        raise PackprepError(
            f"{folder}/{info.name} is damaged (its checksum differs). "
            "Copy it again, or build the dataset again."
        )
