"""What `packprep show` prints: stored segments as text that a person can check.

    Row 0: 9 of 64 tokens, 1 segment. Trained tokens are ⟦marked like this⟧.

    ── tokens 0-8, doc 0, chats.jsonl:1, 3 trained
    │ <user> rain tonight <end> <assistant>⟦ no frost <end>⟧

On a terminal, colour takes the place of the brackets.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from packprep.cli.common import counted, escape, printable
from packprep.errors import PackprepError, UsageError
from packprep.formats.columns import (
    DESIRABLE,
    DOC_IDS,
    DOC_OFFSETS,
    IMAGE_IDS,
    INPUT_IDS,
    LOSS_MASK,
    LOSS_WEIGHTS,
    PREFIX_PARENTS,
    Column,
)
from packprep.formats.documents import find_ids, read_documents
from packprep.formats.manifest import TOKENIZER, VALIDATION, read_manifest
from packprep.formats.segments import Segments
from packprep.formats.shard import Shard, load_shard
from packprep.images.store import INSIDE_IMAGE
from packprep.prefixes.stored import take_whole_sequences
from packprep.storage.checksum import read_intact
from packprep.storage.paths import Location

_HIGHLIGHT = "\x1b[30;42m"
_BOLD = "\x1b[1m"
_RESET = "\x1b[0m"
# Every line of content starts with this, so that no text can pass for a heading.
_MARGIN = "│ "
# These brackets mark trained text and images, so they are escaped where the text has them.
_BRACKET_ESCAPES = {ord(bracket): escape(bracket) for bracket in "⟦⟧⟪⟫"}
_WEIGHTS_SHOWN = 6


@dataclass(frozen=True)
class _FoundSegment:
    """One segment, as it is stored and with any shared prefix written out."""

    row: int
    index_in_row: int
    first_token: int
    stored: Segments
    whole: Segments

    @classmethod
    def read(cls, shard: Shard, index: int, first_row: int) -> "_FoundSegment":
        row = int(np.searchsorted(shard.segment_offsets, index, "right")) - 1
        return cls(
            row=first_row + row,
            index_in_row=index - shard.segment_offsets[row],
            first_token=shard.cu_seqlens[index + row],
            stored=shard.take(np.array([index])),
            whole=take_whole_sequences(shard, np.array([index])),
        )

    @property
    def length(self) -> int:
        return self.stored.lengths.item()

    @property
    def prefix_length(self) -> int:
        return self.whole.lengths.item() - self.length

    def value(self, column: Column) -> Any:
        return self.stored.per_segment[column.name][0]


class Viewer:
    """Shows parts of a dataset. Each `show_` method yields the paragraphs to print."""

    def __init__(self, folder: Location, colour: bool) -> None:
        self._folder = folder
        self._colour = colour
        self._manifest = read_manifest(folder)
        info = self._manifest.file(TOKENIZER)
        self._tokenizer = _load_decoder(read_intact(folder, info)) if info else None
        self._legend = f"Trained tokens are {self._mark_trained('marked like this')}."

    def show_row(self, row: int) -> Iterator[str]:
        """Shows a row's segments as they are stored."""
        _require_in_range("--row", row, self._manifest.rows)
        shard, first_row = next(self._load_shards([row]))
        start, stop = shard.segment_offsets[row - first_row : row - first_row + 2]
        segments = [_FoundSegment.read(shard, index, first_row) for index in range(start, stop)]
        documents = read_documents(self._folder, (segment.value(DOC_IDS) for segment in segments))
        tokens = sum(segment.length for segment in segments)
        yield (
            f"Row {row}: {tokens:,} of {self._manifest.seq_len:,} tokens, "
            f"{counted(len(segments), 'segment')}. {self._legend}"
        )
        for segment in segments:
            doc_id = segment.value(DOC_IDS)
            context = f"doc {doc_id}, {_describe_origin(documents[doc_id])}"
            if segment.prefix_length:
                parent = segments[segment.index_in_row - segment.value(PREFIX_PARENTS)]
                context += (
                    f", after the first {segment.prefix_length:,} "
                    f"of the sequence at {parent.first_token}"
                )
            yield self._show_segment(segment, context, segment.stored)

    def show_records(self, record_id: str) -> Iterator[str]:
        """Shows the document of every record that has this id."""
        doc_ids = find_ids(self._folder, self._manifest, {record_id.strip()}).doc_ids.tolist()
        if not doc_ids:
            message = (
                f"{self._folder}: no record has the id {record_id!r}. Ids come from the column "
                "`id`, or from the build's --field id=COLUMN."
            )
            if self._manifest.stats.held_out:
                message += f" Those that were held out are in {self._folder / VALIDATION}."
            raise PackprepError(message)
        for doc_id in doc_ids:
            yield from self.show_document(doc_id)

    def show_document(self, doc_id: int) -> Iterator[str]:
        """Shows what became of a document, and then its whole sequences in order."""
        _require_in_range("--doc", doc_id, self._manifest.stats.documents.read)
        document = read_documents(self._folder, [doc_id])[doc_id]
        fate = ": ".join(document[key] for key in ("fate", "reason", "detail") if document[key])
        if document["fate"] == "truncated":
            fate += f" to {document['packed_length']:,}"
        origin = _describe_origin(document)
        yield printable(f"Doc {doc_id}, {origin}: {document['length']:,} tokens, {fate}")
        if document["fate"] == "dropped":
            return
        yield self._legend

        segments = []
        for shard, first_row in self._load_shards(document.get("rows")):
            indexes = np.flatnonzero(shard.per_segment[DOC_IDS.name] == doc_id).tolist()
            segments += [_FoundSegment.read(shard, index, first_row) for index in indexes]
        for segment in sorted(segments, key=self._position_in_document):
            context = f"row {segment.row}"
            if segment.prefix_length:
                context += f", after {segment.prefix_length:,} shared"
            yield self._show_segment(segment, context, segment.whole)

    def _load_shards(self, rows: list[int] | None) -> Iterator[tuple[Shard, int]]:
        """Yields the shards with these rows, and their first rows. Version 0.1 listed no rows."""
        for info, first_row in zip(self._manifest.shards, self._manifest.row_offsets, strict=False):
            if rows is None or any(first_row <= row < first_row + info.rows for row in rows):
                yield load_shard(self._folder, info, self._manifest.columns), first_row

    def _position_in_document(self, segment: _FoundSegment) -> int:
        """Pieces are ordered by their starts, and the turns of a divided chat by their ends."""
        start = segment.value(DOC_OFFSETS)
        return start + segment.whole.lengths.item() if self._manifest.each_turn else start

    def _show_segment(self, segment: _FoundSegment, context: str, shown: Segments) -> str:
        """A heading, and the text of `shown`: the segment as it is stored, or whole."""
        is_target = shown.per_token.get(LOSS_MASK.name, np.ones(shown.lengths.item(), bool))
        is_target[0] = False
        last_token = segment.first_token + segment.length - 1
        facts = [f"tokens {segment.first_token}-{last_token}", context, *self._facts(segment)]
        if LOSS_WEIGHTS.name in shown.per_token:
            facts.append(_describe_weights(shown.per_token[LOSS_WEIGHTS.name][is_target]))
        heading = printable(f"── {', '.join(facts)}, {is_target.sum():,} trained")
        if self._colour:
            heading = f"{_BOLD}{heading}{_RESET}"

        texts = self._decode_tokens(shown.per_token[INPUT_IDS.name].tolist())
        if IMAGE_IDS.name in shown.per_token:
            _abbreviate_images(texts, shown.per_token[IMAGE_IDS.name])
        body = ""
        for is_trained, run in groupby(range(len(texts)), key=lambda token: is_target[token]):
            text = printable("".join(texts[token] for token in run), keep="\n\t")
            body += self._mark_trained(text) if is_trained else text
        return f"\n{heading}\n{_MARGIN}" + body.replace("\n", "\n" + _MARGIN)

    def _facts(self, segment: _FoundSegment) -> Iterator[str]:
        if self._manifest.labelled:
            yield "desirable" if segment.value(DESIRABLE) else "undesirable"
        if self._manifest.pairs:
            yield "chosen" if segment.index_in_row % 2 == 0 else "rejected"
        if segment.value(DOC_OFFSETS):
            yield f"from its token {segment.value(DOC_OFFSETS)}"
        for column in self._manifest.kept_columns:
            if column.per == "segment":
                yield f"{column.name} {segment.value(column)!s}"

    def _decode_tokens(self, ids: list[int]) -> list[str]:
        """Each token's text. A character of several tokens goes with the last of them."""
        if self._tokenizer is None:
            return [f"{token_id} " for token_id in ids]
        stream = DecodeStream(skip_special_tokens=False)
        texts = [stream.step(self._tokenizer, token_id) or "" for token_id in ids]
        texts[-1] = texts[-1] or "\ufffd"  # The segment may end within a character.
        return [text.translate(_BRACKET_ESCAPES) for text in texts]

    def _mark_trained(self, text: str) -> str:
        if not self._colour:
            return f"⟦{text}⟧"
        # A trained line break would otherwise be invisible.
        return _HIGHLIGHT + text.replace("\n", f"↵{_RESET}\n{_HIGHLIGHT}") + _RESET


def _load_decoder(data: bytes) -> Tokenizer:
    """A tokenizer that can only decode. Its merges would take most of the command's time."""
    sections = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    model = msgspec.json.decode(sections["model"], type=dict[str, msgspec.Raw])
    if "merges" in model:
        model["merges"] = msgspec.Raw(b"[]")
    return Tokenizer.from_buffer(msgspec.json.encode(sections | {"model": model}))


def _abbreviate_images(texts: list[str], image_ids: np.ndarray) -> None:
    """Names each image in place of its tokens, which are hundreds of the same."""
    stops = np.append(np.flatnonzero(image_ids != INSIDE_IMAGE), len(image_ids))
    for start in np.flatnonzero(image_ids > 0).tolist():
        stop = int(stops[stops.searchsorted(start, "right")])
        texts[start:stop] = [""] * (stop - start)
        texts[start] = f"⟪image {image_ids[start]}, {stop - start:,} tokens⟫"


def _describe_weights(weights: np.ndarray) -> str:
    distinct = [f"{weight:g}" for weight in dict.fromkeys(weights.tolist())]
    more = " ..." if len(distinct) > _WEIGHTS_SHOWN else ""
    return f"weight {' '.join(distinct[:_WEIGHTS_SHOWN])}{more}"


def _describe_origin(document: dict[str, Any]) -> str:
    origin = f"{document['source']}:{document['line']}"
    return origin if document["id"] is None else f"{origin} (id {document['id'][:80]})"


def _require_in_range(flag: str, number: int, count: int) -> None:
    if not 0 <= number < count:
        raise UsageError(f"{flag} is {number}. This dataset has 0 to {count - 1}.")
