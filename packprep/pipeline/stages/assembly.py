"""Runs the stages after encode: plan, scatter where storage is remote, and write."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.manifest import DOCUMENTS, ROW_COUNTS, TOKENIZER, ShardInfo
from packprep.formats.row_counts import ROW_DTYPE, write_row_counts
from packprep.pipeline.accounting.notices import length_advice, list_reasons, lost_to_length
from packprep.pipeline.accounting.statistics import summarise
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.progress.observer import Advance, Observer
from packprep.pipeline.runtime.sizes import Sizes
from packprep.pipeline.runtime.tasks import Executor, Receipt, Task, write_shared
from packprep.pipeline.stages.chunk import IDS, MASK, SEGMENTS
from packprep.pipeline.stages.encoding import Encoded
from packprep.pipeline.stages.grouping import plan_all
from packprep.pipeline.stages.plan import BY_CHUNK, PLACED, Plan, share
from packprep.pipeline.stages.tabulate import WriteDocuments
from packprep.pipeline.stages.write import COUNTS, Scatter, TokenFiles, WriteShard, token_files
from packprep.storage.checksum import FileInfo, describe_file
from packprep.storage.paths import Location, Url


@dataclass(frozen=True, kw_only=True)
class Written:
    shards: list[ShardInfo]
    files: list[FileInfo]
    # Where the shards and then the files lie, among the working files.
    paths: list[str]
    stats: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Assembly:
    encoded: Encoded
    recipe: Recipe
    labelled: bool
    # 2 for pairs
    sides: int
    work: Location
    executor: Executor
    sizes: Sizes
    observer: Observer

    def run(self) -> Written:
        options, chunks, ledger = self.recipe.options, self.encoded.chunks, self.encoded.ledger
        segments = sum(entry.segments for entry in chunks)
        if not segments:
            raise PackprepError(self._why_no_rows())
        tokenizer, top_id = self.recipe.tokenizer, self.encoded.top_id
        if tokenizer and top_id >= tokenizer.vocab_size:
            raise PackprepError(
                f"The input holds token id {top_id:,}, but {tokenizer.name} has only "
                f"{tokenizer.vocab_size:,} tokens. Use the tokenizer that made the ids."
            )
        with self.observer.stage("Packing", segments, "segments") as advance:
            plans, planned = plan_all(
                chunks,
                options,
                sides=self.sides,
                sizes=self.sizes,
                work=self.work,
                executor=self.executor,
                advance=advance,
            )
        self._remove([f"{entry.name}/{SEGMENTS}" for entry in chunks])
        sources = self._scatter(plans, planned) if plans[0].scattered else self._in_place(plans)

        cuts = [(plan.name, r["cut"]) for plan, r in zip(plans, planned, strict=True) if r["cut"]]
        origins = write_shared(self.work, self.encoded.origins)
        table = WriteDocuments(origins=origins, cuts=tuple(cuts))
        writes = self._shard_tasks(plans, planned, sources)
        with self.observer.stage("Writing", _weight(writes), "rows") as advance:
            *written, tabulated = self._write(writes, table, plans, sources, advance)
        shards = [ShardInfo(**receipt) for receipt in written]
        side_files = self._side_files(writes)
        return Written(
            shards=shards,
            files=[FileInfo(**tabulated["file"]), *side_files],
            paths=[
                *(f"{task.name}/{shard.name}" for task, shard in zip(writes, shards, strict=True)),
                f"{table.name}/{DOCUMENTS}",
                *(file.name for file in side_files),
            ],
            stats=summarise(options, ledger, planned, shards, tabulated["fates"], self.sides),
        )

    def _in_place(self, plans: list[Plan]) -> list[list[TokenFiles]]:
        files = {e.name: token_files(e, e.name) for e in self.encoded.chunks}
        return [[files[entry.name] for entry in plan.block] for plan in plans]

    def _scatter(self, plans: list[Plan], planned: list[Receipt]) -> list[list[TokenFiles]]:
        tasks: list[Scatter] = []
        sources = []
        for block, members in groupby(zip(plans, planned, strict=True), lambda p: p[0].block):
            edges = [(plan.name, receipt["by_chunk"]) for plan, receipt in members]
            own = [
                Scatter(source=entry, plans=tuple((name, at[i], at[i + 1]) for name, at in edges))
                for i, entry in enumerate(block)
            ]
            sources += [[task.files(group) for task in own] for group in range(len(edges))]
            tasks += own
        with self.observer.stage("Shuffling", len(tasks), "chunks") as advance:
            for task, _ in zip(tasks, self.executor.map(tasks, self.work, advance), strict=True):
                self._remove([f"{task.source.name}/{name}" for name in (IDS, MASK)])
        return sources

    def _shard_tasks(
        self, plans: list[Plan], planned: list[Receipt], sources: list[list[TokenFiles]]
    ) -> list[WriteShard]:
        tokenizer = self.recipe.tokenizer
        top_id = max(self.encoded.top_id, tokenizer.vocab_size - 1 if tokenizer else 0)
        masked = any(entry.masked for entry in self.encoded.chunks)
        most_rows = max(1, self.sizes.shard_tokens // self.recipe.options.seq_len)
        tasks: list[WriteShard] = []
        for plan, receipt, files in zip(plans, planned, sources, strict=True):
            count, shared = -(-receipt["rows"] // most_rows), write_shared(self.work, files)
            for index in range(count):
                task = WriteShard(
                    sources=shared,
                    plan_name=plan.name,
                    rows=share(receipt["rows"], index, count),
                    index=len(tasks),
                    id_type="<u2" if top_id < 1 << 16 else "<u4",
                    masked=masked,
                    labelled=self.labelled,
                )
                tasks.append(task)
        return tasks

    def _write(
        self,
        writes: list[WriteShard],
        table: WriteDocuments,
        plans: list[Plan],
        sources: list[list[TokenFiles]],
        advance: Advance,
    ) -> Iterator[Receipt]:
        """Deletes each working file after the last shard that reads it."""
        last = {task.plan_name: task.index for task in writes}
        last_use: dict[str, int] = {}
        for plan, files in zip(plans, sources, strict=True):
            names = [f"{plan.name}/{PLACED}", f"{plan.name}/{BY_CHUNK}"]
            names += [name for entry in files for name in (entry.ids, entry.mask) if name]
            last_use |= dict.fromkeys(names, last[plan.name]) if plan.name in last else {}
        spent: dict[int, list[str]] = {}
        for name, index in last_use.items():
            spent.setdefault(index, []).append(name)
        # The table is one long task, so it starts first and is waited for last.
        tabulated = self.executor.map([table], self.work, advance)
        for index, receipt in enumerate(self.executor.map(writes, self.work, advance)):
            self._remove(spent.get(index, []))
            yield receipt
        yield next(tabulated)

    def _remove(self, names: list[str]) -> None:
        if isinstance(self.work, Url):
            Url.unlink_all([self.work / name for name in names])
        else:
            for name in names:
                (self.work / name).unlink(missing_ok=True)

    def _side_files(self, writes: list[WriteShard]) -> list[FileInfo]:
        with tempfile.TemporaryDirectory() as scratch:
            folder = self.work if isinstance(self.work, Path) else Path(scratch)
            files = [folder / ROW_COUNTS]
            parts = ((self.work / task.name / COUNTS).read_bytes() for task in writes)
            write_row_counts(
                files[0], (np.frombuffer(p, ROW_DTYPE) for p in parts), _weight(writes)
            )
            if self.recipe.tokenizer:
                files.append(folder / TOKENIZER)
                files[1].write_bytes((self.work / self.recipe.tokenizer_file).read_bytes())
            for file in files:
                if isinstance(self.work, Url):
                    (self.work / file.name).upload(file)
            return list(map(describe_file, files))

    def _why_no_rows(self) -> str:
        reasons, needed = self.encoded.ledger.drop_reasons, self.encoded.ledger.histograms["needed"]
        advice = "Check the input."
        if lost_to_length(reasons):
            advice = length_advice(
                needed.percentile(99), needed.percentile(100), self.recipe.options
            )
        return f"Nothing to pack: every record was dropped ({list_reasons(reasons)}). {advice}"


def _weight(tasks: Sequence[Task]) -> int:
    return sum(task.weight for task in tasks)
