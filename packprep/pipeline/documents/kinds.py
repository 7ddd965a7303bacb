"""Makes documents of a batch of records. A new kind of record is a function and an entry in KINDS.

`make_documents` does what all kinds need: it filters the records, checks for unread columns,
applies the records' weights and stores the kept columns. The simplest kind, plain text, follows it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from packprep.errors import FatalRecord
from packprep.pipeline.documents.document import Conversion, Documents
from packprep.pipeline.documents.filters import filter_records
from packprep.pipeline.documents.repacked import restore_documents
from packprep.pipeline.documents.token_ids import read_token_ids
from packprep.pipeline.documents.weights import RecordWeights
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.ledger import TYPED_CONTROLS
from packprep.pipeline.options import Options
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.records.content import MIN_FORMATTED_SHARE, formatted_records
from packprep.pipeline.records.detect import without_ignored
from packprep.pipeline.records.fields import column_values, describe_type
from packprep.pipeline.records.kept import narrowest_array, read_per_record
from packprep.pipeline.records.shapes import Shape
from packprep.pipeline.records.unread import UnreadValues
from packprep.pipeline.tokenize.encoder import HUGE_WORD, LONGEST_WORD, Encoder
from packprep.pipeline.tokenize.tokens import Tokens


def make_documents(
    records: list[Any], source: Source, encoder: Any, conversion: Conversion
) -> Documents:
    """Tokenizes a batch of one source's records. Token ids and built datasets need no encoder."""
    if not conversion.options.where:
        return _tokenize(records, source, encoder, conversion)
    remaining = filter_records(records, source, conversion.options.where)
    # The later steps see only the remaining records, so their indexes have to be translated.
    indexes = list(remaining)
    try:
        documents = _tokenize(list(remaining.values()), source, encoder, conversion)
    except FatalRecord as error:
        index, cause = error.args
        raise FatalRecord(indexes[index], cause) from None
    return replace(
        documents,
        records=np.array(indexes, np.int64)[documents.records],
        filtered=[index for index in range(len(records)) if index not in remaining],
        unusable={indexes[index]: cause for index, cause in documents.unusable.items()},
        skipped={indexes[index]: cause for index, cause in documents.skipped.items()},
        problems={
            problem: [indexes[index] for index in affected]
            for problem, affected in documents.problems.items()
        },
    )


def _tokenize(
    records: list[Any], source: Source, encoder: Any, conversion: Conversion
) -> Documents:
    shape, options = source.shape, conversion.options
    if shape is None or not records:
        # No record of this file could be read, or all of this batch were filtered.
        kind = shape.stored_kind if shape else "text"
        causes = {index: record.cause for index, record in enumerate(records)}
        none = np.arange(0)
        return Documents(
            kind=kind, tokens=Tokens.join([]), records=none, sequence_counts=none, unusable=causes
        )
    if source.built:
        documents = restore_documents(records)
        options.check_kind(documents.kind, source.path)
        return documents

    # Each of these steps replaces a record that it must refuse with an `Unreadable`.
    unread = UnreadValues(without_ignored(records, options), shape, conversion)
    records = unread.check_columns()
    weights = RecordWeights(records, unread.present(shape.marks), shape, options)
    records, kept_numbers = read_per_record(records, shape)

    documents = weights.apply(KINDS[shape.kind](records, shape, encoder, conversion, unread))

    documents.problems.update(unread.problems())
    # If many records hold typed control tokens, a template may have formatted them already.
    many_typed = documents.notes[TYPED_CONTROLS] >= MIN_FORMATTED_SHARE * len(records)
    if many_typed and options.special_tokens is None:
        documents.problems.update(formatted_records(records, shape, encoder))
    _note_or_skip_problems(documents, options)
    documents.unread.update(unread.counts([*documents.unusable, *documents.skipped]))
    for name, by_record in kept_numbers.items():
        by_document = [by_record[index] for index in documents.records.tolist()]
        if shape.grouped:
            documents.columns[name] = narrowest_array(list(chain(*by_document)))
        else:
            documents.columns[name] = narrowest_array(by_document)[documents.owners]
    return documents


def _note_or_skip_problems(documents: Documents, options: Options) -> None:
    """Settles what becomes of the records with problems, if the build does not stop at them."""
    for problem, indexes in documents.problems.items():
        usable = [index for index in indexes if index not in documents.unusable]
        note = problem.what
        if options.skips_losses and not problem.ambiguous:
            note = f"skipped as bad records: {note}"
            for index in usable:
                documents.skipped.setdefault(index, f"{problem.what}. {problem.fix}")
        if usable:
            documents.notes[note] += len(usable)


def encode_text(
    records: list[Any], shape: Shape, encoder: Encoder, conversion: Conversion, unread: UnreadValues
) -> Documents:
    """Tokenizes plain text, of which every token is trained."""
    column = shape.columns["text"]
    texts = column_values(records, column)
    unusable = {}
    if set(map(type, texts)) != {str} or max(map(len, texts)) > LONGEST_WORD:
        for index, text in enumerate(texts):
            if type(text) is not str or encoder.refuses(text):
                unusable[index] = _why_not_text(records[index], text, column)
    usable = np.delete(np.arange(len(texts)), list(unusable))
    if unusable:
        texts = [texts[index] for index in usable]

    parse = conversion.options.special_tokens == "parse"
    tokens = encoder.encode(texts, parse=parse)
    parses_eos = (
        parse or conversion.named_tokens.get("eos_token") in conversion.options.parsed_tokens
    )
    already_ended = encoder.have_ended(texts) if parses_eos else None
    typed_count = encoder.controls.count_texts(texts)
    return Documents(
        kind="text",
        tokens=encoder.frame(tokens, tokens.lengths > 0, already_ended),
        records=usable,
        sequence_counts=np.ones_like(usable),
        texts=texts if conversion.options.fim else [],
        unusable=unusable,
        notes=Counter({TYPED_CONTROLS: typed_count} if typed_count else {}),
    )


def _why_not_text(record: Any, value: Any, column: str) -> str:
    if isinstance(record, Unreadable):
        return record.cause
    if type(value) is str:
        return HUGE_WORD
    if value is not None:
        return f"field {column!r} is {describe_type(value)}, not text. Make it a string."
    if not isinstance(record, dict):
        return f"the record is not an object with a field {column!r}. Mend the record."
    names = ", ".join(repr(name[:40]) for name in list(record)[:12]) or "none"
    return f"field {column!r} is missing or null (fields here: {names}). Give it a string."


def _encode_tuning(*arguments: Any) -> Documents:
    # That module imports Jinja, which is slow to load and of no use to plain text.
    from packprep.pipeline.documents.tuning import encode_tuning

    return encode_tuning(*arguments)


KINDS: dict[str, Callable[[list[Any], Shape, Encoder, Conversion, UnreadValues], Documents]] = {
    "text": encode_text,
    "completion": _encode_tuning,
    "chat": _encode_tuning,
    "preference": _encode_tuning,
    "tokens": read_token_ids,
}
