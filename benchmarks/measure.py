"""Times whole processes, with the memory of all their descendants."""

import math
import os
import statistics
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import psutil


@dataclass
class Run:
    seconds: float
    # Peaks: the process tree's memory, with shared pages once, and the watched folder's size
    memory: int
    disk: int = 0
    # Of all its processes. Unlike `seconds`, it hardly grows when the machine is shared.
    cpu: float = 0
    # What `inspect` found in the output
    found: object = None
    # The last line that it printed, if it failed
    failure: str = ""


def run(command, watch=None):
    memory, resident, disk, ended, sampled = 0, 0, 0, [], {}
    before = os.times()
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        # Waiting in a thread notes the end at once, whatever the sampling is doing.
        waiter = threading.Thread(
            target=lambda: ended.extend([process.wait(), time.perf_counter()])
        )
        waiter.start()
        while waiter.is_alive():
            with suppress(psutil.Error, OSError):
                root = psutil.Process(process.pid)
                tree = [root, *root.children(recursive=True)]
                # Telling shared pages apart is slow enough to show in the times.
                if (now := sum(member.memory_info().rss for member in tree)) > 1.03 * resident:
                    memory = max(memory, sum(member.memory_full_info().pss for member in tree))
                    resident = now
                sampled |= {member.pid: sum(member.cpu_times()[:2]) for member in tree}
                if watch:
                    disk = max(disk, folder_bytes(watch))
            waiter.join(0.5 if watch else 0.2)
        if ended[0]:
            log.seek(0)
            raise subprocess.SubprocessError(log.read()[-2000:].strip())
    # The system counts only the processes that were waited for.
    counted = sum(os.times()[2:4]) - sum(before[2:4])
    return Run(ended[1] - start, memory, disk, max(counted, sum(sampled.values())))


def folder_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def fresh_run(command_for, inspect=lambda folder: None):
    """`command_for(folder)` gets an empty folder, so that nothing is cached."""
    with tempfile.TemporaryDirectory() as folder:
        return replace(run(command_for(Path(folder))), found=inspect(Path(folder)))


def median_runs(contenders, **settings):
    """Takes (command_for, repeats) pairs. They run in turns, since a machine's speed drifts.

    Any but the first may fail. It is not run again, and its time is not a number.
    """
    runs, failures = [[] for _ in contenders], {}
    turns = [((k + 0.5) / n, at) for at, (_, n) in enumerate(contenders) for k in range(n)]
    for _, at in sorted(turns):
        try:
            if at not in failures:
                runs[at].append(fresh_run(contenders[at][0], **settings))
        except subprocess.SubprocessError as error:
            if at == 0:
                raise
            failures[at] = Run(math.nan, 0, failure=str(error).rpartition("\n")[2] or "no message")
    return [failures.get(at) or _median(own) for at, own in enumerate(runs)]


def _median(runs):
    seconds, cpu = (
        statistics.median(own) for own in zip(*((r.seconds, r.cpu) for r in runs), strict=True)
    )
    return replace(runs[-1], seconds=seconds, cpu=cpu, memory=max(r.memory for r in runs))


def print_table(header, rows):
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
