"""Checks text and masks on every chat template that trl ships, and writes docs/templates.md.

python benchmarks/templates.py            the table
python benchmarks/templates.py --speed    chats parsed and rendered per second of one core
"""

import argparse
import sys
import time
from collections import Counter
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from packprep.pipeline.shapes.detect import detect  # noqa: E402
from packprep.pipeline.shapes.parse import parse  # noqa: E402
from tests.pipeline.chat import reference  # noqa: E402

PAGE = ROOT / "docs" / "templates.md"
START = "<!-- The rest of this page is written by benchmarks/templates.py. -->"


def table():
    rows, totals = [], Counter()
    for name in reference.template_names():
        outcomes = [reference.judge(name, kind) for kind in reference.CHATS]
        totals.update(outcome.result for outcome in outcomes)
        notes = sorted({note for outcome in outcomes for note in outcome.notes})
        notes = [note.removesuffix(" by the template").split(":")[0] for note in notes]
        rows.append([name, *(outcome.result for outcome in outcomes), "; ".join(notes)])
    right = sum(totals[result] for result in reference.RIGHT)
    cases = totals.total() - totals["-"]
    header = ["template", *reference.CHATS, "warnings"]
    lines = [
        f"{len(rows)} templates of trl {version('trl')}, against transformers "
        f"{version('transformers')}, which renders {cases} of the {totals.total()} cases.",
        "",
        "| right | by twin | by own tags | by rule | refused | wrong |",
        "|---|---|---|---|---|---|",
        f"| {right} ({right / cases:.1%}) | {totals['twin']} | {totals['tags']} "
        f"| {totals['rule']} | {totals['refused']} | {totals['WRONG']} |",
        "",
        *(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]),
    ]
    print("\n".join(lines[:5]))
    PAGE.write_text(PAGE.read_text().split(START)[0] + "\n".join([START, "", *lines, ""]))
    return totals["WRONG"]


def speed(count=20_000):
    records = []
    for number in range(count):
        turns = [("system", "Be brief. " * 5)] * (number % 2)
        turns += [
            ("user", f"Question {number}? " * 15),
            ("assistant", f"Answer {number}. " * 40),
        ] * (1 + number % 3)
        records.append({"messages": [{"role": role, "content": text} for role, text in turns]})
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
    sys.exit(speed() if parser.parse_args().speed else bool(table()))
