"""The forms of export: what each can hold, what writes it, and what its trainer must be told."""

import json
import shlex
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from packprep.errors import UsageError
from packprep.export import megatron, tables
from packprep.export.arrays import ExportReader
from packprep.formats.columns import SHARED_PREFIXES
from packprep.formats.contents import refuse_contents
from packprep.formats.manifest import Manifest
from packprep.storage.paths import sync


@dataclass(frozen=True, kw_only=True)
class ExportForm:
    """One choice of `packprep export --to`."""

    name: str
    # This fills an empty folder, and reads the dataset `passes` times to do so.
    write_files: Callable[[ExportReader, Path], None]
    passes: int = 1
    # This is printed afterwards, with the names in braces filled in.
    settings: str
    # A dataset with any other feature is refused, and so is one for which `check_dataset` raises.
    features: tuple[str, ...] = ()
    check_dataset: Callable[[Manifest], None] | None = None
    has_kept_columns: bool = False

    def check(self, manifest: Manifest, output: Path) -> None:
        """Refuses a dataset that the trainer would learn wrongly, and an output that is in use."""
        refuse_contents(f"An export to {self.name}", manifest, but=self.features)
        if self.check_dataset:
            self.check_dataset(manifest)
        if output.exists() and (not output.is_dir() or any(output.iterdir())):
            raise UsageError(f"{output} exists already. Remove it, or give another folder.")

    def export(self, reader: ExportReader, output: Path) -> None:
        """Writes the folder. It appears only when whole: a trainer would not notice a gap."""
        output = output.resolve()
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            self.write_files(reader, draft)
            for path in (*draft.iterdir(), draft):
                sync(path)
            draft.replace(output)

    def settings_for(self, manifest: Manifest, output: Path) -> str:
        """Tells the user how to train on this export."""
        return self.settings.format(
            folder=json.dumps(str(output.absolute()), ensure_ascii=False),
            data_path=shlex.quote(str(output.absolute() / megatron.FILE_STEM)),
            seq_len=manifest.seq_len,
            align=manifest.align,
        )


# These three forms cannot leak: a record is one sequence, or the loader always reads boundaries.

_DOCUMENTS = ExportForm(
    name="documents",
    write_files=tables.write_sequence_table,
    has_kept_columns=True,
    features=(SHARED_PREFIXES,),
    settings="""\
Each record is one sequence, or one piece of a split document. For TRL's SFTTrainer:

    train_dataset = datasets.load_dataset("parquet", data_dir={folder}, split="train")
    args = trl.SFTConfig(dataset_kwargs={{"skip_prepare_dataset": True}}, max_length=None)

transformers' Trainer takes the same dataset with DataCollatorForSeq2Seq.""",
)

_LLAMAFACTORY_DOCUMENTS = ExportForm(
    name="llamafactory-documents",
    write_files=tables.write_llamafactory_sequences,
    features=(SHARED_PREFIXES,),
    settings="""\
Each record is one sequence, or one piece of a split document. In LLaMA-Factory's YAML file:

    stage: sft
    dataset: exported  # It must have a name, which is not looked up.
    tokenized_path: {folder}""",
)

_MEGATRON_BRIDGE = ExportForm(
    name="megatron-bridge",
    write_files=tables.write_megatron_bridge,
    settings="""\
In Megatron-Bridge's fine-tuning config:

    from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetConfig
    from megatron.bridge.data.packing.config import PackedSequenceSpecs

    config.model.seq_length = {seq_len}
    config.train.micro_batch_size = 1
    config.dataset = GPTSFTDatasetConfig(
        dataset_root={folder},
        seq_length={seq_len},
        enable_offline_packing=True,
        offline_packing_specs=PackedSequenceSpecs(
            packed_train_data_path={folder},
            packed_sequence_size={seq_len},
            pad_seq_to_mult={align},
        ),
        do_validation=False,
        do_test=False,
    )

Batch sizes count rows.""",
)

# These three keep documents apart only under the printed settings.

_ROWS = ExportForm(
    name="rows",
    write_files=tables.write_row_table,
    has_kept_columns=True,
    settings="""\
For TRL's SFTTrainer, or Unsloth's:

    train_dataset = datasets.load_dataset("parquet", data_dir={folder}, split="train")
    args = trl.SFTConfig(
        dataset_kwargs={{"skip_prepare_dataset": True}},
        padding_free=True,
        max_length=None,
    )

Batch sizes count rows. A trainer that ignores seq_lengths would let documents see each other, so
the column inputs_embeds holds text on which transformers' Trainer fails. Use --to documents
for such a trainer. In a loop of your own that honours seq_lengths, remove that column.""",
)

_LLAMAFACTORY = ExportForm(
    name="llamafactory",
    write_files=tables.write_llamafactory_rows,
    settings="""\
In LLaMA-Factory's YAML file:

    stage: sft
    dataset: packed  # It must have a name, which is not looked up.
    tokenized_path: {folder}
    packing: true
    neat_packing: true
    cutoff_len: {seq_len}

Without neat_packing, documents see each other. With it, recurrent layers still may, and only
flash_attn: fa2 keeps a sliding window. Batch sizes count rows. --to llamafactory-documents has none
of these limits.""",
)

_MEGATRON = ExportForm(
    name="megatron",
    write_files=megatron.write_token_files,
    passes=2,
    check_dataset=megatron.refuse_masked_dataset,
    settings="""\
Megatron cuts its own samples from these documents. To keep them apart, give Megatron-Core 0.21:

    --data-path {data_path} --seq-length {seq_len} \\
    --dataloader-inter-document-masking --eod-mask-loss

Without the first of those two flags, documents see each other, even under --reset-attention-mask.
Its tokenizer's end-of-document token must be the one that ends each document.""",
)

# A new form also needs its name among the choices of --to, in cli/export.py.
FORMS = {
    form.name: form
    for form in (
        *(_DOCUMENTS, _LLAMAFACTORY_DOCUMENTS, _MEGATRON_BRIDGE),
        *(_ROWS, _LLAMAFACTORY, _MEGATRON),
    )
}
