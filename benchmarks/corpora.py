"""Makes the benchmarks' inputs from any corpus that packprep reads."""

import json
import random
from itertools import count, cycle, islice
from pathlib import Path


def read_texts(corpus, scratch, field=None):
    # These are not public, and the rest of this file also runs beside a baseline's packprep.
    from packprep.pipeline.inputs.examine import examine_inputs
    from packprep.pipeline.inputs.find import find_inputs
    from packprep.pipeline.options import Options
    from packprep.pipeline.progress import Observer
    from packprep.pipeline.readers.registry import READERS
    from packprep.pipeline.records.fields import column_getter

    options = Options(seq_len=2, kind="text", fields={"text": field} if field else {})
    found = find_inputs([corpus], scratch / "unused", options, Observer())
    for source in examine_inputs(found, options, scratch, Observer()):
        column = source.shape.columns["text"]
        for records in READERS[source.format].read(source.span(), [column], 2 << 20):
            yield from (
                text for text in map(column_getter(column), records.values) if type(text) is str
            )


def write_texts(texts, folder, limit):
    """Small files of plain JSON Lines, which every peer shares out evenly. Returns the bytes."""
    folder.mkdir()
    lines = (json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n" for text in texts)
    total, line = 0, next(lines)
    for number in count():
        with (folder / f"{number:05}.jsonl").open("wb") as file:
            while file.tell() < 8e6:
                total += file.write(line)
                line = next(lines, None)
                if total >= limit or line is None:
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


def write_glaive(source, path, most, tools):
    """Glaive's chats that have tools, or those that have none: repeated, each with its number."""
    records = [r for r in json.loads(Path(source).read_bytes()) if (r["tools"] != "[]") == tools]
    with path.open("w", encoding="utf-8") as out:
        for number, record in enumerate(islice(cycle(records), most)):
            chat = {"messages": [_message(turn) for turn in record["conversations"]]}
            chat["messages"][0]["content"] += f" ({number})"
            if tools:
                listed = json.loads(record["tools"])
                chat["tools"] = [{"type": "function", "function": tool} for tool in listed]
            print(json.dumps(chat, ensure_ascii=False), file=out)
    return most


def _message(turn):
    if turn["from"] == "function_call":
        call = {"type": "function", "function": json.loads(turn["value"])}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    role = {"human": "user", "gpt": "assistant", "observation": "tool"}[turn["from"]]
    return {"role": role, "content": turn["value"]}
