"""Finds and reads the files that records name as images.

A path starts from one folder, which may be local, in an object store, on the web or on the Hub. A
record's author must not get to read any file outside that folder.
"""

# ruff: noqa: PTH110, PTH118 (pathlib would take longer than the disk does)

import os
import posixpath
import stat
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from packprep.images.files import BadImage
from packprep.storage.checksum import checksum_of
from packprep.storage.paths import Url, is_url, is_web

# A file may be as large as a record that holds its bytes could be.
_MOST_MIB = 512
# No path leads above these parts of a URL: s3://bucket, or hf://datasets/owner/name.
_HOST_PARTS, _REPOSITORY_PARTS = 3, 5


class ImageFolder:
    """The folder from which the paths of one input's images start."""

    def __init__(
        self,
        folder: str | None,
        allow_outside: bool,
        download_from_hub: Callable[[str], Path] | None = None,
    ) -> None:
        """`folder` is a URL, or a path without links in it. If it is None, every path is refused.

        `download_from_hub` is needed just if the folder lies in a repository of the Hub.
        """
        self._folder = folder
        self._allow_outside = allow_outside
        self._download_from_hub = download_from_hub
        self.is_remote = is_url(folder)

    def read(self, path: str) -> bytes:
        """Returns the bytes of the file that a record names."""
        try:
            location = self._locate(path)
            if isinstance(location, Path):
                # Opening a pipe would never return.
                status = location.stat()
                if not stat.S_ISREG(status.st_mode) or status.st_size > _MOST_MIB << 20:
                    raise BadImage(f"is not a file of at most {_MOST_MIB} MiB; replace it")
            return location.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise BadImage(
                f"is not in {self._folder}; say where paths start with --image-root DIR"
            ) from None
        except OSError as error:
            raise BadImage(f"cannot be read ({error.strerror}); mend that") from None

    def version(self, path: str) -> str:
        """Returns a text that changes when the file does."""
        try:
            location = self._locate(path) if self.is_remote else None
            if isinstance(location, Url):
                # A store can tell this without sending the file.
                status = location.stat()
                if status.version:
                    return f"{status.st_size}-{status.version}"
            return checksum_of(self.read(path))
        except (BadImage, FileNotFoundError):
            return "bad"

    def _locate(self, path: str) -> Path | Url:
        folder = self._folder
        if folder is None:
            raise BadImage("is a path, unlike the file's first images; pass --image-root DIR")
        if "\0" in path:
            raise BadImage("is not a valid path; mend the record")
        if self.is_remote and not path.startswith("/"):
            return self._locate_remote(folder, path)
        if "\\" in path and not os.path.exists(os.path.join(folder, path)):
            path = path.replace("\\", "/")  # The record was written on Windows.
        real_path = os.path.realpath(path if self.is_remote else os.path.join(folder, path))
        if not (self._allow_outside or real_path.startswith(os.path.join(folder, ""))):
            raise self._outside_error()
        return Path(real_path)

    def _locate_remote(self, folder: str, path: str) -> Path | Url:
        # Once a path is normalized, any ".." stands at its start.
        path_parts = posixpath.normpath(path.replace("\\", "/")).split("/")
        steps_up = path_parts.count("..")
        folder_parts = folder.split("/")
        remaining = len(folder_parts) - steps_up
        least = _REPOSITORY_PARTS if self._download_from_hub else _HOST_PARTS
        if steps_up and (remaining < least or not self._allow_outside):
            raise self._outside_error()
        name = "/".join(path_parts[steps_up:])
        url = "/".join([*folder_parts[:remaining], quote(name) if is_web(folder) else name])
        return self._download_from_hub(url) if self._download_from_hub and name else Url(url)

    def _outside_error(self) -> BadImage:
        return BadImage(
            f"lies outside {self._folder}, once links and .. are followed; pass "
            "--allow-outside-images if you trust the records, or else give an --image-root that "
            "holds it, and write its path from there"
        )
