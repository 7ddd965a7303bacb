"""Reads the first records of a file, to find its shape."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from packprep.errors import PackprepError, UsageError
from packprep.pipeline.options import Options
from packprep.pipeline.readers import READERS
from packprep.pipeline.readers.base import Span, Unreadable
from packprep.pipeline.readers.streams import HEAD_BYTES
from packprep.pipeline.shapes.advice import for_unknown_shape
from packprep.pipeline.shapes.detect import UNUSED, Shape, UnknownShape
from packprep.pipeline.shapes.fields import getter, parts_of
from packprep.pipeline.shapes.head import shape_of
from packprep.pipeline.shapes.survey import Survey

SKIP_HINT = "To count and skip such records, pass --on-bad-record skip."
# A column that --field names is looked for in a gibibyte before it is taken for a slip.
_MOST_RUNS = (1 << 30) // HEAD_BYTES

# Readable records, with the line of the first
_Run = tuple[int, list[Any]]


def detect_shape(span: Span, options: Options) -> tuple[Shape | None, str | None]:
    """None if no record is readable; and a warning if they could have been read another way."""
    reader = READERS[span.format]
    with closing(_runs(span, options)) as runs:
        for line, first in runs:
            records = first + _with_named_columns(Survey(first), runs, options)
            try:
                return shape_of(records, options, reader.columnar)
            except UsageError:
                raise
            except PackprepError as error:
                cause = _explain(error, span, records, options)
                raise PackprepError(f"{span.name}, {reader.unit} {line}: {cause}") from error
    return None, None


def _runs(span: Span, options: Options) -> Generator[_Run]:
    reader, first = READERS[span.format], True
    with closing(reader.read(span, None, HEAD_BYTES)) as batches:  # type: ignore[type-var]
        for batch in batches:
            good = [i for i, value in enumerate(batch.values) if not isinstance(value, Unreadable)]
            if first and batch.values and good[:1] != [0] and options.on_bad_record == "error":
                where = f"{span.name}, {reader.unit} {batch.lines[0]}"
                raise PackprepError(f"{where}: {batch.values[0].cause} {SKIP_HINT}")
            if good:
                first = False
                yield batch.lines[good[0]], [batch.values[i] for i in good]


def _with_named_columns(survey: Survey, runs: Iterator[_Run], options: Options) -> list[Any]:
    """A later record for each column that --field names and the first records lack."""
    named = {part for own in options.fields.values() for part in parts_of(own)[1:] or [own]}
    lacking = sorted(name for name in named - {UNUSED} if not survey.has(name.partition(".")[0]))
    found: dict[str, Any] = {}
    for _, records in islice(runs, _MOST_RUNS if lacking and not survey.bare else 0):
        for name in lacking:
            for record in records if name not in found else ():
                if getter(name)(record) is not None:
                    found[name] = record
                    break
        if len(found) == len(lacking):
            break
    return list(found.values())


def _explain(error: PackprepError, span: Span, records: list[Any], options: Options) -> str:
    if isinstance(error, UnknownShape) and (flags := for_unknown_shape(records[0], options)):
        return f"{error.cause}. For a prompt and its answer, pass {flags}"
    if span.format == "csv":
        return (
            f"{error}. Line {span.form.header_line} was taken as the header; a CSV file needs one"
        )
    if len(records) == 1 and isinstance(records[0], dict):
        for key, value in records[0].items():
            if isinstance(value, list) and value and isinstance(value[0], dict):
                return f"{error}. If {key!r} holds the records, save that array alone (jq '.{key}')"
    return str(error)
