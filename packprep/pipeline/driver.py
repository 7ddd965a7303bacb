"""Runs the stages in order: encode, plan, write. It sees receipts, never tokens."""

import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.checksum import describe_file
from packprep.formats.manifest import DOCUMENTS, ROW_COUNTS, TOKENIZER, FileInfo, ShardInfo
from packprep.pipeline.inputs import Part
from packprep.pipeline.ledger import Ledger
from packprep.pipeline.notices import length_advice, list_reasons, lost_to_length
from packprep.pipeline.observer import Observer
from packprep.pipeline.pool import Pool
from packprep.pipeline.readers import READERS
from packprep.pipeline.recipe import Recipe
from packprep.pipeline.sizes import Sizes
from packprep.pipeline.stages.chunk import Chunk, write_chunk_list
from packprep.pipeline.stages.encode import Encode, RecordFault, load_encoder
from packprep.pipeline.stages.plan import Plan, share
from packprep.pipeline.stages.tabulate import WriteDocuments
from packprep.pipeline.stages.write import COUNTS, WriteShard
from packprep.pipeline.statistics import summarise
from packprep.pipeline.tasks import Receipt, fingerprint, is_done
from packprep.pipeline.tokenizing.fast import EngineMismatch


@dataclass(kw_only=True)
class Encoded:
    chunks: list[Chunk] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    # Records read, by the source's number
    records: Counter[int] = field(default_factory=Counter)


@dataclass(frozen=True, kw_only=True)
class Written:
    shards: list[ShardInfo]
    files: list[FileInfo]
    # Where the shards and then the files lie, among the working files.
    paths: list[Path]
    stats: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Driver:
    recipe: Recipe
    labelled: bool
    paired: bool
    masked: bool
    work: Path
    pool: Pool
    sizes: Sizes
    observer: Observer

    def encode(self, chunks: list[tuple[Part, ...]]) -> Encoded:
        try:
            return self._encode(chunks, self.recipe)
        except EngineMismatch as error:
            self.observer.warn(
                f"The fast engine cannot be used: {error}. All of the input is being encoded "
                "again by tokenizers, which is slower. --engine hf goes straight there."
            )
            return self._encode(chunks, replace(self.recipe, fast=False))
        finally:
            load_encoder.cache_clear()

    def _encode(self, chunks: list[tuple[Part, ...]], recipe: Recipe) -> Encoded:
        tasks = [
            Encode(parts=parts, recipe=recipe, masked=self.masked, first=index == 0)
            for index, parts in enumerate(chunks)
        ]
        if done := sum(is_done(task, self.work) for task in tasks):
            self.observer.note(f"Resuming: {done:,} of {len(tasks):,} chunks are already encoded.")
        encoded, docs = Encoded(), 0
        lines: Counter[int] = Counter()
        total = sum(task.weight for task in tasks)
        with self.observer.stage("Tokenizing", total, "bytes") as advance:
            receipts = self.pool.map(tasks, self.work, advance)
            self._load_packer()
            for task in tasks:
                try:
                    receipt = next(receipts)
                except RecordFault as fault:
                    index, line, cause = fault.args
                    source = task.parts[index].source
                    where = f"{READERS[source.format].unit} {lines[source.number] + line}"
                    raise PackprepError(f"{source.path}, {where}: {cause}") from None
                parts, first_doc = [], docs
                for part, read in zip(task.parts, receipt["parts"], strict=True):
                    parts.append((part.source.path, lines[part.source.number]))
                    lines[part.source.number] += read["lines"]
                    encoded.records[part.source.number] += read["records"]
                    docs += read["records"]
                segments = receipt["segments"]
                encoded.chunks.append(
                    Chunk(name=task.name, first_doc=first_doc, segments=segments, parts=parts)
                )
                encoded.ledger.merge(receipt["ledger"])
        return encoded

    def _load_packer(self) -> None:
        """Loads or compiles the kernels while the workers are busy."""
        if self.pool.workers:
            from packprep.binpack.pack import pack

            pack([2, 1, 1], 2, self.recipe.options.strategy)

    def write(self, encoded: Encoded) -> Written:
        options, sides = self.recipe.options, 1 + self.paired
        segments = sum(entry.segments for entry in encoded.chunks)
        if not segments:
            raise PackprepError(self._why_no_rows(encoded.ledger))
        chunk_list = f"chunks-{fingerprint(encoded.chunks)}.json"
        write_chunk_list(self.work / chunk_list, encoded.chunks)

        groups = -(-segments // self.sizes.group_segments)
        plans = [
            Plan(chunk_list=chunk_list, group=group, groups=groups, sides=sides, options=options)
            for group in range(groups)
        ]
        with self.observer.stage("Packing", segments, "segments") as advance:
            planned = []
            for plan, receipt in zip(plans, self._run_plans(plans), strict=True):
                planned.append(receipt)
                low, high = share(segments, plan.group, groups)
                advance(high - low)

        table = WriteDocuments(chunk_list=chunk_list, plan_names=tuple(p.name for p in plans))
        writes = self._shard_tasks(chunk_list, plans, planned)
        rows = sum(task.weight for task in writes)
        with self.observer.stage("Writing", rows, "rows") as advance:
            tabulated, *written = self.pool.map([table, *writes], self.work, advance)
        shards = [ShardInfo(**receipt) for receipt in written]
        folders = [self.work / task.name for task in writes]
        side_files = self._side_files(folders, rows)
        return Written(
            shards=shards,
            files=[FileInfo(**tabulated["file"]), *map(describe_file, side_files)],
            paths=[
                *(folder / shard.name for folder, shard in zip(folders, shards, strict=True)),
                self.work / table.name / DOCUMENTS,
                *side_files,
            ],
            stats=summarise(options, encoded.ledger, planned, shards, tabulated["fates"], sides),
        )

    def _run_plans(self, plans: list[Plan]) -> Iterator[Receipt]:
        # A single plan runs here, where the kernels are already loaded.
        pool = self.pool if len(plans) > 1 else Pool(0)
        return pool.map(plans, self.work, lambda amount: None)

    def _shard_tasks(
        self, chunk_list: str, plans: list[Plan], planned: list[Receipt]
    ) -> list[WriteShard]:
        most_rows = max(1, self.sizes.shard_tokens // self.recipe.options.seq_len)
        tasks: list[WriteShard] = []
        for plan, receipt in zip(plans, planned, strict=True):
            count = -(-receipt["rows"] // most_rows)
            for index in range(count):
                tasks.append(
                    WriteShard(
                        chunk_list=chunk_list,
                        plan_name=plan.name,
                        rows=share(receipt["rows"], index, count),
                        index=len(tasks),
                        id_type=self.recipe.id_type,
                        masked=self.masked,
                        labelled=self.labelled,
                    )
                )
        return tasks

    def _side_files(self, shard_folders: list[Path], rows: int) -> list[Path]:
        from packprep.formats.row_counts import ROW_DTYPE, write_row_counts

        counts, tokenizer = self.work / ROW_COUNTS, self.work / TOKENIZER
        parts = (np.fromfile(folder / COUNTS, ROW_DTYPE) for folder in shard_folders)
        write_row_counts(counts, parts, rows)
        shutil.copyfile(self.work / self.recipe.tokenizer_file, tokenizer)
        return [counts, tokenizer]

    def _why_no_rows(self, ledger: Ledger) -> str:
        reasons, needed = ledger.drop_reasons, ledger.histograms["needed"]
        advice = "Check the input."
        if lost_to_length(reasons):
            seq_len = self.recipe.options.seq_len
            advice = length_advice(needed.percentile(99), needed.percentile(100), seq_len)
        return f"Nothing to pack: every record was dropped ({list_reasons(reasons)}). {advice}"
