"""Decides from a file's first records, and the build's options, which shape the file has.

    {"Question": "Which?", "Answer": "Cod", "id": 7}
    -> Shape(name="questions and answers (through the chat template)", kind="chat",
             columns={"prompt": "Question", "completion": "Answer", "id": "id", ...})

`shape_of` is the way in. It tries token ids first. For other records, `detect` has choose.py pick
one of the known shapes, and then settles how its columns are read.
"""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from packprep.errors import PackprepError, RecordError, UsageError
from packprep.images.placement import looks_like_images
from packprep.pipeline.options import Options, fold
from packprep.pipeline.records.choose import ShapeChooser, alternative_names
from packprep.pipeline.records.fields import (
    UnreadKeys,
    as_list,
    column_getter,
    paths_under,
    possible_columns,
    without_paths,
)
from packprep.pipeline.records.forms import ANSWER_KEYS, is_ranked
from packprep.pipeline.records.parse import RecordParser
from packprep.pipeline.records.refusals import (
    refuse_judged_group,
)
from packprep.pipeline.records.shapes import (
    BODY_ROLES,
    COLUMN_ROLES,
    NO_COLUMN,
    SWITCH_NAMES,
    TEMPLATE_ROLES,
    WEIGHT_NAMES,
    Shape,
    answer_column,
)
from packprep.pipeline.records.survey import CHAT_TYPES, Survey
from packprep.pipeline.records.token_ids import MASK_NAMES, find_token_ids, token_shape
from packprep.weights.marks import are_marks

# --field can give these roles to a key of the messages, as in --field weight=messages.keep.
_MESSAGE_KEY_ROLES = ("weight", "reasoning", "input")
# A value for one of these roles sends strings through the chat template, unless --kind forbids it.
_CONTEXT_ROLES = ("system", "tools", "history", "images")
# A prompt that ends in a tag, such as <|assistant|> or [/INST], is set off from its answer.
_FINAL_TAG = re.compile(r"(<[|｜/][^<>]+>|(?<!\w)<\w+>|\[/?[A-Z_]{3,}\])$")
# Among prompts that are set off from their answers, this share may be meant to run on.
_GLUED_SHARE = 0.1
_NUMBERED_IMAGE = re.compile(r"(?:image|img)[ _-]?(\d+)")


def shape_of(records: list[Any], options: Options, columnar: bool) -> tuple[Shape, str | None]:
    """The shape of a file's first records, and a warning if they could be read in another way.

    `columnar` says that the file is a table, whose null keys come from its schema.
    """
    survey = Survey(without_ignored(records, options))
    shape, warning = _detect_tokens_or_text(survey, options, columnar)
    shape = replace(shape, marks=_mark_columns(survey, shape, options))
    used = [fold(column) for column in shape.used]
    unused = [name for name in survey.names.values() if not paths_under(used, name)]
    if shape.grouped:
        unread = set(map(fold, unused)).difference(map(fold, options.keep_columns))
        refuse_judged_group(survey, shape.columns["completions"], unread)
    others = {name: bool(survey.filled(name)) for name in unused}
    return replace(shape, others=others, shows_images=_shows_images(survey, shape)), warning


def without_ignored(records: list[Any], options: Options) -> list[Any]:
    """The records without what --ignore-column names, unless another flag reads that."""
    flagged = [*options.fields.values(), *options.keep_columns]
    read = [fold(name) for column in flagged for name in possible_columns(column)]
    ignored = [path for path in map(fold, options.ignore_columns) if not paths_under(read, path)]
    if not ignored:
        return records
    # A record that is a bare list goes by the name `messages`.
    in_messages = [path for path in paths_under(ignored, "messages") if path]
    paths_by_type: dict[type, list[str]] = {dict: ignored, list: in_messages}
    return [without_paths(record, paths_by_type.get(type(record), [])) for record in records]


def _detect_tokens_or_text(
    survey: Survey, options: Options, columnar: bool
) -> tuple[Shape, str | None]:
    kind = options.kind
    named = {fold(role): column for role, column in options.fields.items()}
    named.pop("weight", None)
    if kind == "tokens" or (kind == "auto" and named.keys() & {"input_ids", *MASK_NAMES}):
        return token_shape(survey, named, columnar), None
    asks_for_text = kind != "auto" or named.keys() - {"id"}
    ids_column = None if asks_for_text else find_token_ids(survey)
    if ids_column is None:
        return detect(survey.records, kind, options.fields, columnar), None

    # The records have token ids, and may also have the text that those were made from.
    try:
        text_shape = detect(survey.records, kind, options.fields, columnar)
    except PackprepError:
        return token_shape(survey, named, columnar), None
    if ids_column in text_shape.columns.values():  # Ids written as a string pass for text.
        return token_shape(survey, named, columnar), None
    if fold(ids_column) != "input_ids":  # A column such as `ids` may hold something else.
        return text_shape, None
    shape = token_shape(survey, named, columnar)
    if options.strict and shape.stored_kind == "text" and text_shape.kind != "text":
        raise PackprepError(
            f"the records hold {text_shape.name}, and also token ids without a mask, with which "
            f"the prompts would be trained too. Pass --kind {text_shape.kind} to tokenize the "
            "records again, or --kind tokens to train all the ids"
        )
    return shape, (
        f"holds token ids and also {text_shape.name}. The ids are used; "
        f"pass --kind {text_shape.kind} to tokenize the records again."
    )


def detect(records: list[Any], kind: str, fields: dict[str, str], columnar: bool = True) -> Shape:
    """The shape of records that are not tokenized, under this --kind and these --field flags."""
    survey = Survey(records)
    named, message_keys, switched_off = _read_field_flags(survey, fields)
    # Any shape can have an id and a weight, so these two have no say in the choice.
    id_column = named.pop("id", None) or survey.id_column()
    named.pop("weight", None)
    known, columns = ShapeChooser(survey, kind, switched_off).choose(named)
    if "images" in columns and not survey.filled(columns["images"]):
        columns["images"] = _numbered_images(survey) or columns["images"]

    # Segments are plain text, even if they look like messages.
    body_roles = [role for role in BODY_ROLES if role in columns and role != "segments"]
    types = {role: survey.usual_type(columns[role], role) for role in body_roles}
    has_messages = "messages" in columns or not CHAT_TYPES.isdisjoint(types.values())
    wanted_kind = kind if kind in ("chat", "completion") else known.kind
    has_context = any(survey.filled(columns[role]) for role in _CONTEXT_ROLES if role in columns)
    needs_template = has_context or any(role in named for role in TEMPLATE_ROLES)
    templated = has_messages or wanted_kind == "chat" or (needs_template and kind != "completion")
    labelled = "label" in columns and ("label" in named or bool(survey.values(columns["label"])))

    name = f"labelled {known.name}" if labelled else known.name
    if known.kind != "text" and not has_messages:
        name += " (through the chat template)" if templated else " (as plain text)"
    if not templated:
        columns = {role: column for role, column in columns.items() if role not in TEMPLATE_ROLES}
    if labelled and "reasoning" not in named:  # Beside a label, it may be the judge's reasoning.
        columns.pop("reasoning", None)
    alternatives = alternative_names(survey, known, columns, named)
    if id_column is not None:
        columns["id"] = id_column
    if known.paired:
        wanted_kind = "preference"
    elif templated:
        wanted_kind = "chat"
    repeated = _answers_repeat_prompt(records, columns)
    return Shape(
        name=name,
        kind=wanted_kind,
        columns=columns,
        alternatives=alternatives,
        message_keys=message_keys,
        labelled=labelled,
        grouped=known.grouped,
        templated=templated,
        break_after_prompt=known.kind == "chat",
        encoded_roles=tuple(role for role in types if types[role] == "encoded"),
        prompt_repeated=repeated,
        glued=kind == "auto" and not (templated or repeated) and _are_glued(records, columns),
        columnar=columnar,
    )


def _numbered_images(survey: Survey) -> str:
    """The columns such as MMMU's `image_1` and `image_2`, joined in the order of their numbers."""
    matches = filter(None, map(_NUMBERED_IMAGE.fullmatch, survey.names))
    names = [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]
    if not any(looks_like_images(survey.filled(name)) for name in names):
        return ""
    return "+".join(map(survey.spelling, names))


class _FieldFlags(NamedTuple):
    """What the --field flags say of each role that they name."""

    columns: dict[str, str]
    message_keys: dict[str, str]
    switched_off: set[str]


def _read_field_flags(survey: Survey, fields: dict[str, str]) -> _FieldFlags:
    flags = _FieldFlags({}, {}, set())
    for typed_role, column in fields.items():
        role = fold(typed_role)
        if role not in COLUMN_ROLES:
            raise UsageError(
                f"--field {typed_role}={column}: the role must be one of {', '.join(COLUMN_ROLES)}"
            )
        parent, _, key = column.rpartition(".")
        if column == NO_COLUMN and not survey.has(column):
            flags.switched_off.add(role)
        elif (
            role in _MESSAGE_KEY_ROLES
            and _is_in_messages(survey, parent)
            and not survey.has(column)
        ):
            if "+" in parent:
                raise UsageError(
                    f"--field {typed_role}={column}: keys of messages cannot be joined. Name one."
                )
            flags.message_keys[role] = key
        else:
            flags.columns[role] = survey.require(typed_role, column)
    return flags


def _is_in_messages(survey: Survey, path: str) -> bool:
    """Whether a path leads to messages, or to their parts, as `messages.content` does."""
    if survey.bare:
        return path.startswith("messages")
    parent = path.rpartition(".")[0]
    return bool(path) and (survey.fits("messages", path) or survey.fits("messages", parent))


def _are_glued(records: list[Any], columns: dict[str, str]) -> bool:
    """Whether many prompts would run on into their answers, with nothing between them."""
    if "prompt" not in columns:
        return False
    pairs = _texts_in(records, [columns["prompt"], answer_column(columns)])
    glued_count = sum(
        not (prompt[-1].isspace() or answer[0].isspace() or _FINAL_TAG.search(prompt))
        for prompt, answer in pairs
    )
    return glued_count > _GLUED_SHARE * len(pairs)


def _answers_repeat_prompt(records: list[Any], columns: dict[str, str]) -> bool:
    """Whether the two sides of each pair, or the first two of each group, start with the prompt."""
    if "prompt" not in columns or columns.keys().isdisjoint(("chosen", "completions")):
        return False
    if "chosen" in columns:
        answers = [columns["chosen"], columns["rejected"]]
    else:
        answers = [f"{columns['completions']}.0", f"{columns['completions']}.1"]
    rows = _texts_in(records, [columns["prompt"], *answers])
    return bool(rows) and all(
        first.startswith(prompt) and second.startswith(prompt) for prompt, first, second in rows
    )


def _texts_in(records: list[Any], columns: list[str]) -> list[list[str]]:
    """The values in these columns, of each record that has text in all of them."""
    rows = [[_unranked(column_getter(name)(record)) for name in columns] for record in records]
    return [row for row in rows if all(isinstance(value, str) and value for value in row)]


def _unranked(value: Any) -> Any:
    return UnreadKeys(value, "").take(ANSWER_KEYS) if is_ranked(value) else value


def _mark_columns(survey: Survey, shape: Shape, options: Options) -> tuple[str, ...]:
    """The columns to read as training marks of the whole record, or of each of its messages."""
    named = {fold(role): column for role, column in options.fields.items()}.get("weight")
    if named == NO_COLUMN and not survey.has(named):
        return ()
    if named and "weight" not in shape.message_keys:
        return (survey.require("weight", named),)
    if options.train_on == "all":  # Any marks are then reported as columns that were not read.
        return ()
    taken = {fold(column) for column in [*shape.used, *options.keep_columns]}
    marks = []
    for name in WEIGHT_NAMES + SWITCH_NAMES:
        if name in taken:
            continue
        values = survey.filled(name)
        if shape.grouped or shape.is_whole_chat:
            values = [entry for value in values for entry in as_list(value)]
        # Beside a plain text, a bare `weight` may as well be that of a parcel.
        is_doubtful = name == "weight" and shape.kind in ("text", "tokens")
        if are_marks(values, is_weight=name in WEIGHT_NAMES and not is_doubtful):
            marks.append(name)
    return tuple(marks)


def _shows_images(survey: Survey, shape: Shape) -> bool:
    """Whether the records have a column for images, or have images within their messages."""
    if "images" not in shape.columns and not shape.templated:
        return False
    for column in [shape.columns.get("images"), *shape.alternatives.get("images", ())]:
        if column and any(map(survey.has, possible_columns(column))):
            return True
    # A search for the words that name an image is far quicker than parsing, and mostly settles it.
    with suppress(ValueError, TypeError, RecursionError):
        text = msgspec.json.encode(survey.records, enc_hook=str).lower()
        if b"image" not in text and b"inline" not in text and b"<img>" not in text:
            return False
    parser = RecordParser(replace(shape, takes_images=True))
    for record in survey.records:
        with suppress(RecordError):
            if parser.parse(record).images:
                return True
    return False
