"""Worker processes: how the driver starts and calls them, and what they do.

The driver is the process that runs the build. It cannot use multiprocessing. Forking is unsafe
beside torch and its threads, and spawning imports the user's script again, so that `packprep.build`
would need a main guard. A `Worker` is therefore a fresh interpreter, and that is safe to fork:

    driver --starts--> Worker, which loads the tokenizer --forks--> Fork, Fork, ...

Workers also run what could take any amount of memory or time, such as a chat template, under the
system's limits. See `run_confined`.
"""

import gc
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import traceback
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, sendfds
from pathlib import Path
from typing import NoReturn, TypeVar

from packprep.errors import PackprepError
from packprep.pipeline.progress import Advance
from packprep.pipeline.runtime.tasks import WorkerDied, clear_thread_cache, thread_cached

_T = TypeVar("_T")

# The workers are the parallelism. Threads inside them would only compete, and not outlive a fork.
ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    "RAYON_NUM_THREADS": "1",
    "FASTOKENS_BPE_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# Without these settings, every batch would take fresh pages from the system and give them back.
ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=0x2000000"
    ":glibc.malloc.trim_threshold=0x8000000:glibc.malloc.top_pad=0x1000000"
}
# Imports and decoding make many containers and few cycles, so collecting often is wasted.
_WORKER_PROGRAM = f"import gc; gc.set_threshold(100_000); from {__name__} import serve; serve()"

# In a worker this is the connection to the driver, and in any other process it is None.
_driver: Connection | None = None
# These are the limits of the confined call in progress, if there is one.
_limits: "_ResourceLimits | None" = None
# This holds the worker that `spare_worker` has started, until `new_worker` takes it.
_spare_workers: list["Worker"] = []


class _ForkRequest:
    """Asks a worker to fork. The fork's end of a new connection is sent right after it."""


@dataclass(frozen=True)
class _ImportRequest:
    """Asks a worker to import a module. It gets no reply."""

    module: str


@dataclass(frozen=True)
class _Progress:
    """Tells the driver, during a call, that some more of the work is done."""

    amount: int


class _WorkerHandle(ABC):
    """The driver's side of a worker or a fork, which runs one function at a time."""

    _connection: Connection

    def call(self, function: Callable[[], _T], advance: Advance | None = None) -> _T:
        """Runs `function` in the other process. `advance` gets what it gives `report_progress`."""
        try:
            self._connection.send(function)
            while isinstance(reply := self._connection.recv(), _Progress):
                if advance:
                    advance(reply.amount)
        except (EOFError, ConnectionError):
            raise self._explain_death() from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    @abstractmethod
    def wait(self) -> int:
        """Waits for the process to end, and returns its exit status."""

    def _explain_death(self) -> PackprepError:
        status = self.wait()
        if status == -signal.SIGVTALRM:
            return PackprepError(
                "The chat template passed its limit of time, and its process had to be ended. "
                "Correct it, or pass another with --chat-template FILE."
            )
        return WorkerDied(
            f"A worker died (exit status {status}), often for lack of memory. "
            "Run the same command to resume, with fewer --workers if it happens again."
        )


class Worker(_WorkerHandle):
    """A fresh interpreter. It ends once nothing refers to it."""

    def __init__(self) -> None:
        self._connection, worker_end = Pipe()
        python_path = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with worker_end, _ctrl_c_blocked():
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_PROGRAM, str(worker_end.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[worker_end.fileno()],
                env=ALLOCATOR | os.environ | ONE_THREAD | python_path,
            )
            self.close = weakref.finalize(self, _end_process, self.process, self._connection)
        self._waiting_for_fork = threading.Lock()

    def wait(self) -> int:
        return self.process.wait()

    def preload(self, module: str) -> None:
        """Has the worker import a module that later calls will need, and does not wait for that."""
        with suppress(ConnectionError):  # The next call will explain why it has ended.
            self._connection.send(_ImportRequest(module))

    def fork(self) -> "Fork":
        """Makes a copy of the worker, which shares the memory of all that it has loaded."""
        try:
            driver_end, fork_end = Pipe()
            with fork_end:
                return Fork(self, self._request_fork(fork_end), driver_end)
        except (EOFError, ConnectionError):
            raise self._explain_death() from None
        except OSError as error:
            raise WorkerDied(
                f"The system would not start another worker ({error.strerror}). "
                "Run the same command with fewer --workers."
            ) from None

    def _request_fork(self, fork_end: Connection) -> int:
        """Returns the fork's process id."""
        # The socket is opened first, so that a lack of descriptors cannot leave half a request.
        with socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as sock:
            # A default timeout for sockets would make the connection non-blocking too.
            sock.setblocking(True)
            self._connection.send(_ForkRequest())
            sendfds(sock, [fork_end.fileno()])
        reply = self._connection.recv()
        if isinstance(reply, OSError):
            raise reply
        return reply

    def wait_for_fork(self, pid: int) -> int:
        """Returns a fork's exit status, which only its parent can learn."""
        with self._waiting_for_fork:
            _, status = self.call(partial(os.waitpid, pid, 0))
        return os.waitstatus_to_exitcode(status)


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """A process that starts within the block never gets Ctrl-C, which is the driver's to handle."""
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


@contextmanager
def spare_worker(preload: str) -> Iterator[None]:
    """Starts a worker before it is known to be needed. Unless taken, it ends with the block."""
    _spare_workers.append(Worker())
    try:
        _spare_workers[-1].preload(preload)
        yield
    finally:
        _spare_workers.clear()


def new_worker() -> Worker:
    """Returns the spare worker if there is one, and otherwise starts one."""
    return _spare_workers.pop() if _spare_workers else Worker()


def _end_process(process: subprocess.Popen, connection: Connection) -> None:
    process.kill()
    process.communicate()
    connection.close()


class Fork(_WorkerHandle):
    """A copy of a `Worker`."""

    def __init__(self, parent: Worker, pid: int, connection: Connection) -> None:
        self._parent = parent
        self._pid = pid
        self._connection = connection
        # Once the fork has been waited for, its process id may be another process's.
        self._has_ended = False
        self._exit_status: int | None = None

    def wait(self) -> int:
        self._has_ended = True
        # Every task that meets a dead fork asks for its status, and the system answers only once.
        if self._exit_status is None:
            self._exit_status = self._parent.wait_for_fork(self._pid)
        return self._exit_status

    def kill(self) -> None:
        if not self._has_ended:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def close(self) -> None:
        """Frees what is left of a fork that has been killed."""
        if not self._has_ended:
            with suppress(WorkerDied):
                self.wait()
        self._connection.close()


def serve() -> None:
    """A worker's main function: runs what the driver sends, and replies with a result or error."""
    global _driver
    _exit_with_driver()
    signal.signal(signal.SIGPROF, _raise_out_of_time)
    # A signal that the user's program ignores would be ignored here too. The first of these must
    # end the process, and without the second the forks would leave no exit status.
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # transformers can count an image's tokens without torch, and would take seconds to import it.
    sys.modules["torch"] = None  # type: ignore[assignment]

    _driver = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        while True:
            request = _driver.recv()
            if isinstance(request, _ForkRequest):
                _driver = _fork(_driver)
                continue
            if isinstance(request, _ImportRequest):
                import_module(request.module)
                continue
            try:
                _driver.send(request())
            except Exception as error:
                error.add_note(f"In a worker:\n{traceback.format_exc()}")
                _driver.send(error)


def report_progress(amount: int) -> None:
    """In a worker, tells the driver that so much more of the current call's work is done."""
    assert _driver is not None
    _driver.send(_Progress(amount))


def _fork(connection: Connection) -> Connection:
    """Forks this worker. It returns in both processes, with the connection that each must serve."""
    fork_connection = Connection(recv_handle(connection))
    gc.freeze()  # Otherwise a collection would write to every shared page.
    reply: int | OSError
    try:
        # Python warns of any other thread, but the one in `_exit_with_driver` holds no lock.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            reply = os.fork()
    except OSError as error:
        reply = error
    if reply == 0:
        connection.close()
        _exit_with_driver()  # A fork has none of its parent's threads.
        return fork_connection
    fork_connection.close()
    connection.send(reply)
    return connection


def _exit_with_driver() -> None:
    """Starts a thread that ends this process when the driver ends, however it does."""

    def wait_and_exit() -> None:
        # Nothing is ever written to a worker's stdin, so this returns only when the pipe closes.
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


class OutOfTime(BaseException):
    """A confined call has used up its time. As an `Exception`, the call could catch this."""


def run_confined(function: Callable[[], _T]) -> _T:
    """Runs `function` where `set_limits` takes effect. The function and its result must pickle.

    The system's limits hold for a whole process, so they are set only in a worker, which does one
    thing at a time. Any other process, such as the user's program or a Dask worker, hands the call
    to a worker.
    """
    global _limits
    if _driver is None:
        worker = _confining_worker()
        try:
            return worker.call(partial(run_confined, function))
        except BaseException:
            worker.close()
            clear_thread_cache()
            raise
    limits = _limits = _ResourceLimits()
    try:
        return function()
    finally:
        _limits = None
        limits.lift()


def prepare_confined_calls(module: str) -> None:
    """Starts the worker for this thread's confined calls early, with a module that they need."""
    _confining_worker().preload(module)


def _confining_worker() -> Worker:
    """Returns the worker for this thread's confined calls, and starts it if need be."""
    return thread_cached("worker", None, new_worker)


def set_limits(memory: int, seconds: float = 0) -> None:
    """Sets the limits of the confined call in progress, if there is one.

    The call gets a MemoryError once it has `memory` bytes more than it began with. That limit only
    grows, because earlier results are still in memory. If `seconds` is not 0, the call gets
    OutOfTime after so much more CPU time.
    """
    if _limits:
        _limits.set(memory, seconds)


class _ResourceLimits:
    """The limits of one confined call. They never loosen a limit that the user has set."""

    def __init__(self) -> None:
        self._user_limit = resource.getrlimit(resource.RLIMIT_AS)
        self._allowed_bytes = 0
        self._initial_bytes = 0
        # Only Linux has this file, and only Linux enforces the limit on memory.
        with suppress(FileNotFoundError):
            pages = Path("/proc/self/statm").read_text().split()[0]
            self._initial_bytes = int(pages) * resource.getpagesize()

    def set(self, memory: int, seconds: float) -> None:
        _set_timers(seconds)
        if self._initial_bytes and memory > self._allowed_bytes:
            self._allowed_bytes = memory
            soft, hard = self._user_limit
            limit = self._initial_bytes + memory
            if soft != resource.RLIM_INFINITY:
                limit = min(limit, soft)
            resource.setrlimit(resource.RLIMIT_AS, (limit, hard))

    def lift(self) -> None:
        _set_timers(0)
        resource.setrlimit(resource.RLIMIT_AS, self._user_limit)


def _set_timers(seconds: float) -> None:
    # The first timer raises OutOfTime. A loop inside one C function never gets to a handler that is
    # written in Python, so the second timer ends the process.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, 2 * seconds)


def _raise_out_of_time(*_: object) -> NoReturn:
    raise OutOfTime
