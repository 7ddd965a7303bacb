"""Runs tasks in worker processes on this machine.

multiprocessing does not fit: forking is unsafe beside torch and the tokenizers' threads, and
spawning imports the caller's script again, so `packprep.build` would need a main guard.
"""

import os
import queue
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Pipe
from pathlib import Path

from packprep.pipeline.progress.observer import Advance
from packprep.pipeline.runtime.tasks import Receipt, Task, WorkerDied, is_done, perform
from packprep.storage.paths import Location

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


class _Worker:
    def __init__(self, preload: Sequence[str]) -> None:
        self.connection, theirs = Pipe()
        path = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno()), *preload],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=ALLOCATOR | os.environ | ONE_THREAD | path,
            )

    def perform(self, task: Task[Receipt], work: Location, advance: Advance) -> Receipt:
        try:
            self.connection.send((task, work))
            while isinstance(reply := self.connection.recv(), int):
                advance(reply)
        except (EOFError, ConnectionError):
            raise WorkerDied(
                f"A worker died (exit status {self.process.wait()}), often for lack of memory. "
                "Run the same command to resume, with fewer --workers if it happens again."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply


class Pool:
    """With no workers, tasks run in this process. Workers import `preload` as they start."""

    def __init__(self, workers: int, preload: Sequence[str] = ()) -> None:
        self.parallel = workers > 0
        self._workers = [_Worker(preload) for _ in range(workers)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(max(1, workers))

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
            return worker.perform(task, work, advance)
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
            worker.process.communicate()
            worker.connection.close()
