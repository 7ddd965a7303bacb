"""Applies `--where`, before any record is tokenized.

    --where 'score>=3' --where lang=en      {"text": "Cod", "score": 4, "lang": "en"}     passes
                                            {"text": "Eel", "score": 2, "lang": "en"}     filtered
                                            {"text": "Ide", "lang": "en"}                 bad record

A record is filtered if any comparison fails. It is a bad record if none fails, but one cannot be
made: a missing score is not a low one.
"""

import datetime
import math
import operator
import re
import shlex
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from packprep.errors import PackprepError, RecordError, UsageError
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.readers.base import HEAD_BYTES, Unreadable
from packprep.pipeline.readers.registry import READERS
from packprep.pipeline.records.fields import column_getter, describe_type
from packprep.pipeline.records.survey import Survey

_OPERATORS = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# A value is in quotes, or else holds nothing that could start a second comparison or value.
_COMPARISON = re.compile(r"""([^=!<>]+)([=!<>]=?)\s*("[^"]*"|'[^']*'|[^=<>"',|]+)""")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_BOOLEANS = {"true": True, "false": False}
# A column that none of a file's first records has is taken for a typing slip.
_RECORDS_SEARCHED = 1000
_FILES_SEARCHED = 16


@dataclass(frozen=True)
class Condition:
    """One comparison of a column with a number, a string, a date or a boolean."""

    column: str
    symbol: str
    value: float | str
    # The value as it was typed, without any quotes
    spelling: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        match = _COMPARISON.fullmatch(text.strip())
        if not match or match[2] not in _OPERATORS:
            raise UsageError(
                f"--where is {text!r}. Give one comparison, in quotes for the shell, such as "
                "'score>=3' or 'lang=en'. Repeat the flag for more, which must all hold. A "
                "string with punctuation needs quotes too, as in 'title=\"Yes, No\"'."
            )
        column, symbol, value = match.groups()
        is_quoted = value.startswith(("'", '"'))
        spelling = value[1:-1] if is_quoted else value
        return cls(column.strip(), symbol, spelling if is_quoted else _read_value(value), spelling)

    def holds(self, record: Any, cells_are_text: bool) -> bool:
        """Raises RecordError if the record has nothing that can be compared with the value."""
        found = column_getter(self.column)(record)
        wants_string = isinstance(self.value, str)
        if cells_are_text and isinstance(found, str):
            found = found.strip()
        # As strings, "10" would come before "3".
        reads_numbers = cells_are_text or self.symbol[0] in "<>"
        if reads_numbers and isinstance(found, str) and not wants_string:
            found = _read_value(found) if found.strip() else None
        elif isinstance(found, Decimal):
            found = float(found)
        elif isinstance(found, datetime.date):
            return self._holds_for_date(found)
        elif isinstance(found, float) and found == self._as_float32:
            found = self.value
        if isinstance(found, float) and math.isnan(found):  # It is a table's empty cell.
            found = None
        if isinstance(found, str if wants_string else (int, float)):
            return bool(_OPERATORS[self.symbol](found, self.value))

        fix = "Mend the record."
        if isinstance(found, str) and not cells_are_text:
            quoted = shlex.quote(f'{self.column}{self.symbol}"{self.spelling}"')
            fix = f"To compare them as strings, write {quoted}."
        elif isinstance(found, int | float):
            wanted = "true or false" if isinstance(found, bool) else "a number"
            fix = f"Give --where {wanted}, without quotes around it."
        raise RecordError(
            f"field {self.column!r} is {describe_type(found)}, and --where compares it with "
            f"{describe_type(self.value)}. {fix}"
        )

    @cached_property
    def _as_float32(self) -> float | None:
        """A float32 column stores 0.7 as 0.69999999, which must still pass `>=0.7`."""
        if not isinstance(self.value, float) or self.value.is_integer():
            return None
        return float(np.float32(self.value))

    def _holds_for_date(self, found: datetime.date) -> bool:
        """A table's timestamp is compared in its own time zone, unless the value names one."""
        try:
            wanted = datetime.datetime.fromisoformat(self.spelling)
        except ValueError:
            raise RecordError(
                f"field {self.column!r} is a date, and {self.spelling!r} is not. "
                "Give --where one such as 2024-01-31 or 2024-01-31T09:30."
            ) from None
        if not isinstance(found, datetime.datetime):
            found = datetime.datetime.combine(found, datetime.time())
        zone = found.tzinfo or datetime.UTC
        found, wanted = (time.replace(tzinfo=time.tzinfo or zone) for time in (found, wanted))
        return bool(_OPERATORS[self.symbol](found, wanted))


def _read_value(text: str) -> float | str:
    """Returns the number or the boolean that the text spells, or else the text."""
    text = text.strip()
    if not _NUMBER.fullmatch(text):
        return _BOOLEANS.get(text.lower(), text)
    with suppress(ValueError):
        return int(text)  # A float would round a long id.
    return float(text)


def filter_records(records: list[Any], source: Source, where: tuple[str, ...]) -> dict[int, Any]:
    """Returns the records that are not filtered, by their indexes. Bad ones are made unreadable."""
    conditions = list(map(Condition.parse, where))
    cells_are_text = source.format == "csv"
    remaining = dict(enumerate(records))
    for index, record in enumerate(records):
        if isinstance(record, Unreadable):
            continue
        for condition in conditions:
            try:
                if not condition.holds(record, cells_are_text):
                    del remaining[index]
                    break
            except RecordError as error:
                remaining[index] = Unreadable(str(error))
    return remaining


def add_compared_columns(sources: list[Source], where: tuple[str, ...]) -> None:
    """Changes `sources` to read the columns of --where, or raises if they cannot have them."""
    columns = tuple(Condition.parse(text).column for text in where)
    for source in sources:
        if source.built:
            raise UsageError(
                f"--where compares columns of records, and {source.path} is a built dataset. "
                "Build from the original files, or leave records out with --exclude."
            )
        if source.shape:
            if source.number < _FILES_SEARCHED:
                _require_columns(source, columns)
            sources[source.number] = replace(source, shape=replace(source.shape, compared=columns))


def _require_columns(source: Source, columns: tuple[str, ...]) -> None:
    for column in columns:
        seen = []
        with closing(READERS[source.format].read(source.span(), None, HEAD_BYTES)) as batches:
            records = chain.from_iterable(batch.values for batch in batches)
            for record in islice(records, _RECORDS_SEARCHED):
                if column_getter(column)(record) is not None:
                    break
                seen.append(record)
            else:
                raise PackprepError(
                    f"{source.path}: --where names the column {column!r}, which is missing or null "
                    f"in the first records ({Survey(seen).listing()}). Name one of these."
                )
