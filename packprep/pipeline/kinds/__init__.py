"""Records to documents. A new kind is one function and one entry in KINDS."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from packprep.pipeline.accounting.notices import TYPED_CONTROLS
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.kinds.formatted import LEAST_SHARE, formatted_records
from packprep.pipeline.kinds.kept import narrowest, read_per_record
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.kinds.stored import restore
from packprep.pipeline.kinds.text import encode_text
from packprep.pipeline.kinds.tokens import encode_tokens
from packprep.pipeline.kinds.tuning import encode_tuning
from packprep.pipeline.kinds.unread import Unread
from packprep.pipeline.kinds.weights import RecordWeights
from packprep.pipeline.options import Options
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.head import without_ignored
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.pipeline.tokenizing.tokens import Tokens

KINDS: dict[str, Callable[[list[Any], Shape, Encoder, Recipe, Unread], Documents]] = {
    "text": encode_text,
    "completion": encode_tuning,
    "chat": encode_tuning,
    "preference": encode_tuning,
    "tokens": encode_tokens,
}


def make_documents(values: list[Any], source: Source, encoder: Any, recipe: Recipe) -> Documents:
    if source.shape is None:  # No record of this file could be read.
        none, causes = np.arange(0), {i: value.cause for i, value in enumerate(values)}
        return Documents(
            kind="text", tokens=Tokens.join([]), records=none, sequence_counts=none, unusable=causes
        )
    if source.built:
        documents = restore(values)
        recipe.options.check_kind(documents.kind, source.path)
        return documents
    shape, options = source.shape, recipe.options
    unread = Unread(without_ignored(values, options), shape, recipe)
    values = unread.check_columns()
    weights = RecordWeights(values, unread.present(shape.marks), shape, options)
    values, numbers = read_per_record(values, shape)
    documents = weights.apply(KINDS[shape.kind](values, shape, encoder, recipe, unread))

    documents.problems.update(unread.problems())
    # An image's mark may be a control token too, but it is not counted as typed.
    many_typed = documents.notes[TYPED_CONTROLS] >= LEAST_SHARE * len(values)
    if many_typed and options.special_tokens is None:
        documents.problems.update(formatted_records(values, shape, encoder))
    _settle_problems(documents, options)
    documents.unread.update(unread.counts([*documents.unusable, *documents.skipped]))
    for name, own in numbers.items():
        usable = [own[index] for index in documents.records.tolist()]
        if shape.grouped:
            documents.columns[name] = narrowest(list(chain(*usable)))
        else:
            documents.columns[name] = narrowest(usable)[documents.owners]
    return documents


def _settle_problems(documents: Documents, options: Options) -> None:
    """Notes what becomes of the records that have them, for a build that does not stop."""
    for problem, indexes in documents.problems.items():
        usable = [index for index in indexes if index not in documents.unusable]
        note = problem.what
        if options.skips_losses and not problem.ambiguous:
            note = f"skipped as bad records: {note}"
            for index in usable:
                documents.skipped.setdefault(index, f"{problem.what}. {problem.fix}")
        if usable:
            documents.notes[note] += len(usable)
