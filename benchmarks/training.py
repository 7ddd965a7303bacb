"""Real tokens per second in training: packed rows against padded batches, and TRL's own packing.

python benchmarks/training.py OUT... --model HuggingFaceTB/SmolLM2-135M-Instruct

Only the model's config is read; weights are random. It runs on a GPU if there is one.
"""

import argparse
import copy
import random
import time
from dataclasses import replace
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

import packprep

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PADDED_BATCH = 8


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


def trl_batches(rows, seq_len, size):
    """What SFTTrainer makes of the same samples under packing=True."""
    import datasets
    from trl import pack_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    table = [
        {"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in samples_of(rows)
    ]
    rows = list(pack_dataset(datasets.Dataset.from_list(table), seq_len).shuffle(seed=0))
    collate = DataCollatorForLanguageModeling(0, padding_free=True)
    starts = range(0, len(rows), size)
    return [collate(rows[start : start + size]) | {"use_cache": False} for start in starts]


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


def read_config(name, layers):
    config = AutoConfig.from_pretrained(name)
    if layers:
        config.vocab_size = config.vocab_size * layers // config.num_hidden_layers
        config.num_hidden_layers = layers
    return config


def random_model(config, attention=None):
    """`attention` is transformers' name for one, or None for its default."""
    with torch.device(DEVICE):
        options = {"dtype": torch.float32, "attn_implementation": attention}
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), **options).train()


def epoch_seconds(config, batches, attention, checkpointing):
    ours = attention == "packprep"
    model = packprep.prepare(random_model(config)) if ours else random_model(config, attention)
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    # A GPU tunes kernels for each new shape, so it gets a whole epoch to warm up.
    seconds(model, optimizer, batches if DEVICE == "cuda" else batches[-1:])
    # One thread's CPU time is the least disturbed by other programs.
    alone = DEVICE == "cpu" and torch.get_num_threads() == 1
    return seconds(model, optimizer, batches, time.process_time if alone else time.perf_counter)


def compare(config, path, args):
    dataset = packprep.PackedArrowDataset(path)
    rows = load_rows(dataset, config.vocab_size, args.rows)
    padded = list(padded_batches(rows))
    tokens = sum(int(batch["attention_mask"].sum()) for batch in padded)
    slots = sum(batch["input_ids"].numel() for batch in padded)
    print(f"{path}: {tokens:,} tokens; padding makes that {slots / tokens:.2f} x")

    runs = [("padded", lambda: padded, None)]
    for what, total in (("tokens", tokens), ("slots", slots)):  # About those of a padded step
        size = max(round(total / len(padded) / dataset.seq_len), 1)
        ours, trl = (
            partial(packed_batches, rows, size),
            partial(trl_batches, rows, dataset.seq_len, size),
        )
        runs.append((f"same {what}, {size} a step: packprep", ours, "packprep"))
        if what == "tokens":
            runs.append(
                (f"same tokens, {size} a step: TRL, {args.trl_attention}", trl, args.trl_attention)
            )
            runs.append((f"same tokens, {size} a step: TRL, prepared", trl, "packprep"))
    baseline = None
    for name, make_batches, attention in runs:
        try:
            batches = make_batches()
            rate = tokens / epoch_seconds(config, batches, attention, args.checkpointing)
        except (ImportError, torch.OutOfMemoryError) as error:
            if "TRL" not in name:
                raise
            print(f"  {name:40} failed: {type(error).__name__}")
            continue
        baseline = baseline or rate
        line = f"  {name:40} {len(batches):4} steps {rate:9,.0f} tokens/s {rate / baseline:5.2f} x"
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
    parser.add_argument("--trl-attention", default="sdpa", help="such as flash_attention_2")
    args = parser.parse_args()

    config = read_config(args.model, args.layers)
    millions = random_model(config).num_parameters() / 1e6
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        kernel = packprep.attention_backend(torch.zeros(1, 1, 64, device=DEVICE))
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{millions:.0f}M parameters on {where}; packed backend: {kernel}")
    for path in args.datasets:
        compare(config, path, args)


if __name__ == "__main__":
    main()
