"""A record of a known shape to an example."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.options import fold
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.example import Example
from packprep.pipeline.shapes.fields import (
    WHOLE_RECORD,
    describe,
    getter,
    is_empty,
    might_hold,
    parts_of,
)
from packprep.pipeline.shapes.forms import MEDIA, plain
from packprep.pipeline.shapes.images import read_images, refuse_media
from packprep.pipeline.shapes.keys import Reading
from packprep.pipeline.shapes.known import BODY_ROLES, ROLES
from packprep.pipeline.shapes.marks import as_label, read_switch
from packprep.pipeline.shapes.plain import make_completions
from packprep.pipeline.shapes.sides import make_chats
from packprep.pipeline.shapes.structured import decode
from packprep.pipeline.shapes.survey import spells_structure
from packprep.pipeline.shapes.tools import without_nulls
from packprep.pipeline.shapes.values import Values

# (role, column, its getter)
_Lookup = tuple[str, str, Callable[[Any], Any]]


def parse(shape: Shape, record: Any) -> Example:
    return Parser(shape).parse(record)


class Parser:
    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._where_to_look = lru_cache(maxsize=256)(self._plan)

    def parse(self, record: Any) -> Example:
        """Raises RecordError for a record that lacks the shape, or holds audio or video."""
        shape = self._shape
        reading = Reading(shape.columnar, shape.message_keys, shape.takes_images)
        values = self._values(record, reading)
        listed = read_images(values.pop("images"), reading) if "images" in values else ()
        if shape.prompt_repeated:
            _remove_prompt(values)
        try:
            sides = (make_chats if shape.templated else make_completions)(shape, values, reading)
        except RecursionError:
            raise RecordError(
                "the record is nested too deeply; flatten its tools or calls"
            ) from None
        example = Example(sides, None, None, reading.unread, reading.passed_on, reading.unanswered)
        example.unasked = reading.unasked
        example.paired, example.grouped = shape.kind == "preference", shape.grouped
        if reading.wants_images and not listed:
            raise RecordError(
                "a part stands for an image, but the record lists none; "
                "name their column with --field images=COLUMN"
            )
        if listed or reading.images:
            example.images, example.listed_images = reading.images, listed
        if values or shape.labelled:
            example.desirable = self._label(values)
            example.variables = _variables(values, reading)
            reading.unread += [(values.columns[role], value) for role, value in values.items()]
        return example

    def _values(self, record: Any, reading: Reading) -> Values:
        lookups, media = self._where_to_look(tuple(record) if isinstance(record, dict) else None)
        for key in media:
            if record[key]:
                raise refuse_media(f"the field {key!r}")
        values = Values()
        values.columns = {}
        for role, column, get in lookups:
            value = get(record)
            if role in BODY_ROLES:
                value = self._body(role, column, value)
            elif is_empty(value):
                continue
            if role not in values:
                values[role], values.columns[role] = value, column or role
            elif value != values[role]:
                reading.unread.append((column, value))
        return values

    def _body(self, role: str, column: str, value: Any) -> Any:
        if value is None:
            raise RecordError(
                f"the field {column!r} is missing or null; "
                f"add it, or name another with --field {role}=COLUMN"
            )
        if isinstance(value, str):
            if role in ("messages", "segments", "completions") or role in self._shape.encoded:
                return decode(value, f"the field {column!r}")
            if spells_structure(value):
                raise RecordError(
                    f"the field {column!r} holds messages written as a string, and in the file's "
                    "first records it holds prose; put such records in a file of their own"
                )
        return value

    def _plan(self, keys: tuple[Any, ...] | None) -> tuple[list[_Lookup], list[str]]:
        """For records with these keys: where each role may be, and the keys of media."""
        lookups = []
        for role in ROLES:
            if role in self._shape.columns and role != "id":
                for column in (self._shape.columns[role], *self._shape.spares.get(role, ())):
                    there = column == WHOLE_RECORD or "+" in column
                    if role in BODY_ROLES or there or might_hold(keys or (), fold(column)):
                        joined = role == "images" and "+" in column
                        lookups.append((role, column, (_all_of if joined else getter)(column)))
        return lookups, [key for key in keys or () if plain(key) in MEDIA]

    def _label(self, values: Values) -> bool | None:
        if not self._shape.labelled:
            if isinstance(values.get("label"), bool):
                raise RecordError(
                    "this record has a label, but the first records of the file have none; "
                    "label them all, or ignore labels with --field label=none"
                )
            return None
        label = values.pop("label", None)
        if (desirable := as_label(label)) is None:
            raise RecordError(
                f"the label in {self._shape.columns['label']!r} is {label!r}; use true or false"
            )
        return desirable


def _remove_prompt(values: Values) -> None:
    """From the start of each answer"""
    prompt = Values(values).take_text("prompt")
    if "completions" in values:
        texts = [own.take_text("completion") for own in values.take_completions()]
        values["completions"] = [text.removeprefix(prompt) for text in texts]
    else:
        for role in ("chosen", "rejected"):
            values[role] = values.take_text(role).removeprefix(prompt)


def _all_of(columns: str) -> Callable[[Any], list[Any]]:
    """For --field images=front+back"""

    def get(record: Any) -> list[Any]:
        found = (getter(column)(record) for column in parts_of(columns)[1:])
        return [own for v in found if not is_empty(v) for own in (v if type(v) is list else [v])]

    return get


def _variables(values: Values, reading: Reading) -> dict[str, Any] | None:
    variables = values.pop("template_vars", {})
    if isinstance(variables, str):
        variables = decode(variables, "the template's variables") or {}
    elif reading.columnar:
        variables = without_nulls(variables)
    if not isinstance(variables, dict):
        raise RecordError(f"the template's variables are {describe(variables)}; write an object")
    variables = {name: value for name, value in variables.items() if name != "tools"}
    path = values.columns.get("template_vars")
    reading.passed_on += [(f"{path}.{name}", value) for name, value in variables.items()]
    if "enable_thinking" in values:
        column = values.columns["enable_thinking"]
        variables.setdefault("enable_thinking", read_switch(values.pop("enable_thinking"), column))
        reading.passed_on.append((column, True))
    return variables or None
