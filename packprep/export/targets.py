"""What each kind of export can hold, and what its trainer must be told."""

import json
import shlex
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from packprep.adapters.supervised import require_supervised
from packprep.errors import UsageError
from packprep.export import megatron, tables
from packprep.export.blocks import Source
from packprep.formats.columns import SHARED_PREFIXES
from packprep.formats.manifest import Manifest
from packprep.storage.paths import sync

_TRL = """\
    train_dataset = datasets.load_dataset("parquet", data_dir={quoted}, split="train")
    args = trl.SFTConfig(
        dataset_kwargs={{"skip_prepare_dataset": True}},
        padding_free=True,
        max_length=None,
    )"""
_ROWS = f"""\
For TRL's SFTTrainer, or Unsloth's:

{_TRL}

Without padding_free, or with a data_collator that ignores seq_lengths, documents see each other.
Batch sizes count rows."""
_DOCUMENTS = f"""\
Each record is one sequence, or one piece of a split document. For TRL's SFTTrainer:

{_TRL}"""
_LLAMAFACTORY = """\
In LLaMA-Factory's YAML file:

    stage: sft
    dataset: packed  # It must have a name, which is not looked up.
    tokenized_path: {quoted}
    packing: true
    neat_packing: true
    cutoff_len: {seq_len}

Without neat_packing, documents see each other. With it, recurrent layers still may, and only
flash_attn: fa2 keeps a sliding window. Batch sizes count rows."""
_MEGATRON = """\
Megatron cuts its own samples from these documents. To keep them apart, give it:

    --data-path {prefix} --seq-length {seq_len} \\
    --reset-position-ids --reset-attention-mask --eod-mask-loss

Its tokenizer's end-of-document token must be the one that ends each document."""


@dataclass(frozen=True)
class Target:
    write: Callable[[Source, Path], None]
    settings: str
    check: Callable[[Manifest], None] = lambda manifest: None
    features: tuple[str, ...] = ()
    keeps_columns: bool = False
    # How often it reads the dataset
    passes: int = 1


TARGETS = {
    "rows": Target(tables.write_rows, _ROWS, keeps_columns=True),
    "documents": Target(
        tables.write_documents, _DOCUMENTS, features=(SHARED_PREFIXES,), keeps_columns=True
    ),
    "llamafactory": Target(tables.write_llamafactory, _LLAMAFACTORY),
    "megatron": Target(megatron.write, _MEGATRON, megatron.check, passes=2),
}


def check(name: str, manifest: Manifest, output: Path) -> None:
    """Refuses what the trainer would learn wrongly, and an output that is in use."""
    require_supervised(f"An export to {name}", manifest, but=TARGETS[name].features)
    TARGETS[name].check(manifest)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UsageError(f"{output} exists already. Remove it, or give another folder.")


def export(name: str, source: Source, output: Path) -> None:
    """A trainer would take part of an export for all of it, so the folder appears when whole."""
    output = output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        TARGETS[name].write(source, draft)
        for path in (*draft.iterdir(), draft):
            sync(path)
        draft.replace(output)


def settings(name: str, manifest: Manifest, output: Path) -> str:
    return TARGETS[name].settings.format(
        quoted=json.dumps(str(output.absolute()), ensure_ascii=False),
        prefix=shlex.quote(str(output.absolute() / megatron.PREFIX)),
        seq_len=manifest.seq_len,
    )
