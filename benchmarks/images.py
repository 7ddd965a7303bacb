"""Builds of image chats, beside the image processor alone on the same cores.

    git clone https://github.com/mathllm/MATH-V
    python benchmarks/images.py MATH-V

The chats are MATH-Vision's 3,040 problems. For more, each picture is used again with a few bytes
added, so that every file is stored. The model is Qwen's vocabulary from ../shared/data, with
Qwen2.5-VL's template and settings.
"""

import argparse
import json
import os
import sys
import tempfile
from importlib.metadata import distribution
from itertools import cycle, islice
from multiprocessing import Pool
from pathlib import Path

from measure import folder_bytes, print_table, run

VOCABULARY = Path(__file__).parents[2] / "shared/data/tokenizers/qwen/tokenizer.json"
MAX_PIXELS = 1003520


def save_model(folder):
    from tokenizers import Tokenizer

    folder.mkdir()
    tokenizer = Tokenizer.from_file(str(VOCABULARY))
    tokenizer.add_special_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    configs = {
        "config.json": {"model_type": "qwen2_5_vl"},
        "tokenizer_config.json": {"eos_token": "<|im_end|>"},
        "preprocessor_config.json": {"min_pixels": 3136, "patch_size": 14, "merge_size": 2},
    }
    for name, config in configs.items():
        (folder / name).write_text(json.dumps(config))
    template = distribution("trl").locate_file("trl/chat_templates/qwen2_5_vl.jinja")
    (folder / "chat_template.jinja").write_text(template.read_text())
    return folder


def save_chats(clone, folder, count):
    folder.mkdir()
    problems = [json.loads(line) for line in (clone / "data/test.jsonl").open("rb")]
    with (folder / "chats.jsonl").open("w") as file:
        for number, problem in enumerate(islice(cycle(problems), count)):
            name = f"{number}.jpg"
            picture = (clone / problem["image"]).read_bytes()
            (folder / name).write_bytes(picture + str(number).encode())
            question = "\n".join([problem["question"], *problem["options"]])
            record = {"question": question, "image": name}
            record["answer"] = "\n".join(filter(None, [problem["solution"], problem["answer"]]))
            file.write(json.dumps(record) + "\n")
    return folder


def process(paths):
    from transformers import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil(min_pixels=3136, max_pixels=MAX_PIXELS)
    for path in paths:
        processor(str(path))


def measure(clone, scratch, counts):
    model = save_model(scratch / "model")
    for count in counts:
        chats, out = save_chats(clone, scratch / f"chats{count}", count), scratch / f"out{count}"
        flags = ["--tokenizer", model, "--seq-len", 4096, "--overflow", "drop", "-o", out]
        flags += ["--processor-option", f"max_pixels={MAX_PIXELS}"]
        ours = run([sys.executable, "-m", "packprep", "build", chats / "chats.jsonl", *flags])
        stats = json.loads((out / "manifest.json").read_text())["stats"]
        row = [f"{stats['images']['files']:,}", f"{folder_bytes(out) / 1e6:.0f}"]
        row += [f"{stats['rows']:,}", f"{stats['lower_bound_rows']:,}", f"{stats['fill']:.2%}"]
        row += [f"{ours.seconds:.1f}", f"{ours.memory / 1e9:.2f}", "", ""]
        if count == counts[1]:
            peer = run([sys.executable, __file__, chats, "--processor"])
            row[-2:] = f"{peer.seconds:.0f}", f"{peer.seconds / ours.seconds:.1f}"
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("clone", type=Path)
    parser.add_argument("--counts", type=int, nargs=3, default=[3040, 20_000, 100_000])
    parser.add_argument("--processor", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.processor:
        files, cores = sorted(arguments.clone.glob("*.jpg")), len(os.sched_getaffinity(0))
        with Pool(cores) as pool:
            pool.map(process, [files[core::cores] for core in range(cores)])
    else:
        header = ["images", "output MB", "rows", "lower bound", "fill", "seconds", "memory GB"]
        with tempfile.TemporaryDirectory() as folder:
            rows = measure(arguments.clone, Path(folder), arguments.counts)
            print_table([*header, "the processor's seconds", "ratio"], rows)
