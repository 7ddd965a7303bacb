"""Runs tasks in worker processes on this machine."""

import os
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.process import Worker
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
    """With no workers, tasks run in this process. Workers import `preload` as they start."""

    def __init__(self, workers: int, preload: Sequence[str] = ()) -> None:
        self._preload = preload
        self._workers: list[Worker] = []
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self.grow(workers)

    def grow(self, workers: int) -> None:
        """To at least that many. Only before the first task."""
        while len(self._workers) < workers:
            self._workers.append(Worker(self._preload))
            self._idle.put(self._workers[-1])
        self.parallel = bool(self._workers)
        self._threads = ThreadPoolExecutor(max(1, len(self._workers)))

    def map(
        self, tasks: Sequence[Task[Receipt]], work: Location, advance: Advance
    ) -> Iterator[Receipt]:
        if not self.parallel:
            return (perform(task, work, advance) for task in tasks)
        return self._threads.map(lambda task: self._perform(task, work, advance), tasks)

    def _perform(self, task: Task[Receipt], work: Location, advance: Advance) -> Receipt:
        if is_done(task, work):
            return perform(task, work, advance)
        worker = self._idle.get()
        try:
            return worker.call(partial(perform, task, work), advance)
        finally:
            self._idle.put(worker)

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.process.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()
