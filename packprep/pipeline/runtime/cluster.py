"""Runs tasks on a dask.distributed cluster. Only tasks and receipts cross the network."""

import copy
import os
import pickle
import secrets
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

from packprep.errors import PackprepError, UsageError
from packprep.pipeline.progress.observer import Advance, Observer
from packprep.pipeline.runtime.process import ONE_THREAD
from packprep.pipeline.runtime.tasks import Receipt, Task, WorkerDied, perform
from packprep.storage.paths import Location, Url
from packprep.version import __version__

# Tasks that the scheduler knows of at a time.
_WINDOW = 20_000


class Cluster:
    parallel = True

    def __init__(self, scheduler: Any, observer: Observer) -> None:
        try:
            import distributed
        except ImportError:
            raise UsageError(
                "--scheduler needs Dask. Run: pip install 'dask[distributed]'"
            ) from None
        self._queues: list[deque[Any]] = []
        self._client, self._own = scheduler, ExitStack()
        try:
            if not isinstance(scheduler, distributed.Client):
                self._client = distributed.Client(scheduler, set_as_default=False)
                # It logs a traceback for each lost connection. Those that matter become errors.
                self._own.enter_context(distributed.utils.silence_logging_cmgr("critical"))
                self._own.callback(self._client.close)
        except (OSError, ValueError, TypeError) as error:
            raise PackprepError(
                f"No Dask scheduler answers at the --scheduler address ({type(error).__name__}). "
                "Give the address that `dask scheduler` printed, such as tcp://HOST:8786."
            ) from error
        try:
            self._check_workers(observer)
        except BaseException:
            self.__exit__()
            raise

    def _check_workers(self, observer: Observer) -> None:
        # Nested, so that it travels by value to a worker that cannot import this module.
        def version() -> str | None:
            try:
                return __import__("packprep").__version__
            except ImportError:
                return None

        with _explaining_loss():
            versions = self._client.run(version, on_error="ignore")
        for address, theirs in versions.items():
            _require_version(f"Worker {address}", theirs, __version__)
        observer.note(f"Dask: {len(versions):,} worker(s)." + " Waiting for one." * (not versions))

    def map(
        self, tasks: Sequence[Task[Receipt]], work: Location, advance: Advance
    ) -> Iterator[Receipt]:
        def submit(number: int, task: Task) -> Any:
            key = f"{task.stage}-{secrets.token_hex(8)}"
            with _explaining_loss():
                return self._client.submit(_RemoteTask(task, work), key=key, priority=-number)

        def report(task: Task[Receipt], future: Any) -> Receipt:
            with _explaining_loss():
                receipt = future.result()
            if isinstance(receipt, bytes):
                raise pickle.loads(receipt)
            advance(task.weight)
            return receipt

        def collect() -> Iterator[Receipt]:
            try:
                for task in tasks:
                    pending.extend(islice(futures, 1))
                    yield report(task, pending.popleft())
            finally:
                pending.clear()  # Dask cancels a task once nothing refers to its future.

        futures = (submit(number, task) for number, task in enumerate(tasks))
        pending = deque(islice(futures, _WINDOW))
        self._queues.append(pending)
        return collect()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        for pending in self._queues:
            pending.clear()
        self._own.close()


@contextmanager
def _explaining_loss() -> Iterator[None]:
    """A task's own error travels as its result, so whatever the client raises is the cluster's."""
    try:
        yield
    except Exception as error:
        raise WorkerDied(
            f"The cluster lost a task ({type(error).__name__}): its workers keep dying, or "
            "the scheduler has gone. Run the same command to resume."
        ) from error


class _RemoteTask:
    """One object, because Dask would take a dataclass argument apart."""

    def __init__(self, task: Task, work: Location) -> None:
        self.task, self.work, self.version = task, work, __version__

    def __call__(self) -> Any:
        """An error travels as a result: Dask's client hangs on a traceback it cannot rebuild."""
        try:
            return self._perform()
        except (PackprepError, OSError) as error:
            failure: Exception = copy.copy(error)  # Leaves the traceback behind.
        except Exception:
            failure = RuntimeError(f"A task failed on a worker:\n{traceback.format_exc()}")
        return pickle.dumps(failure)

    def _perform(self) -> Any:
        # Workers may join after the check at the start.
        _require_version(f"A worker on {os.uname().nodename}", __version__, self.version)
        if not isinstance(self.work, Url) and not self.work.is_dir():
            raise PackprepError(
                f"A worker on {os.uname().nodename} cannot see {self.work.parent}. "
                "Give --work-dir a folder that all machines share, or give a URL as the output."
            )
        for name, value in ONE_THREAD.items():
            os.environ.setdefault(name, value)
        return perform(self.task, self.work, lambda amount: None)


def _require_version(who: str, theirs: str | None, ours: str) -> None:
    if theirs != ours:
        has = f"packprep {theirs}" if theirs else "no packprep"
        raise PackprepError(f"{who} has {has}, but this is {ours}. Install {ours} on every worker.")
