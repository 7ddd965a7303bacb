"""Makes the benchmarks' inputs from any corpus that packprep reads."""

import json
import random
from itertools import count

from packprep.pipeline.inputs.examine import inspect_inputs
from packprep.pipeline.inputs.find import find_inputs
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Observer
from packprep.pipeline.readers import READERS
from packprep.pipeline.shapes.fields import getter


def read_texts(corpus, scratch, field=None):
    options = Options(seq_len=2, kind="text", fields={"text": field} if field else {})
    found = find_inputs([corpus], scratch / "unused", options, Observer())
    for source in inspect_inputs(found, options, scratch, Observer()):
        column = source.shape.columns["text"]
        for records in READERS[source.format].read(source.span(), [column], 2 << 20):
            yield from (text for text in map(getter(column), records.values) if type(text) is str)


def write_texts(texts, folder, limit):
    """Small files of plain JSON Lines, which every peer shares out evenly. Returns the bytes."""
    folder.mkdir()
    lines = (json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n" for text in texts)
    total, line = 0, next(lines)
    for number in count():
        with (folder / f"{number:05}.jsonl").open("wb") as file:
            while file.tell() < 8e6:
                total += file.write(line)
                if total >= limit or not (line := next(lines, None)):
                    return total


def write_chats(corpus, path, most):
    """No text is used twice, so that no tokenizer's cache is flattered."""
    rng, written = random.Random(0), 0
    with path.open("w", encoding="utf-8") as out:
        for file in sorted(corpus.glob("*.jsonl")):
            text, at = "\n".join(json.loads(line)["text"] for line in file.open("rb")), 0
            while at < len(text) - 10_000 and written < most:
                messages = []
                for role, longest in [("user", 300), ("assistant", 1200)] * rng.randint(1, 3):
                    start, at = at, at + rng.randint(40, longest)
                    messages.append({"role": role, "content": text[start:at].strip() or "."})
                print(json.dumps({"messages": messages}, ensure_ascii=False), file=out)
                written += 1
    return written
