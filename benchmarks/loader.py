"""Tokens per second from PackedLoader, and from TRL's padding-free collator on the same rows.

python benchmarks/loader.py OUT
"""

import argparse
import statistics
import tempfile
import time

import datasets
import pyarrow as pa
import torch
from torch.utils.data import DataLoader
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import packprep


def trl_loader(dataset, rows_per_batch, folder, limit=2000):
    """The rows as TRL's own packing leaves them: a memory-mapped table, shuffled as it is read."""
    rows = [dataset[index] for index in range(min(len(dataset), limit))]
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


def rate(loader, seconds):
    tokens, start = 0, time.perf_counter()
    while True:
        for batch in loader:
            tokens += (batch["input_ids"] if isinstance(batch, dict) else batch.input_ids).numel()
            if (elapsed := time.perf_counter() - start) > seconds:
                return tokens / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset")
    parser.add_argument("--rows", type=int, default=4, help="rows in a batch")
    parser.add_argument("--seconds", type=float, default=2, help="of each of three rounds")
    args = parser.parse_args()

    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    dataset = packprep.PackedArrowDataset(args.dataset)
    with tempfile.TemporaryDirectory() as folder:
        loaders = {
            "TRL collator": trl_loader(dataset, args.rows, folder),
            "PackedLoader": packprep.PackedLoader(dataset, args.rows),
            "  static shapes": packprep.PackedLoader(dataset, args.rows, static_shapes=True),
            "  one worker": packprep.PackedLoader(dataset, args.rows, num_workers=1),
            "DataLoader, collate": DataLoader(
                dataset, args.rows, shuffle=True, collate_fn=packprep.collate
            ),
        }
        rounds = [[rate(loader, args.seconds) for loader in loaders.values()] for _ in range(3)]
    rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, tokens in zip(loaders, rates, strict=True):
        print(f"{name:20} {tokens / 1e6:7.2f} million tokens/s {tokens / rates[0]:6.1f} x")

    if len(dataset) >= 8 * args.rows:
        report = packprep.PackedLoader(dataset, args.rows, rank=0, world_size=8).balance_report()
        print("attention cost on 8 ranks:", {name: round(x, 2) for name, x in report.items()})


if __name__ == "__main__":
    main()
