"""Rows, bounds and times of `packprep.pack`, as the tables in docs/benchmarks.md.

    python benchmarks/packing.py real         real length histograms
    python benchmarks/packing.py bpplib       1,615 instances with published optima
    python benchmarks/packing.py synthetic    other distributions, capacities up to a million
    python benchmarks/packing.py speed        beside LightBinPack

Exits with 1 if a target is missed. All but `synthetic` read ../shared/data/lengths.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from packprep import pack  # noqa: E402
from tests.binpack.reference import REAL_TARGETS, assert_valid, read_lengths  # noqa: E402

DATA = ROOT.parent / "shared" / "data" / "lengths"
SPEED_TARGETS = {"bfd": 15, "optimal": 3}

# Each gives n lengths as shares of the capacity, and a limit on items.
DISTRIBUTIONS = {
    "uniform 0 to 1": (lambda rng, n: rng.uniform(0, 1, n), None),
    "uniform 1/4 to 1/2": (lambda rng, n: rng.uniform(0.25, 0.5, n), None),
    "uniform 0.07 to 0.12": (lambda rng, n: rng.uniform(0.07, 0.12, n), None),
    "normal 0.33 ± 0.05": (lambda rng, n: rng.normal(0.33, 0.05, n), None),
    "log-normal, median 0.27": (lambda rng, n: rng.lognormal(-1.3, 0.5, n), None),
    "log-normal, median 0.1, 6 items": (lambda rng, n: rng.lognormal(-2.3, 1, n), 6),
    "log-normal, median 0.02, 32 items": (lambda rng, n: rng.lognormal(-4, 1, n), 32),
    "20 distinct lengths": (lambda rng, n: rng.choice(rng.uniform(0.05, 0.6, 20), n), None),
}

# Each packer gets a process of its own, and the form of input that its interface declares.
TIMER = """
import sys, time, numpy
name, lengths = sys.argv[1], numpy.load(sys.argv[2])
if name == "obfd":
    from lightbinpack import obfd as run
    lengths, count = lengths.tolist(), len
else:
    from packprep import pack
    run, count = lambda *given: pack(*given, name), lambda packing: packing.num_rows
run([4, 4, 3, 3, 3, 3], 10)
for _ in range(3):
    start = time.perf_counter()
    result = run(lengths, int(sys.argv[3]))
    print(time.perf_counter() - start, count(result))
    del result
"""


def row(*cells):
    print("|", " | ".join(f"{c:,}" if isinstance(c, int) else c for c in cells), "|", flush=True)


def heading(*names):
    row(*names)
    print("|---" * len(names) + "|")


def timed(lengths, capacity, max_items=None):
    start = time.perf_counter()
    packing = pack(lengths, capacity, "optimal", max_items)
    seconds = time.perf_counter() - start
    assert_valid(packing, lengths, capacity, max_items)
    return packing, seconds


def shuffled(name):
    return np.random.default_rng(0).permutation(read_lengths(DATA / f"{name}.csv"))


def real(_):
    heading("lengths", "capacity", "`bfd`", "`optimal`", "lower bound", "fill", "seconds")
    met = True
    for name, capacity, max_items, _, _, most_rows in REAL_TARGETS:
        lengths = shuffled(name)
        best, seconds = timed(lengths, capacity, max_items=max_items)
        bfd = pack(lengths, capacity, "bfd", max_items).num_rows
        label = f"{name}, {max_items} items" if max_items else name
        fill = f"{lengths.sum() / (best.num_rows * capacity):.3%}"
        row(label, capacity, bfd, best.num_rows, best.lower_bound, fill, f"{seconds:.2f}")
        met &= best.num_rows <= most_rows
    return met


def bpplib(_):
    sets, slowest = defaultdict(Counter), 0
    for line in (DATA / "bpplib.jsonl").read_text().splitlines():
        instance = json.loads(line)
        best, seconds = timed(instance["items"], instance["capacity"])
        assert best.lower_bound <= instance["optimum"], instance["name"]
        slowest = max(slowest, seconds)
        sets[instance["set"]].update(
            {
                "instances": 1,
                "`bfd`": pack(instance["items"], instance["capacity"], "bfd").num_rows,
                "`optimal`": best.num_rows,
                "optimum": instance["optimum"],
                "lower bound": best.lower_bound,
                "solved": int(best.num_rows == instance["optimum"]),
            }
        )
    total = sum(sets.values(), Counter())
    heading("set", *total)
    for name, counts in [*sets.items(), ("all", total)]:
        row(name, *(counts[column] for column in total))
    print(f"\nThe slowest instance took {slowest:.2f} s.")
    return total["`optimal`"] <= 127_000


def synthetic(_):
    heading("lengths / capacity", "capacity", "lower bound", "`bfd`", "`optimal`", "seconds")
    met = True
    for name, (draw, max_items) in DISTRIBUTIONS.items():
        for capacity in 4096, 1_000_000:
            shares = draw(np.random.default_rng(0), 1_000_000)
            lengths = np.clip(shares * capacity, 1, capacity).astype(np.int64)
            best, seconds = timed(lengths, capacity, max_items=max_items)
            rows = pack(lengths, capacity, "bfd", max_items).num_rows, best.num_rows
            above = (f"+{number - best.lower_bound:,}" for number in rows)
            row(name, capacity, best.lower_bound, *above, f"{seconds:.2f}")
            met &= rows[1] <= rows[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"\nThe process peaked at {peak // 1024} MiB.")
    return met


def speed(arguments):
    """A first call also pays for fresh memory, whose price varies widely on virtual machines."""
    heading("packer", "rows", "first call, s", "best of 3, s", "times as fast: first", "best")
    times, met = {}, True
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "lengths.npy"
        if arguments.lengths:
            np.save(path, np.minimum(np.load(arguments.lengths), arguments.capacity))
        else:
            np.save(path, shuffled("wikipedia_512"))
        for name in "obfd", *SPEED_TARGETS:
            output = subprocess.check_output(
                [sys.executable, "-c", TIMER, name, path, str(arguments.capacity)], cwd=ROOT
            ).split()
            times[name] = np.array([float(output[0]), min(map(float, output[::2]))])
            ratios = times["obfd"] / times[name]
            cells = [*(f"{t:.3f}" for t in times[name]), *(f"{r:.1f}" for r in ratios)]
            row(f"`{name}`", int(output[1]), *cells)
            met &= bool(arguments.lengths) or ratios[1] >= SPEED_TARGETS.get(name, 1)
    return met


def main():
    tables = {table.__name__: table for table in (real, bpplib, synthetic, speed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=tables)
    parser.add_argument("--lengths", help="for `speed`: a .npy file, instead of Wikipedia's")
    parser.add_argument("--capacity", type=int, default=512, help="for `speed`")
    arguments = parser.parse_args()
    if arguments.table != "synthetic" and not arguments.lengths and not DATA.exists():
        parser.error("real data not found: ../shared/data/lengths")
    pack(200 + np.arange(400) ** 2 * 7919 % 333, 1000)  # Loads every kernel before the clock runs.
    if not tables[arguments.table](arguments):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
