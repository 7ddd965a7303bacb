"""The working files of one encoded chunk.

segments    a record of `segment_dtype` for each, with its values of the per-segment columns
records     a RECORD for each record that was read
texts       a JSON line of `RecordTexts` for each batch
uses        an IMAGE_USE for each image that a segment shows, by hash
contents    a CONTENT for each document, by hash, if copies are to be found
prompts     a PROMPT_HASHES for each record, if some are to be held out

column0 ..  one for each per-token column: the values of all the chunk's documents, end to end
images      the image files, end to end
marks       each item's hashes of its first blocks of tokens, if prefixes are to be shared

Sifting writes the first four anew, and leaves the bulk where it is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from packprep.formats.columns import PREFIX_LENGTHS, Column
from packprep.pipeline.accounting.problems import Problem
from packprep.storage.paths import Location, read_range

SEGMENTS, RECORDS, TEXTS, USES, CONTENTS = "segments", "records", "texts", "uses", "contents"
IMAGES, MARKS, PROMPTS = "images", "marks", "prompts"
RECORD = np.dtype(
    [
        ("part", "i4"),
        ("line", "i8"),
        ("length", "i8"),
        ("kept", "i8"),
        # The seq_len that keeps it whole. 0 if it is of no use at any length.
        ("needed", "i8"),
        ("sequences", "i4"),
    ]
)
IMAGE_USE = np.dtype([("hash", "u8"), ("record", "i8"), ("start", "i8"), ("bytes", "i8")])
CONTENT = np.dtype([("hash", "u8"), ("more", "u8"), ("record", "i8")])
MARK = np.dtype("u8")


def segment_dtype(columns: Sequence[Column]) -> np.dtype:
    """An item is the segments that must share a row."""
    own = [(column.name, column.dtype) for column in columns if column.per == "segment"]
    fields: list[Any] = [
        # In the chunk's tokens
        ("start", "i8"),
        ("length", "i8"),
        # Its place in its item, from 0
        ("sequence", "u4"),
        ("chunk", "u2"),
        # Whether it is its document's first
        ("first", "?"),
    ]
    if PREFIX_LENGTHS in columns:
        # Its range of MARKS, the tokens that no sharing spares it, and whether only sharing ties
        # it to its item.
        fields += [("first_mark", "i8"), ("marks", "i4"), ("least", "i4"), ("apart", "?")]
    return np.dtype([*fields, ("columns", own)])


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """An encoded chunk."""

    folder: str
    # Where its lists lie, if it was sifted
    sifted: str = ""
    # Ends each file's name, where one folder has several sets of files.
    suffix: int = 0
    first_doc: int = 0
    records: int = 0
    segments: int
    marks: int = 0
    image_bytes: int = 0
    # Of any one item
    most_sequences: int
    # The per-token columns that it has a file of, with the type of their values there
    token_columns: dict[str, str]

    def file(self, name: str) -> str:
        sifted = self.sifted and name in (SEGMENTS, RECORDS, TEXTS, USES)
        return f"{self.sifted if sifted else self.folder}/{name}-{self.suffix}"

    def token_files(self) -> dict[str, str]:
        return {name: self.file(f"column{n}") for n, name in enumerate(self.token_columns)}


@dataclass(frozen=True, kw_only=True)
class PartOrigin:
    # The number of its source, that file's path, and the input as it was typed
    source: int
    path: str
    given: str
    # Of that file, before the part
    lines_before: int


@dataclass(frozen=True)
class Origin:
    """Where an encoded chunk's records came from."""

    chunk: Chunk
    parts: list[PartOrigin]


class RecordTexts(msgspec.Struct):
    """What is text about a batch's records."""

    records: int
    kind: str
    ids: list[str | None] | None
    reasons: dict[int, str]
    details: dict[int, str]
    # For repacked documents, the file that each first came from: an index into `sources`.
    sources: list[str] | None = None
    source_codes: list[int] | None = None
    # Each with the indexes of the records that have it
    problems: list[tuple[Problem, list[int]]] = []

    def only(self, indexes: list[int]) -> "RecordTexts":
        def renumbered(texts: dict[int, str]) -> dict[int, str]:
            return {new: texts[old] for new, old in enumerate(indexes) if old in texts}

        ids = self.ids and [self.ids[i] for i in indexes]
        codes = self.source_codes and [self.source_codes[i] for i in indexes]
        reasons, details = renumbered(self.reasons), renumbered(self.details)
        numbers = {old: new for new, old in enumerate(indexes)} if self.problems else {}
        problems = [(p, [numbers[i] for i in held if i in numbers]) for p, held in self.problems]
        return RecordTexts(
            len(indexes), self.kind, ids, reasons, details, self.sources, codes, problems
        )


def read_array(file: Location, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
    data = read_range(file, int(start) * dtype.itemsize, int(stop) * dtype.itemsize)
    return np.frombuffer(data, dtype, stop - start)


def read_records(work: Location, chunk: Chunk) -> Iterator[tuple[np.ndarray, RecordTexts]]:
    """A batch at a time."""
    with (
        (work / chunk.file(TEXTS)).open("rb") as lines,
        (work / chunk.file(RECORDS)).open("rb") as file,
    ):
        for line in lines:
            texts = msgspec.json.decode(line, type=RecordTexts)
            yield np.frombuffer(file.read(texts.records * RECORD.itemsize), RECORD), texts


def take_segments(segments: np.ndarray, indexes: np.ndarray) -> np.ndarray:
    # As opaque bytes, since numpy copies records field by field.
    return segments.view(f"V{segments.itemsize}").take(indexes).view(segments.dtype)
