"""Settles which columns a build keeps, and whether each is per record or per token."""

from dataclasses import replace

from packprep.errors import PackprepError
from packprep.formats.columns import Column
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.readers import READERS
from packprep.pipeline.readers.streams import HEAD_BYTES
from packprep.pipeline.shapes.fields import getter
from packprep.pipeline.shapes.marks import as_switch, is_number
from packprep.pipeline.shapes.survey import Survey
from packprep.pipeline.shapes.tokens import is_numbers

# A column that is not in the first records of the first files is taken for a typing slip.
_SEARCHED, _SEARCHED_FILES = 1000, 16
# Holds booleans, float32 and whole numbers up to 2**53 alike, until all values have been seen.
_WORKING_DTYPE = "float64"


def choose_kept(sources: list[Source], names: tuple[str, ...]) -> tuple[Column, ...]:
    """The columns that are named, or that a built input has. Sets `sources` to read them."""
    shapes = [(source, source.shape) for source in sources if source.shape]
    stored = {column.name: column for _, shape in shapes for column in shape.kept}
    raw = [source for source, _ in shapes if not source.built]
    kept = tuple(
        replace(stored[name], dtype=_WORKING_DTYPE) if name in stored else _survey(name, raw)
        for name in dict.fromkeys([*stored, *names])
    )
    for source, shape in shapes:
        for column in kept:
            if source.built and column not in (replace(c, dtype=column.dtype) for c in shape.kept):
                raise PackprepError(
                    f"{source.path} was built without a column {column.name!r} for each "
                    f"{column.per}. Build it again from its records, with that --keep-column."
                )
            if column.per == "token" and source.needs_tokenizer:
                raise PackprepError(
                    f"{column.name!r} has a number for each token, but {source.path} is not "
                    "tokenized, so it cannot have one. Build a dataset for each."
                )

    for source, shape in shapes if kept else ():
        reading = replace(shape, kept=kept, kept_as_text=source.format == "csv")
        sources[source.number] = replace(source, shape=reading)
    return kept


def _survey(name: str, sources: list[Source]) -> Column:
    """The first records that have the column decide."""
    lacking: list[str] = []
    for source in sources[:_SEARCHED_FILES]:
        reader, searched = READERS[source.format], 0
        for records in reader.read(source.span(), None, HEAD_BYTES):
            values = [v for v in map(getter(name), records.values) if v is not None and str(v)]
            if values:
                lists = sum(isinstance(value, list) or is_numbers(value) for value in values)
                # Other strings are bad records, and have no say.
                numbers = sum(is_number(v) or as_switch(v) is not None for v in values)
                per_token = lists >= max(numbers, 1) and not source.needs_tokenizer
                return Column(name, "token" if per_token else "segment", _WORKING_DTYPE)
            if records.values and not lacking:
                place = f"{source.path}, {reader.unit} {records.lines[0]}"
                lacking = [place, Survey(records.values).listing()]
            if (searched := searched + len(records.values)) >= _SEARCHED:
                break
    if lacking:
        raise PackprepError(
            f"{lacking[0]}: --keep-column {name} names a column that is missing or null in the "
            f"first records ({lacking[1]}). Name one of these."
        )
    return Column(name, "segment", _WORKING_DTYPE)
