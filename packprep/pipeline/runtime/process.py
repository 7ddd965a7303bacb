"""Worker processes, as the process that uses them sees them.

multiprocessing does not fit: forking the caller is unsafe beside torch and its threads, and
spawning imports the caller's script again, so `packprep.build` would need a main guard. So a
`Worker` is a fresh interpreter, and it is safe to make `Fork`s of that.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import sendfds
from typing import TypeVar

from packprep.errors import PackprepError
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import WorkerDied

# Workers are the parallelism. Threads inside them would only compete, and not outlive a fork.
ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false"} | dict.fromkeys(
    ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"
)
# Each batch would otherwise take fresh pages from the system, and return them.
ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=0x2000000"
    ":glibc.malloc.trim_threshold=0x8000000:glibc.malloc.top_pad=0x1000000"
}
# Imports and decoding make many containers and few cycles, so collecting often is wasted.
# Ctrl-C reaches the whole process group, and is the driver's to handle.
_BOOT = (
    "import gc, signal; gc.set_threshold(100_000); signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from packprep.pipeline.runtime.worker import serve; serve()"
)
# Sent in place of a function, before the fork's end of its connection. The reply is the fork's
# process id, or an OSError.
FORK = "fork"
_T = TypeVar("_T")


class _Process(ABC):
    _connection: Connection

    def call(self, function: Callable[[Advance], _T], advance: Advance = print) -> _T:
        """Runs `function(advance)` there. Its result must be no int, since that is progress."""
        try:
            self._connection.send(function)
            while isinstance(reply := self._connection.recv(), int):
                advance(reply)
        except (EOFError, ConnectionError):
            raise _death(self.wait()) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    @abstractmethod
    def wait(self) -> int:
        """Its exit status, once it has ended."""


class Worker(_Process):
    """It imports `preload` as it starts, and ends once nothing refers to it."""

    def __init__(self, preload: Sequence[str] = ()) -> None:
        self._connection, theirs = Pipe()
        path = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno()), *preload],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=ALLOCATOR | os.environ | ONE_THREAD | path,
            )
        self.close = weakref.finalize(self, _close, self.process, self._connection)
        self._reaping = threading.Lock()

    def wait(self) -> int:
        return self.process.wait()

    def fork(self) -> "Fork":
        try:
            ours, theirs = Pipe()
            with theirs:
                return Fork(self, self._ask_for_fork(theirs), ours)
        except (EOFError, ConnectionError):
            raise _death(self.wait()) from None
        except OSError as error:
            raise WorkerDied(
                f"The system would not start another worker ({error.strerror}). "
                "Run the same command with fewer --workers."
            ) from None

    def _ask_for_fork(self, theirs: Connection) -> int:
        # Opened first, so that a lack of descriptors cannot leave half a request.
        with socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as line:
            line.setblocking(True)  # A default timeout would make the connection non-blocking too.
            self._connection.send(FORK)
            sendfds(line, [theirs.fileno()])
        if isinstance(reply := self._connection.recv(), OSError):
            raise reply
        return reply

    def reap(self, pid: int) -> int:
        """Only a fork's parent can learn its exit status."""
        with self._reaping:
            return os.waitstatus_to_exitcode(self.call(partial(_wait_for, pid))[1])


class Fork(_Process):
    """A copy of a worker, with all that it had loaded. They share that memory."""

    def __init__(self, parent: Worker, pid: int, connection: Connection) -> None:
        self._pid, self._connection = pid, connection
        self._ended = False
        # Every task that it is given after its death asks, and the system answers only once.
        self._reap = cache(partial(parent.reap, pid))

    def wait(self) -> int:
        self._ended = True  # From here on, its number may be another process's.
        return self._reap()

    def kill(self) -> None:
        if not self._ended:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def close(self) -> None:
        """After `kill`."""
        if not self._ended:
            with suppress(WorkerDied):
                self.wait()
        self._connection.close()


def _wait_for(pid: int, _: Advance) -> tuple[int, int]:
    return os.waitpid(pid, 0)


def _close(process: subprocess.Popen, connection: Connection) -> None:
    process.kill()
    process.communicate()
    connection.close()


def _death(status: int) -> PackprepError:
    if status == -signal.SIGVTALRM:
        return PackprepError(
            "The chat template passed its limit of time, and its process had to be ended. "
            "Correct it, or pass another with --chat-template FILE."
        )
    return WorkerDied(
        f"A worker died (exit status {status}), often for lack of memory. "
        "Run the same command to resume, with fewer --workers if it happens again."
    )
