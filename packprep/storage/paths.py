"""Files in object storage, behind the part of Path's interface that packprep uses."""

import errno
import io
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from packprep.errors import PackprepError, UsageError
from packprep.storage.faults import Fault, StorageError, diagnose, is_full_disk
from packprep.storage.ranges import RangeReader
from packprep.storage.urls import is_web, refuse_lookalikes, refuse_secrets, split_query

# Seconds before each further try of a request that failed.
RETRY_WAITS = (0.2, 1.0, 4.0, 15.0)
_URL = re.compile(r"([a-zA-Z][\w+.-]*)://")
_WILDCARD = re.compile(r"[*?\[]")
_READ_AHEAD = 4 << 20
# Its client hangs if two threads use it at once.
_SFTP, _SFTP_TURN = ("sftp://", "ssh://"), threading.Lock()


@dataclass(frozen=True, order=True)
class Url:
    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        path, query = split_query(self.text)
        return Url(f"{path}/{name}{query}")

    @property
    def name(self) -> str:
        return split_query(self.text)[0].rpartition("/")[2]

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def stat(self) -> SimpleNamespace:
        """`version` changes whenever the content does, as far as the store can tell."""
        info = self._call("info")
        if info["size"] is None:
            raise self._only_whole()
        keys = ("ETag", "etag", "md5Hash", "generation", "mtime", "last_modified", "created")
        version = next((str(info[key]).strip('"') for key in keys if info.get(key)), None)
        return SimpleNamespace(st_size=info["size"], version=version)

    def iterdir(self) -> Iterator["Url"]:
        try:
            entries = self._call("ls", detail=False)
        except FileNotFoundError:  # An empty folder and an absent one are the same here.
            entries = []
        own = self._path.rstrip("/")
        names = {
            entry.rstrip("/").rpartition("/")[2] for entry in entries if entry.rstrip("/") != own
        }
        return iter([self / name for name in sorted(names)])

    def files(self, glob: bool = False) -> list["Url"]:
        """Every file below this folder, or that this glob matches, spelled as this URL is."""
        base = Url(_WILDCARD.split(self.text)[0].rpartition("/")[0]) if glob else self
        skipped = len(base._path.rstrip("/"))
        found = self._call("glob" if glob else "find", detail=True)
        return sorted(
            base / path[skipped:].lstrip("/")
            for path, info in found.items()
            if info["type"] == "file" and not path.endswith("/")
        )

    def read_bytes(self) -> bytes:
        return bytes(self._call("cat_file"))

    def read_range(self, start: int, stop: int) -> bytes:
        data = bytes(self._call("cat_file", start=start, end=stop)) if start < stop else b""
        if len(data) > max(0, stop - start):
            raise self._only_whole()
        return data

    def is_seekable(self) -> bool:
        """A web server may not tell the file's size, or may send all of it in place of a part."""

        def probe(system: Any) -> bool:
            with system.open(self.text, block_size=0, headers={"Range": "bytes=0-0"}) as file:
                return len(file.read(1) + file.read(1)) == 1

        if not is_web(self.text):
            return True
        size = self._call("info")["size"]
        return size is not None and (size < 2 or self._retry(probe))

    def write_bytes(self, data: bytes) -> None:
        self._write(lambda system: system.pipe_file(self._path, data))

    def open(self, mode: str = "rb") -> IO[bytes]:
        """For reading only."""
        return io.BufferedReader(RangeReader(self.read_range, self.stat().st_size), _READ_AHEAD)

    def upload(self, file: Path) -> None:
        self._write(lambda system: system.put_file(str(file), self._path))

    def download(self, file: Path) -> None:
        self._call("get_file", str(file))

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self._call("rm_file")
        except FileNotFoundError:
            if not missing_ok:
                raise

    @staticmethod
    def unlink_all(files: list["Url"]) -> None:
        """In as few requests as the store allows. Files that are already gone are no fault."""
        # A bulk removal reads names as globs, and `run[1]` must not take `run1` with it.
        if files and not any(_WILDCARD.search(file.text) for file in files):
            with suppress(FileNotFoundError):
                files[0]._retry(lambda system: system.rm([file._path for file in files]))
                return
        for file in files:
            file.unlink(missing_ok=True)

    def remove_empty_folders(self) -> None:
        """This one and those below it. Only a store with real folders has any."""
        found = self._call("find", withdirs=True, detail=True)
        if all(info["type"] == "directory" for info in found.values()):
            for path in sorted(found, reverse=True):
                self._system.rmdir(path)

    @property
    def _origin(self) -> str:
        """The host or the bucket."""
        return "/".join(self.text.split("/")[:3])

    @property
    def _path(self) -> str:
        """As the store's client names it. Not all of their methods take a whole URL."""
        return str(self._system._strip_protocol(self.text))

    @property
    def _system(self) -> Any:
        return _filesystem(self._origin, os.getpid())

    def _only_whole(self) -> PackprepError:
        return PackprepError(f"{self}: the server cannot send part of a file. Download it first.")

    def _write(self, request: Callable[[Any], Any]) -> None:
        """A store with real folders needs the parents first. A bucket is never made."""
        try:
            self._retry(request)
        except FileNotFoundError:
            if (parent := Url(self.text.rpartition("/")[0])).text == self._origin:
                raise
            parent._write(parent._make_folder)
            self._retry(request)

    def _make_folder(self, system: Any) -> None:
        with suppress(FileExistsError):  # Another worker was quicker.
            system.mkdir(self._path, create_parents=False)

    def _kind(self) -> str | None:
        try:
            return str(self._call("info")["type"])
        except FileNotFoundError:
            return None

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._retry(lambda system: getattr(system, method)(self._path, *args, **kwargs))

    def _retry(self, request: Callable[[Any], Any]) -> Any:
        filesystem = self._system
        for wait in (*RETRY_WAITS, None):
            try:
                with _SFTP_TURN if self.text.startswith(_SFTP) else nullcontext():
                    return request(filesystem)
            except Exception as error:
                if is_full_disk(error):
                    raise
                fault, cause = diagnose(error, is_web(self.text))
            if fault is Fault.ABSENT:
                raise FileNotFoundError(errno.ENOENT, "No such file", self.text)
            if fault is Fault.REFUSED or wait is None:
                raise StorageError(
                    f"{self}: the store {fault.value} ({cause}). Check the credentials and the "
                    "connection, and run the same command again."
                )
            time.sleep(wait)


Location = Path | Url


def is_url(text: object) -> bool:
    return isinstance(text, str) and _URL.match(text) is not None


def as_location(given: "str | os.PathLike[str] | Url") -> Location:
    if isinstance(given, Url):
        return given
    refuse_lookalikes(text := os.fspath(given))
    if not is_url(text):
        return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user)
    refuse_secrets(text)
    return (
        Path(text.removeprefix("file://")) if text.startswith("file://") else Url(text.rstrip("/"))
    )


def default_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "packprep")  # noqa: PTH111


def read_range(file: Location, start: int, stop: int) -> bytes:
    if isinstance(file, Url):
        return file.read_range(start, stop)
    with file.open("rb") as opened:
        opened.seek(start)
        return opened.read(stop - start)


def write_whole(file: Location, data: bytes, durable: bool = False) -> None:
    """No reader ever sees a part of it. If it is `durable`, that holds after a power cut too."""
    if isinstance(file, Url):
        file.write_bytes(data)
    else:
        draft = file.with_name(f"draft-{secrets.token_hex(8)}-{file.name}")
        draft.write_bytes(data)
        if durable:
            sync(draft)
        draft.replace(file)
        if durable:
            sync(file.parent)


def sync(path: Location) -> None:
    """Waits until a file, or a folder's list of names, would outlast a power cut."""
    if isinstance(path, Url):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync.
            raise
    finally:
        os.close(descriptor)


def copy(source: Location, target: Location) -> None:
    """Between disks, within a store, or from a disk to a store."""
    if isinstance(target, Path):
        shutil.copyfile(str(source), target)
    elif isinstance(source, Path):
        target.upload(source)
    else:
        source._retry(partial(_copy_within, source, target))


def _copy_within(source: Url, target: Url, system: Any) -> None:
    try:
        system.cp_file(source._path, target._path)
    except NotImplementedError:  # SFTP has no request for it.
        system.pipe_file(target._path, system.cat_file(source._path))


def move(source: Location, target: Location) -> None:
    """Within a disk, within a store, or from a disk to a store."""
    if isinstance(target, Path):
        Path(str(source)).replace(target)
    else:
        copy(source, target)
        source.unlink()


@contextmanager
def on_disk(folder: Location, name: str) -> Iterator[Path]:
    """A local folder that holds the named file, if `folder` does."""
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (folder / name).download(Path(scratch, name))
        yield Path(scratch)


# Clients hold an event loop, which does not survive a fork.
@cache
def _filesystem(origin: str, pid: int) -> Any:
    import fsspec

    protocol = origin.partition("://")[0]
    try:
        kind = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        fix = "Run: pip install s3fs" if protocol == "s3" else "Install its fsspec package."
        raise UsageError(f"{protocol}:// cannot be opened here ({error}). {fix}") from None
    try:
        system = kind(skip_instance_cache=True, **kind._get_kwargs_from_urls(origin))
    except Exception as error:  # Each store's client has its own types.
        raise StorageError(
            f"{origin}: cannot connect ({type(error).__name__}). Check the address and credentials."
        ) from None
    system.dircache.use_listings_cache = False  # As a keyword, SFTP would pass it on to SSH.
    return system
