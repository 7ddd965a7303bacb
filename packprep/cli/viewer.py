"""Stored segments as text that a person can check."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from packprep.cli.figures import counted
from packprep.cli.text import printable
from packprep.errors import PackprepError, UsageError
from packprep.formats.documents import read_documents
from packprep.formats.manifest import TOKENIZER, read_manifest
from packprep.formats.segments import Segment, segments_of_document, segments_of_row
from packprep.storage.paths import Location

_OPEN, _CLOSE = "⟦", "⟧"
_TRAINED, _HEADING, _RESET = "\x1b[30;42m", "\x1b[1m", "\x1b[0m"
# Starts every line of content, so that no text can pass for a heading.
_MARGIN = "│ "


class Viewer:
    def __init__(self, folder: Location, colour: bool) -> None:
        self._folder, self._colour = folder, colour
        self._manifest = read_manifest(folder)
        self._tokenizer = _load_tokenizer(folder) if self._manifest.tokenizer else None
        self._legend = f"Trained tokens are {self._mark('marked like this')}."

    def row(self, row: int) -> Iterator[str]:
        _check("--row", row, self._manifest.stats["rows"])
        segments = list(segments_of_row(self._folder, self._manifest, row))
        documents = read_documents(self._folder, (segment.doc_id for segment in segments))
        tokens = sum(len(segment.ids) for segment in segments)
        yield (
            f"Row {row}: {tokens:,} of {self._manifest.seq_len:,} tokens, "
            f"{counted(len(segments), 'segment')}. {self._legend}"
        )
        for segment in segments:
            document = documents[segment.doc_id]
            yield self._segment(segment, f"doc {segment.doc_id}, {_origin(document)}")

    def document(self, doc_id: int) -> Iterator[str]:
        _check("--doc", doc_id, self._manifest.stats["documents"]["read"])
        document = read_documents(self._folder, [doc_id])[doc_id]
        fate = ": ".join(filter(None, (document[key] for key in ("fate", "reason", "detail"))))
        if document["fate"] == "truncated":
            fate += f" to {document['packed_length']:,}"
        yield printable(f"Doc {doc_id}, {_origin(document)}: {document['length']:,} tokens, {fate}")
        if document["fate"] != "dropped":
            yield self._legend
            segments = segments_of_document(self._folder, self._manifest, doc_id)
            for segment in sorted(segments, key=lambda segment: segment.doc_offset):
                yield self._segment(segment, f"row {segment.row}")

    def _segment(self, segment: Segment, context: str) -> str:
        facts = [f"tokens {segment.start}-{segment.start + len(segment.ids) - 1}", context]
        if segment.desirable is not None:
            facts.append("desirable" if segment.desirable else "undesirable")
        elif self._manifest.kind == "preference":
            facts.append(("chosen", "rejected")[segment.place % 2])
        if segment.doc_offset:
            facts.append(f"from its token {segment.doc_offset}")
        heading = printable(f"── {', '.join(facts)}, {segment.targets.sum():,} trained")
        runs = groupby(zip(self._pieces(segment), segment.targets, strict=True), lambda p: p[1])
        body = ""
        for trained, run in runs:
            text = printable("".join(piece for piece, _ in run), keep="\n\t")
            text = text.replace(_OPEN, "\\u27e6").replace(_CLOSE, "\\u27e7")
            body += self._mark(text) if trained else text
        heading = f"{_HEADING}{heading}{_RESET}" if self._colour else heading
        return f"\n{heading}\n{_MARGIN}" + body.replace("\n", "\n" + _MARGIN)

    def _pieces(self, segment: Segment) -> list[str]:
        """Each token's text. A character of several tokens goes with the last of them."""
        ids = segment.ids.tolist()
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


def _check(flag: str, number: int, count: int) -> None:
    if not 0 <= number < count:
        raise UsageError(f"{flag} is {number}. This dataset has 0 to {count - 1}.")


def _origin(document: dict[str, Any]) -> str:
    own_id = "" if document["id"] is None else f" (id {document['id'][:80]})"
    return f"{document['source']}:{document['line']}{own_id}"


def _load_tokenizer(folder: Location) -> Tokenizer:
    try:
        return Tokenizer.from_buffer((folder / TOKENIZER).read_bytes())
    except Exception as error:  # The library raises no narrower type.
        raise PackprepError(
            f"{folder / TOKENIZER}: missing or damaged ({error}). Copy it again."
        ) from error
