"""A worker process, as its parent sees it.

multiprocessing does not fit: forking is unsafe beside torch and the tokenizers' threads, and
spawning imports the caller's script again, so `packprep.build` would need a main guard.
"""

import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import TypeVar

from packprep.errors import PackprepError
from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import WorkerDied

# Workers are the parallelism; threads inside them would only compete.
ONE_THREAD = dict.fromkeys(
    ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"
)
# Each batch would otherwise take fresh pages from the system, and return them.
ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=0x2000000"
    ":glibc.malloc.trim_threshold=0x8000000:glibc.malloc.top_pad=0x1000000"
}
# Imports and decoding make many containers and few cycles, so collecting often is wasted.
# Ctrl-C reaches the whole process group, and is the parent's to handle.
_BOOT = (
    "import gc, signal; gc.set_threshold(100_000); signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from packprep.pipeline.runtime.worker import serve; serve()"
)
_T = TypeVar("_T")


class Worker:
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

    def call(self, function: Callable[[Advance], _T], advance: Advance) -> _T:
        """Runs `function(advance)` there. Its result must be no int, since that is progress."""
        try:
            self._connection.send(function)
            while isinstance(reply := self._connection.recv(), int):
                advance(reply)
        except (EOFError, ConnectionError):
            raise _death(self.process.wait()) from None
        if isinstance(reply, Exception):
            raise reply
        return reply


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
