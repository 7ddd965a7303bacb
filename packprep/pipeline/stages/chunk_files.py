"""The working files that the encode stage leaves for one chunk, and that later stages read.

    segments       an entry of `segment_dtype` for each segment
    records        a RECORD for each record that was read
    texts          a JSON line of `RecordTexts` for each batch of records
    uses           an IMAGE_USE for each image that a segment shows, sorted by hash

    column0, ...   for each per-token column, the values of all documents end to end
    images         the image files, end to end
    contents       a CONTENT for each document, sorted by hash, if copies are to be found
    prompts        a PROMPT_HASHES for each record, if some are to be held out
    prefixes       the hashes of each item's first tokens, if prefixes are to be shared
    outlines       each batch without its tokens, if the build may stop at long records

The select stage writes the first four anew, and leaves the others where they are.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from packprep.formats.columns import PREFIX_LENGTHS, Column
from packprep.pipeline.documents.fitting import aligned
from packprep.pipeline.ledger import Ledger, Problem
from packprep.pipeline.options import Options
from packprep.prefixes.bundles import SHARING_FIELDS
from packprep.storage.paths import Location, read_range

SEGMENTS = "segments"
RECORDS = "records"
TEXTS = "texts"
IMAGE_USES = "uses"
IMAGE_FILES = "images"
CONTENTS = "contents"
PROMPTS = "prompts"
PREFIX_HASHES = "prefixes"
OUTLINES = "outlines"

RECORD = np.dtype(
    [
        # The part of the chunk that it was read from, and its line within that part
        ("part", "i4"),
        ("line", "i8"),
        # Its tokens, and those of them that are packed
        ("length", "i8"),
        ("kept", "i8"),
        # The seq_len that keeps it whole, or 0 if it is of no use at any length
        ("needed", "i8"),
        ("sequences", "i4"),
    ]
)
# The first hash covers a document's tokens and images. Copies agree in the second too.
CONTENT = np.dtype([("hash", "u8"), ("full_hash", "u8"), ("record", "i8")])


def segment_dtype(columns: Sequence[Column]) -> np.dtype:
    """Returns the type of a segment's entry, which the stages pass on in place of its tokens.

    Segments that must share a row, such as the two sides of a pair, are adjacent and form an item.
    """
    fields: list[Any] = [
        # Its range of the chunk's tokens
        ("start", "i8"),
        ("length", "i8"),
        ("index_in_item", "u4"),
        # The pack stage fills in the chunk's number within its block.
        ("chunk", "u2"),
        ("starts_document", "?"),
    ]
    if PREFIX_LENGTHS in columns:
        fields += SHARING_FIELDS
    per_segment = [(column.name, column.dtype) for column in columns if column.per == "segment"]
    return np.dtype([*fields, ("columns", per_segment)])


class RecordTexts(msgspec.Struct):
    """What is known of a batch's records, but does not fit into a RECORD."""

    count: int
    kind: str
    ids: list[str | None] | None
    # Few records are dropped, so their reasons and details go by their indexes.
    reasons: dict[int, str]
    details: dict[int, str]
    # Each problem, with the indexes of the records that have it
    problems: list[tuple[Problem, list[int]]]
    # A repacked record first came from the file `sources[source_codes[index]]`.
    sources: list[str] | None = None
    source_codes: list[int] | None = None

    def take(self, indexes: list[int]) -> "RecordTexts":
        """Returns the texts of these records alone, numbered anew from 0."""
        if len(indexes) == self.count:
            return self
        new_index = {old: new for new, old in enumerate(indexes)}

        def renumber(texts: dict[int, str]) -> dict[int, str]:
            return {new_index[old]: texts[old] for old in sorted(texts.keys() & new_index)}

        problems = []
        for problem, affected in self.problems:
            problems.append((problem, [new_index[old] for old in affected if old in new_index]))
        return RecordTexts(
            count=len(indexes),
            kind=self.kind,
            ids=self.ids and [self.ids[old] for old in indexes],
            reasons=renumber(self.reasons),
            details=renumber(self.details),
            problems=problems,
            sources=self.sources,
            source_codes=self.source_codes and [self.source_codes[old] for old in indexes],
        )

    def to_line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


@dataclass(frozen=True, kw_only=True)
class EncodedChunk:
    """Where a chunk's working files lie, and how much they hold."""

    folder: str
    # The folder of the files that the select stage has written anew, if it has
    selected_folder: str = ""
    # This ends each file's name, since one folder may have several sets of files.
    suffix: int = 0
    # The doc id of its first record. Within its files, records are numbered from 0.
    first_doc: int = 0
    records: int = 0
    segments: int
    prefix_hashes: int = 0
    image_bytes: int = 0
    # The most segments that any one item has
    most_sequences: int
    # The per-token columns that it has a file of, each with the type of its values there
    token_columns: dict[str, str]

    def file(self, name: str) -> str:
        """Returns the path of one of its files among the working files."""
        is_rewritten = self.selected_folder and name in (SEGMENTS, RECORDS, TEXTS, IMAGE_USES)
        return f"{self.selected_folder if is_rewritten else self.folder}/{name}-{self.suffix}"

    def token_files(self) -> dict[str, str]:
        """Returns the path of each per-token column's file."""
        return {name: self.file(f"column{n}") for n, name in enumerate(self.token_columns)}

    def read_records(self, work: Location) -> np.ndarray:
        return np.frombuffer((work / self.file(RECORDS)).read_bytes(), RECORD)

    def read_batches(self, work: Location) -> Iterator[tuple[np.ndarray, RecordTexts]]:
        """Yields its records with their texts, a batch at a time."""
        with (
            (work / self.file(TEXTS)).open("rb") as lines,
            (work / self.file(RECORDS)).open("rb") as records,
        ):
            for line in lines:
                texts = msgspec.json.decode(line, type=RecordTexts)
                yield np.frombuffer(records.read(texts.count * RECORD.itemsize), RECORD), texts


@dataclass(frozen=True, kw_only=True)
class PartOrigin:
    """Where one part of a chunk was read."""

    # The source's number, that file's path, and the input that it was found by, as it was typed
    source: int
    path: str
    input_name: str
    # The file has this many lines before the part.
    lines_before: int


@dataclass(frozen=True)
class ChunkOrigin:
    """A chunk together with the origins of its parts, which only a few tasks need."""

    chunk: EncodedChunk
    parts: list[PartOrigin]

    @property
    def source_numbers(self) -> tuple[int, ...]:
        return tuple(part.source for part in self.parts)


def read_array(file: Location, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
    """Reads the entries `start` to `stop` of a file that holds one array."""
    data = read_range(file, int(start) * dtype.itemsize, int(stop) * dtype.itemsize)
    return np.frombuffer(data, dtype, stop - start)


def take_entries(entries: np.ndarray, indexes: np.ndarray) -> np.ndarray:
    """Returns `entries[indexes]`, and is quicker because NumPy would copy field by field."""
    return entries.view(f"V{entries.itemsize}").take(indexes).view(entries.dtype)


# A file that is sorted by hash lets a task read just one share of the hashes. That is how equal
# things in different chunks meet, in bounded memory. The hashes are divided into ranges by their
# top bits, and the file starts with the index at which each range begins.
_RANGE_BITS = 10
HASH_RANGES = 1 << _RANGE_BITS
_HEADER_BYTES = (HASH_RANGES + 1) * 8


def write_by_hash(file: Path, entries: np.ndarray) -> None:
    """Writes entries that have a field named "hash"."""
    entries = take_entries(entries, np.argsort(entries["hash"], kind="stable"))
    range_of_entry = entries["hash"] >> np.uint64(64 - _RANGE_BITS)
    offsets = np.searchsorted(range_of_entry, np.arange(HASH_RANGES + 1, dtype=np.uint64))
    file.write_bytes(offsets.astype(np.int64).tobytes() + entries.tobytes())


def read_by_hash(file: Location, dtype: np.dtype, share: int = 0, shares: int = 1) -> np.ndarray:
    """Reads one of `shares` equal shares. Range r belongs to the share `r * shares // 1024`."""
    offsets = np.frombuffer(read_range(file, 0, _HEADER_BYTES), np.int64)
    start = int(offsets[math.ceil(share * HASH_RANGES / shares)]) * dtype.itemsize
    stop = int(offsets[math.ceil((share + 1) * HASH_RANGES / shares)]) * dtype.itemsize
    return np.frombuffer(read_range(file, _HEADER_BYTES + start, _HEADER_BYTES + stop), dtype)


def count_records(ledger: Ledger, records: np.ndarray, texts: RecordTexts) -> None:
    """Adds a batch of records to a ledger."""
    lengths, kept, needed = records["length"], records["kept"], records["needed"]
    ledger.input_tokens += int(lengths.sum())
    ledger.truncated_tokens += int((lengths - kept)[kept > 0].sum())
    ledger.dropped_tokens += int(lengths[kept == 0].sum())
    ledger.drop_reasons.update(texts.reasons.values())
    ledger.document_lengths.add(lengths[lengths > 0])
    ledger.kept_lengths.add(kept[kept > 0])
    ledger.needed_lengths.add(needed[needed > 0])


def count_segments(ledger: Ledger, segments: np.ndarray, options: Options) -> None:
    """Adds the segments of whole items to a ledger."""
    align = options.align
    lengths = segments["length"]
    starts_item = segments["index_in_item"] == 0
    item_lengths = np.add.reduceat(aligned(lengths, align), np.flatnonzero(starts_item))
    if options.share_prefixes:
        # The bound on the rows must hold however much is shared, and however the turns are joined.
        whole_lengths = lengths + segments["columns"][PREFIX_LENGTHS.name]
        least_lengths = aligned(segments["least_length"].astype(np.int64), align)
        least_items = np.add.reduceat(
            least_lengths, np.flatnonzero(starts_item | segments["apart"])
        )
    else:
        whole_lengths = lengths
        least_items = item_lengths
    ledger.segment_lengths.add(whole_lengths)
    ledger.item_sizes.add(least_items // align)
    longest = max(item_lengths.max(initial=0), aligned(whole_lengths.max(initial=0), align))
    ledger.min_seq_len = max(ledger.min_seq_len, int(longest))


def describe_content(content_hash: int) -> str:
    """Datasets store this text, so its form can never change."""
    return f"content {content_hash:016x}"
