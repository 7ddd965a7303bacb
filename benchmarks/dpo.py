"""An epoch of DPO: TRL's padded trainer, packprep's, and packprep's with shared prefixes.

python benchmarks/dpo.py PAIRS SHARED_PAIRS --model HuggingFaceTB/SmolLM2-135M-Instruct

The two datasets hold the same pairs; the second was built with --share-prefixes. Weights are
random. Each trainer runs in a process of its own, on a GPU if there is one.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import datasets
import psutil
import torch
import trl
from measure import print_table
from training import DEVICE, random_model, read_config, samples_of
from transformers import AutoTokenizer

import packprep
import packprep.trl

NAMES = {"padded": "TRL, padded", "packed": "packprep", "shared": "packprep, shared prefixes"}


class PaddedTrainer(trl.DPOTrainer):
    def _prepare_dataset(self, dataset, *args, **kwargs):
        return dataset  # It is tokenized already.


def unpacked_pairs(dataset):
    """The same ids, in the form that TRL's tokenizing leaves."""
    sides = samples_of(dataset)
    pairs = []
    for (chosen, labels), (rejected, _) in zip(sides[::2], sides[1::2], strict=True):
        start = int((labels >= 0).int().argmax())
        ids = {"prompt": chosen[:start], "chosen": chosen[start:], "rejected": rejected[start:]}
        pairs.append({f"{name}_ids": own.tolist() for name, own in ids.items()})
    return datasets.Dataset.from_list(pairs)


def folding_model(config):
    """Under --layers its vocabulary is smaller than the data's, so it wraps the ids around."""

    def fold(model, args, inputs):
        ids, labels = inputs["input_ids"] % config.vocab_size, inputs["labels"]
        return args, inputs | {"input_ids": ids, "labels": ids.where(labels >= 0, labels)}

    model = random_model(config)
    model.register_forward_pre_hook(fold, with_kwargs=True)
    return model


def peak_bytes():
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def epoch(args, folder):
    path = args.shared if args.only == "shared" else args.pairs
    dataset, size = packprep.PackedArrowDataset(path, shared_prefixes=True), args.pairs_per_step
    if args.only == "padded":
        dataset = unpacked_pairs(dataset)
    else:  # The rows that come nearest to that many pairs
        pairs = sum(row.step_segments for row in dataset) / 2
        size = max(round(size * len(dataset) / pairs), 1)
    settings = trl.DPOConfig(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=size,
        max_length=None,
        bf16=DEVICE == "cuda",
        use_cpu=DEVICE == "cpu",
        gradient_checkpointing=args.checkpointing,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    config = read_config(args.model, args.layers)
    trainer = (PaddedTrainer if args.only == "padded" else packprep.trl.DPOTrainer)(
        folding_model(config),
        folding_model(config),
        settings,
        train_dataset=dataset,
        processing_class=AutoTokenizer.from_pretrained(args.model),
    )
    idle = torch.cuda.memory_allocated() if DEVICE == "cuda" else psutil.Process().memory_info().rss
    start, cpu_start = time.perf_counter(), time.process_time()
    trainer.train()
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "bytes": peak_bytes() - idle,
        "steps": trainer.state.global_step,
        "tokens": int(trainer._total_train_tokens),
    }


def in_own_process(name):
    output = subprocess.check_output([sys.executable, *sys.argv, "--only", name], text=True)
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pairs")
    parser.add_argument("shared")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="as in training.py")
    parser.add_argument("--pairs-per-step", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=1, help="the median is given")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations")
    parser.add_argument("--only", choices=NAMES, help="run this one, and print JSON")
    args = parser.parse_args()
    if args.only:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(epoch(args, folder)))
        return

    rounds = [{name: in_own_process(name) for name in NAMES} for _ in range(args.rounds)]
    runs = {
        name: {key: statistics.median(own[name][key] for own in rounds) for key in first}
        for name, first in rounds[0].items()
    }
    if len(tokens := {run["tokens"] for run in runs.values()}) > 1:
        sys.exit(
            f"The trainers saw {sorted(tokens)} tokens. Build with a --seq-len that drops no pair."
        )
    print(f"{tokens.pop():,.0f} tokens, with every prompt counted twice")
    print_table(
        ["trainer", "steps", "seconds", "CPU seconds", "gain", "peak memory above idle, GB"],
        [
            [
                NAMES[name],
                f"{run['steps']:.0f}",
                f"{run['seconds']:.1f}",
                f"{run['cpu_seconds']:.1f}",
                f"{runs['padded']['seconds'] / run['seconds']:.2f}",
                f"{run['bytes'] / 1e9:.2f}",
            ]
            for name, run in runs.items()
        ],
    )


if __name__ == "__main__":
    main()
