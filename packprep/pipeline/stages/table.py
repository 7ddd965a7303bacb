"""Writes documents.parquet, the table that says what became of every record.

A record's line in the table joins what its chunk knows of it with the rows that the pack stage put
it in. That takes many reads, so tasks write parts of about a million records side by side. Most
datasets have one part, which is the table. Otherwise one more task joins the parts.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from packprep.formats.checksums import compute_block_checksums
from packprep.formats.manifest import CHECKSUMS, DOCUMENTS
from packprep.formats.segments import sorted_distinct
from packprep.formats.statistics import FATES
from packprep.pipeline.ledger import InputLedger
from packprep.pipeline.progress import Advance
from packprep.pipeline.runtime.tasks import Runtime, Task
from packprep.pipeline.runtime.work import WRITE, remove_files
from packprep.pipeline.stages.chunk_files import ChunkOrigin, RecordTexts, read_array
from packprep.pipeline.stages.encode import EncodedInput
from packprep.pipeline.stages.pack import DOC_ROW, DOC_ROWS, PackedGroup
from packprep.storage.checksum import FileInfo, describe_file
from packprep.storage.paths import Location

# Every function here imports pyarrow itself, since that would slow the start of every build.
if TYPE_CHECKING:
    import pyarrow as pa

    from packprep.formats.documents import DocumentRows


@dataclass(frozen=True)
class TableReceipt:
    """A table or a part of one, and what it says of each input as that was typed."""

    file: FileInfo
    inputs: dict[str, InputLedger]


class TableWriter:
    """Starts the table's tasks, which then run beside those of the shards."""

    def __init__(self, runtime: Runtime, encoded: EncodedInput, groups: list[PackedGroup]) -> None:
        self._work = runtime.work
        self._joined_parts: list[str] = []
        parts = _make_part_tasks(_find_row_lists(encoded, groups), runtime.sizes.table_records)
        self._receipts = runtime.map(parts, lambda amount: None)
        # The table and its checksums will lie in this folder among the working files.
        self.folder = parts[0].name
        if len(parts) > 1:
            inputs: dict[str, InputLedger] = defaultdict(InputLedger)
            for receipt in self._receipts:
                for name, ledger in receipt.inputs.items():
                    inputs[name].update(ledger)
            self._joined_parts = [f"{part.name}/{DOCUMENTS}" for part in parts]
            join = JoinTable(self._joined_parts, inputs)
            self._receipts = runtime.map([join], lambda amount: None)
            self.folder = join.name

    def finish(self) -> tuple[FileInfo, dict[str, InputLedger]]:
        """Waits for the table, and returns its file and what it says of each input."""
        (receipt,) = self._receipts
        remove_files(self._work, self._joined_parts)
        return receipt.file, receipt.inputs


def count_fates(runtime: Runtime, encoded: EncodedInput, groups: list[PackedGroup]) -> InputLedger:
    """Returns what the table would say of all the records, without writing it."""
    inputs: dict[str, InputLedger] = defaultdict(InputLedger)
    for packed in _find_row_lists(encoded, groups):
        records = packed.origin.chunk.read_records(runtime.work)
        record_of_segment, _ = _read_row_lists(runtime.work, packed)
        fates = _decide_fates(records, np.bincount(record_of_segment, minlength=len(records)))
        _count_by_input(inputs, packed.origin, records, fates)
    return InputLedger.sum(inputs.values())


class _DocRowList(NamedTuple):
    """The range of a pack task's DOC_ROWS that lists the segments of one chunk."""

    folder: str
    start: int
    stop: int
    # The task numbers its rows from 0, and the dataset from this.
    first_row: int


@dataclass(frozen=True)
class _PackedChunk:
    """A chunk, and where the rows of its segments are listed."""

    origin: ChunkOrigin
    row_lists: list[_DocRowList]


def _find_row_lists(encoded: EncodedInput, groups: list[PackedGroup]) -> list[_PackedChunk]:
    row_lists = defaultdict(list)  # By the chunk's first doc id
    first_row = 0
    for task, receipt in groups:
        for chunk, (start, stop) in zip(task.block, pairwise(receipt.chunk_offsets), strict=True):
            if start < stop:
                row_lists[chunk.first_doc].append(_DocRowList(task.name, start, stop, first_row))
        first_row += receipt.ledger.rows

    return [
        _PackedChunk(origin, row_lists[origin.chunk.first_doc])
        for origin in encoded.origins
        if origin.chunk.records
    ]


def _make_part_tasks(chunks: list[_PackedChunk], part_records: int) -> list["WriteTablePart"]:
    parts = groupby(chunks, lambda chunk: chunk.origin.chunk.first_doc // part_records)
    return [WriteTablePart(list(part)) for _, part in parts]


@dataclass(frozen=True)
class WriteTablePart(Task[TableReceipt]):
    """Writes the table of some consecutive chunks."""

    stage = WRITE
    receipt = TableReceipt

    chunks: list[_PackedChunk]

    @property
    def weight(self) -> int:
        return 0

    def run(self, work: Location, out: Path, advance: Advance) -> TableReceipt:
        from packprep.formats.documents import write_documents

        inputs: dict[str, InputLedger] = defaultdict(InputLedger)
        write_documents(out / DOCUMENTS, self._describe_records(work, inputs))
        return TableReceipt(_write_checksums(out), inputs)

    def _describe_records(
        self, work: Location, inputs: dict[str, InputLedger]
    ) -> Iterator["DocumentRows"]:
        """Yields the table's lines a batch at a time, and counts them into the defaultdict."""
        for packed in self.chunks:
            origin = packed.origin
            located = _locate_records(work, packed)
            start = 0
            for records, texts in origin.chunk.read_batches(work):
                batch = located.slice(start, start + len(records))
                fates = _decide_fates(records, batch.segment_counts)
                _count_by_input(inputs, origin, records, fates)
                yield _describe_batch(origin, records, texts, fates, batch)
                start += len(records)


@dataclass(frozen=True)
class _RecordRows:
    """The rows of some consecutive records. Record r lies in `rows[offsets[r]:offsets[r + 1]]`."""

    first_doc: int
    segment_counts: np.ndarray
    rows: np.ndarray
    offsets: np.ndarray

    def slice(self, start: int, stop: int) -> "_RecordRows":
        offsets = self.offsets[start : stop + 1]
        return replace(
            self,
            first_doc=self.first_doc + start,
            segment_counts=self.segment_counts[start:stop],
            rows=self.rows[offsets[0] : offsets[-1]],
            offsets=offsets - offsets[0],
        )


def _read_row_lists(work: Location, packed: _PackedChunk) -> tuple[np.ndarray, np.ndarray]:
    """Returns the record and the row of each of a chunk's segments, in no particular order."""
    chunk = packed.origin.chunk
    record_pieces, row_pieces = [np.arange(0)], [np.arange(0)]
    for folder, start, stop, first_row in packed.row_lists:
        entries = read_array(work / folder / DOC_ROWS, DOC_ROW, start, stop)
        record_pieces.append(entries["doc"] - chunk.first_doc)
        row_pieces.append(entries["row"] + first_row)
    return np.concatenate(record_pieces), np.concatenate(row_pieces)


def _locate_records(work: Location, packed: _PackedChunk) -> _RecordRows:
    chunk = packed.origin.chunk
    records, rows = _read_row_lists(work, packed)
    segment_counts = np.bincount(records, minlength=chunk.records)

    # A record and a row make one number here, which sorts several times faster than the pair.
    row_limit = rows.max(initial=0) + 1
    records, rows = np.divmod(sorted_distinct(records * row_limit + rows), row_limit)
    offsets = np.append(0, np.cumsum(np.bincount(records, minlength=chunk.records)))
    return _RecordRows(chunk.first_doc, segment_counts, rows, offsets)


def _decide_fates(records: np.ndarray, segment_counts: np.ndarray) -> np.ndarray:
    """Returns each record's index in FATES. A worse fate replaces a milder one."""
    fates = np.full(len(records), FATES.index("packed"))
    fates[segment_counts > records["sequences"]] = FATES.index("split")
    fates[records["kept"] < records["length"]] = FATES.index("truncated")
    fates[records["kept"] == 0] = FATES.index("dropped")
    return fates


def _count_by_input(
    inputs: dict[str, InputLedger], origin: ChunkOrigin, records: np.ndarray, fates: np.ndarray
) -> None:
    # A part's records are adjacent, and so are the parts of one input.
    parts, counts = np.unique(records["part"], return_counts=True)
    part_counts = zip(parts.tolist(), counts.tolist(), strict=True)
    batch = slice(0, 0)
    for name, members in groupby(part_counts, lambda member: origin.parts[member[0]].input_name):
        batch = slice(batch.stop, batch.stop + sum(count for _, count in members))
        ledger = inputs[name]
        fate_counts = np.bincount(fates[batch], minlength=len(FATES)).tolist()
        ledger.fates.update(dict(zip(FATES, fate_counts, strict=True)))
        kept = records["kept"][batch]
        ledger.input_tokens += int(records["length"][batch].sum())
        ledger.kept_tokens += int(kept.sum())
        ledger.tokens_in_split_documents += int(kept[fates[batch] == FATES.index("split")].sum())


def _describe_batch(
    origin: ChunkOrigin,
    records: np.ndarray,
    texts: RecordTexts,
    fates: np.ndarray,
    located: _RecordRows,
) -> "DocumentRows":
    from packprep.formats.documents import DocumentRows

    if texts.sources and texts.source_codes:
        # A repacked record names the file and the line that it first came from.
        numbers, codes = np.unique(texts.source_codes, return_inverse=True)
        paths = [texts.sources[number] for number in numbers]
        lines = records["line"]
    else:
        numbers, codes = np.unique(records["part"], return_inverse=True)
        parts = [origin.parts[number] for number in numbers]
        paths = [part.path for part in parts]
        lines = records["line"] + np.array([part.lines_before for part in parts], np.int64)[codes]
    return DocumentRows(
        first_doc=located.first_doc,
        sources=paths,
        source_codes=codes,
        lines=lines,
        ids=texts.ids,
        kind=texts.kind,
        lengths=records["length"],
        packed=records["kept"],
        fates=fates,
        reasons=texts.reasons,
        details=texts.details,
        rows=located.rows,
        row_bounds=located.offsets,
    )


@dataclass(frozen=True)
class JoinTable(Task[TableReceipt]):
    """Joins the parts into one file.

    pyarrow writes a file with one thread, and no other worker can help. So the next row group is
    decoded in a second thread, and the encodings are the ones that are quickest to write.
    """

    stage = WRITE
    receipt = TableReceipt

    parts: list[str]
    # The sum of the parts' ledgers, which the receipt passes on
    inputs: dict[str, InputLedger]

    @property
    def weight(self) -> int:
        return 0

    def run(self, work: Location, out: Path, advance: Advance) -> TableReceipt:
        import pyarrow.parquet as pq

        repetitive = ["source", "kind", "fate", "reason"]
        numbers = ["doc_id", "line", "length", "packed_length", "rows.list.element"]
        row_groups = _read_row_groups([work / part for part in self.parts], repetitive)
        row_group = next(row_groups, None)
        assert row_group is not None
        writer = pq.ParquetWriter(
            out / DOCUMENTS,
            row_group.schema,
            store_schema=False,  # Readers are to see plain strings, not dictionaries.
            compression="zstd",
            use_dictionary=repetitive,
            column_encoding=dict.fromkeys(numbers, "DELTA_BINARY_PACKED"),
            write_statistics=["doc_id", "source"],
            write_batch_size=1 << 14,
        )
        with writer, ThreadPoolExecutor(1) as reader:
            while row_group is not None:
                following = reader.submit(next, row_groups, None)
                writer.write_table(row_group)
                row_group = following.result()
        return TableReceipt(_write_checksums(out), self.inputs)


def _read_row_groups(files: Iterable[Location], as_dictionaries: list[str]) -> Iterator["pa.Table"]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for file in files:
        source = pa.BufferReader(file.read_bytes())
        part = pq.ParquetFile(source, read_dictionary=as_dictionaries, pre_buffer=False)
        for index in range(part.num_row_groups):
            yield part.read_row_group(index, use_threads=False)


def _write_checksums(folder: Path) -> FileInfo:
    """Leaves the table's list for checksums.bin beside it, and returns its manifest entry."""
    info = describe_file(folder / DOCUMENTS)
    checksums = np.concatenate(list(compute_block_checksums(folder, info)))
    (folder / CHECKSUMS).write_bytes(checksums.data)
    return info
