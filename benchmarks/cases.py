"""What interfaces.py times. Only public names are used, so that other releases can run it too.

A case is set up for a size, in an empty folder and off the clock. That gives a command line, a
function to call, or None if this machine cannot run it.
"""

import json
import pickle
import random
import subprocess
import sys
from functools import partial, wraps
from importlib.metadata import distribution
from itertools import chain, cycle, islice, repeat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from corpora import write_chats, write_texts
from measure import run
from tokenizers import Tokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments

import packprep

# These are the arguments of interfaces.py, its folder of `texts`, and this checkout's `scratch`.
settings = SimpleNamespace()
SEQ_LEN = 1024
TINY_VOCABULARY = 1000
TEMPLATE = distribution("trl").locate_file("trl/chat_templates/qwen2_5.jinja")

# Inputs


def saved(write):
    """Turns `write(path, size)` into a function of the size that writes once and gives the path."""

    @wraps(write)
    def path_for(size):
        path = settings.scratch / f"{write.__name__}-{size}"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write(path, size)
        return path

    return path_for


def endless_texts():
    for file in cycle(sorted(settings.texts.iterdir())):
        yield from (json.loads(line)["text"] for line in file.read_bytes().splitlines())


def write_records(folder, records):
    folder.mkdir()
    with (folder / "records.jsonl").open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


@saved
def text(path, kilobytes):
    write_texts(endless_texts(), path, kilobytes * 1000)


def tiny_texts(count):
    pieces = (text[at : at + 40] for text in endless_texts() for at in range(0, len(text), 40))
    return islice(pieces, count)


@saved
def tiny_records(path, count):
    write_records(path, ({"text": text} for text in tiny_texts(count)))


@saved
def chats(path, count):
    path.mkdir()
    write_chats(text(2 * count + 100), path / "chats.jsonl", count)


@saved
def long_chat(path, turns):
    roles = zip(cycle(["user", "assistant"]), range(turns))
    messages = [{"role": role, "content": f"This is turn {turn}."} for role, turn in roles]
    write_records(path, [{"messages": messages}])


def samples(count):
    """They have some 250 tokens each, of which the first 16 are a prompt."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(20, 480, count)
    all_ids = (rng.integers(1, TINY_VOCABULARY, length).tolist() for length in lengths)
    return [{"input_ids": ids, "labels": [-100] * 16 + ids[16:]} for ids in all_ids]


@saved
def text_dataset(path, kilobytes):
    run(build(text(kilobytes), output=path))


@saved
def tiny_dataset(path, count):
    records = enumerate(tiny_texts(count))
    write_records(Path("named"), ({"id": f"record-{at}", "text": text} for at, text in records))
    run(build("named", output=path))


@saved
def id_dataset(path, count):
    write_records(Path("ids"), samples(count))
    run(command("build", "ids", "-o", path, "--seq-len", SEQ_LEN))


# Commands


def command(*words):
    return [sys.executable, "-m", "packprep", *words]


def text_flags():
    return ["--tokenizer", settings.tokenizer, "--seq-len", SEQ_LEN]


def build(inputs, output="out"):
    return command("build", inputs, "-o", output, *text_flags())


def build_chats(inputs, *flags):
    tokenizer = ["--tokenizer", settings.qwen, "--eos-token", "<|im_end|>"]
    return command("build", inputs, "-o", "out", *tokenizer, "--chat-template", TEMPLATE, *flags)


def build_turns(turns):
    flags = ["--train-on", "each", "--share-prefixes", "--seq-len", 32 * turns]
    return build_chats(long_chat(turns), *flags)


def answer_overflow(count):
    stopping = build_chats(chats(count), "--seq-len", 512)
    stopped = subprocess.run(list(map(str, stopping)), capture_output=True, text=True)
    assert stopped.returncode and "--overflow" in stopped.stderr, stopped.stderr
    return [*stopping, "--overflow", "drop"]


def script(code, *arguments):
    return [sys.executable, "-c", f"import sys, packprep\n{code}", *arguments]


@saved
def pickled_records(path, kilobytes):
    """The same documents as text and as ids, which a script unpickles in next to no time."""
    tokenizer = Tokenizer.from_file(str(text_dataset(100) / "tokenizer.json"))
    files = sorted(text(kilobytes).iterdir())
    texts = [json.loads(line)["text"] for file in files for line in file.open("rb")]
    path.mkdir()
    (path / "text").write_bytes(pickle.dumps(texts))
    ids = [np.array(encoding.ids, np.int32) for encoding in tokenizer.encode_batch_fast(texts)]
    (path / "input_ids").write_bytes(pickle.dumps(ids))


def build_from_generator(column, kilobytes):
    value = "value" if column == "text" else "value.tolist()"
    code = (
        "import pickle\n"
        f"records = ({{{column!r}: {value}}} for value in pickle.load(open(sys.argv[1], 'rb')))\n"
        f"flags = dict(tokenizer=sys.argv[2], seq_len={SEQ_LEN}, overflow='split')\n"
        "packprep.build(records, 'out', **flags)"
    )
    return script(code, pickled_records(kilobytes) / column, settings.tokenizer)


def first_use(kilobytes):
    code = "next(iter(packprep.PackedLoader(packprep.PackedArrowDataset(sys.argv[1]))))"
    return script(code, text_dataset(kilobytes))


def export(form, dataset, size):
    return command("export", dataset(size), "-o", "out", "--to", form)


def check(tokens):
    flags = ["--tokenizer", settings.model, "--seq-len", tokens]
    run(command("build", text(100), "-o", "out", *flags))
    return command("check", "out", "--model", settings.model, "--prepare", "--max-tokens", tokens)


def score(count):
    tiny_model().save_pretrained("model")
    return command("score", id_dataset(count), "-o", "out", "--model", "./model")


# Functions


def pack(count):
    lengths = np.random.default_rng(0).lognormal(5, 1, count).clip(1, SEQ_LEN).astype(int)
    return partial(packprep.pack, lengths, SEQ_LEN)


def pack_samples(count):
    return partial(packprep.pack_samples, samples(count), 8192)


def dataset(kilobytes):
    return packprep.PackedArrowDataset(text_dataset(kilobytes))


def loader(kilobytes, **options):
    return packprep.PackedLoader(dataset(kilobytes), **options)


def batches(loader, convert=lambda batch: batch, count=100):
    endless = map(convert, chain.from_iterable(repeat(loader)))
    next(endless)
    return lambda: sum(1 for _ in islice(endless, count))


def batches_as_rows(kilobytes):
    return batches(loader(kilobytes), packprep.PackedBatch.as_rows)


def batches_of_samples(kilobytes):
    return batches(loader(kilobytes, samples_per_step=16, max_tokens=4 * SEQ_LEN))


def balance_report(steps):
    return partial(loader(64_000, rows_per_batch=2, rank=0, world_size=8).balance_report, steps)


def random_rows(rows):
    return lambda: rows[random.randrange(len(rows))]


def sources(count):
    return [dataset(1000) for _ in range(count)]


def weights(count):
    return [random.Random(number).uniform(1, 2) for number in range(count)]


def mix_at_256_ranks(count):
    mixed = packprep.mix(sources(count), weights(count), rows=10**7)
    # The loader plans up to 256 steps at once, so a hundred batches would not show the mean cost.
    return batches(packprep.PackedLoader(mixed, rank=0, world_size=256), count=1000)


def mix_datasets(count):
    return partial(packprep.mix, sources(count), weights(count))


def mix_in_phases(count):
    phases = {100 * phase: [1, weight] for phase, weight in enumerate(weights(count))}
    return partial(packprep.mix, sources(2), phases)


def resume(kilobytes):
    stopped = loader(kilobytes)
    list(islice(stopped, len(stopped) // 2))
    state = stopped.state_dict()

    def first_batch():
        resumed = loader(kilobytes)
        resumed.load_state_dict(state)
        return next(iter(resumed))

    return first_batch


def rows(count):
    stored = packprep.PackedArrowDataset(id_dataset(1000))
    return [stored[index % len(stored)] for index in range(count)]


def batch(num_rows):
    return packprep.collate(rows(num_rows))


def part(num_rows):
    return batch(num_rows).shard(0, 1)


def unshard(num_rows):
    first = batch(num_rows).shard(0, 4)
    return partial(first.unshard, [torch.zeros(len(first.input_ids), 64)] * 4)


def attention(job, num_rows):
    """Sets up `job(batch, q, k, v)`."""
    made = batch(num_rows)
    return partial(job, made, *torch.randn(3, len(made.input_ids), 4, 64))


def varlen_attention(batch, q, k, v):
    packprep.varlen_attention(q, k, v, batch.cu_seqlens, batch.max_seqlen)


def attention_backend(batch, q, k, v):
    packprep.attention_backend(q)


def attention_on_one_rank(batch, q, k, v):
    packprep.context_parallel_attention(q, k, v, batch.shard(0, 1))


def round_trip(value):
    """A loader's worker sends its batches so."""
    return pickle.loads(pickle.dumps(value))


def for_trainer(num_rows):
    return partial(packprep.collate_for_transformers, rows(num_rows))


def pinned(make):
    return lambda num_rows: make(num_rows).pin_memory if torch.cuda.is_available() else None


def segment_logprobs(num_rows):
    made = batch(num_rows)
    logits = torch.randn(len(made.input_ids), TINY_VOCABULARY)
    return partial(packprep.segment_logprobs, logits, made)


def tiny_model(layers=2):
    sizes = dict(hidden_size=64, intermediate_size=128, num_attention_heads=4)
    config = LlamaConfig(vocab_size=TINY_VOCABULARY, num_hidden_layers=layers, **sizes)
    return LlamaForCausalLM(config)


def prepare(layers):
    """A model is prepared only once, so making it is timed too."""
    return lambda: packprep.prepare(tiny_model(layers))


def with_model(name, num_rows):
    return partial(getattr(packprep, name), packprep.prepare(tiny_model()), batch(num_rows))


def check_model(tokens):
    stored = packprep.PackedArrowDataset(id_dataset(1000))
    return partial(packprep.check_model, packprep.prepare(tiny_model()), stored, max_tokens=tokens)


def packed_step(count):
    def pad(records):
        columns = {name: [torch.tensor(r[name]) for r in records] for name in records[0]}
        fill = {"input_ids": 0, "labels": -100}
        pad_sequence = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        padded = {name: pad_sequence(columns[name], padding_value=fill[name]) for name in fill}
        return padded | {"attention_mask": (padded["input_ids"] > 0).long()}

    quiet = dict(save_strategy="no", disable_tqdm=True, report_to=[], dataloader_pin_memory=False)
    args = TrainingArguments("out", per_device_train_batch_size=count, max_steps=1, **quiet)
    trainer = Trainer(tiny_model(), args, pad, samples(count))
    trainer.pop_callback(PrinterCallback)
    packprep.pack_steps(trainer)
    return trainer.train


TEXT = "kB of text", 100, 64_000
RECORDS = "tiny records", 100, 1_000_000
CHATS = "chats", 100, 20_000
GENERATED = "kB of text", 100, 16_000
STEPS = "steps", 1, 1_000_000
ROWS = "rows", 1, 64
# What a model or attention computes takes longer.
FEW_ROWS = "rows", 1, 16

# A name is a command or a public name, and after a colon, one of several uses of it.
# Each has its unit, its small and its large size, and what sets it up for a size.
CASES = {
    "build": (*TEXT, lambda n: build(text(n))),
    "build:tiny-records": (*RECORDS, lambda n: build(tiny_records(n))),
    "build:chats": (*CHATS, lambda n: build_chats(chats(n), "--seq-len", 8192)),
    "build:answered-overflow": (*CHATS, answer_overflow),
    "build:each-turn": ("turns", 10, 1000, build_turns),
    "plan": (*TEXT, lambda n: command("plan", text(n), *text_flags())),
    "stats": (*RECORDS, lambda n: command("stats", tiny_dataset(n))),
    "stats:html": (*RECORDS, lambda n: command("stats", tiny_dataset(n), "--html", "page.html")),
    "show:row": (*RECORDS, lambda n: command("show", tiny_dataset(n), "--row", 0)),
    "show:doc": (*TEXT, lambda n: command("show", text_dataset(n), "--doc", 0)),
    "show:id": (*RECORDS, lambda n: command("show", tiny_dataset(n), "--id", "record-9")),
    "verify": (*TEXT, lambda n: command("verify", text_dataset(n))),
    "verify:tiny-records": (*RECORDS, lambda n: command("verify", tiny_dataset(n))),
    "export:documents": (*TEXT, partial(export, "documents", text_dataset)),
    "export:rows": (*TEXT, partial(export, "rows", text_dataset)),
    "export:llamafactory": (*TEXT, partial(export, "llamafactory", text_dataset)),
    "export:llamafactory-documents": (
        *TEXT,
        partial(export, "llamafactory-documents", text_dataset),
    ),
    "export:megatron-bridge": (*TEXT, partial(export, "megatron-bridge", text_dataset)),
    "export:megatron": (*RECORDS, partial(export, "megatron", tiny_dataset)),
    "check": ("tokens", 64, 1024, check),
    "score": ("documents", 10, 2000, score),
    "packprep.build:text-generator": (*GENERATED, partial(build_from_generator, "text")),
    "packprep.build:id-generator": (*GENERATED, partial(build_from_generator, "input_ids")),
    "packprep.pack": ("lengths", 100, 1_000_000, pack),
    "packprep.pack_samples": ("samples", 8, 4096, pack_samples),
    "packprep.read_rows": (*TEXT, lambda n: random_rows(packprep.read_rows(text_dataset(n)))),
    "packprep.load": (*TEXT, lambda n: partial(packprep.load, text_dataset(n))),
    "packprep.PackedArrowDataset:first-use": (*TEXT, first_use),
    "packprep.PackedArrowDataset:row": (*TEXT, lambda n: random_rows(dataset(n))),
    "PackedArrowDataset.select": (*TEXT, lambda n: partial(dataset(n).select, range(n // 10))),
    "PackedArrowDataset.tokenizer": (*TEXT, lambda n: dataset(n).tokenizer),
    "packprep.mix:datasets": ("datasets", 3, 3000, mix_datasets),
    "packprep.mix:phases": ("phases", 2, 1000, mix_in_phases),
    "packprep.PackedLoader:100-batches": (*TEXT, lambda n: batches(loader(n))),
    "packprep.PackedLoader:100-as-rows": (*TEXT, batches_as_rows),
    "packprep.PackedLoader:100-of-samples": (*TEXT, batches_of_samples),
    "packprep.PackedLoader:1000-at-256-ranks": ("sources", 3, 300, mix_at_256_ranks),
    "PackedLoader.state_dict": (*TEXT, lambda n: loader(n).state_dict),
    "PackedLoader.load_state_dict": (*TEXT, resume),
    "PackedLoader.skip": (*STEPS, lambda n: partial(loader(1000).skip, n)),
    "PackedLoader.documents_at": (*STEPS, lambda n: partial(loader(1000).documents_at, n)),
    "PackedLoader.balance_report": ("steps", 1, 1000, balance_report),
    "packprep.collate": (*ROWS, lambda n: partial(packprep.collate, rows(n))),
    "packprep.collate_for_transformers": (*ROWS, for_trainer),
    "packprep.PackedBatch:pickled": (*ROWS, lambda n: partial(round_trip, batch(n))),
    "PackedBatch.to": (*ROWS, lambda n: partial(batch(n).to, "meta")),
    "PackedBatch.pin_memory": (*ROWS, pinned(batch)),
    "PackedBatch.as_rows": (*ROWS, lambda n: batch(n).as_rows),
    "PackedBatch.for_transformers": (*ROWS, lambda n: batch(n).for_transformers),
    "PackedBatch.for_sdpa": ("rows", 1, 4, lambda n: batch(n).for_sdpa),
    "PackedBatch.for_flex_attention": (*ROWS, lambda n: batch(n).for_flex_attention),
    "PackedBatch.for_xformers": (*ROWS, lambda n: batch(n).for_xformers),
    "PackedBatch.for_megatron": (*ROWS, lambda n: batch(n).for_megatron),
    "PackedBatch.for_ulysses": (*ROWS, lambda n: partial(batch(n).for_ulysses, 4)),
    "PackedBatch.shard": (*ROWS, lambda n: partial(batch(n).shard, 0, 4)),
    "packprep.PackedPart:pickled": (*ROWS, lambda n: partial(round_trip, part(n))),
    "PackedPart.to": (*ROWS, lambda n: partial(part(n).to, "meta")),
    "PackedPart.pin_memory": (*ROWS, pinned(part)),
    "PackedPart.unshard": (*ROWS, unshard),
    "PackedPart.for_transformers": (*ROWS, lambda n: part(n).for_transformers),
    "PackedPart.for_ring_flash_attn": (*ROWS, lambda n: part(n).for_ring_flash_attn),
    "PackedPart.for_megatron": (*ROWS, lambda n: part(n).for_megatron),
    "PackedBatch.attention": (*ROWS, partial(attention, lambda b, *qkv: b.attention(*qkv))),
    "packprep.varlen_attention": (*ROWS, partial(attention, varlen_attention)),
    "packprep.attention_backend": (*ROWS, partial(attention, attention_backend)),
    "packprep.context_parallel_attention": (*ROWS, partial(attention, attention_on_one_rank)),
    "packprep.segment_logprobs": (*FEW_ROWS, segment_logprobs),
    "packprep.prepare": ("layers", 2, 100, prepare),
    "packprep.loss": (*FEW_ROWS, partial(with_model, "loss")),
    "packprep.token_logprobs": (*FEW_ROWS, partial(with_model, "token_logprobs")),
    "packprep.check_model": ("tokens", 64, 8192, check_model),
    "packprep.pack_steps": ("samples", 2, 64, packed_step),
}
