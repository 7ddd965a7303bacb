"""Keeps two builds out of one folder: with a locked file, or else with a lease."""

import errno
import fcntl
import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from packprep.errors import PackprepError
from packprep.formats.manifest import WORK
from packprep.pipeline.progress.observer import current_observer
from packprep.storage.faults import StorageError
from packprep.storage.paths import Location, write_whole

LOCK, LEASE = "lock", "lease.json"
# Seconds between renewals. A lease that stands still for four of them is free.
HEARTBEAT = 5.0


@contextmanager
def locked(folder: Location, work: str = WORK) -> Iterator[Callable[[], None]]:
    """The claim lies in `folder / work`. Yields a check that raises if it has since been lost."""
    with _flock(folder, work) as held:
        if held:
            yield lambda: None
        else:
            with _Lease(folder, work) as lease:
                yield lease.require


def _busy(folder: Location) -> PackprepError:
    return PackprepError(
        f"Another build is writing to {folder}. Wait for it, or use another folder."
    )


@contextmanager
def _flock(folder: Location, work: str) -> Iterator[bool]:
    """False where there are no locks: in a store, and on some network file systems."""
    if not isinstance(folder, Path):
        yield False
        return
    path, held = folder / work / LOCK, True
    # NFS passes a lock on to other machines only for a file that is open for writing.
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file since it was opened here.
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                raise _busy(folder)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES, errno.ENOENT, errno.ESTALE):
                raise _busy(folder) from None
            held = False
        try:
            yield held
        finally:
            path.unlink(missing_ok=True)


class _Lease:
    """The holder shows that it is alive by rewriting a file."""

    def __init__(self, folder: Location, work: str) -> None:
        self._folder, self._file = folder, folder / work / LEASE
        self._token, self._done = secrets.token_hex(8), threading.Event()
        self._thread = threading.Thread(target=self._renew, daemon=True)
        # Some stores show a file that is half written.
        self._writing = threading.Lock()

    def __enter__(self) -> "_Lease":
        if (held := self._read()) is not None and not _holder_is_dead(held):
            self._wait_for_silence(held)
        try:
            self._write()
        except FileNotFoundError:
            raise PackprepError(f"{self._folder}: its bucket does not exist. Create it.") from None
        time.sleep(HEARTBEAT / 20)  # Of two builds that start together, the later write stands.
        self.require()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        with suppress(PackprepError):
            self.require()
            self._file.unlink(missing_ok=True)

    def require(self) -> None:
        if self._token.encode() not in (self._read() or b""):
            raise _busy(self._folder)

    def _wait_for_silence(self, held: bytes) -> None:
        current_observer.get().note(f"Waiting to see if the last build in {self._folder} is alive.")
        for _ in range(16):
            time.sleep(HEARTBEAT / 4)
            if (now := self._read()) is None:
                return
            if now != held:
                raise _busy(self._folder)

    def _renew(self) -> None:
        with suppress(PackprepError):
            while not self._done.wait(HEARTBEAT):
                with suppress(StorageError, OSError):
                    self.require()
                    self._write()

    def _read(self) -> bytes | None:
        with self._writing, suppress(FileNotFoundError):
            return self._file.read_bytes()
        return None

    def _write(self) -> None:
        holder = {"token": self._token, "host": os.uname().nodename, "pid": os.getpid()}
        with self._writing:
            write_whole(self._file, json.dumps(holder | {"time": time.time()}).encode())


def _holder_is_dead(lease: bytes) -> bool:
    with suppress(ValueError, PermissionError):
        held = json.loads(lease)
        if held["host"] == os.uname().nodename:
            try:
                os.kill(held["pid"], 0)  # Sends nothing; only asks whether the process exists.
            except ProcessLookupError:
                return True
    return False
