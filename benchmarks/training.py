"""Real tokens per second in training: packed rows against batches of 8 padded to their longest.

python benchmarks/training.py OUT... --model HuggingFaceTB/SmolLM2-135M-Instruct

Only the model's config is read; weights are random. It runs on a GPU if there is one.
"""

import argparse
import random
import time
from dataclasses import replace

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

import packprep

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PADDED_BATCH = 8


def padded_batches(rows):
    samples = []
    for row in rows:
        lengths = row.cu_seqlens.diff().tolist()
        parts = (row.input_ids.split(lengths), row.labels.split(lengths), row.doc_ids)
        samples += [(ids, labels) for ids, labels, doc in zip(*parts, strict=True) if doc >= 0]
    random.Random(0).shuffle(samples)
    for start in range(0, len(samples), PADDED_BATCH):
        ids, labels = zip(*samples[start : start + PADDED_BATCH], strict=True)
        yield {
            "input_ids": pad_sequence(ids, batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
            "attention_mask": pad_sequence([torch.ones_like(x) for x in ids], batch_first=True),
            "use_cache": False,
        }


def packed_batches(rows, size):
    starts = range(0, len(rows), size)
    return [packprep.collate_for_transformers(rows[start : start + size]) for start in starts]


def seconds(model, optimizer, batches, clock=time.perf_counter):
    start = clock()
    for batch in batches:
        inputs = {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in batch.items()}
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    loss.item()  # Waits for the GPU.
    return clock() - start


def load_rows(dataset, vocabulary, limit):
    rows = [dataset[index] for index in range(min(len(dataset), limit or len(dataset)))]
    rows = [replace(r, input_ids=r.input_ids % vocabulary) for r in rows]
    return [replace(r, labels=r.input_ids.where(r.labels >= 0, -100)) for r in rows]


def compare(model, optimizer, path, limit):
    dataset = packprep.PackedArrowDataset(path)
    rows = load_rows(dataset, model.config.vocab_size, limit)
    padded = list(padded_batches(rows))
    tokens = sum(int(batch["attention_mask"].sum()) for batch in padded)
    slots = sum(batch["input_ids"].numel() for batch in padded)
    print(f"{path}: {tokens:,} tokens; padding makes that {slots / tokens:.2f} x")

    # Packed twice: with about a padded step's real tokens, and with about its slots.
    sizes = {max(round(n / len(padded) / dataset.seq_len), 1) for n in (tokens, slots)}
    runs = {"padded": padded}
    runs |= {f"packed, {n} a step": packed_batches(rows, n) for n in sorted(sizes)}
    baseline = None
    for name, batches in runs.items():
        if batches is padded:
            model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
        else:
            packprep.prepare(model)
        # A GPU tunes kernels for each new shape, so it gets a whole epoch to warm up.
        seconds(model, optimizer, batches if DEVICE == "cuda" else batches[-1:])
        rate = tokens / seconds(model, optimizer, batches)
        baseline = baseline or rate
        line = f"  {name:18} {len(batches):4} steps {rate:9,.0f} tokens/s {rate / baseline:5.2f} x"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--layers", type=int, help="keep this many, and that share of the vocabulary"
    )
    parser.add_argument("--rows", type=int, help="use only the first rows of each dataset")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations")
    args = parser.parse_args()

    config = AutoConfig.from_pretrained(args.model)
    if args.layers:
        config.vocab_size = config.vocab_size * args.layers // config.num_hidden_layers
        config.num_hidden_layers = args.layers
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    if args.checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        kernel = packprep.attention_backend(torch.zeros(1, 1, 64, device=DEVICE))
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{model.num_parameters() / 1e6:.0f}M parameters on {where}; packed backend: {kernel}")
    for path in args.datasets:
        compare(model, optimizer, path, args.rows)


if __name__ == "__main__":
    main()
