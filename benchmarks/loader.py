"""Tokens per second from PackedLoader, TRL's padding-free collator and LitData, on one dataset.

python benchmarks/loader.py OUT

For a dataset with images: images per second, beside transformers' image processor alone.
"""

import argparse
import os
import statistics
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from measure import print_table
from torch.utils.data import DataLoader

import packprep
from packprep.images.files import decode_image
from packprep.images.processor import load_processor

# More than TRL reads in a round, and quick to write.
TRL_ROWS = 2000


def trl_loader(dataset, rows_per_batch, folder):
    """The rows as TRL's own packing leaves them: a memory-mapped table, shuffled as it is read."""
    import datasets
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    datasets.disable_progress_bars()
    rows = [dataset[index] for index in range(min(len(dataset), TRL_ROWS))]
    columns = {
        "input_ids": [row.input_ids.int().numpy() for row in rows],
        "seq_lengths": [row.cu_seqlens.diff().numpy() for row in rows],
    }
    if any(row.num_targets < len(row.input_ids) - len(row.doc_ids) for row in rows):
        columns["labels"] = [row.labels.int().numpy() for row in rows]
    datasets.Dataset(pa.table(columns)).save_to_disk(folder)
    collator = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    table = datasets.load_from_disk(folder)
    return DataLoader(table, rows_per_batch, shuffle=True, collate_fn=collator)


def litdata_loader(dataset, rows_per_batch, folder):
    """Its fastest path: blocks cut from one stream of ids, with no boundaries, labels or masks."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    dtype = np.uint16 if (dataset.vocab_size or 2**32) <= 2**16 else np.int32
    cache = Cache(str(folder), chunk_bytes="64MB", item_loader=TokensLoader())
    for index, row in enumerate(dataset):
        cache[index] = row.input_ids.numpy().astype(dtype)
    cache.done()
    cache.merge()
    blocks = StreamingDataset(str(folder), item_loader=TokensLoader(dataset.seq_len), shuffle=True)
    return StreamingDataLoader(blocks, batch_size=rows_per_batch)


def tokens_of(batch):
    if isinstance(batch, packprep.PackedBatch):
        return batch.input_ids.numel()
    return (batch["input_ids"] if isinstance(batch, dict) else batch).numel()


def rate(loader, seconds):
    tokens, start = 0, time.perf_counter()
    while True:
        for batch in loader:
            tokens += tokens_of(batch)
            elapsed = time.perf_counter() - start
            if elapsed > seconds:
                return tokens / elapsed


def all_loaders(dataset, rows, folder):
    """By name; None for a peer that is not installed. TRL comes first."""
    packed = packprep.PackedLoader
    return {
        "TRL's padding-free collator": find_spec("trl")
        and trl_loader(dataset, rows, folder / "trl"),
        "LitData, ids only": find_spec("litdata") and litdata_loader(dataset, rows, folder / "lit"),
        "`PackedLoader`": packed(dataset, rows),
        "with `static_shapes`, counting padding": packed(dataset, rows, static_shapes=True),
        "with one worker": packed(dataset, rows, num_workers=1),
        "`DataLoader` with `collate`": DataLoader(
            dataset, rows, shuffle=True, collate_fn=packprep.collate
        ),
    }


def median_rates(loaders, seconds, rounds):
    """The loaders take turns, so that a busy spell slows them all."""
    rates = {name: [] for name, loader in loaders.items() if loader is not None}
    for _ in range(rounds):
        for name, measured in rates.items():
            measured.append(rate(loaders[name], seconds))
    return {name: statistics.median(measured) for name, measured in rates.items()}


def time_images(batches):
    """Seconds on the clock, of this process's CPU, and of its workers'."""

    def clocks():
        return np.array([time.perf_counter(), time.process_time(), sum(os.times()[2:4])])

    start = clocks()
    for batch in batches:
        if isinstance(batch, packprep.PackedBatch):  # Shared memory is mapped only as it is read.
            for values in batch.pixels.values():
                values.flatten()[::512].sum()
    return clocks() - start


def image_rates(dataset, args):
    """Each takes a whole epoch, so a worker's start counts and its head start does not."""
    source = dataset._source
    ids = torch.cat([row.image_ids[row.image_ids > 0] for row in dataset])
    files = [source.read_image(image) for image in ids.tolist()]
    processor = load_processor(source.layout.processor).images

    def processor_alone():
        return (processor([decode_image(file)], return_tensors="np") for file in files)

    loaders = {"the processor alone": processor_alone}
    for workers in (0, *args.workers):
        loader = packprep.PackedLoader(dataset, args.rows, num_workers=workers)
        loaders[f"`PackedLoader`, `num_workers={workers}`"] = loader.__iter__
    rounds = [[time_images(start()) for start in loaders.values()] for _ in range(args.rounds)]
    print(f"{len(files):,} images in {len(dataset):,} rows\n")
    print_table(
        ["", "images/s", "CPU ms an image: training process", "workers"],
        [
            [name, f"{1 / seconds[0]:.1f}", *(f"{1000 * cpu:.1f}" for cpu in seconds[1:])]
            for name, seconds in zip(loaders, np.median(rounds, axis=0) / len(files), strict=True)
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset")
    parser.add_argument("--rows", type=int, default=4, help="rows in a batch")
    parser.add_argument("--seconds", type=float, default=2, help="for each loader in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workers", type=int, nargs="*", default=[1, 2], help="with images")
    args = parser.parse_args()

    torch.set_num_threads(1)
    dataset = packprep.PackedArrowDataset(args.dataset)
    if dataset[0].pixels is not None:
        image_rates(dataset, args)
        return
    with tempfile.TemporaryDirectory() as folder:
        loaders = all_loaders(dataset, args.rows, Path(folder))
        rates = median_rates(loaders, args.seconds, args.rounds)
    trl = rates.get(next(iter(loaders)))
    print_table(
        ["loader", "million tokens/s", "against TRL"],
        [
            [name, f"{rates[name] / 1e6:.1f}", f"{rates[name] / trl:.1f}" if trl else ""]
            if name in rates
            else [name, "not installed", ""]
            for name in loaders
        ],
    )

    if len(dataset) >= 8 * args.rows:
        report = packprep.PackedLoader(dataset, args.rows, rank=0, world_size=8).balance_report()
        print(
            f"\nOn 8 ranks, the slowest has {report['unbalanced']:.2f} times the mean attention "
            f"cost, or {report['balanced']:.2f} with `balance`."
        )


if __name__ == "__main__":
    main()
