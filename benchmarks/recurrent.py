"""What isolating segments costs a recurrent model, beside padded batches of the same documents.

python benchmarks/recurrent.py OUT

The models are small, with random weights. On a CPU, the time is CPU time.
"""

import argparse
import random
import time
from dataclasses import replace

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

import packprep
from packprep.models.recurrent import group_by_length

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PADDED_BATCH = 8
SIZES = dict(vocab_size=1024, hidden_size=128, intermediate_size=384, num_hidden_layers=4)
SIZES |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=32)
SIZES |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
FAMILIES = {
    "qwen3_5_text": dict(linear_num_key_heads=4, linear_num_value_heads=4)
    | dict(linear_key_head_dim=32, linear_value_head_dim=32),
    "mamba2": dict(num_heads=8, n_groups=1, state_size=32, chunk_size=64),
    "lfm2": dict(layer_types=["conv", "conv", "conv", "full_attention"]),
}


def samples_of(rows):
    samples = []
    for row in rows:
        lengths = row.cu_seqlens.diff().tolist()
        parts = (row.input_ids.split(lengths), row.labels.split(lengths), row.doc_ids)
        samples += [(ids, labels) for ids, labels, doc in zip(*parts, strict=True) if doc >= 0]
    return samples


def padded_batches(rows):
    samples = samples_of(rows)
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
    rows = [replace(r, input_ids=r.input_ids % vocabulary, _tokenizer=None) for r in rows]
    return [replace(r, labels=r.input_ids.where(r.labels >= 0, -100)) for r in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset")
    parser.add_argument("--rows", type=int, default=8, help="use only the first rows")
    parser.add_argument("--rows-per-batch", type=int, default=2)
    parser.add_argument("--family", action="append", choices=FAMILIES)
    args = parser.parse_args()
    torch.set_flush_denormal(True)  # Or a CPU spends its time on states that have decayed.

    rows = load_rows(packprep.PackedArrowDataset(args.dataset), SIZES["vocab_size"], args.rows)
    padded, packed = list(padded_batches(rows)), packed_batches(rows, args.rows_per_batch)
    tokens = sum(int(batch["attention_mask"].sum()) for batch in padded)
    slots = sum(batch["input_ids"].numel() for batch in padded)
    grouped = sum(len(group_by_length(batch["cu_seq_lens_q"]).tokens) for batch in packed)
    print(f"{tokens:,} tokens; padded, {slots / tokens:.2f} x; grouped, {grouped / tokens:.2f} x")
    print("| model | padded tokens/s | packed and isolated | packed and leaking |")
    print("|---|--:|--:|--:|")
    # With no boundaries at all, for the cost of the layers themselves.
    leaking = [
        {"input_ids": b["input_ids"].plain, "labels": b["labels"], "use_cache": False}
        for b in packed
    ]
    clock = time.perf_counter if DEVICE == "cuda" else time.process_time

    for family in args.family or FAMILIES:
        config = AutoConfig.for_model(family, **SIZES | FAMILIES[family])
        taken = []
        for batches in (padded, packed, leaking):
            model = AutoModelForCausalLM.from_config(config).to(DEVICE).train()
            if batches is packed:
                packprep.prepare(model)
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
            seconds(model, optimizer, batches if DEVICE == "cuda" else batches[-1:])
            taken.append(seconds(model, optimizer, batches, clock))
        gains = " | ".join(f"{taken[0] / other:.2f} x" for other in taken[1:])
        print(f"| {family} | {tokens / taken[0]:,.0f} | {gains} |", flush=True)


if __name__ == "__main__":
    main()
