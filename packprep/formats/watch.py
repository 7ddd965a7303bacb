"""Notices when a local dataset's files change after it was opened.

Files are opened late and by name, and a mapping shows whatever is written to its file. So a copy
over the folder would slip in other rows, and reading past a cut would kill the process.
"""

import os
import time
from pathlib import Path

from packprep.errors import PackprepError
from packprep.formats.manifest import MANIFEST, Manifest, read_manifest
from packprep.storage.checksum import FileInfo, checksum_of_file


class Watch:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._opened = time.time_ns()
        # The size and time at which each file was last known to be right
        self._stamps: dict[str, tuple[int, int]] = {}
        self._manifest_stamp: tuple[int, int] | None = None

    def require_same_dataset(self) -> None:
        """Files that were moved in keep their old times, but they bring their own manifest."""
        try:
            status = (self._folder / MANIFEST).stat()
        except (FileNotFoundError, NotADirectoryError):
            raise self._changed(MANIFEST) from None
        if (stamp := (status.st_ino, status.st_mtime_ns)) != self._manifest_stamp:
            if read_manifest(self._folder).shards != self._manifest.shards:
                raise self._changed(MANIFEST)
            self._manifest_stamp = stamp

    def require_same_file(self, path: str, info: FileInfo) -> None:
        """Only a file that has been written to is read through: it may hold the same bytes."""
        try:
            status = os.stat(path)  # noqa: PTH116 - This runs for each batch, and Path is slower.
        except (FileNotFoundError, NotADirectoryError):
            raise self._changed(info.name) from None
        stamp, known = (status.st_size, status.st_mtime_ns), self._stamps.get(path)
        if stamp != known:
            written = known or status.st_mtime_ns > self._opened
            if written and checksum_of_file(Path(path)) != info.checksum:
                raise self._changed(info.name)
            self._stamps[path] = stamp

    def _changed(self, name: str) -> PackprepError:
        return PackprepError(
            f"{self._folder} was rebuilt or removed while in use: {name} has changed. "
            "Put the dataset back, or open it again."
        )
