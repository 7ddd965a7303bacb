"""Stored segments as text that a person can check."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from packprep.cli.figures import counted
from packprep.cli.text import printable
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
from packprep.formats.documents import read_documents
from packprep.formats.id_lookup import find_ids
from packprep.formats.images import INSIDE_IMAGE
from packprep.formats.lookup import FoundSegment, find_document, find_row
from packprep.formats.manifest import TOKENIZER, VALIDATION, Manifest, read_manifest
from packprep.formats.segments import Segments
from packprep.storage.checksum import read_intact
from packprep.storage.paths import Location

_OPEN, _CLOSE = "⟦", "⟧"
_TRAINED, _HEADING, _RESET = "\x1b[30;42m", "\x1b[1m", "\x1b[0m"
# Starts every line of content, so that no text can pass for a heading.
_MARGIN = "│ "
# Around what stands for an image's tokens
_IMAGE_OPEN, _IMAGE_CLOSE = "⟪", "⟫"
_ESCAPES = {ord(mark): ascii(mark)[1:-1] for mark in _OPEN + _CLOSE + _IMAGE_OPEN + _IMAGE_CLOSE}
_SHOWN_WEIGHTS = 6


class Viewer:
    def __init__(self, folder: Location, colour: bool) -> None:
        self._folder, self._colour = folder, colour
        self._manifest = read_manifest(folder)
        self._tokenizer = _load_tokenizer(folder, self._manifest)
        self._legend = f"Trained tokens are {self._mark('marked like this')}."

    def row(self, row: int) -> Iterator[str]:
        _check("--row", row, self._manifest.stats.rows)
        segments = list(find_row(self._folder, self._manifest, row))
        documents = read_documents(self._folder, (_value(segment, DOC_IDS) for segment in segments))
        tokens = sum(segment.stored.lengths.item() for segment in segments)
        yield (
            f"Row {row}: {tokens:,} of {self._manifest.seq_len:,} tokens, "
            f"{counted(len(segments), 'segment')}. {self._legend}"
        )
        for segment in segments:
            document = documents[_value(segment, DOC_IDS)]
            context = f"doc {_value(segment, DOC_IDS)}, {_origin(document)}"
            if prefix := (segment.whole.lengths - segment.stored.lengths).item():
                parent = segments[segment.place - _value(segment, PREFIX_PARENTS)]
                context += f", after the first {prefix:,} of the sequence at {parent.start}"
            yield self._segment(segment, context, segment.stored)

    def records(self, own_id: str) -> Iterator[str]:
        """Several may have the same id."""
        found = find_ids(self._folder, self._manifest, {own_id.strip()}).doc_ids.tolist()
        if not found:
            held = self._manifest.stats.held_out
            raise PackprepError(
                f"{self._folder}: no record has the id {own_id!r}. Ids come from the column `id`, "
                "or from the build's --field id=COLUMN."
                + f" Those that were held out are in {self._folder / VALIDATION}."
                * bool(held)
            )
        for doc_id in found:
            yield from self.document(doc_id)

    def document(self, doc_id: int) -> Iterator[str]:
        _check("--doc", doc_id, self._manifest.stats.documents.read)
        document = read_documents(self._folder, [doc_id])[doc_id]
        fate = ": ".join(filter(None, (document[key] for key in ("fate", "reason", "detail"))))
        if document["fate"] == "truncated":
            fate += f" to {document['packed_length']:,}"
        yield printable(f"Doc {doc_id}, {_origin(document)}: {document['length']:,} tokens, {fate}")
        if document["fate"] != "dropped":
            yield self._legend
            segments = find_document(self._folder, self._manifest, doc_id, document.get("rows"))
            for segment in sorted(segments, key=self._order):
                shared = (segment.whole.lengths - segment.stored.lengths).item()
                context = f"row {segment.row}" + f", after {shared:,} shared" * bool(shared)
                yield self._segment(segment, context, segment.whole)

    def _order(self, segment: FoundSegment) -> int:
        """Pieces go by their offsets, and turns by their ends."""
        return (
            _value(segment, DOC_OFFSETS) + self._manifest.each_turn * segment.whole.lengths.item()
        )

    def _segment(self, segment: FoundSegment, context: str, shown: Segments) -> str:
        ids = shown.per_token[INPUT_IDS.name].tolist()
        targets = shown.per_token.get(LOSS_MASK.name, np.ones(len(ids), bool))
        targets[0] = False
        last = segment.start + segment.stored.lengths.item() - 1
        facts = [f"tokens {segment.start}-{last}", context]
        if self._manifest.labelled:
            facts.append("desirable" if _value(segment, DESIRABLE) else "undesirable")
        if self._manifest.pairs:
            facts.append(("chosen", "rejected")[segment.place % 2])
        if offset := _value(segment, DOC_OFFSETS):
            facts.append(f"from its token {offset}")
        kept = (column for column in self._manifest.kept_columns if column.per == "segment")
        facts += [f"{column.name} {_value(segment, column)!s}" for column in kept]
        if (weights := shown.per_token.get(LOSS_WEIGHTS.name)) is not None:
            distinct = [f"{weight:g}" for weight in dict.fromkeys(weights[targets].tolist())]
            more = " ..." * (len(distinct) > _SHOWN_WEIGHTS)
            facts.append(f"weight {' '.join(distinct[:_SHOWN_WEIGHTS])}{more}")
        heading = printable(f"── {', '.join(facts)}, {targets.sum():,} trained")
        pieces = [piece.translate(_ESCAPES) for piece in self._pieces(ids)]
        if (images := shown.per_token.get(IMAGE_IDS.name)) is not None:
            _name_images(pieces, images)
        body = ""
        for trained, run in groupby(zip(pieces, targets, strict=True), lambda pair: pair[1]):
            text = printable("".join(piece for piece, _ in run), keep="\n\t")
            body += self._mark(text) if trained else text
        heading = f"{_HEADING}{heading}{_RESET}" if self._colour else heading
        return f"\n{heading}\n{_MARGIN}" + body.replace("\n", "\n" + _MARGIN)

    def _pieces(self, ids: list[int]) -> list[str]:
        """Each token's text. A character of several tokens goes with the last of them."""
        if self._tokenizer is None:
            return [f"{index} " for index in ids]
        stream = DecodeStream(skip_special_tokens=False)
        pieces = [stream.step(self._tokenizer, index) or "" for index in ids]
        pieces[-1] = pieces[-1] or "\ufffd"
        return pieces

    def _mark(self, text: str) -> str:
        if not self._colour:
            return f"{_OPEN}{text}{_CLOSE}"
        # A trained line break would otherwise be invisible.
        return _TRAINED + text.replace("\n", f"↵{_RESET}\n{_TRAINED}") + _RESET


def _name_images(pieces: list[str], images: np.ndarray) -> None:
    """An image is hundreds of the same token, which tell nothing."""
    for start in np.flatnonzero(images > 0).tolist():
        size = 1 + int(np.append(images[start + 1 :] != INSIDE_IMAGE, True).argmax())
        name = f"{_IMAGE_OPEN}image {images[start]}, {size:,} tokens{_IMAGE_CLOSE}"
        pieces[start : start + size] = [name] + [""] * (size - 1)


def _value(segment: FoundSegment, column: Column) -> Any:
    return segment.stored.per_segment[column.name][0]


def _check(flag: str, number: int, count: int) -> None:
    if not 0 <= number < count:
        raise UsageError(f"{flag} is {number}. This dataset has 0 to {count - 1}.")


def _origin(document: dict[str, Any]) -> str:
    own_id = "" if document["id"] is None else f" (id {document['id'][:80]})"
    return f"{document['source']}:{document['line']}{own_id}"


def _load_tokenizer(folder: Location, manifest: Manifest) -> Tokenizer | None:
    info = manifest.file(TOKENIZER)
    return Tokenizer.from_buffer(read_intact(folder, info)) if info else None
