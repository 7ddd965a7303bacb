"""Helpers for tests that build. Results are read with plain pyarrow, not with packprep."""

import json
import random
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

import packprep
from packprep.pipeline.build.job import run_build
from packprep.pipeline.options import read_keywords
from packprep.pipeline.progress.observer import Observer
from packprep.pipeline.runtime.sizes import Sizes
from packprep.pipeline.stages.run import Request
from tests.support import ROOT

TINY = ROOT / "examples/data/tokenizer.json"
EOS = 0
# Several chunks and shards from a few kilobytes.
SMALL = {"min_chunk_bytes": 2000, "shard_tokens": 1500, "table_records": 100}
WORDS = ["the", "row", "river", "Zug", "雨", "it's", "42", "\n", "é", "a", "of", "🙂", "  "]


@cache
def tiny():
    tokenizer = Tokenizer.from_file(str(TINY))
    tokenizer.encode_special_tokens = True
    return tokenizer


@cache
def hub_file(name, file="tokenizer.json"):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file))


def random_texts(count, seed=0, mean=20):
    rng = random.Random(seed)
    sizes = [1 + int(rng.expovariate(1 / mean)) for _ in range(count)]
    return [" ".join(rng.choices(WORDS, k=size)) for size in sizes]


def write_jsonl(path, records):
    records = [{"text": record} if isinstance(record, str) else record for record in records]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records))
    return path


def build(folder, records, **options):
    """Builds folder/out from the records, and returns that folder and the statistics."""
    path = write_jsonl(folder / "data.jsonl", records)
    options = {"tokenizer": TINY, "seq_len": 64} | options
    return folder / "out", packprep.build(path, folder / "out", **options)


def build_from(inputs, out, **options):
    return packprep.build(inputs, out, tokenizer=TINY, seq_len=64, **options)


def build_in_pieces(inputs, out, *, sizes=None, observer=None, **keywords):
    """A build whose work is divided as a large corpus's would be."""
    options, settings = read_keywords(**{"seq_len": 64, "workers": 1, "tokenizer": TINY} | keywords)
    sizes = Sizes(**SMALL | (sizes or {}))
    return run_build(Request([str(inputs)], options, settings, sizes, observer or Observer()), out)


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "packprep", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def read_rows(out):
    shards = sorted(Path(out).glob("shard-*.arrow"))
    return [
        row for p in shards for row in pa.ipc.open_stream(p.read_bytes()).read_all().to_pylist()
    ]


def read_segments(out):
    """{doc id: [(offset, ids, mask), ...]} in stored order."""
    segments = defaultdict(list)
    for row in read_rows(out):
        assert row["cu_seqlens"][0] == 0 and row["cu_seqlens"][-1] == len(row["input_ids"])
        bounds = pairwise(row["cu_seqlens"])
        for doc, offset, (a, b) in zip(row["doc_ids"], row["doc_offsets"], bounds, strict=True):
            assert a < b
            mask = row["loss_mask"][a:b] if "loss_mask" in row else None
            segments[doc].append((offset, row["input_ids"][a:b], mask))
    return dict(segments)


def read_documents(out):
    """{doc id: ids}, with split documents put back together."""
    documents = {}
    for doc, pieces in read_segments(out).items():
        documents[doc] = []
        for offset, ids, _ in sorted(pieces):
            assert offset == len(documents[doc])
            documents[doc] += ids
    return documents


def read_table(out):
    return pq.read_table(Path(out) / "documents.parquet").to_pylist()


def expected_documents(texts):
    return {i: [*tiny().encode(text).ids, EOS] for i, text in enumerate(texts) if text}


def stored_bytes(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chatml(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "chatml.jinja").write_text(CHATML)
    return folder / "chatml.jinja"


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def random_chats(count, seed=0):
    rng = random.Random(seed)
    texts = iter(random_texts(6 * count, seed, mean=5))
    sizes = rng.choices([2, 4, 6], k=count)
    return [{"messages": turns(*(next(texts).strip() or "a" for _ in range(n)))} for n in sizes]


def random_pairs(count, seed=0):
    """Some share the start of their answers, and a few all of them."""
    rng, texts = random.Random(seed), iter(random_texts(4 * count, seed, mean=5))
    pairs = []
    for chat in random_chats(count, seed):
        common = next(texts) if rng.random() < 0.5 else ""
        chosen, rejected = (f"a{common}{next(texts)}." for _ in range(2))
        sides = {"chosen": chosen, "rejected": chosen if rng.random() < 0.05 else rejected}
        answers = {side: [{"role": "assistant", "content": text}] for side, text in sides.items()}
        pairs.append({"prompt": chat["messages"][:-1], **answers})
    return pairs


@contextmanager
def stalled_build(source, out, point, count, *scheduler):
    """A real build in its own process, standing still at `point` until its stdin is closed."""
    command = [
        sys.executable,
        "-m",
        "tests.pipeline.build.stalling",
        source,
        out,
        point,
        count,
        *scheduler,
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "stalled\n", process.stderr.read()
            yield process
        finally:
            process.kill()


def read_sequences(out):
    """As `read_segments`, with each shared prefix written out by following its parents."""
    sequences = defaultdict(list)
    for row in read_rows(out):
        whole = []
        for place, (a, b) in enumerate(pairwise(row["cu_seqlens"])):
            prefix = row["prefix_lengths"][place] if "prefix_lengths" in row else 0
            start = whole[place - row["prefix_parents"][place]][:prefix] if prefix else []
            assert len(start) == prefix and not (prefix and row["loss_mask"][a])
            whole.append(start + row["input_ids"][a:b])
            mask = [False] * prefix + row["loss_mask"][a:b] if "loss_mask" in row else None
            sequences[row["doc_ids"][place]].append((row["doc_offsets"][place], whole[-1], mask))
    return dict(sequences)


def faults_in(out):
    from packprep.formats.manifest import read_manifest
    from packprep.formats.verification import find_faults

    return find_faults(out, read_manifest(out), lambda amount: None)
