"""Recognises records that are already tokenized, before any other shape is tried."""

from typing import Any

from packprep.errors import PackprepError, UsageError
from packprep.pipeline.options import Options, fold
from packprep.pipeline.shapes.detect import Shape, detect
from packprep.pipeline.shapes.fields import WHOLE_RECORD
from packprep.pipeline.shapes.survey import Survey

COLUMN_NAMES = ("input_ids", "token_ids", "tokens", "ids")
# The roles that --field can name, with the columns that they have without it.
ROLES = {
    "labels": ("labels",),
    "mask": (
        *("loss_mask", "mask", "label_mask", "train_mask"),
        *("completion_mask", "response_mask", "assistant_masks", "assistant_mask"),
        *("loss_weights", "token_weights", "loss_scale"),
    ),
    "attention_mask": ("attention_mask",),
}
# These tell that a record holds several documents.
BOUNDARIES = ("seq_lengths", "cu_seqlens", "position_ids")


def detect_any(records: list[Any], options: Options, columnar: bool) -> tuple[Shape, str | None]:
    """The records' shape, and a warning if they could have been read another way."""
    survey, kind = Survey(records), options.kind
    named = {fold(role): name for role, name in options.fields.items() if fold(role) != "weight"}
    if kind == "tokens" or (kind == "auto" and named.keys() & {"input_ids", *ROLES}):
        return _shape(survey, named, columnar), None
    if kind != "auto" or named.keys() - {"id"} or (column := _ids_column(survey)) is None:
        return detect(records, kind, options.fields, columnar), None
    try:
        other = detect(records, kind, options.fields, columnar)
    except PackprepError:
        return _shape(survey, named, columnar), None
    if column in other.columns.values():  # Ids written as a string pass for text.
        return _shape(survey, named, columnar), None
    if fold(column) != "input_ids":
        return other, None
    shape = _shape(survey, named, columnar)
    if options.strict and shape.stored_kind == "text" and other.kind != "text":
        raise PackprepError(
            f"the records hold {other.name}, and also token ids without a mask, with which the "
            f"prompts would be trained too. Pass --kind {other.kind} to tokenize the records "
            "again, or --kind tokens to train all the ids"
        )
    return shape, (
        f"holds token ids and also {other.name}. The ids are used; "
        f"pass --kind {other.kind} to tokenize the records again."
    )


def is_numbers(value: Any) -> bool:
    if isinstance(value, str):  # CSV can hold a list only as text.
        return value.startswith("[") and value[1:].lstrip()[:1] in tuple("-0123456789tf")
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def _holds_numbers(survey: Survey, column: str) -> bool:
    return any(map(is_numbers, survey.values(column)))


def _ids_column(survey: Survey) -> str | None:
    if survey.bare:
        numbers = any(isinstance(record, list) and is_numbers(record) for record in survey.records)
        return WHOLE_RECORD if numbers else None
    for name in COLUMN_NAMES:
        if name in survey.names and _holds_numbers(survey, name):
            return survey.spelling(name)
    return None


def _shape(survey: Survey, named: dict[str, str], columnar: bool) -> Shape:
    roles = ("input_ids", *ROLES, "id")
    columns = {}
    for role, column in named.items():
        if role not in roles:
            raise UsageError(f"--field {role}={column}: tokens have the roles {', '.join(roles)}.")
        columns[role] = survey.require(role, column)
    if "input_ids" not in columns:
        if (found := _ids_column(survey)) is None:
            raise PackprepError(
                f"no column holds lists of token ids ({survey.listing()}). "
                "Name it: --field input_ids=COLUMN"
            )
        columns["input_ids"] = found
    for role, names in (ROLES | {name: (name,) for name in BOUNDARIES}).items():
        present = [n for n in names if n in survey.names and _holds_numbers(survey, n)]
        # A table's column may be null in the first rows only.
        present += [n for n in names if columnar and n in survey.names and not survey.values(n)]
        # A token is trained only if every mask says so.
        for index, name in enumerate(present if role not in named else ()):
            columns[f"{role} {index + 1}" if index else role] = survey.spelling(name)
    if "id" not in columns and (user_id := survey.id_column()):
        columns["id"] = user_id
    masked = {"labels", "mask"} & columns.keys()
    name = "tokens with a loss mask" if masked else "tokens"
    return Shape(name=name, kind="tokens", columns=columns, columnar=columnar)
