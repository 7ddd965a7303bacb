"""Plain text: every token is trained."""

from collections import Counter
from operator import itemgetter
from typing import Any

import numpy as np

from packprep.pipeline.accounting.notices import TYPED_CONTROLS
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.kinds.unread import Unread
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.fields import getter
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.pipeline.tokenizing.words import HUGE_WORD, LONGEST_WORD

_TYPE_NAMES = {list: "a list", dict: "an object", bool: "true or false", bytes: "binary data"}


def encode_text(
    values: list[Any], shape: Shape, encoder: Encoder, recipe: Recipe, _: Unread
) -> Documents:
    column = shape.columns["text"]
    try:
        texts = list(map(itemgetter(column), values))  # Far the quicker
    except (KeyError, TypeError):
        texts = list(map(getter(column), values))
    all_well = set(map(type, texts)) == {str} and max(map(len, texts)) <= LONGEST_WORD
    unusable = {
        i: _why_unusable(values[i], text, column)
        for i, text in enumerate(() if all_well else texts)
        if type(text) is not str or encoder.refuses(text)
    }
    records = np.delete(np.arange(len(texts)), list(unusable))
    if unusable:
        texts = [texts[i] for i in records]
    parse = recipe.options.special_tokens == "parse"
    tokens = encoder.encode(texts, parse=parse)
    ended = encoder.have_ended(texts) if parse else None
    return Documents(
        kind="text",
        tokens=encoder.frame(tokens, tokens.lengths > 0, ended),
        records=records,
        sequence_counts=np.ones_like(records),
        unusable=unusable,
        notes=+Counter({TYPED_CONTROLS: sum(map(encoder.controls.occur_in, texts))}),
    )


def _why_unusable(value: Any, text: Any, column: str) -> str:
    if isinstance(value, Unreadable):
        return value.cause
    if type(text) is str:
        return HUGE_WORD
    if text is not None:
        found = _TYPE_NAMES.get(type(text), "a number" if isinstance(text, int | float) else "data")
        return f"field {column!r} holds {found}, not text. Make it a string."
    if not isinstance(value, dict):
        return f"the record is not an object with a field {column!r}. Mend the record."
    names = ", ".join(repr(name[:40]) for name in list(value)[:12]) or "none"
    return f"field {column!r} is missing or null (fields here: {names}). Give it a string."
