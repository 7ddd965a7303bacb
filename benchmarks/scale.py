"""How time, memory and packing quality follow the size of the corpus.

    python benchmarks/scale.py large CORPUS    CORPUS once and ten times over, and repacked
    python benchmarks/scale.py tiny CORPUS     5 and 50 million short documents cut from it
    python benchmarks/scale.py formats CORPUS  CORPUS as zstd and as Parquet
    python benchmarks/scale.py prefixes        100,000 and a million records that share prefixes
    python benchmarks/scale.py groups          rows in groups against rows packed at once
    python benchmarks/scale.py billion         planning a billion lengths
    python benchmarks/scale.py open            opening 10,000 shards
    python benchmarks/scale.py shards          loading from 200 to 20,000 shards

`groups` and `billion` read ../shared/data/lengths.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from measure import folder_bytes, print_table, run

import packprep
from packprep.formats.columns import dataset_columns
from packprep.formats.manifest import MANIFEST, ROW_COUNTS, read_manifest, shard_name
from packprep.formats.row_counts import write_row_counts
from packprep.pipeline.options import Options
from packprep.pipeline.progress import Observer
from packprep.pipeline.runtime.executors import Pool, default_workers
from packprep.pipeline.runtime.tasks import Runtime, Sizes
from packprep.pipeline.stages.chunk_files import SEGMENTS, EncodedChunk, segment_dtype
from packprep.pipeline.stages.pack import DOC_ROWS, PLACED, ROW_OFFSETS, pack_all, row_ledger

ROOT = Path(__file__).parent.parent
LENGTHS = ROOT.parent / "shared/data/lengths"
GPT2 = ["--tokenizer", "openai-community/gpt2", "--seq-len", 4096]
COLUMNS = list(dataset_columns(labelled=False))


def builds(cases, scratch):
    """A case is a label, an input and flags. Each output is kept until the next one is there."""

    def row(number, label, source, flags):
        out = scratch / f"out{number}"
        measured = run([sys.executable, "-m", "packprep", "build", source, "-o", out, *flags], out)
        stats = json.loads((out / "manifest.json").read_text())["stats"]
        counts = [stats["documents"]["read"], stats["tokens"]["packed"], stats["rows"]]
        sizes = [measured.memory, measured.disk, folder_bytes(out)]
        shutil.rmtree(scratch / f"out{number - 1}", ignore_errors=True)
        return [
            label,
            *(f"{count:,}" for count in counts),
            stats["rows"] - stats["lower_bound_rows"],
            f"{measured.seconds:.1f}",
            *(f"{size / 1e9:.2f}" for size in sizes),
        ]

    header = ["build", "documents", "tokens", "rows", "above bound", "seconds"]
    rows = (row(number, *case) for number, case in enumerate(cases))
    print_table([*header, "peak memory GB", "peak disk GB", "output GB"], rows)


def repeated(files, copies, scratch):
    corpus = scratch / f"corpus{copies}"
    corpus.mkdir()
    for number, file in enumerate(files * copies):
        shutil.copy(file, corpus / f"{number:04}.jsonl")  # A folder's links would be read once.
    return corpus


def large(args, scratch):
    cases = []
    for label, copies in (("once", 1), ("ten times", 10)):
        cases.append((label, repeated(sorted(args.corpus.glob("*.jsonl")), copies, scratch), GPT2))
        cases.append(("that, repacked", scratch / f"out{len(cases) - 1}", ["--seq-len", 32768]))
    builds(cases, scratch)


def formats(args, scratch):
    import pyarrow as pa
    import pyarrow.parquet as pq
    import zstandard

    for name in ("zstd", "parquet"):
        (scratch / name).mkdir()
    for file in args.corpus.glob("*.jsonl"):
        (scratch / f"zstd/{file.name}.zst").write_bytes(zstandard.compress(file.read_bytes()))
        table = pa.Table.from_pylist([json.loads(line) for line in file.open("rb")])
        pq.write_table(table, scratch / f"parquet/{file.stem}.parquet", row_group_size=1000)
    inputs = {"JSON Lines": args.corpus, "zstd": scratch / "zstd", "Parquet": scratch / "parquet"}
    builds([(label, folder, GPT2) for label, folder in inputs.items()], scratch)


def tiny(args, scratch):
    rng, left = np.random.default_rng(0), 5_000_000
    with (scratch / "tiny.jsonl").open("w") as out:
        for file in sorted(args.corpus.glob("*.jsonl")):
            text = " ".join(json.loads(line)["text"] for line in file.open("rb"))
            ends = np.cumsum(rng.integers(10, 70, left))
            ends = ends[ends < len(text)].tolist()
            for start, stop in zip([0, *ends], ends, strict=False):
                out.write(f'{{"text": {json.dumps(text[start:stop], ensure_ascii=False)}}}\n')
            left -= len(ends)
    once, ten = (repeated([scratch / "tiny.jsonl"], copies, scratch) for copies in (1, 10))
    sifting = [*GPT2, "--drop-duplicates"]
    cases = [("once", once, GPT2), ("ten times", ten, GPT2)]
    builds(
        [*cases, ("once, less copies", once, sifting), ("ten, less copies", ten, sifting)], scratch
    )


def prefixes(args, scratch):
    """Each record has one of 20 system prompts, one of many tasks, and an answer of its own."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, cases = np.random.default_rng(0), []
    for count in (100_000, 1_000_000):
        systems, tasks = (
            rng.integers(5000, size=(20, 200)),
            rng.integers(5000, size=(count // 8, 70)),
        )
        task = rng.integers(len(tasks), size=count)
        parts = [systems[task % 20], tasks[task], rng.integers(5000, size=(count, 30))]
        ids = np.hstack(parts, dtype=np.int16, casting="unsafe")
        columns = {"input_ids": ids, "loss_mask": np.tile(np.arange(300) >= 270, count)}
        lists = {
            name: pa.FixedSizeListArray.from_arrays(values.ravel(), 300)
            for name, values in columns.items()
        }
        file = scratch / f"{count}.parquet"
        pq.write_table(pa.table(lists), file, row_group_size=10_000)
        cases.append(("plain", file, ["--seq-len", 4096]))
        cases.append(("shared", file, ["--seq-len", 4096, "--share-prefixes"]))
    builds(cases, scratch)


def real_lengths(name, count, seed=0):
    sizes, counts = np.loadtxt(LENGTHS / f"{name}.csv", np.int64, delimiter=",", skiprows=1).T
    return np.random.default_rng(seed).choice(sizes, count, p=counts / counts.sum())


def write_chunks(work, lengths, count):
    """What the encode stage leaves for the pack stage, without the tokens."""
    chunks, first = [], 0
    for number, part in enumerate(np.array_split(lengths, count)):
        segments = np.zeros(len(part), segment_dtype(COLUMNS))
        segments["length"], segments["columns"]["doc_ids"] = part, np.arange(len(part))
        facts = {
            "first_doc": first,
            "segments": len(part),
            "most_sequences": 1,
            "token_columns": {},
        }
        chunks.append(EncodedChunk(folder=".", suffix=number, **facts))
        segments.tofile(work / chunks[-1].file(SEGMENTS))
        first += len(part)
    return chunks


class Tidy(Pool):
    """Deletes each task's rows at once, as the write stage would later."""

    def map(self, tasks, work, advance):
        for task, receipt in zip(tasks, super().map(tasks, work, advance), strict=True):
            for name in (PLACED, DOC_ROWS, ROW_OFFSETS):
                (work / task.name / name).unlink()
            yield receipt


def planned_rows(chunks, work, seq_len):
    with Tidy(default_workers()) as pool:
        runtime = Runtime(work, pool, Sizes(), Observer())
        return row_ledger(pack_all(runtime, chunks, Options(seq_len=seq_len), COLUMNS, int)).rows


def groups(args, scratch):
    cases = [
        ("wikipedia_512", 512, False),
        ("wikipedia_512", 512, True),
        ("squad_384", 384, False),
        ("squad_384", 32768, False),
        ("openchat_v1_2048", 2048, False),
        ("arxiv_summarization_4096", 8192, False),
    ]

    def row(name, seq_len, ordered):
        lengths = real_lengths(name, 16_000_000)
        with tempfile.TemporaryDirectory(dir=scratch) as work:
            chunks = write_chunks(Path(work), np.sort(lengths) if ordered else lengths, 256)
            rows = planned_rows(chunks, Path(work), seq_len)
        whole = packprep.pack(lengths, seq_len).num_rows
        label = name + ", sorted" * ordered
        return [label, seq_len, f"{whole:,}", f"{rows:,}", f"{rows / whole - 1:+.4%}"]

    header = ["16 million lengths", "seq-len", "rows at once", "rows in groups", "cost"]
    print_table(header, (row(*case) for case in cases))


def billion(args, scratch):
    if not args.corpus:
        measured = run([sys.executable, __file__, "billion", scratch])
        print((scratch / "result").read_text())
        print(f"{measured.seconds:.0f} s, peak memory {measured.memory / 1e9:.2f} GB")
        return
    # 25 million lengths on disk, each met 40 times.
    chunks = write_chunks(args.corpus, real_lengths("wikipedia_512", 25_000_000), 101) * 40
    rows = planned_rows(chunks, args.corpus, 512)
    count = sum(entry.segments for entry in chunks)
    (args.corpus / "result").write_text(f"{count:,} lengths in {rows:,} rows")


def open_many(args, scratch):
    sys.path.insert(0, str(ROOT))
    from tests.support import write_dataset

    write_dataset(scratch, [[list(range(64))] * 2] * 20_000, 128, rows_per_shard=2)
    dataset, loader = packprep.PackedArrowDataset, packprep.PackedLoader  # Imports torch.
    start = time.perf_counter()
    next(iter(loader(dataset(scratch), rows_per_batch=8)))
    print(f"opened 10,000 shards and read a batch in {time.perf_counter() - start:.2f} s")


def repeat_shard(source, folder, count):
    """A dataset of `count` links to one shard, so that any size fits on the disk and in memory."""
    folder.mkdir()
    manifest = read_manifest(source)
    (info,) = manifest.shards
    copies = [replace(info, name=shard_name(number)) for number in range(count)]
    for copy in copies:
        (folder / copy.name).symlink_to(source / info.name)
    write_row_counts(folder / ROW_COUNTS, [np.load(source / ROW_COUNTS)] * count, info.rows * count)
    (folder / MANIFEST).write_text(replace(manifest, shards=copies).to_json())
    return folder


def shards(args, scratch):
    sys.path.insert(0, str(ROOT))
    from tests.support import write_dataset

    dataset, loader = packprep.PackedArrowDataset, packprep.PackedLoader  # Imports torch.
    source = write_dataset(scratch / "one", [[np.arange(1024)] * 4] * 10, 4096)

    def row(count):
        folder = repeat_shard(source, scratch / str(count), count)
        start = time.process_time()
        rows = 8 * sum(1 for _ in loader(dataset(folder), rows_per_batch=8))
        seconds = time.process_time() - start
        return [f"{count:,}", f"{rows:,}", f"{seconds:.2f}", f"{seconds / rows * 1e6:.0f}"]

    header = ["shards", "rows read", "CPU seconds", "microseconds a row"]
    print_table(header, map(row, (200, 2_000, 20_000)))


if __name__ == "__main__":
    benchmarks = {f.__name__: f for f in (large, tiny, formats, prefixes, groups, billion, shards)}
    benchmarks["open"] = open_many
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("corpus", type=Path, nargs="?")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[arguments.what](arguments, Path(folder))
