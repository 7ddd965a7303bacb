"""Remote shards on local disk, within a size limit, shared by all processes of a machine."""

import fcntl
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from packprep.errors import UsageError
from packprep.formats.columns import Column
from packprep.formats.manifest import ShardInfo
from packprep.formats.shard import Shard, load_shard, read_shard
from packprep.storage.checksum import DamagedFile, checksum_of_file
from packprep.storage.paths import Url, default_cache_folder

# A shard's `cache_key`, and whether its download is complete
_ENTRY = re.compile(r"([0-9a-f]+-(\d+))\.(arrow|part)")
_DOWNLOADS = 3


class ShardCache:
    def __init__(self, remote: Url, folder: Path | None, limit: int, largest: int) -> None:
        if limit < largest:
            raise UsageError(
                f"cache_bytes is {limit:,}, but one shard takes {largest:,}. Raise it."
            )
        self.remote, self.limit = remote, limit
        self.folder = (folder or default_cache_folder()).absolute()
        self.capacity = limit // largest
        self._prefetcher: tuple[int, ThreadPoolExecutor] | None = None

    def open(self, info: ShardInfo, columns: Sequence[Column]) -> Shard:
        """Maps the shard. A copy can be damaged after its download, so check its rows."""
        return self._read(read_shard, info, columns)

    def load(self, info: ShardInfo, columns: Sequence[Column]) -> Shard:
        """Reads the shard into memory, and checks all of it."""
        return self._read(load_shard, info, columns)

    def _read(
        self, read: Callable[..., Shard], info: ShardInfo, columns: Sequence[Column]
    ) -> Shard:
        """A copy that turns out to be damaged is downloaded again."""
        with self._held(info) as path:
            cached = replace(info, name=path.name)
            try:
                return read(self.folder, cached, columns)
            except DamagedFile:
                path.unlink(missing_ok=True)
                self._download(info, path)
            return read(self.folder, cached, columns)

    def holds(self, info: ShardInfo) -> bool:
        return (self.folder / f"{info.cache_key}.arrow").exists()

    def prefetch(self, shards: Iterable[ShardInfo]) -> None:
        # Threads do not survive a fork.
        if self._prefetcher is None or self._prefetcher[0] != os.getpid():
            self._prefetcher = os.getpid(), ThreadPoolExecutor(4)
        for info in shards:
            self._prefetcher[1].submit(self._fetch, info)

    def _fetch(self, info: ShardInfo) -> None:
        # A failure is met again, and reported, by the read that needs the shard.
        with self._held(info):
            pass

    @contextmanager
    def _held(self, info: ShardInfo) -> Iterator[Path]:
        """The shard's local copy, which no process may evict meanwhile."""
        path = self.folder / f"{info.cache_key}.arrow"
        with self._lock(info.cache_key):
            if path.exists() and path.stat().st_size == info.bytes:
                now = time.time_ns()  # The file system's own clock is too coarse to order uses.
                os.utime(path, ns=(now, now))
            else:
                path.unlink(missing_ok=True)
                self._download(info, path)
            yield path

    def _download(self, info: ShardInfo, path: Path) -> None:
        part, source = path.with_suffix(".part"), self.remote / info.name
        part.unlink(missing_ok=True)  # Left by a download that died.
        while not self._reserve(part, info.bytes):
            time.sleep(0.05)
        try:
            for _ in range(_DOWNLOADS):
                source.download(part)
                if checksum_of_file(part) == info.checksum:
                    part.rename(path)
                    return
            cause = "damaged (its checksum differs)"
        except FileNotFoundError:
            cause = "missing"
        finally:
            part.unlink(missing_ok=True)
        raise DamagedFile(f"{source}: the shard is {cause}. Upload it again, or build again.")

    def _reserve(self, part: Path, size: int) -> bool:
        """Evicts until `size` more bytes fit. False if other downloads take up the room."""
        with self._lock("space"):
            entries = []
            for path in self.folder.iterdir():
                if match := _ENTRY.fullmatch(path.name):
                    with suppress(FileNotFoundError):
                        age = path.stat().st_mtime_ns if match[3] == "arrow" else 0
                        entries.append((age, match[1], int(match[2]), path))
                        continue
                    return False  # A download ended under our eyes, so the sum would be wrong.
            excess = sum(entry[2] for entry in entries) + size - self.limit
            for _, key, taken, path in sorted(entries):
                if excess > 0:
                    with suppress(BlockingIOError, FileNotFoundError), self._lock(key, wait=False):
                        path.unlink()
                        excess -= taken
            if excess <= 0:
                part.touch()
            return excess <= 0

    @contextmanager
    def _lock(self, name: str, wait: bool = True) -> Iterator[None]:
        """The system releases it if the holder dies."""
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        with (self.folder / "locks" / name).open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough after a fork.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prefetcher": None}
