"""Checksums of whole files."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import xxhash

from packprep.errors import PackprepError
from packprep.storage.paths import Location

RESTORE = "Copy it again, or build again with --overwrite."


class DamagedFile(PackprepError):
    """A file of a dataset is missing, or is not what the build wrote."""


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    name: str
    bytes: int
    checksum: str

    @property
    def cache_key(self) -> str:
        """A file name that stands for the content, so that no cache holds a stale entry."""
        digits = re.sub(r"[^0-9a-f]", "", self.checksum.rpartition(":")[2])
        return f"{digits or 0}-{int(self.bytes)}"


def describe_file(path: Path) -> FileInfo:
    return FileInfo(name=path.name, bytes=path.stat().st_size, checksum=checksum_of_file(path))


def checksum_of_file(path: Location) -> str:
    with path.open("rb") as file:
        return as_checksum(hashlib.file_digest(file, xxhash.xxh3_128))  # type: ignore[call-overload]


def checksum_of(data: bytes) -> str:
    return as_checksum(xxhash.xxh3_128(data))


def as_checksum(digest: xxhash.xxh3_128) -> str:
    return f"xxh3_128:{digest.hexdigest()}"


def read_intact(folder: Location, info: FileInfo) -> bytes:
    """The whole file, as the build wrote it."""
    try:
        data = (folder / info.name).read_bytes()
    except OSError as error:
        raise unreadable_file(folder / info.name, error) from error
    if checksum_of(data) != info.checksum:
        raise changed_file(folder, info.name)
    return data


def require_intact(file: Location, info: FileInfo, folder: object) -> None:
    """Before a copy in which no one could find the damage. `folder` is where the file came from."""
    if checksum_of_file(file) != info.checksum:
        raise changed_file(folder, info.name)


def changed_file(folder: object, name: str) -> DamagedFile:
    return DamagedFile(
        f"{folder}/{name} has changed (its checksum differs). It is damaged, or {folder} was "
        f"rebuilt or removed while in use. {RESTORE}"
    )


def unreadable_file(path: Location, cause: Exception) -> DamagedFile:
    return DamagedFile(f"{path} cannot be read ({cause}). {RESTORE}")
