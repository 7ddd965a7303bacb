"""A record of a known shape to an example."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.options import fold
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.example import Example
from packprep.pipeline.shapes.fields import WHOLE_RECORD, getter, might_hold
from packprep.pipeline.shapes.known import BODY_ROLES, ROLES
from packprep.pipeline.shapes.messages import MEDIA, refuse_media
from packprep.pipeline.shapes.sides import make_chats, make_completions, read_string
from packprep.pipeline.shapes.survey import as_label
from packprep.pipeline.shapes.tools import decode_json

_MEDIA_COLUMNS = MEDIA | {name.title() for name in MEDIA} | {name.upper() for name in MEDIA}


def parse(shape: Shape, record: Any) -> Example:
    """Raises RecordError for a record that does not have the shape, or that holds media."""
    keys = tuple(record) if isinstance(record, dict) else None
    getters, media = _where_to_look(tuple(shape.columns.items()), keys)
    for key in media:
        if record[key]:
            raise refuse_media(f"the field {key!r}")
    values = {}
    for role, get in getters:
        value = values[role] = get(record)
        if value is None and role in BODY_ROLES:
            raise RecordError(
                f"the field {shape.columns[role]!r} is missing or null; "
                f"add it, or name another with --field {role}=COLUMN"
            )
        if isinstance(value, str) and (role == "messages" or role in shape.encoded):
            values[role] = decode_json(value, f"the field {shape.columns[role]!r}")
    if shape.prompt_repeated:
        prompt = read_string(values, "prompt")
        for role in ("chosen", "rejected"):
            values[role] = read_string(values, role).removeprefix(prompt)

    try:
        sides = make_chats(shape, values) if shape.templated else make_completions(shape, values)
    except RecursionError:
        raise RecordError("the record is nested too deeply; flatten its tools or calls") from None
    if not shape.labelled:
        if isinstance(values.get("label"), bool):
            raise RecordError(
                "this record has a label, but the first records of the file have none; "
                "label them all, or ignore labels with --field label=none"
            )
        return Example(sides)
    desirable = as_label(values.get("label"))
    if desirable is None:
        raise RecordError(
            f"the label in {shape.columns['label']!r} is {values.get('label')!r}; use true or false"
        )
    return Example(sides, desirable)


@lru_cache(maxsize=256)
def _where_to_look(
    columns: tuple[tuple[str, str], ...], keys: tuple[Any, ...] | None
) -> tuple[list[tuple[str, Callable[[Any], Any]]], list[str]]:
    """For records with these keys: a getter for each role that counts, and the keys of media."""
    getters = []
    for role, column in sorted(columns, key=lambda pair: ROLES.index(pair[0])):
        absent = keys is not None and column != WHOLE_RECORD and not might_hold(keys, fold(column))
        if role in BODY_ROLES or not (absent or role == "id"):
            getters.append((role, getter(column)))
    return getters, [key for key in keys or () if key in _MEDIA_COLUMNS]
