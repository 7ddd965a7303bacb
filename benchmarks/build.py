"""The whole `packprep build` beside its peers, on the same cores.

    python benchmarks/build.py text CORPUS     a folder of JSON Lines files with a "text" field
    python benchmarks/build.py chats CORPUS    distinct chats cut from that text

Install the peers with `pip install --group bench`.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from measure import median_run, print_table

from packprep.pipeline.pool import default_workers
from packprep.pipeline.tokenizing.files import find_tokenizer_files

PEERS = Path(__file__).with_name("peers.py")
NAMES = {"datatrove": "datatrove, tokenizer step", "trl": "datasets + TRL", "bare": "bare loop"}


def write_chats(corpus, path, count):
    """No text is used twice, so that no tokenizer's cache is flattered."""
    rng, written = random.Random(0), 0
    with path.open("w") as out:
        for file in sorted(corpus.glob("*.jsonl")):
            text, at = "\n".join(json.loads(line)["text"] for line in file.open("rb")), 0
            while at < len(text) - 10_000 and written < count:
                messages = []
                for role, longest in [("user", 300), ("assistant", 1200)] * rng.randint(1, 3):
                    start, at = at, at + rng.randint(40, longest)
                    messages.append({"role": role, "content": text[start:at].strip() or "."})
                print(json.dumps({"messages": messages}, ensure_ascii=False), file=out)
                written += 1
    return written


def compare(args, corpus, peers, count, unit, flags=(), peer_extra=()):
    tokenizer = find_tokenizer_files(args.tokenizer, templates=False)["tokenizer.json"]
    ours = [sys.executable, "-m", "packprep", "build", corpus, "--tokenizer", args.tokenizer]
    ours += ["--seq-len", args.seq_len, "--workers", args.cores, *flags]
    median_run(lambda out: [*ours, "-o", out], 1)  # Compiles the kernels, and warms the disk cache.
    own = median_run(lambda out: [*ours, "-o", out], args.repeats)

    def row(name, run):
        speed, ratio = f"{count / run.seconds:,.1f}", f"{run.seconds / own.seconds:.2f}"
        return [name, f"{run.seconds:.1f}", speed, f"{run.memory / 1e9:.2f}", ratio]

    def rows():
        yield row("packprep", own)
        for name in peers:
            settings = [tokenizer, args.seq_len, args.cores, *peer_extra]
            try:
                run = median_run(
                    lambda out: [sys.executable, PEERS, name, corpus, out, *settings],  # noqa: B023
                    args.repeats if name == "bare" else args.peer_repeats,
                )
                yield row(NAMES[name], run)
            except subprocess.SubprocessError as error:
                yield [NAMES[name], f"failed: {str(error).splitlines()[-1]}", "", "", ""]

    print_table(["", "seconds", f"{unit}/s", "peak GB", "time ÷ packprep's"], rows())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["text", "chats"])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--seq-len", type=int, default=4096)
    parser.add_argument("--cores", type=int, default=default_workers())
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peer-repeats", type=int, default=1, help="for the slow peers")
    parser.add_argument("--peers", nargs="*", choices=NAMES, default=list(NAMES))
    parser.add_argument("--chats", type=int, default=100_000)
    args = parser.parse_args()
    if args.what == "text":
        megabytes = sum(file.stat().st_size for file in args.corpus.glob("*.jsonl")) / 1e6
        compare(args, args.corpus, args.peers, megabytes, "MB")
        return
    templates = files("trl") / "chat_templates"
    with tempfile.TemporaryDirectory() as folder:
        count = write_chats(args.corpus, Path(folder, "chats.jsonl"), args.chats)
        print(f"{count:,} chats, {Path(folder, 'chats.jsonl').stat().st_size / 1e6:.0f} MB")
        # transformers finds masks only in a template that has been patched for it.
        flags = ["--chat-template", templates / "qwen2_5.jinja"]
        peers = [name for name in args.peers if name == "trl"]
        compare(args, folder, peers, count, "chats", flags, [templates / "qwen2_5_training.jinja"])


if __name__ == "__main__":
    main()
