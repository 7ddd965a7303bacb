"""A record's own weight, which multiplies those of its messages, parts or tokens."""

from dataclasses import replace
from typing import Any

import numpy as np

from packprep.errors import RecordError
from packprep.formats.columns import LOSS_WEIGHTS
from packprep.pipeline.accounting.problems import Problem
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.kinds.kept import for_each_sequence
from packprep.pipeline.options import Options, fold
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.shapes.advice import ignore_flag
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.fields import getter, is_empty
from packprep.pipeline.shapes.known import SWITCH_NAMES
from packprep.pipeline.shapes.marks import LIKELY_WEIGHT, read_switch, read_weight

_UNLIKELY = Problem(
    f"the field 'weight' is above {LIKELY_WEIGHT}, so it may be no weight of the loss",
    f"If it is one, pass --field weight=weight, or else leave it out with {ignore_flag('weight')}",
    ambiguous=True,
)


class RecordWeights:
    def __init__(
        self, records: list[Any], marks: list[str], shape: Shape, options: Options
    ) -> None:
        """Makes a record unreadable if its mark is no weight."""
        # By the record's index: a weight, or one for each of its completions
        self._weights: dict[int, Any] = {}
        self._switched_off: dict[int, str] = {}
        self._unlikely: list[int] = []
        is_named = "weight" in map(fold, options.fields) and not shape.message_keys.get("weight")
        for column in marks:
            read = read_switch if column in SWITCH_NAMES else read_weight
            for index, value in enumerate(map(getter(column), records)):
                if is_empty(value) or (type(value) in (bool, int, float) and value == 1):
                    continue
                try:
                    own = for_each_sequence(value, column, records[index], shape, read)
                except RecordError as error:
                    records[index] = Unreadable(str(error))
                    continue
                self._weights[index] = np.multiply(self._weights.get(index, 1.0), own)
                if column == "weight" and not is_named and np.max(own) > LIKELY_WEIGHT:
                    self._unlikely.append(index)
                if not np.all(own):
                    self._switched_off[index] = column

    def apply(self, documents: Documents) -> Documents:
        if self._unlikely:
            documents.problems[_UNLIKELY] = self._unlikely
        weights = documents.columns.get(LOSS_WEIGHTS.name)
        if not self._weights and weights is None:
            return documents
        factors = np.ones(len(documents.tokens.lengths), np.float32)
        for doc, index in enumerate(documents.records.tolist()):
            own = self._weights.get(index, 1.0)
            if np.any(own):
                factors[documents.sequences_of(doc)] = own
            else:
                column = self._switched_off[index]
                documents.switched_off.append(doc)
                note = f"the field {column!r} switches them off, unless you pass "
                documents.notes[note + ignore_flag(column)] += 1
        weights = factors.repeat(documents.tokens.lengths) * (1 if weights is None else weights)
        # So that only a target's weight can make a dataset need the column
        if documents.mask is not None:
            weights[~documents.mask] = 1
        return replace(documents, columns=documents.columns | {LOSS_WEIGHTS.name: weights})
