"""Times whole processes, with the memory of all their descendants."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from argparse import ArgumentTypeError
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
                now = sum(member.memory_info().rss for member in tree)
                if now > 1.03 * resident:
                    memory = max(memory, sum(member.memory_full_info().pss for member in tree))
                    resident = now
                sampled |= {member.pid: sum(member.cpu_times()[:2]) for member in tree}
                if watch:
                    disk = max(disk, folder_bytes(watch))
            # A short command's peak would fall between the usual samples.
            is_young = time.perf_counter() - start < 0.3
            waiter.join(0.5 if watch else 0.05 if is_young else 0.2)
        if ended[0]:
            log.seek(0)
            raise subprocess.SubprocessError(log.read()[-2000:].strip())
    # The system counts only the processes that were waited for.
    counted = sum(os.times()[2:4]) - sum(before[2:4])
    return Run(ended[1] - start, memory, disk, max(counted, sum(sampled.values())))


def checkout(text):
    """An argument's type. With a mistyped folder, the installed packprep would run unnoticed."""
    if not Path(text, "packprep/__init__.py").is_file():
        raise ArgumentTypeError(f"{text} is not a checkout of packprep")
    return Path(text).resolve()


def python_with(folder):
    """The command for a Python that imports from `folder` first, and not from the current one."""
    return ["env", f"PYTHONPATH={Path(folder).resolve()}", sys.executable, "-P"]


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
    return [failures.get(at) or median_run(repeats) for at, repeats in enumerate(runs)]


def median_run(runs):
    return replace(
        runs[-1],
        seconds=statistics.median(run.seconds for run in runs),
        cpu=statistics.median(run.cpu for run in runs),
        memory=max(run.memory for run in runs),
    )


def print_table(header, rows):
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
