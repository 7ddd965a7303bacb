"""Runs tasks in worker processes on this machine."""

import os
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.process import Fork, Worker
from packprep.pipeline.runtime.tasks import Receipt, Task, is_done, perform
from packprep.storage.paths import Location

_WORKER_BYTES = 1 << 30


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [cores or 1, memory // _WORKER_BYTES]
    # A container sees all of its host's cores and memory, but may not use them.
    if quota := _cgroup("cpu.max"):
        limits.append(-(-quota[0] // quota[1]))
    if allowed := _cgroup("memory.max"):
        limits.append(allowed[0] // _WORKER_BYTES)
    return max(1, min(limits))


def _cgroup(name: str) -> list[int]:
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []


class Pool:
    """With no workers, tasks run in this process.

    One process imports `preload` and loads what all tasks need. The workers are forks of it.
    """

    def __init__(self, workers: int, preload: Sequence[str] = ()) -> None:
        self._preload, self._count = preload, 0
        self._parent: Worker | None = None
        self._started: Future[None] | None = None
        self._workers: list[Fork] = []
        self._idle: queue.SimpleQueue[Fork] = queue.SimpleQueue()
        self.grow(workers)

    def grow(self, workers: int) -> None:
        """To at least that many. Only before they start."""
        self._count = max(self._count, workers)
        self.parallel = self._count > 0
        if self.parallel and not self._parent:
            self._parent = Worker(self._preload)
        self._threads = ThreadPoolExecutor(max(1, self._count))

    def start(self, load: Callable[[], object] = object) -> None:
        """Returns at once. `load` runs before the forks, so all of them have what it `keep`s."""
        if self._parent and not self._started:
            self._started = self._threads.submit(self._start, self._parent, load)

    def _start(self, parent: Worker, load: Callable[[], object]) -> None:
        parent.call(partial(_try, load))
        for _ in range(self._count):
            self._workers.append(parent.fork())
            self._idle.put(self._workers[-1])

    def map(
        self, tasks: Sequence[Task[Receipt]], work: Location, advance: Advance
    ) -> Iterator[Receipt]:
        if not self.parallel:
            return (perform(task, work, advance) for task in tasks)
        self.start()
        return self._threads.map(lambda task: self._perform(task, work, advance), tasks)

    def _perform(self, task: Task[Receipt], work: Location, advance: Advance) -> Receipt:
        if is_done(task, work):
            return perform(task, work, advance)
        assert self._started is not None
        self._started.result()
        worker = self._idle.get()
        try:
            return worker.call(partial(perform, task, work), advance)
        finally:
            self._idle.put(worker)

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._parent and self._started and not self._started.done():
            # Loading can take long. Once `_start` has ended, the list of workers is complete.
            self._parent.process.kill()
            self._started.exception()
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()
        if self._parent:
            self._parent.close()


def _try(load: Callable[[], object], _: Advance) -> None:
    # The first task meets the same fault, in a stage that knows what to do about it.
    with suppress(Exception):
        load()
