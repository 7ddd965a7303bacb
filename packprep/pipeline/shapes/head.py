"""A file's first records and the build's options to the shape that all its records are read by."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from packprep.errors import RecordError
from packprep.pipeline.options import Options, fold
from packprep.pipeline.shapes.detect import UNUSED, Shape
from packprep.pipeline.shapes.fields import below, each_of, parts_of, without
from packprep.pipeline.shapes.known import SWITCH_NAMES, WEIGHT_NAMES
from packprep.pipeline.shapes.marks import as_number, as_switch
from packprep.pipeline.shapes.parse import Parser
from packprep.pipeline.shapes.survey import Survey
from packprep.pipeline.shapes.tokens import detect_any


def without_ignored(records: list[Any], options: Options) -> list[Any]:
    """What --ignore-column names is removed before anything sees it, unless a flag reads it."""
    named = [*options.fields.values(), *options.keep_columns]
    read = [fold(part) for column in named for part in parts_of(column)]
    paths = [name for name in map(fold, options.ignore_columns) if not below(read, name)]
    # The messages of a record that is a bare list go by that name.
    bare = list(filter(None, below(paths, "messages")))
    if not paths:
        return records
    return [without(r, paths if type(r) is dict else bare * (type(r) is list)) for r in records]


def shape_of(records: list[Any], options: Options, columnar: bool) -> tuple[Shape, str | None]:
    """The shape, and a warning if the records could have been read another way."""
    survey = Survey(without_ignored(records, options))
    shape, remark = detect_any(survey.records, options, columnar)
    shape = replace(shape, marks=_marks(survey, shape, options))
    used = list(map(fold, shape.used))
    others = {
        name: bool(survey.filled(name)) for name in survey.names.values() if not below(used, name)
    }
    return replace(shape, others=others, shows_images=_shows_images(survey, shape)), remark


def _shows_images(survey: Survey, shape: Shape) -> bool:
    if "images" not in shape.columns and not shape.templated:
        return False
    columns = [shape.columns.get("images"), *shape.spares.get("images", ())]
    if any(survey.has(part) for column in filter(None, columns) for part in parts_of(column)):
        return True
    # Far quicker than parsing the records, and nearly always the answer
    with suppress(ValueError, TypeError, RecursionError):
        written = msgspec.json.encode(survey.records, enc_hook=str)
        if b"mage" not in written and b"nline" not in written:
            return False
    parser = Parser(shape)
    for record in survey.records:
        with suppress(RecordError):
            if parser.parse(record).images:
                return True
    return False


def _marks(survey: Survey, shape: Shape, options: Options) -> tuple[str, ...]:
    named = {fold(role): column for role, column in options.fields.items()}.get("weight")
    if named == UNUSED and not survey.has(named):
        return ()
    if named and "weight" not in shape.message_keys:
        return (survey.require("weight", named),)
    if options.train_on == "all":  # They are told of, as columns that were not read.
        return ()

    def is_mark(name: str) -> bool:
        values = survey.filled(name)
        if shape.grouped:
            values = [own for value in values for own in each_of(value)]
        switches = sum(as_switch(value) is not None for value in values)
        numbers = sum(as_switch(value) is None and as_number(value) is not None for value in values)
        # A value such as n/a makes a bad record, and does not switch its column off.
        # Beside text, a weight is as likely a parcel's.
        if name in WEIGHT_NAMES and (name != "weight" or shape.kind not in ("text", "tokens")):
            return not values or switches + numbers > 0
        return not numbers and 2 * switches >= len(values)

    taken = set(map(fold, [*shape.used, *options.keep_columns]))
    return tuple(
        name for name in (*WEIGHT_NAMES, *SWITCH_NAMES) if name not in taken and is_mark(name)
    )
