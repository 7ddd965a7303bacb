"""Times every command and public function on a small and a large input. Prints a Markdown table.

    python benchmarks/interfaces.py CORPUS [--baseline CHECKOUT] [--scale 10] [--only NAME ...]

A command is timed as a whole process, and its memory is the peak of all its processes. A function
is called in a fresh fork, and its memory is what the calls add to that. The cases are in cases.py.
"""

import argparse
import os
import re
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from fnmatch import fnmatchcase
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from corpora import read_texts, write_texts
from images import VOCABULARY
from measure import Run, checkout, median_run, print_table, run

HEADER = ["case", "sizes", "small", "large", "growth", "peak MB"]
BASELINE_HEADER = ["baseline: small", "large", "peak MB", "times as fast: small", "large"]
CORPUS_MEGABYTES = 64
# A quick function is called again until this many seconds have passed.
LEAST_SECONDS = 0.2


class Timing(NamedTuple):
    unit: str
    sizes: tuple[int, int]
    # There is one for each size, unless the case failed or this machine cannot run it.
    runs: list[Run]
    failure: str = ""


# Each checkout has a process that has imported its packprep, and forks for every case.


def start_process(folder, scratch, args):
    return ProcessPoolExecutor(1, get_context("spawn"), import_cases, (folder, scratch, args))


def import_cases(folder, scratch, args):
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = str(folder)
    warnings.simplefilter("ignore")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # No library may print into the table.
    vars(import_module("cases").settings).update(vars(args), scratch=scratch)


def case_names():
    return list(import_module("cases").CASES)


def time_in_fork(name, scale):
    with ProcessPoolExecutor(1, get_context("fork")) as fork:
        return fork.submit(time_case, name, scale).result()


def time_case(name, scale):
    unit, small, large, set_up = import_module("cases").CASES[name]
    sizes = small, max(round(large * scale), small)
    runs = []
    try:
        # The first two runs are not counted. They compile kernels and fill caches.
        for size in (small, max(sizes[1] // 10, small), *sizes):
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                job = set_up(size)
                if job is not None:
                    runs.append(time_calls(job) if callable(job) else run(job))
    except Exception as error:
        return Timing(unit, sizes, [], repr(error)[-200:].replace("|", "/"))
    return Timing(unit, sizes, runs[2:])


def time_calls(function):
    def peak_memory():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak so far.
    before, calls, start = peak_memory(), 0, time.perf_counter()
    while time.perf_counter() - start < LEAST_SECONDS:
        function()
        calls += 1
    return Run((time.perf_counter() - start) / calls, peak_memory() - before)


def time_in_turns(processes, name, args):
    """Returns each checkout's median."""
    turns = [
        [process.submit(time_in_fork, name, args.scale).result() for process in processes]
        for _ in range(args.repeats)
    ]
    medians = []
    for timings in zip(*turns, strict=True):
        shown = max(timings, key=lambda timing: timing.failure)
        by_size = zip(*(timing.runs for timing in timings), strict=False)
        medians.append(shown._replace(runs=list(map(median_run, by_size))))
    return medians


def table_row(name, ours, baseline=None):
    small, large = ours.sizes
    row = [f"`{name}`", f"{small:,}, {large:,} {ours.unit}"]
    if ours.runs:
        growth = f"{ours.runs[1].seconds / ours.runs[0].seconds:,.1f}x for {large / small:,.0f}x"
        row += [*map(duration, ours.runs), growth, megabytes(ours.runs[1])]
    else:
        row += [ours.failure and f"failed: {ours.failure}", "", "", ""]
    if baseline and baseline.runs and ours.runs:
        row += [*map(duration, baseline.runs), megabytes(baseline.runs[1])]
        pairs = zip(baseline.runs, ours.runs, strict=True)
        row += [f"{old.seconds / new.seconds:.2f}" for old, new in pairs]
    elif baseline:
        row += [""] * len(BASELINE_HEADER)
    return row


def duration(run):
    if run.seconds < 1e-3:
        return f"{run.seconds * 1e6:.0f} µs"
    return f"{run.seconds * 1e3:.2f} ms" if run.seconds < 0.2 else f"{run.seconds:.2f} s"


def megabytes(run):
    return f"{run.memory / 1e6:,.0f}"


def is_chosen(name, patterns):
    """The pattern `build` also takes in `build:chats`."""
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}:*") for p in patterns)


def name_or_path(text):
    """The cases run in other folders."""
    return str(Path(text).resolve()) if Path(text).exists() else text


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("corpus", help="any input that `packprep build` reads as text; a short one is repeated")
    add("--field", help="the column that holds the text")
    add("--baseline", type=checkout, metavar="CHECKOUT", help="another packprep, run in turns")
    add("--only", nargs="+", default=["*"], metavar="NAME", help="cases, as in 'PackedLoader.*'")
    add("--scale", type=float, default=1, help="multiplies each large size")
    add("--repeats", type=int, default=1)
    add("--tokenizer", type=name_or_path, default="openai-community/gpt2")
    add("--qwen", type=name_or_path, default=str(VOCABULARY), help="Qwen's tokenizer, for chats")
    add(
        "--model", type=name_or_path, default="HuggingFaceTB/SmolLM2-135M-Instruct", help="to check"
    )
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        texts = read_texts(args.corpus, scratch, args.field)
        args.texts = scratch / "texts"
        write_texts(texts, args.texts, CORPUS_MEGABYTES * 1e6 * max(args.scale, 1))
        checkouts = filter(None, [Path(__file__).resolve().parents[1], args.baseline])
        processes = [
            start_process(path, scratch / str(number), args)
            for number, path in enumerate(checkouts)
        ]
        all_names = processes[0].submit(case_names).result()
        for pattern in args.only:
            if not any(is_chosen(name, [pattern]) for name in all_names):
                parser.error(f"no case is called {pattern}. There are: {' '.join(all_names)}")
        failed = []

        def row(name):
            timings = time_in_turns(processes, name, args)
            if timings[0].failure:
                failed.append(name)
            elif timings[-1].failure:
                print(f"The baseline cannot run {name}: {timings[-1].failure}", file=sys.stderr)
            return table_row(name, *timings)

        names = [name for name in all_names if is_chosen(name, args.only)]
        print_table(HEADER + (BASELINE_HEADER if args.baseline else []), map(row, names))
    if failed:
        sys.exit(f"Failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
