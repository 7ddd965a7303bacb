"""Times whole processes, with the memory of all their descendants."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Run:
    seconds: float
    # Peaks: the summed resident memory of the process tree, and the watched folder's size.
    memory: int
    disk: int = 0


def run(command, env=None, watch=None):
    memory = disk = 0
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = psutil.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=os.environ | (env or {})
        )
        while True:
            with suppress(psutil.Error, OSError):
                tree = [process, *process.children(recursive=True)]
                memory = max(memory, sum(member.memory_info().rss for member in tree))
                if watch:
                    disk = max(disk, folder_bytes(watch))
            with suppress(psutil.TimeoutExpired):
                status = process.wait(0.5 if watch else 0.1)
                break
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            raise subprocess.SubprocessError(log.read()[-2000:].strip())
    return Run(seconds, memory, disk)


def folder_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def median_run(command_for, repeats, env=None):
    """`command_for(folder)` gets an empty folder each time, so that nothing is cached."""
    runs = []
    for _ in range(repeats):
        folder = Path(tempfile.mkdtemp())
        try:
            runs.append(run(command_for(folder), env))
        finally:
            shutil.rmtree(folder)
    return Run(statistics.median(r.seconds for r in runs), max(r.memory for r in runs))


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
