"""packprep beside its peers, on any text corpus and the same cores. Prints Markdown tables.

    pip install --group bench
    pip install --no-deps --target FOLDER 'tokenizers>=1,<2'    # packprep needs an earlier one
    python benchmarks/run.py CORPUS --tokenizers-1 FOLDER [--baseline CHECKOUT] [--only text ...]

Each build is timed as a whole process. Times are medians of runs taken in turns, and memory is the
peak of all of its processes together.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import cached_property
from importlib.resources import files
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from corpora import read_texts, write_chats, write_glaive, write_texts
from measure import checkout, fresh_run, median_runs, print_table, python_with, run

from packprep.pipeline.runtime.executors import default_workers
from packprep.pipeline.runtime.workers import ALLOCATOR
from packprep.pipeline.tokenize.spec import find_tokenizer_files, load_spec

HERE = Path(__file__).parent
PACKPREP = [sys.executable, "-m", "packprep"]
PEERS = {
    "datatrove": "datatrove, tokenizer step",
    "trl": "datasets + TRL",
    "trl-fastokens": "datasets + TRL + fastokens",
    "gigatoken": "gigatoken",
    "tokenizers": "tokenizers 1.0",
    "bare": "bare loop",
}
FAST_PEERS = ["gigatoken", "tokenizers", "bare"]
SECTIONS = ["text", "engines", "chats", "workers", "start", "packing", "loader"]
SLOW_TOKENIZERS = [
    "HuggingFaceTB/SmolLM2-135M",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
]


class Benchmarks:
    def __init__(self, args, scratch):
        self.args, self.scratch, self.corpus = args, scratch, scratch / "corpus"
        texts = read_texts(args.corpus, scratch, args.field)
        self.megabytes = write_texts(texts, self.corpus, args.megabytes * 1e6) / 1e6
        self.few = scratch / "few"
        write_texts(islice(read_texts(self.corpus, scratch), 100), self.few, float("inf"))

    def build(self, corpus, *flags, tokenizer=None, workers=None, program=PACKPREP):
        """The command, given its output folder. Every tool gets the tokenizer from disk."""
        file = local(tokenizer or self.args.tokenizer)
        settings = ["--seq-len", self.args.seq_len, "--workers", workers or self.args.cores, *flags]
        if self.args.eos_token and not tokenizer:
            settings += ["--eos-token", self.args.eos_token]
        return lambda out: [*program, "build", corpus, "-o", out, "--tokenizer", file, *settings]

    def warm(self, command):
        fresh_run(command)  # Compiles the kernels, and fills the disk cache.
        return command, self.args.repeats

    @cached_property
    def dataset(self):
        run(self.build(self.corpus)(self.scratch / "dataset"))
        return self.scratch / "dataset"

    def compare(self, corpus, peers, count, unit, flags=(), template=""):
        args, file = self.args, local(self.args.tokenizer)
        eos = load_spec(file, args.eos_token, templates=False).named_tokens["eos_token"]
        settings = [file, eos, args.seq_len, args.cores, template]

        def peer(name):
            python = python_with(args.tokenizers_1) if name == "tokenizers" else [sys.executable]
            command = [*python, HERE / "peers.py", name, corpus]
            if name == "bare":  # It gets the allocator settings that packprep's workers have.
                command = ["env", *map("=".join, ALLOCATOR.items()), *command]
            repeats = args.repeats if name in FAST_PEERS else args.peer_repeats
            return lambda out: [*command, out, *settings], repeats

        def row(name, run):
            if run.failure:
                return [name, f"failed: {run.failure[:100]}".replace("|", "/"), "", "", "", ""]
            speed, ratio = f"{count / run.seconds:,.1f}", f"{run.seconds / runs[0].seconds:.2f}"
            return [
                name,
                f"{run.seconds:.1f}",
                f"{run.cpu:.1f}",
                speed,
                f"{run.memory / 1e9:.2f}",
                ratio,
            ]

        contenders = {"packprep": self.warm(self.build(corpus, *flags))}
        if args.baseline:
            program = [*python_with(args.baseline), "-m", "packprep"]
            if "--no-strict" not in subprocess.check_output([*program, "build", "-h"], text=True):
                flags = [flag for flag in flags if flag != "--no-strict"]  # It only ever warns.
            contenders["baseline"] = self.warm(self.build(corpus, *flags, program=program))
        contenders |= {PEERS[name]: peer(name) for name in peers}
        runs = median_runs(list(contenders.values()))
        header = ["", "seconds", "CPU seconds", f"{unit}/s", "peak GB", "time ÷ packprep's"]
        print_table(header, map(row, contenders, runs))

    def text(self):
        self.compare(self.corpus, self.args.peers, self.megabytes, "MB")

    def engines(self):
        def row(name):
            cached, plain = (
                self.build(self.corpus, "--engine", engine, tokenizer=name)
                for engine in ("auto", "hf")
            )
            contenders = [self.warm(cached), (plain, self.args.peer_repeats)]
            fast, slow = median_runs(contenders, inspect=checksums)
            ratio, same = slow.seconds / fast.seconds, fast.found == slow.found
            cells = [f"{x:.1f}" for x in (fast.seconds, slow.seconds, ratio)]
            return [name, *cells, f"{fast.memory / 1e9:.2f}", "yes" if same else "NO"]

        header = ["tokenizer", "seconds", "`--engine hf`", "ratio", "peak GB", "same shards"]
        print_table(header, map(row, self.args.slow_tokenizers))

    def chats(self):
        folder = self.scratch / "chats"
        folder.mkdir()
        args, path = self.args, folder / "chats.jsonl"
        if args.glaive:
            count = write_glaive(args.glaive, path, args.chats, args.tools)
        else:
            count = write_chats(self.corpus, path, args.chats)
        print(f"{count:,} chats, {path.stat().st_size / 1e6:.0f} MB\n")
        # transformers finds masks only in a template that has been patched for it.
        templates = files("trl") / "chat_templates"
        plain, patched = (templates / f"{args.template}{end}.jinja" for end in ("", "_training"))
        peers = [name for name in args.peers if name.startswith("trl")]
        # The peers do not stop at a long chat, or at what the template leaves out.
        flags = ["--chat-template", plain, "--overflow", "drop", "--no-strict"]
        self.compare(folder, peers, count, "chats", flags, patched)

    def workers(self):
        counts = sorted({1, min(2, self.args.cores), self.args.cores})
        runs = median_runs([self.warm(self.build(self.corpus, workers=n)) for n in counts])
        times = [run.seconds for run in runs]
        rows = ([n, f"{t:.1f}", f"{times[0] / t:.2f}"] for n, t in zip(counts, times, strict=True))
        print_table(["workers", "seconds", "speed-up"], rows)

    def start(self):
        commands = {
            "`--help`": lambda _: [*PACKPREP, "--help"],
            "`stats`": lambda _, built=self.dataset: [*PACKPREP, "stats", built],
            "`build` of 100 records": self.build(self.few),
        }
        runs = median_runs([self.warm(command) for command in commands.values()])
        rows = ([name, f"{run.seconds:.2f}"] for name, run in zip(commands, runs, strict=True))
        print_table(["command", "seconds"], rows)

    def packing(self):
        lengths = pq.read_table(self.dataset / "documents.parquet")["length"].to_numpy()
        path = self.scratch / "lengths.npy"
        np.save(path, lengths[lengths > 0])
        self.script("packing.py", "speed", "--lengths", path, "--capacity", self.args.seq_len)

    def loader(self):
        self.script("loader.py", self.dataset)

    def script(self, name, *arguments):
        subprocess.run([sys.executable, HERE / name, *map(str, arguments)], check=True)


def local(tokenizer):
    return str(find_tokenizer_files(tokenizer, templates=False)["tokenizer.json"])


def checksums(folder):
    shards = json.loads((folder / "manifest.json").read_text())["shards"]
    return [shard["checksum"] for shard in shards]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("corpus", help="any input that `packprep build` reads as text")
    parser.add_argument("--field", help="the column that holds the text")
    parser.add_argument("--megabytes", type=float, default=float("inf"), help="use only so much")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--eos-token", help="for a tokenizer that does not name its own")
    parser.add_argument("--slow-tokenizers", nargs="+", default=SLOW_TOKENIZERS, metavar="NAME")
    parser.add_argument("--seq-len", type=int, default=4096)
    parser.add_argument("--cores", type=int, default=default_workers())
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peer-repeats", type=int, default=3, help="for the slow peers")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: all")
    parser.add_argument("--tokenizers-1", metavar="FOLDER", help="where tokenizers 1.0 lies")
    parser.add_argument("--baseline", type=checkout, metavar="CHECKOUT", help="another packprep")
    parser.add_argument("--chats", type=int, default=100_000, help="cut from the corpus")
    parser.add_argument("--glaive", metavar="FILE", help="repeat these ShareGPT chats instead")
    parser.add_argument("--tools", action="store_true", help="those of them that have tools")
    parser.add_argument("--template", default="qwen2_5", help="one of trl's")
    args = parser.parse_args()
    if args.peers is None:
        args.peers = [name for name in PEERS if name != "tokenizers" or args.tokenizers_1]
    if "tokenizers" in args.peers and not args.tokenizers_1:
        parser.error("the peer tokenizers needs --tokenizers-1 FOLDER")
    if args.tools and not args.glaive:
        parser.error("--tools needs --glaive FILE")
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks = Benchmarks(args, Path(scratch))
        print(f"{benchmarks.megabytes:,.0f} MB, {args.tokenizer}, {args.cores} cores")
        for section in args.only:
            print(f"\n## {section.capitalize()}\n", flush=True)
            getattr(benchmarks, section)()


if __name__ == "__main__":
    main()
