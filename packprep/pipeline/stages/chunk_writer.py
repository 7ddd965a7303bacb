"""Fits a chunk's documents to rows of one length, and writes its working files and its ledger.

chunk_files.py describes the files. A build has one writer for each chunk. A plan has one for each
row length, and those keep no tokens.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from packprep.formats.columns import (
    DOC_IDS,
    DOC_OFFSETS,
    IMAGE_IDS,
    INPUT_IDS,
    Column,
    compared_columns,
    wider_dtype,
)
from packprep.formats.statistics import FILTERED
from packprep.images.packs import ImageCopier, count_distinct_bytes
from packprep.pipeline.documents.document import Conversion, Documents
from packprep.pipeline.documents.fitting import Fitted, fit_documents
from packprep.pipeline.ledger import BAD_RECORD, INFILLED, Ledger
from packprep.pipeline.options import Options
from packprep.pipeline.stages.chunk_files import (
    CONTENT,
    CONTENTS,
    IMAGE_FILES,
    IMAGE_USES,
    PREFIX_HASHES,
    PROMPTS,
    RECORD,
    RECORDS,
    SEGMENTS,
    TEXTS,
    EncodedChunk,
    RecordTexts,
    count_records,
    count_segments,
    describe_content,
    segment_dtype,
    write_by_hash,
)
from packprep.prefixes.bundles import share_within_documents
from packprep.prefixes.sharing import PrefixFinder


@dataclass(frozen=True, kw_only=True)
class EncodedBatch:
    """A batch of records after tokenizing, and what the options need to know of it."""

    documents: Documents
    # For each record: its part of the chunk, its line within that part, and its id
    parts: np.ndarray
    lines: np.ndarray
    ids: list[str | None] | None
    # These are None unless the options need them.
    content_hashes: np.ndarray | None
    prompt_hashes: np.ndarray | None
    sharing: PrefixFinder | None


def find_prefixes(
    documents: Documents, conversion: Conversion, all_options: Sequence[Options]
) -> PrefixFinder | None:
    """Returns what finds the documents' common starts, if any of the options shares them."""
    # Without a mask every token is a target, and so none can be shared.
    if documents.mask is None or not any(options.share_prefixes for options in all_options):
        return None
    return PrefixFinder(documents, compared_columns(conversion.kept))


@dataclass(frozen=True, kw_only=True)
class WrittenChunk:
    """What a writer has left. The driver fills in the chunk's folder and its first doc id."""

    chunk: EncodedChunk
    ledger: Ledger
    # The columns that hold more than their default, each with the type that its values need
    dtypes: dict[str, str]
    max_token_id: int


class ChunkWriter:
    """Writes one chunk into `folder`, a batch at a time. Only the given columns are stored."""

    def __init__(
        self, options: Options, columns: list[Column], folder: Path, suffix: int, stack: ExitStack
    ) -> None:
        """The files stay open until `stack` is closed."""
        self._options = options
        self._columns = columns
        self._folder = folder
        self._suffix = suffix
        self._stack = stack

        self._ledger = Ledger()
        self._record_count = 0
        self._segment_count = 0
        self._token_count = 0
        self._prefix_hash_count = 0
        self._most_sequences = 1
        self._max_token_id = 0
        self._dtypes: dict[str, str] = {}

        self._files = {name: self._open(name) for name in (SEGMENTS, RECORDS, TEXTS)}
        if options.share_prefixes:
            self._files[PREFIX_HASHES] = self._open(PREFIX_HASHES)
        if options.validation:
            self._files[PROMPTS] = self._open(PROMPTS)
        self._token_files: dict[Column, IO[bytes]] = {}
        self._images: ImageCopier | None = None
        self._contents: list[np.ndarray] = []

    def write(self, batch: EncodedBatch) -> Fitted:
        """Returns what became of the batch's documents."""
        documents = batch.documents
        sharing = batch.sharing if self._options.share_prefixes else None
        fitted = fit_documents(
            documents, self._options.overflow_for(documents.kind), self._options, sharing
        )
        self._widen_dtypes(documents)
        self._write_segments(documents, fitted, sharing)
        self._write_tokens(documents)
        self._write_hashes(batch, fitted)
        self._write_records(batch, fitted)
        self._count_findings(documents, fitted)
        self._token_count += len(documents.tokens.ids)
        self._record_count += len(batch.lines)
        return fitted

    def finish(self) -> WrittenChunk:
        """Writes the files that are sorted by hash, and returns what was written."""
        if self._contents:
            write_by_hash(self._path(CONTENTS), np.concatenate(self._contents))
        image_bytes = 0
        if self._images:
            uses = self._images.uses()
            write_by_hash(self._path(IMAGE_USES), uses)
            image_bytes = count_distinct_bytes(uses)
        chunk = EncodedChunk(
            folder="",
            suffix=self._suffix,
            records=self._record_count,
            segments=self._segment_count,
            prefix_hashes=self._prefix_hash_count,
            image_bytes=image_bytes,
            most_sequences=self._most_sequences,
            token_columns={column.name: column.dtype for column in self._token_files},
        )
        return WrittenChunk(
            chunk=chunk, ledger=self._ledger, dtypes=self._dtypes, max_token_id=self._max_token_id
        )

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}-{self._suffix}"

    def _open(self, name: str) -> IO[bytes]:
        return self._stack.enter_context(self._path(name).open("wb"))

    def _widen_dtypes(self, documents: Documents) -> None:
        for column in self._columns:
            values = documents.columns.get(column.name)
            if values is not None and (column.default is None or (values != column.default).any()):
                self._dtypes[column.name] = wider_dtype(
                    values.dtype.name, self._dtypes.get(column.name)
                )

    def _write_segments(
        self, documents: Documents, fitted: Fitted, sharing: PrefixFinder | None
    ) -> None:
        segments = self._make_segments(documents, fitted)
        if self._options.share_prefixes:
            hashes = share_within_documents(
                segments, sharing, documents.apart, self._options.row_capacity, self._options.align
            )
            segments["first_hash"] += self._prefix_hash_count
            self._files[PREFIX_HASHES].write(hashes.data)
            self._prefix_hash_count += len(hashes)
        if IMAGE_IDS in self._columns and IMAGE_IDS.name in documents.columns:
            self._images = self._images or ImageCopier(self._open(IMAGE_FILES))
            self._images.copy(segments, documents.columns[IMAGE_IDS.name], documents.read_image)

        segments["start"] += self._token_count
        self._files[SEGMENTS].write(segments.view(np.uint8).data)
        self._segment_count += len(segments)
        largest_item = int(segments["index_in_item"].max(initial=0)) + 1
        self._most_sequences = max(self._most_sequences, largest_item)
        count_segments(self._ledger, segments, self._options)

    def _make_segments(self, documents: Documents, fitted: Fitted) -> np.ndarray:
        """Returns the batch's segments, whose starts count from the batch's first token."""
        sequences = fitted.sequences
        document_of = documents.owners[sequences]
        segments = np.zeros(len(sequences), segment_dtype(self._columns))
        segments["start"] = documents.tokens.bounds[sequences] + fitted.offsets
        segments["length"] = fitted.lengths
        segments["starts_document"] = np.diff(document_of, prepend=-1) > 0
        if not documents.apart:
            segments["index_in_item"] = sequences - documents.first_sequences[document_of]

        columns = segments["columns"]
        for column in self._columns:
            if column.per == "segment" and column.name in documents.columns:
                columns[column.name] = documents.columns[column.name][sequences]
            elif column.per == "segment" and column.default:
                columns[column.name] = column.default
        columns[DOC_IDS.name] = self._record_count + documents.records[document_of]
        # A repacked document already has an offset, if an earlier build cut its start.
        columns[DOC_OFFSETS.name] += fitted.offsets
        return segments

    def _write_tokens(self, documents: Documents) -> None:
        ids = documents.tokens.ids
        batch_columns = documents.columns | {INPUT_IDS.name: ids}
        for column in self._columns:
            is_in_use = column.name == INPUT_IDS.name or column.name in self._dtypes
            if column.per != "token" or not is_in_use:
                continue
            if column not in self._token_files:
                # The earlier batches held only the column's default.
                self._token_files[column] = self._open(f"column{len(self._token_files)}")
                self._token_files[column].write(_defaults(column, self._token_count).data)
            values = batch_columns.get(column.name)
            if values is None:
                values = _defaults(column, len(ids))
            self._token_files[column].write(np.ascontiguousarray(values, column.dtype).data)
        # Ids that are stored in a narrower type came from the tokenizer, and need no check.
        if INPUT_IDS in self._columns:
            self._max_token_id = max(self._max_token_id, int(ids.max(initial=0)))

    def _write_hashes(self, batch: EncodedBatch, fitted: Fitted) -> None:
        record_of = batch.documents.records
        if batch.prompt_hashes is not None:
            prompts = np.zeros(len(batch.lines), batch.prompt_hashes.dtype)
            prompts[record_of] = batch.prompt_hashes
            self._files[PROMPTS].write(prompts.tobytes())
        if batch.content_hashes is not None:
            contents = np.empty(len(record_of), CONTENT)
            contents["hash"], contents["full_hash"] = batch.content_hashes.T
            contents["record"] = self._record_count + record_of
            self._contents.append(contents[fitted.kept > 0])

    def _write_records(self, batch: EncodedBatch, fitted: Fitted) -> None:
        documents = batch.documents
        # A record that could not be read has no document, and keeps its zeros.
        record_of = documents.records
        records = np.zeros(len(batch.lines), RECORD)
        records["part"] = batch.parts
        records["line"] = batch.lines
        records["length"][record_of] = documents.per_document(np.add, documents.tokens.lengths)
        records["kept"][record_of] = fitted.kept
        records["needed"][record_of] = np.where(fitted.usable, fitted.needed_seq_len, 0)
        records["sequences"][record_of] = documents.sequence_counts

        reasons = {int(record_of[document]): reason for document, reason in fitted.dropped.items()}
        reasons |= dict.fromkeys(documents.filtered, FILTERED)
        infilled = {
            int(record_of[documents.owners[sequence]]): INFILLED
            for sequence in documents.example_lengths
        }
        texts = RecordTexts(
            count=len(records),
            kind=documents.kind,
            ids=batch.ids,
            reasons=reasons | dict.fromkeys(documents.unusable, BAD_RECORD),
            details=infilled | documents.skipped | documents.unusable,
            problems=list(documents.problems.items()),
        )
        history = documents.history
        if history:
            # A repacked record stays as the build that first read it described it.
            records["line"] = history.lines
            records["length"] = history.lengths
            texts.ids = history.ids
            texts.reasons |= history.reasons
            texts.details = dict(history.details)
            for document in documents.seen:
                # With this, --exclude can still find the copies of a record that was seen.
                assert batch.content_hashes is not None
                content = describe_content(batch.content_hashes[document, 0])
                texts.details[int(record_of[document])] = content
            codes = {path: code for code, path in enumerate(dict.fromkeys(history.sources))}
            texts.sources = list(codes)
            texts.source_codes = [codes[path] for path in history.sources]
        self._files[RECORDS].write(records.data)
        self._files[TEXTS].write(texts.to_line())
        count_records(self._ledger, records, texts)

    def _count_findings(self, documents: Documents, fitted: Fitted) -> None:
        """Counts what the build may stop at or warn of."""
        ledger = self._ledger
        ledger.bad_records += len(documents.unusable)
        ledger.too_long_records += int(np.count_nonzero(fitted.overlong & (fitted.kept == 0)))
        for problem, records in documents.problems.items():
            if records:
                ledger.problems[problem.what] += len(records)
        ledger.notes.update(documents.notes)
        ledger.unread.update(documents.unread)
        tokens, mask = len(documents.tokens.ids), documents.mask
        ledger.encoded_tokens += tokens
        ledger.encoded_targets += (
            max(tokens - len(fitted.lengths), 0) if mask is None else int(np.count_nonzero(mask))
        )
        if documents.apart and documents.kind != "text":
            ledger.divided_chats += int(np.count_nonzero(documents.sequence_counts > 1))


def _defaults(column: Column, count: int) -> np.ndarray:
    return np.full(count, column.default or 0, column.dtype)
