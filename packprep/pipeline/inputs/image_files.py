"""The files that records name as images. A record's author must not get to read any other."""

# ruff: noqa: PTH110, PTH118 (pathlib would take longer than the disk does)

import os
import posixpath
import stat
from pathlib import Path
from urllib.parse import quote

from packprep.errors import RecordError
from packprep.pipeline.inputs import hub
from packprep.pipeline.readers.limits import RECORD_BYTES
from packprep.storage.checksum import checksum_of
from packprep.storage.paths import Url, is_url
from packprep.storage.urls import is_web


class ImageFiles:
    def __init__(self, folder: str | None, allow_outside: bool) -> None:
        """`folder` is a URL, or a path without links in it. With None, no path is taken."""
        self._folder, self._allow_outside = folder, allow_outside
        self.remote = is_url(folder)

    def read(self, name: str) -> bytes:
        try:
            place = self._locate(name)
            if isinstance(place, Url):
                return place.read_bytes()
            # Opening a pipe would never return.
            found = place.stat()
            if not stat.S_ISREG(found.st_mode) or found.st_size > RECORD_BYTES:
                raise _bad(name, f"is not a file of at most {RECORD_BYTES >> 20} MiB; replace it")
            return place.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise _bad(
                name, f"is not in {self._folder}; say where paths start with --image-root DIR"
            ) from None
        except OSError as error:
            raise _bad(name, f"cannot be read ({error.strerror}); mend that") from None

    def version(self, name: str) -> str:
        """It changes when the file does. A store can tell that without sending the file."""
        try:
            place = self._locate(name) if self.remote else None
            if isinstance(place, Url) and (found := place.stat()).version:
                return f"{found.st_size}-{found.version}"
            return checksum_of(self.read(name))
        except (RecordError, FileNotFoundError):
            return "bad"

    def _locate(self, name: str) -> Path | Url:
        if (folder := self._folder) is None:
            raise _bad(name, "is a path, unlike the file's first images; pass --image-root DIR")
        if "\0" in name:
            raise _bad(name, "is not a valid path; mend the record")
        if self.remote and not name.startswith("/"):
            return self._in_store(folder, name)
        if "\\" in name and not os.path.exists(os.path.join(folder, name)):
            name = name.replace("\\", "/")  # As Windows writes it
        path = os.path.realpath(name if self.remote else os.path.join(folder, name))
        if not (self._allow_outside or path.startswith(os.path.join(folder, ""))):
            raise self._outside(name)
        return Path(path)

    def _in_store(self, folder: str, name: str) -> Path | Url:
        inner = posixpath.normpath(name.replace("\\", "/")).split("/")
        parts, ups = folder.split("/"), inner.count("..")
        # Never out of the bucket, the host or the repository
        room = len(parts) - (5 if hub.is_hub_file(f"{folder}/_") else 3)
        if ups > (room if self._allow_outside else 0):
            raise self._outside(name)
        rest = "/".join(inner[ups:])
        url = "/".join([*parts[: len(parts) - ups], quote(rest) if is_web(folder) else rest])
        return hub.fetch(url) if hub.is_hub_file(url) else Url(url)

    def _outside(self, name: str) -> RecordError:
        return _bad(
            name,
            f"lies outside {self._folder}, once links and .. are followed; give an --image-root "
            "that holds it, or pass --allow-outside-images if you trust the records",
        )


def _bad(name: str, cause: str) -> RecordError:
    return RecordError(f"the image {name[:200]!r} {cause}")
