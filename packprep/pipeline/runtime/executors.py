"""The two places where tasks can run: a `Pool` on this machine, and a Dask `Cluster`.

    with Pool(workers=8) as executor:
        receipts = executor.map(tasks, work, advance)

In both, only tasks and receipts pass between processes. All else goes through the working files.
"""

import copy
import math
import os
import pickle
import queue
import secrets
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from packprep.errors import PackprepError, UsageError
from packprep.pipeline.progress import Advance, Observer
from packprep.pipeline.runtime.tasks import Receipt, Task, WorkerDied, is_done, run_task
from packprep.pipeline.runtime.workers import ONE_THREAD, Fork, Worker, new_worker, report_progress
from packprep.storage.paths import Location, Url
from packprep.version import __version__

_MEMORY_PER_WORKER = 1 << 30
# Dask's scheduler is told of at most this many tasks at a time.
_MAX_SUBMITTED = 20_000


class Pool:
    """Runs tasks in worker processes on this machine, or in this process if there are no workers.

    One parent process imports `preload` and loads what all tasks need. The workers are its forks.
    """

    def __init__(self, workers: int, preload: Sequence[str] = ()) -> None:
        self._preload = preload
        self._count = 0
        self._parent: Worker | None = None
        self._startup: Future[None] | None = None
        self._forks: list[Fork] = []
        self._idle_forks: queue.SimpleQueue[Fork] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(1)
        self.parallel = False
        self.grow(workers)

    def grow(self, workers: int) -> None:
        """Raises the number of workers to at least this many. No task may be running."""
        if workers <= self._count:
            return
        self._threads.shutdown()
        self._startup = None  # The next `start` adds the forks that are missing.
        self._count = workers
        self.parallel = True
        if not self._parent:
            self._parent = new_worker()
            for module in self._preload:
                self._parent.preload(module)
        # Each of these threads hands a task to a fork, and waits for the receipt.
        self._threads = ThreadPoolExecutor(self._count)

    def start(self, load: Callable[[], object] | None = None) -> None:
        """Starts the workers in the background.

        The parent calls `load` before it forks, so every worker has what `load` has cached.
        """
        if self._parent and not self._startup:
            self._startup = self._threads.submit(self._load_and_fork, self._parent, load)

    def _load_and_fork(self, parent: Worker, load: Callable[[], object] | None) -> None:
        if load:
            parent.call(partial(_load_ahead, load))
        while len(self._forks) < self._count:
            fork = parent.fork()
            self._forks.append(fork)
            self._idle_forks.put(fork)

    def map(
        self, tasks: Sequence[Task[Receipt]], work: Location, advance: Advance
    ) -> Iterator[Receipt]:
        if not self.parallel:
            return (run_task(task, work, advance) for task in tasks)
        self.start()
        return self._threads.map(lambda task: self._run_in_fork(task, work, advance), tasks)

    def _run_in_fork(self, task: Task[Receipt], work: Location, advance: Advance) -> Receipt:
        # Reading the receipt of a finished task need not wait for the workers to start.
        if is_done(task, work):
            return run_task(task, work, advance)
        assert self._startup is not None
        self._startup.result()
        fork = self._idle_forks.get()
        try:
            return fork.call(partial(run_task, task, work, report_progress), advance)
        finally:
            self._idle_forks.put(fork)

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._parent and self._startup and not self._startup.done():
            # Loading can take long, so it is cut short. The list of forks is complete only once
            # the startup has ended.
            self._parent.process.kill()
            self._startup.exception()
        for fork in self._forks:
            fork.kill()
        self._threads.shutdown()
        for fork in self._forks:
            fork.close()
        if self._parent:
            self._parent.close()


def _load_ahead(load: Callable[[], object]) -> None:
    # The first task will meet the same error, in a stage that knows what to do about it.
    with suppress(Exception):
        load()


def default_workers() -> int:
    """Returns how many workers this machine has the cores and the memory for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = cores or 1
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    # A container sees all of its host's cores and memory, but may not use them.
    cpu_limit = _read_cgroup_limit("cpu.max")
    if cpu_limit:
        quota, period = cpu_limit
        cores = min(cores, math.ceil(quota / period))
    memory = min([memory, *_read_cgroup_limit("memory.max")])
    return max(1, min(cores, memory // _MEMORY_PER_WORKER))


def _read_cgroup_limit(name: str) -> list[int]:
    """Returns the numbers in one of the cgroup's files, or none if it sets no limit."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []


class Cluster:
    """Runs tasks on a dask.distributed cluster. `scheduler` is an address or the user's client."""

    parallel = True

    def __init__(self, scheduler: Any, observer: Observer) -> None:
        try:
            import distributed
        except ImportError:
            raise UsageError(
                "--scheduler needs Dask. Run: pip install 'dask[distributed]'"
            ) from None
        with ExitStack() as cleanup:
            if isinstance(scheduler, distributed.Client):
                self._client = scheduler
            else:
                self._client = cleanup.enter_context(_connect(scheduler))
            self._check_workers(observer)
            self._cleanup = cleanup.pop_all()

    def _check_workers(self, observer: Observer) -> None:
        # A nested function travels by value, even to a worker that cannot import this module.
        def read_version() -> str | None:
            try:
                return __import__("packprep").__version__
            except ImportError:
                return None

        with _reporting_cluster_loss():
            versions = self._client.run(read_version, on_error="ignore")
        for address, version in versions.items():
            _check_version(f"Worker {address}", version, __version__)
        waiting = "" if versions else " Waiting for one."
        observer.note(f"Dask: {len(versions):,} worker(s).{waiting}")

    def map(
        self, tasks: Sequence[Task[Receipt]], work: Location, advance: Advance
    ) -> Iterator[Receipt]:
        # Taking a future from this generator submits its task.
        futures = (self._submit(task, work, priority=-index) for index, task in enumerate(tasks))
        submitted = deque(islice(futures, _MAX_SUBMITTED))
        # Dask cancels a task once nothing refers to its future.
        self._cleanup.callback(submitted.clear)

        def collect_receipts() -> Iterator[Receipt]:
            try:
                for task in tasks:
                    submitted.extend(islice(futures, 1))
                    receipt = _wait_for_receipt(submitted.popleft())
                    advance(task.weight)
                    yield receipt
            finally:
                submitted.clear()

        return collect_receipts()

    def _submit(self, task: Task, work: Location, priority: int) -> Any:
        key = f"{task.stage}-{secrets.token_hex(8)}"
        with _reporting_cluster_loss():
            return self._client.submit(_RemoteTask(task, work), key=key, priority=priority)

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()


@contextmanager
def _connect(address: Any) -> Iterator[Any]:
    """Yields a client of the scheduler at this address, and closes it afterwards."""
    import distributed

    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise PackprepError(
            f"No Dask scheduler answers at the --scheduler address ({type(error).__name__}). "
            "Give the address that `dask scheduler` printed, such as tcp://HOST:8786."
        ) from error
    # Dask logs a traceback for every lost connection. Those that matter become errors here.
    with distributed.utils.silence_logging_cmgr("critical"):
        try:
            yield client
        finally:
            client.close()


def _wait_for_receipt(future: Any) -> Any:
    with _reporting_cluster_loss():
        result = future.result()
    if isinstance(result, bytes):
        raise pickle.loads(result)
    return result


@contextmanager
def _reporting_cluster_loss() -> Iterator[None]:
    """Blames the cluster for what the client raises, since a task's errors travel as results."""
    try:
        yield
    except Exception as error:
        raise WorkerDied(
            f"The cluster lost a task ({type(error).__name__}): its workers keep dying, or "
            "the scheduler has gone. Run the same command to resume."
        ) from error


class _RemoteTask:
    """What a Dask worker calls. It wraps the task because Dask would take a dataclass apart."""

    def __init__(self, task: Task, work: Location) -> None:
        self.task = task
        self.work = work
        self.driver_version = __version__

    def __call__(self) -> Any:
        """Returns the receipt, or else the pickled error.

        An error is not raised, because Dask's client hangs on a traceback that it cannot rebuild.
        """
        try:
            return self._run()
        except (PackprepError, OSError) as error:
            failure: Exception = copy.copy(error)  # The copy has no traceback.
        except Exception:
            failure = RuntimeError(f"A task failed on a worker:\n{traceback.format_exc()}")
        return pickle.dumps(failure)

    def _run(self) -> Any:
        worker = f"A worker on {os.uname().nodename}"
        # This worker may have joined after the check at the start.
        _check_version(worker, __version__, self.driver_version)
        if not isinstance(self.work, Url) and not self.work.is_dir():
            raise PackprepError(
                f"{worker} cannot see {self.work.parent}. "
                "Give --work-dir a folder that all machines share, or give a URL as the output."
            )
        for name, value in ONE_THREAD.items():
            os.environ.setdefault(name, value)
        return run_task(self.task, self.work, lambda amount: None)


def _check_version(worker: str, worker_version: str | None, driver_version: str) -> None:
    if worker_version != driver_version:
        installed = f"packprep {worker_version}" if worker_version else "no packprep"
        raise PackprepError(
            f"{worker} has {installed}, but this is {driver_version}. "
            f"Install {driver_version} on every worker."
        )
