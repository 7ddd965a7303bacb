"""Notices working files that a power cut has damaged.

Such a cut can leave a task's receipt on the disk without the rest of its files' bytes. Syncing
them all would slow every build, so a finished folder lists its files' checksums instead, and only
a build that resumes compares them.
"""

import json
from pathlib import Path

from packprep.storage.checksum import checksum_of_file
from packprep.storage.paths import Location

_SEAL = "seal.json"


def seal(folder: Location) -> None:
    """An object store keeps what it has acknowledged, so only a local folder needs this."""
    if isinstance(folder, Path):
        files = (file for file in folder.iterdir() if file.name != _SEAL)
        checksums = {file.name: checksum_of_file(file) for file in files}
        (folder / _SEAL).write_bytes(json.dumps(checksums).encode())


def is_intact(folder: Path, allow_missing: bool) -> bool:
    """`allow_missing` is for a build that has begun to delete the files that it has used."""
    try:
        checksums = json.loads((folder / _SEAL).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return all(
        checksum_of_file(folder / name) == checksum if (folder / name).exists() else allow_missing
        for name, checksum in checksums.items()
    )
