"""Keeps two builds out of one output."""

import fcntl
import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from packprep.errors import PackprepError
from packprep.formats.manifest import WORK
from packprep.storage.paths import Location, StorageError, Url

LEASE = "lease.json"
# Seconds between renewals. A lease that stands still for four of them is free.
HEARTBEAT = 5.0


@contextmanager
def locked(folder: Location) -> Iterator[Callable[[], None]]:
    """Yields a check that raises if the claim has since been lost."""
    if isinstance(folder, Url):
        with _Lease(folder) as lease:
            yield lease.require
    else:
        with _flock(folder):
            yield lambda: None


def _busy(folder: Location) -> PackprepError:
    return PackprepError(
        f"Another build is writing to {folder}. Wait for it, or use another folder."
    )


@contextmanager
def _flock(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _busy(folder) from None
        except OSError:
            pass  # Some network file systems have no locks, and must still be usable.
        yield
    finally:
        os.close(descriptor)


class _Lease:
    """Object stores have no locks, so the holder shows that it is alive by rewriting a file."""

    def __init__(self, folder: Url) -> None:
        self._folder, self._file = folder, folder / WORK / LEASE
        self._token, self._done = secrets.token_hex(8), threading.Event()
        self._thread = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> "_Lease":
        held = self._read()
        for _ in range(16 if held and not _holder_is_dead(held) else 0):
            time.sleep(HEARTBEAT / 4)
            if (now := self._read()) is None:
                break
            if now != held:
                raise _busy(self._folder)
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
        if (self._read() or {}).get("token") != self._token:
            raise _busy(self._folder)

    def _renew(self) -> None:
        with suppress(PackprepError):
            while not self._done.wait(HEARTBEAT):
                with suppress(StorageError):
                    self.require()
                    self._write()

    def _read(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._file.read_bytes()))
        except (FileNotFoundError, ValueError):
            return None

    def _write(self) -> None:
        holder = {"token": self._token, "host": os.uname().nodename, "pid": os.getpid()}
        self._file.write_bytes(json.dumps(holder | {"time": time.time()}).encode())


def _holder_is_dead(held: dict[str, Any]) -> bool:
    if held["host"] == os.uname().nodename:
        try:
            os.kill(held["pid"], 0)  # Sends nothing; only asks whether the process exists.
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
    return False
