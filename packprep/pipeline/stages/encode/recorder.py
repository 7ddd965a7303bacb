"""Fits a chunk's documents to rows of one length, and writes its files and its ledger."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from packprep.errors import PackprepError
from packprep.formats.columns import DOC_IDS, DOC_OFFSETS, IMAGE_IDS, INPUT_IDS, Column, wider
from packprep.pipeline.accounting.ledger import Ledger
from packprep.pipeline.accounting.notices import BAD_RECORD, TOO_LONG
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.documents.overflow import Fitted, fit
from packprep.pipeline.documents.sharing import Sharing
from packprep.pipeline.inputs.first_records import SKIP_HINT
from packprep.pipeline.options import Options
from packprep.pipeline.shapes.fields import getter
from packprep.pipeline.stages.encode import files
from packprep.pipeline.stages.encode.batches import Batch
from packprep.pipeline.stages.encode.by_hash import write_by_hash
from packprep.pipeline.stages.encode.images import ImageCopier, distinct_bytes
from packprep.pipeline.stages.encode.items import share_within_documents
from packprep.pipeline.stages.encode.tally import tally_records, tally_segments


class RecordFault(PackprepError):
    """(part, line within it, cause). Only the driver knows how many lines came before the part."""


@dataclass(frozen=True, kw_only=True)
class Recorded:
    # Its folder and first document are for the driver to fill in.
    chunk: files.Chunk
    ledger: Ledger
    # The columns that hold more than their default, with the type that their values need
    dtypes: dict[str, str]
    top_id: int


@dataclass(frozen=True)
class Hashes:
    """Of a batch's documents, where they are needed. See identity.py."""

    contents: np.ndarray | None
    prompts: np.ndarray | None


class Recorder(ExitStack):
    """Without a per-token column among `columns`, it keeps no tokens."""

    def __init__(self, options: Options, columns: list[Column], folder: Path, suffix: int) -> None:
        super().__init__()
        self.options, self.columns, self.folder, self.suffix = options, columns, folder, suffix
        self.ledger = Ledger()
        self.records = self.segments = self.tokens = self.marks = self.top_id = 0
        self.most_sequences = 1
        self.dtypes: dict[str, str] = {}
        names = [
            files.SEGMENTS,
            files.RECORDS,
            files.TEXTS,
            *[files.MARKS] * options.share_prefixes,
            *[files.PROMPTS] * bool(options.validation),
        ]
        self.files = {name: self._open(name) for name in names}
        self.images: ImageCopier | None = None
        self.contents: list[np.ndarray] = []
        self.token_files: dict[Column, IO[Any]] = {}

    def _open(self, name: str) -> IO[Any]:
        return self.enter_context(self._path(name).open("wb"))

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}-{self.suffix}"

    def record(
        self, batch: Batch, documents: Documents, hashes: Hashes, sharing: Sharing | None
    ) -> None:
        policy = self.options.overflow_for(documents.kind)
        sharing = sharing if self.options.share_prefixes else None
        fitted = fit(documents, policy, self.options, sharing)
        self._count_problems(batch, documents, fitted)
        for column in self.columns:
            values = documents.columns.get(column.name)
            if values is not None and (column.default is None or (values != column.default).any()):
                self.dtypes[column.name] = wider(values.dtype.name, self.dtypes.get(column.name))
        self._store_segments(documents, fitted, sharing)
        self._store_tokens(documents)
        self._store_records(batch, documents, fitted, hashes)

    def finish(self) -> Recorded:
        if self.contents:
            write_by_hash(self._path(files.CONTENTS), np.concatenate(self.contents))
        uses = self.images.uses() if self.images else np.empty(0, files.IMAGE_USE)
        if len(uses):
            write_by_hash(self._path(files.USES), uses)
        chunk = files.Chunk(
            folder="",
            suffix=self.suffix,
            records=self.records,
            segments=self.segments,
            marks=self.marks,
            image_bytes=distinct_bytes(uses),
            most_sequences=self.most_sequences,
            token_columns={column.name: column.dtype for column in self.token_files},
        )
        return Recorded(chunk=chunk, ledger=self.ledger, dtypes=self.dtypes, top_id=self.top_id)

    def _count_problems(self, batch: Batch, documents: Documents, fitted: Fitted) -> None:
        """A corpus may take hours, so a bad record that is all that is wrong stops it at once."""
        bad, problems = documents.unusable, documents.problems
        is_corpus = documents.kind == "text"
        if bad and is_corpus and not problems and self.options.on_bad_record == "error":
            first = min(bad)
            cause = f"{as_sentence(bad[first])} {SKIP_HINT}"
            raise RecordFault(batch.parts[first], batch.lines[first], cause)
        too_long = np.count_nonzero(fitted.overlong & (fitted.kept == 0))
        counts = Counter({BAD_RECORD: len(bad), TOO_LONG: int(too_long)})
        for problem, indexes in problems.items():
            counts[problem.what] += len(indexes)
        self.ledger.problems += counts

    def _store_segments(
        self, documents: Documents, fitted: Fitted, sharing: Sharing | None
    ) -> None:
        sequences, docs = fitted.sequences, documents.owners[fitted.sequences]
        segments = np.zeros(len(docs), files.segment_dtype(self.columns))
        segments["start"] = documents.tokens.bounds[sequences] + fitted.offsets
        segments["length"] = fitted.lengths
        segments["first"] = np.diff(docs, prepend=-1) > 0
        if not documents.apart:
            segments["sequence"] = sequences - documents.first_sequences[docs]
        own = segments["columns"]
        for column in self.columns:
            if column.per == "segment":
                values = documents.columns.get(column.name)
                own[column.name] = (column.default or 0) if values is None else values[sequences]
        own[DOC_IDS.name] = self.records + documents.records[docs]
        own[DOC_OFFSETS.name] += fitted.offsets  # Beyond what an earlier build cut from the start
        if sharing:
            marks = share_within_documents(
                segments, sharing, documents.apart, self.options, self.marks
            )
            self.files[files.MARKS].write(np.array(marks, files.MARK))
            self.marks += len(marks)
        elif self.options.share_prefixes:
            segments["least"], segments["first_mark"] = fitted.lengths, self.marks
        if IMAGE_IDS.name in documents.columns and IMAGE_IDS in self.columns:
            self.images = self.images or ImageCopier(self._open(files.IMAGES))
            self.images.copy(documents, segments)
        segments["start"] += self.tokens
        self.files[files.SEGMENTS].write(segments.view(np.uint8))
        self.segments += len(segments)
        self.most_sequences = max(self.most_sequences, int(segments["sequence"].max(initial=0)) + 1)
        tally_segments(self.ledger, segments, self.options.align)

    def _store_tokens(self, documents: Documents) -> None:
        ids = documents.tokens.ids
        given = documents.columns | {INPUT_IDS.name: ids}
        for column in self.columns:
            if column.per == "token" and column.name in (INPUT_IDS.name, *self.dtypes):
                default = partial(np.full, fill_value=column.default or 0, dtype=column.dtype)
                if column not in self.token_files:
                    self.token_files[column] = self._open(f"column{len(self.token_files)}")
                    self.token_files[column].write(default(self.tokens))
                values = given[column.name] if column.name in given else default(len(ids))
                self.token_files[column].write(np.ascontiguousarray(values, column.dtype))
        if INPUT_IDS in self.columns:  # Not narrowed, so the ids may be of any size.
            self.top_id = max(self.top_id, int(ids.max(initial=0)))
        self.tokens += len(ids)

    def _store_records(
        self, batch: Batch, documents: Documents, fitted: Fitted, hashes: Hashes
    ) -> None:
        own, shape = documents.records, batch.source.shape
        records = np.zeros(len(batch.values), files.RECORD)
        records["part"], records["line"] = batch.parts, batch.lines
        records["length"][own] = documents.per_document(np.add, documents.tokens.lengths)
        records["kept"][own] = fitted.kept
        records["needed"][own] = fitted.needed_seq_len * fitted.usable
        records["sequences"][own] = documents.sequence_counts
        if hashes.prompts is not None:
            prompts = np.zeros(len(records), hashes.prompts.dtype)
            prompts[own] = hashes.prompts
            self.files[files.PROMPTS].write(prompts.tobytes())
        if hashes.contents is not None:
            contents = np.empty(len(own), files.CONTENT)
            contents["hash"], contents["more"] = hashes.contents.T
            contents["record"] = self.records + own
            self.contents.append(contents[fitted.kept > 0])
        reasons = {int(own[doc]): why for doc, why in fitted.dropped.items()}
        reasons |= dict.fromkeys(documents.unusable, BAD_RECORD)
        details = documents.skipped | documents.unusable
        texts = files.RecordTexts(len(records), documents.kind, None, reasons, details)
        texts.problems = list(documents.problems.items())
        if history := documents.history:
            texts.sources, texts.source_codes = _coded(history.sources)
            records["line"], records["length"] = history.lines, history.lengths
            texts.ids, texts.details = history.ids, history.details
            reasons |= history.reasons
        elif shape and "id" in shape.columns:
            ids = map(getter(shape.columns["id"]), batch.values)
            texts.ids = [None if value is None else str(value) for value in ids]
        self.files[files.RECORDS].write(records)
        self.files[files.TEXTS].write(msgspec.json.encode(texts) + b"\n")
        self.records += len(records)
        tally_records(self.ledger, records, texts)
        if documents.apart:
            self.ledger.divided_chats += int((documents.sequence_counts > 1).sum())
        self.ledger.notes.update(documents.notes)
        self.ledger.unread.update(documents.unread)


def _coded(values: list[str]) -> tuple[list[str], list[int]]:
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return list(codes), [codes[value] for value in values]


def as_sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else text + "."
