"""Checks text and masks on every chat template that trl ships, for docs/benchmarks.md.

python benchmarks/templates.py            the table
python benchmarks/templates.py --speed    chats parsed and rendered per second of one core
"""

import argparse
import sys
import time
from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from packprep.pipeline.records.detect import detect  # noqa: E402
from packprep.pipeline.records.parse import parse  # noqa: E402
from tests.pages import rewrite_table  # noqa: E402
from tests.pipeline.chat import reference  # noqa: E402

PAGE = ROOT / "docs" / "benchmarks.md"


def write_table():
    """Prints the table, rewrites the page's summary of it, and returns the wrong cases."""
    # Templates with the same results share a row.
    names = defaultdict(list)
    totals = Counter()
    for name in reference.template_names():
        results = tuple(reference.judge(name, kind).result for kind in reference.CHATS)
        totals.update(results)
        names[results].append(name)
    right = sum(totals[result] for result in reference.RIGHT)
    cases = totals.total() - totals["-"]
    header = [*reference.CHATS, "templates"]
    rows = [[*results, ", ".join(names[results])] for results in sorted(names, reverse=True)]
    summary = (
        f"Of the {sum(map(len, names.values()))} templates of trl {version('trl')}, transformers "
        f"{version('transformers')} renders {cases} cases: {right} ({right / cases:.1%}) are "
        f"right,\n{totals['refused']} refused and {totals['WRONG']} wrong.\n"
    )
    lines = (f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
    print(summary, "".join(lines), sep="\n")
    rewrite_table(PAGE, "python benchmarks/templates.py", summary)
    return totals["WRONG"]


def print_speed(count=20_000):
    """Times the parsing and rendering of plain chats under five common templates."""
    records = []
    for number in range(count):
        messages = [reference.system("Be brief. " * 5)] if number % 2 else []
        for _ in range(1 + number % 3):
            messages.append(reference.user(f"Question {number}? " * 15))
            messages.append(reference.assistant(f"Answer {number}. " * 40))
        records.append({"messages": messages})
    shape = detect(records[:100], "auto", {})
    for name in ("qwen2_5", "qwen3", "llama3_1", "gemma3", "gptoss"):
        renderer = reference.renderer(reference.source(name))
        renderer.render(parse(shape, records[0]))
        started = time.process_time()
        for record in records:
            renderer.render(parse(shape, record))
        print(f"{name:10} {count / (time.process_time() - started):8,.0f} chats/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", action="store_true")
    if parser.parse_args().speed:
        print_speed()
    elif write_table():
        sys.exit(1)
