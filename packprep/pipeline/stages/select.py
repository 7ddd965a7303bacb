"""The select stage, which drops copies and excluded records, holds some out, and samples.

Which documents are copies, and which are held out, is known only once all chunks are encoded. Each
step here is therefore a pass that writes every chunk's lists of records and segments anew. No token
is moved.

    --drop-duplicates, --exclude    one pass drops the copies, and the records with the listed ids
    --exclude                       one more drops whatever has the content of those records
    --validation                    two more keep one side each. See validation.py
    --max-tokens                    a last one keeps a sample of the training side. See cap.py

A copy or an excluded record keeps the hash of its content as its `detail` in documents.parquet.
So even a later repacking, which no longer has its tokens, can find its copies.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.columns import DOC_IDS, Column
from packprep.formats.segments import join_entries
from packprep.formats.statistics import CAPPED, DUPLICATE, EXCLUDED, SEEN
from packprep.images.packs import IMAGE_USE, count_distinct_bytes
from packprep.pipeline.inputs.source import Source, stop_or_warn
from packprep.pipeline.ledger import Ledger
from packprep.pipeline.options import Options
from packprep.pipeline.progress import Advance
from packprep.pipeline.runtime.tasks import Runtime, Task, clear_thread_cache, thread_cached
from packprep.pipeline.runtime.work import SIFT, read_shared, write_shared
from packprep.pipeline.stages.cap import choose_threshold, sample_keys
from packprep.pipeline.stages.chunk_files import (
    CONTENT,
    CONTENTS,
    HASH_RANGES,
    IMAGE_USES,
    RECORD,
    RECORDS,
    SEGMENTS,
    TEXTS,
    EncodedChunk,
    RecordTexts,
    count_records,
    count_segments,
    describe_content,
    read_array,
    read_by_hash,
    segment_dtype,
    take_entries,
    write_by_hash,
)
from packprep.pipeline.stages.encode import EncodedInput
from packprep.pipeline.stages.excluded import no_excluded_id_found
from packprep.pipeline.stages.validation import ValidationSplit, choose_split
from packprep.storage.paths import Location

# `FindCopies` leaves this file, which has the doc ids of the copies in rising order.
_COPIES = "copies"
_DOC_ID = np.dtype("i8")


@dataclass(frozen=True)
class Selection:
    """The one or two datasets that the encoded input has become."""

    training: EncodedInput
    validation: EncodedInput | None
    # The ids that --exclude lists, but that no record has
    missing_ids: list[str]

    @property
    def sides(self) -> list[EncodedInput]:
        return [self.training, self.validation] if self.validation else [self.training]

    @property
    def held_out(self) -> int:
        return self.validation.record_count if self.validation else 0

    @property
    def measured_seq_len(self) -> int:
        """The length of row that the longest record of either side just fits into."""
        longest = max(side.ledger.min_seq_len for side in self.sides)
        return max(longest, self.training.options.max_doc_len or 2)

    def require_both_sides(self) -> None:
        """Raises if --validation has taken all of the documents, or none."""
        if self.validation is None:
            return
        size = self.validation.options.validation
        if self.held_out and not self.training.segment_count:
            raise PackprepError(
                f"--validation {size} takes all {self.held_out:,} documents, since those with the "
                "same prompt stay together. Give a smaller one."
            )
        if self.training.segment_count and not self.held_out:
            packed = self.training.ledger.kept_lengths.total()
            raise PackprepError(
                f"--validation {size} takes none of the {packed:,} documents that are packed. "
                "Give a larger share, or a count."
            )


def select_documents(
    runtime: Runtime,
    encoded: EncodedInput,
    sources: list[Source],
    excluded_ids: Sequence[str],
    scale: float = 1,
    may_lack_ids: bool = False,
) -> Selection:
    """Applies the four options. If this is a sample, the corpus is `scale` times as large."""
    options = encoded.options
    missing_ids = []
    if options.drop_duplicates or excluded_ids:
        copies = _find_copies(runtime, encoded.chunks) if options.drop_duplicates else None
        shared_ids = write_shared(runtime.work, excluded_ids) if excluded_ids else None
        encoded, named = _rewrite_chunks(runtime, encoded, _Rule(excluded_ids=shared_ids), copies)
        if excluded_ids and not named.ids and scale == 1 and options.strict and not may_lack_ids:
            raise no_excluded_id_found(excluded_ids)
        missing_ids = sorted(set(excluded_ids) - set(named.ids))
        encoded = _exclude_copies(runtime, encoded, named)
    validation = None
    if options.validation:
        split = write_shared(runtime.work, choose_split(runtime.work, encoded, sources, scale))
        validation, _ = _rewrite_chunks(runtime, encoded, _Rule(split=split, held_out=True))
        encoded, _ = _rewrite_chunks(runtime, encoded, _Rule(split=split, held_out=False))
    if options.max_tokens:
        threshold = choose_threshold(runtime.work, encoded, scale)
        if threshold is not None:
            encoded, _ = _rewrite_chunks(runtime, encoded, _Rule(capped_from=threshold))
    return Selection(encoded, validation, missing_ids)


@dataclass
class ExcludedRecords:
    """The records that --exclude has matched in one pass."""

    ids: list[str] = field(default_factory=list)
    # The contents of those that --exclude dropped, now or in an earlier build
    contents: list[str] = field(default_factory=list)
    # The id of each that had already been dropped as a copy, with its content if that is known
    earlier_copies: dict[str, str | None] = field(default_factory=dict)

    def add(self, texts: RecordTexts, indexes: list[int]) -> None:
        """Adds records of a batch, which must all have been dropped by now."""
        for index in indexes:
            record_id = texts.ids[index] if texts.ids else None
            self.ids.append((record_id or "").strip())
            content = texts.details.get(index)
            if texts.reasons[index] == EXCLUDED and content:
                self.contents.append(content)
            elif texts.reasons[index] == DUPLICATE:
                self.earlier_copies[self.ids[-1]] = content

    def update(self, other: "ExcludedRecords") -> None:
        self.ids += other.ids
        self.contents += other.contents
        self.earlier_copies |= other.earlier_copies


def _exclude_copies(
    runtime: Runtime, encoded: EncodedInput, named: ExcludedRecords
) -> EncodedInput:
    """Drops every record that has the content of one that --exclude has named."""
    any_truncated = encoded.ledger.truncated_tokens > 0
    contents = {*named.contents, *filter(None, named.earlier_copies.values())}
    copies = ExcludedRecords()
    if contents:
        rule = _Rule(excluded_contents=write_shared(runtime.work, sorted(contents)))
        encoded, copies = _rewrite_chunks(runtime, encoded, rule)
    if copies.ids:
        runtime.observer.note(
            f"--exclude also dropped the exact copies of its records: {len(copies.ids):,}."
        )

    # An original that has been truncated no longer has the content of the copy that was dropped.
    found = {*named.contents, *copies.contents}
    untraced = []
    for record_id, content in named.earlier_copies.items():
        if content is None or (any_truncated and content not in found):
            untraced.append(record_id)
    if untraced:
        stop_or_warn(
            encoded.options,
            runtime.observer.warn,
            f"--exclude: an earlier build dropped {len(untraced):,} of the records, such as "
            f"{untraced[0][:60]!r}, as copies of others, which cannot be told now and would stay. "
            "List the ids of those in their place, or build from the original files.",
        )
    return encoded


class _CopyList(NamedTuple):
    """The range of a `FindCopies` task's file that lists the copies in one chunk."""

    file: str
    start: int
    stop: int


def count_copies(runtime: Runtime, chunks: list[EncodedChunk]) -> int:
    """Returns the number of documents that --drop-duplicates would drop."""
    return sum(item.stop - item.start for lists in _find_copies(runtime, chunks) for item in lists)


def _find_copies(runtime: Runtime, chunks: list[EncodedChunk]) -> list[list[_CopyList]]:
    """Returns, for each chunk, where its copies of earlier documents are listed."""
    records = sum(chunk.records for chunk in chunks)
    shares = min(math.ceil(records / runtime.sizes.group_segments), HASH_RANGES)
    shared_chunks = write_shared(runtime.work, chunks)
    tasks = [FindCopies(shared_chunks, share, shares) for share in range(shares)]
    copies: list[list[_CopyList]] = [[] for _ in chunks]
    with runtime.observer.stage("Comparing", shares, "shares") as advance:
        for task, offsets in zip(tasks, runtime.map(tasks, advance), strict=True):
            file = f"{task.name}/{_COPIES}"
            for number in np.flatnonzero(np.diff(offsets)).tolist():
                copies[number].append(_CopyList(file, offsets[number], offsets[number + 1]))
    return copies


@dataclass(frozen=True)
class FindCopies(Task[list[int]]):
    """Finds the copies among the documents whose hashes lie in one share.

    Chunk c's copies are the entries `receipt[c]` to `receipt[c + 1]` of the task's file.
    """

    stage = SIFT
    receipt = list[int]

    # This names a shared list of all the EncodedChunks.
    chunks: str
    share: int
    shares: int

    @property
    def weight(self) -> int:
        return 1

    def run(self, work: Location, out: Path, advance: Advance) -> list[int]:
        chunks = read_shared(work, self.chunks, list[EncodedChunk])
        pieces = []
        for chunk in chunks:
            if chunk.segments:
                file = work / chunk.file(CONTENTS)
                piece = read_by_hash(file, CONTENT, self.share, self.shares)
                pieces.append(join_entries([piece], CONTENT))  # This copy can be written to.
                pieces[-1]["record"] += chunk.first_doc
        contents = join_entries(pieces, CONTENT)
        # Sorting by three keys is slow, so only those documents whose first hash recurs are sorted.
        by_hash = np.argsort(contents["hash"], kind="stable")
        equals_next = np.diff(contents["hash"][by_hash]) == 0
        recurs = np.append(equals_next, False) | np.append(False, equals_next)
        contents = take_entries(contents, by_hash[recurs[: len(by_hash)]])
        order = np.lexsort((contents["record"], contents["full_hash"], contents["hash"]))
        contents = take_entries(contents, order)
        is_copy = (np.diff(contents["hash"]) == 0) & (np.diff(contents["full_hash"]) == 0)
        copies = np.sort(contents["record"][1:][is_copy])
        (out / _COPIES).write_bytes(copies.tobytes())
        starts = np.searchsorted(copies, [chunk.first_doc for chunk in chunks])
        return [*starts.tolist(), len(copies)]


@dataclass(frozen=True, kw_only=True)
class _Rule:
    """What one pass does. Each text is the name of a shared value."""

    # It drops the records that have one of these ids, or one of these contents.
    excluded_ids: str | None = None
    excluded_contents: str | None = None
    # It keeps only the records on one side of this ValidationSplit.
    split: str | None = None
    held_out: bool = False
    # It drops the records whose `sample_keys` are at least this.
    capped_from: int | None = None


def _rewrite_chunks(
    runtime: Runtime,
    encoded: EncodedInput,
    rule: _Rule,
    copies: list[list[_CopyList]] | None = None,
) -> tuple[EncodedInput, ExcludedRecords]:
    """Runs one pass, which applies the rule and drops the copies."""
    tasks = [
        SelectRecords(
            chunk=origin.chunk,
            source_numbers=origin.source_numbers,
            options=encoded.options,
            columns=encoded.columns,
            rule=rule,
            copies=copies[number] if copies else [],
        )
        for number, origin in enumerate(encoded.origins)
    ]
    result = EncodedInput(
        options=encoded.options,
        columns=encoded.columns,
        dtypes=encoded.dtypes,
        max_token_id=encoded.max_token_id,
    )
    if not rule.held_out:
        # These were not recorded for single records, so the main dataset has them all.
        result.ledger.notes.update(encoded.ledger.notes)
        result.ledger.unread.update(encoded.ledger.unread)
        result.ledger.encoded_tokens = encoded.ledger.encoded_tokens
        result.ledger.encoded_targets = encoded.ledger.encoded_targets
    excluded = ExcludedRecords()
    with runtime.observer.stage("Selecting", len(tasks), "chunks") as advance:
        receipts = runtime.map(tasks, advance)
        for task, origin, receipt in zip(tasks, encoded.origins, receipts, strict=True):
            chunk = replace(receipt.chunk, selected_folder=task.name)
            result.add_chunk(chunk, origin.parts, receipt.part_records, receipt.ledger)
            excluded.update(receipt.excluded)
    clear_thread_cache()
    return result, excluded


@dataclass(frozen=True, kw_only=True)
class SelectReceipt:
    """What is left of one chunk. The driver fills in the chunk's `selected_folder`."""

    chunk: EncodedChunk
    part_records: list[int]
    ledger: Ledger
    excluded: ExcludedRecords


@dataclass(frozen=True, kw_only=True)
class SelectRecords(Task[SelectReceipt]):
    """Writes one chunk's lists anew.

    A record that is dropped stays in the list, with its reason. One that belongs to the other side
    of the split leaves it. Both lose their segments.
    """

    stage = SIFT
    receipt = SelectReceipt

    chunk: EncodedChunk
    # The source of each of the chunk's parts
    source_numbers: tuple[int, ...]
    options: Options
    columns: list[Column]
    rule: _Rule
    copies: list[_CopyList]

    @property
    def weight(self) -> int:
        return 1

    def run(self, work: Location, out: Path, advance: Advance) -> SelectReceipt:
        def new_file(name: str) -> Path:
            return out / f"{name}-{self.chunk.suffix}"

        ledger = Ledger()
        excluded = ExcludedRecords()
        stays = self._find_side(work)
        keeps_segments = stays.copy()
        part_records = np.zeros(len(self.source_numbers), np.int64)
        with new_file(RECORDS).open("wb") as record_file, new_file(TEXTS).open("wb") as text_file:
            for batch, records, texts in self._drop_records(work, excluded):
                keeps_segments[batch] &= records["kept"] > 0
                staying = np.flatnonzero(stays[batch])
                if len(staying):
                    records, texts = take_entries(records, staying), texts.take(staying.tolist())
                    record_file.write(records.data)
                    text_file.write(texts.to_line())
                    part_records += np.bincount(records["part"], minlength=len(part_records))
                    count_records(ledger, records, texts)

        new_numbers = np.cumsum(stays) - 1
        data = (work / self.chunk.file(SEGMENTS)).read_bytes()
        segments = np.frombuffer(data, segment_dtype(self.columns))
        record_of = segments["columns"][DOC_IDS.name]
        remaining = np.flatnonzero(keeps_segments[record_of])
        segments = take_entries(segments, remaining)
        segments["columns"][DOC_IDS.name] = new_numbers[record_of[remaining]]
        new_file(SEGMENTS).write_bytes(segments.view(np.uint8).data)
        count_segments(ledger, segments, self.options)
        chunk = replace(self.chunk, records=int(stays.sum()), segments=len(segments))

        if chunk.image_bytes:
            uses = read_by_hash(work / chunk.file(IMAGE_USES), IMAGE_USE)
            uses = uses[keeps_segments[uses["record"]]]
            uses["record"] = new_numbers[uses["record"]]
            write_by_hash(new_file(IMAGE_USES), uses)
            chunk = replace(chunk, image_bytes=count_distinct_bytes(uses))
        return SelectReceipt(
            chunk=chunk, part_records=part_records.tolist(), ledger=ledger, excluded=excluded
        )

    def _find_side(self, work: Location) -> np.ndarray:
        """Returns, for each record, whether it is on the side that this pass keeps."""
        name = self.rule.split
        if name is None:
            return np.ones(self.chunk.records, bool)
        split = thread_cached("split", name, lambda: read_shared(work, name, ValidationSplit))
        is_held_out = split.holds_out(work, self.chunk, self.source_numbers)
        return is_held_out if self.rule.held_out else ~is_held_out

    def _drop_records(
        self, work: Location, excluded: ExcludedRecords
    ) -> Iterator[tuple[slice, np.ndarray, RecordTexts]]:
        """Yields each batch's range of the chunk's records, and the batch with its drops made."""
        chunk = self.chunk
        unwanted_ids = _shared_set(work, "excluded ids", self.rule.excluded_ids)
        unwanted_contents = _shared_set(work, "excluded contents", self.rule.excluded_contents)
        is_copy = np.zeros(chunk.records, bool)
        for file, start, stop in self.copies:
            is_copy[read_array(work / file, _DOC_ID, start, stop) - chunk.first_doc] = True
        is_capped = np.zeros(chunk.records, bool)
        if self.rule.capped_from is not None:
            is_capped = sample_keys(chunk, self.options.seed) >= self.rule.capped_from
        hashes = np.zeros(chunk.records, np.uint64)
        if chunk.segments and (self.copies or unwanted_ids or unwanted_contents):
            contents = read_by_hash(work / chunk.file(CONTENTS), CONTENT)
            hashes[contents["record"]] = contents["hash"]

        batch = slice(0, 0)
        for records, texts in chunk.read_batches(work):
            batch = slice(batch.stop, batch.stop + len(records))
            records = join_entries([records], RECORD)
            matches = _find_ids(texts, unwanted_ids)
            matches += _find_contents(records, texts, hashes[batch], unwanted_contents)
            _drop(records, texts, hashes[batch], matches, EXCLUDED)
            excluded.add(texts, matches)
            _drop(records, texts, hashes[batch], np.flatnonzero(is_copy[batch]).tolist(), DUPLICATE)
            capped = np.flatnonzero(is_capped[batch] & (records["kept"] > 0)).tolist()
            _drop(records, texts, None, capped, CAPPED)
            yield batch, records, texts


def _shared_set(work: Location, slot: str, name: str | None) -> set[str]:
    return thread_cached(slot, name, lambda: read_shared(work, name, set[str]) if name else set())


def _find_ids(texts: RecordTexts, wanted: set[str]) -> list[int]:
    """Spaces around an id do not count, either here or in the file of --exclude."""
    if not (wanted and texts.ids):
        return []
    return [index for index, name in enumerate(texts.ids) if name and name.strip() in wanted]


def _find_contents(
    records: np.ndarray, texts: RecordTexts, hashes: np.ndarray, wanted: set[str]
) -> list[int]:
    if not wanted:
        return []
    packed = np.flatnonzero(records["kept"]).tolist()
    contents = {index: describe_content(hashes[index]) for index in packed}
    contents |= {index: texts.details[index] for index, why in texts.reasons.items() if why == SEEN}
    return [index for index, content in contents.items() if content in wanted]


def _drop(
    records: np.ndarray,
    texts: RecordTexts,
    hashes: np.ndarray | None,
    indexes: list[int],
    reason: str,
) -> None:
    """Marks these records as dropped. One that was dropped already keeps its reason."""
    for index in indexes:
        if reason == EXCLUDED and texts.reasons.get(index) == SEEN:
            texts.reasons[index] = reason  # A takedown must show in the ledger.
        elif index not in texts.reasons:
            texts.reasons[index] = reason
            if hashes is not None:
                texts.details[index] = describe_content(hashes.item(index))
    records["kept"][indexes] = 0
    records["needed"][indexes] = 0
