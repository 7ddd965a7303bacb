"""Decides from a file's first records which shape it has."""

import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from packprep.errors import PackprepError, UsageError
from packprep.formats.columns import Column
from packprep.pipeline.options import fold
from packprep.pipeline.shapes.fields import WHOLE_RECORD, each_of, getter, parts_of
from packprep.pipeline.shapes.known import (
    BODY_ROLES,
    KNOWN_SHAPES,
    OTHER_TEXT_NAMES,
    ROLES,
    TEMPLATE_ROLES,
    KnownShape,
)
from packprep.pipeline.shapes.messages import is_turn
from packprep.pipeline.shapes.survey import Survey

Match = tuple[KnownShape, dict[str, str]]
UNUSED = "none"
"""As the column of an optional role, switches it off: --field label=none."""
# Roles that --field can give to a key of the messages
_OF_MESSAGES = ("weight", "reasoning", "input")
_CONTEXT_ROLES = ("system", "tools", "history", "images")
# A prompt that ends in a tag, such as <|assistant|> or [/INST], is formatted. x[0] is no tag.
_FINAL_TAG = re.compile(r"(<[|｜/][^<>]+>|(?<!\w)<\w+>|\[/?[A-Z_]{3,}\])$")
# Among prompts that are set off from their answers, a few may well be meant to run on.
_GLUED_SHARE = 0.1
_FLAGS = {
    "text": "--field text=COLUMN",
    "chat": "--field messages=COLUMN",
    "completion": "--field prompt=COLUMN --field completion=COLUMN",
    "preference": "--field chosen=COLUMN --field rejected=COLUMN",
}


class UnknownShape(PackprepError):
    """No shape fits the columns."""

    def __init__(self, cause: str, flags: str) -> None:
        super().__init__(f"{cause}. Name the columns: {flags}")
        self.cause = cause


@dataclass(frozen=True, kw_only=True)
class Shape:
    name: str
    kind: str
    columns: dict[str, str]
    """Role to column."""
    spares: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The other names of optional roles, which any record may use."""
    message_keys: dict[str, str] = field(default_factory=dict)
    """Role to a key of the messages, as from --field weight=messages.keep."""
    marks: tuple[str, ...] = ()
    """Columns that may say that a record is not to be trained."""
    others: dict[str, bool] = field(default_factory=dict)
    """The first records' other columns, and whether any of them has a value there."""
    labelled: bool = False
    """Each record is marked desirable or not (KTO)."""
    grouped: bool = False
    """Each record has a list of completions."""
    templated: bool = False
    """The records go through the chat template."""
    instruction: bool = False
    """The prompt was not written to run on into its answer: plain text needs a break there."""
    encoded: tuple[str, ...] = ()
    """Roles whose messages are stored as a JSON string."""
    prompt_repeated: bool = False
    """The strings of a pair or a group all start with the text of the prompt column."""
    glued: bool = False
    """Plain text whose prompts run on into their answers, with no space between."""
    columnar: bool = True
    """Null keys in tools and tool arguments come from a table's schema and are removed."""
    shows_images: bool = False
    """The first records have images, or a column for them."""
    takes_images: bool = False
    """The build has a processor."""
    image_folder: str | None = None
    """Where the paths of images start."""
    kept: tuple[Column, ...] = ()
    """The columns to store beside the tokens."""
    kept_as_text: bool = False
    """Their numbers are written as text, since CSV has nothing else."""

    @property
    def stored_kind(self) -> str:
        """Tokenized records count as text if all their tokens are trained, else as completions."""
        if self.kind == "tokens":
            return "completion" if {"mask", "labels"} & self.columns.keys() else "text"
        return self.kind

    @property
    def used(self) -> list[str]:
        """Every column that may be read."""
        spares = (name for names in self.spares.values() for name in names)
        listed = [*self.columns.values(), *spares, *self.marks, *(c.name for c in self.kept)]
        return [part for column in listed for part in parts_of(column)]


def detect(records: list[Any], kind: str, fields: dict[str, str], columnar: bool = True) -> Shape:
    """The shape of `records`. Pass `columnar=False` for JSON, whose null keys are the author's."""
    survey = Survey(records)
    named, message_keys = _named_columns(survey, fields)
    user_id = named.pop("id", None) or survey.id_column()
    named.pop("weight", None)  # Any shape can have one.
    known, columns = _choose(survey, kind, named)
    labelled = "label" in columns and ("label" in named or bool(survey.values(columns["label"])))

    forms = {role: survey.form(columns[role], role) for role in BODY_ROLES if role in columns}
    structured = "messages" in columns or bool({"messages", "json"} & set(forms.values()))
    wanted = kind if kind in ("chat", "completion") else known.kind
    # These have no place in plain text.
    context = [columns[role] for role in _CONTEXT_ROLES if role in columns]
    has_context = any(map(survey.filled, context)) or bool(named.keys() & TEMPLATE_ROLES)
    templated = structured or wanted == "chat" or (has_context and kind != "completion")
    name = f"labelled {known.name}" if labelled else known.name
    if known.kind != "text" and not structured:
        name += " (through the chat template)" if templated else " (as plain text)"
    if not templated:
        columns = {role: column for role, column in columns.items() if role not in TEMPLATE_ROLES}
    if labelled and "reasoning" not in named:  # It is as likely the judge's.
        columns.pop("reasoning", None)
    spares = _spares(known, survey, columns, named)
    if user_id is not None:
        columns["id"] = user_id
    repeated = (known.paired or known.grouped) and _repeats_prompt(records, columns)
    return Shape(
        name=name,
        kind="preference" if known.paired else "chat" if templated else wanted,
        columns=columns,
        spares=spares,
        message_keys=message_keys,
        labelled=labelled,
        grouped=known.grouped,
        templated=templated,
        instruction=known.kind == "chat",
        encoded=tuple(role for role, form in forms.items() if form == "json"),
        prompt_repeated=repeated,
        glued=kind == "auto" and not (templated or repeated) and _glued(records, columns),
        columnar=columnar,
    )


def _named_columns(survey: Survey, fields: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """By role: the columns that --field names, and the keys of messages."""
    named, keys = {}, {}
    for role, column in fields.items():
        if fold(role) not in ROLES:
            raise UsageError(f"--field {role}={column}: the role must be one of {', '.join(ROLES)}")
        holder, _, key = column.rpartition(".")
        if column == UNUSED and not survey.has(column):
            survey.ignored.add(fold(role))
        elif (
            fold(role) in _OF_MESSAGES
            and _holds_messages(survey, holder)
            and not survey.has(column)
        ):
            keys[fold(role)] = key
        else:
            named[fold(role)] = survey.require(role, column)
    return named, keys


def _holds_messages(survey: Survey, path: str) -> bool:
    if survey.bare:
        return path.startswith("messages")
    return bool(path) and any(survey.fits("messages", p) for p in (path, path.rpartition(".")[0]))


def _choose(survey: Survey, kind: str, named: dict[str, str]) -> Match:
    if survey.bare and not named:
        form = survey.form(WHOLE_RECORD)
        if form == "messages" and kind in ("auto", "chat"):
            return KnownShape("lists of messages", "chat", {}), {"messages": WHOLE_RECORD}
        if form == "string" and kind in ("auto", "text"):
            return KnownShape("text", "text", {}), {"text": WHOLE_RECORD}

    matches = _matches(survey, kind, named)
    pairs = [match for match in matches if match[0].paired]
    unpaired = [match for match in matches if not match[0].paired]
    # A record's own answer, or its text, goes before a list of other answers.
    if "completions" not in named and any(_is_whole(*match, survey) for match in unpaired):
        unpaired = [match for match in unpaired if not match[0].grouped]
    singles = _distinct(unpaired)
    if pairs:
        # --kind chat picks a record's own answer over its pair, but never the pair's bare prompt.
        prompt = {column for role, column in pairs[0][1].items() if role != "chosen"}
        singles = [(own, cols) for own, cols in singles if not _needed(own, cols) <= prompt]
        if kind in ("auto", "preference") or not singles:
            return pairs[0]
    if not singles and not named:
        if kind != "text" and all(map(is_turn, survey.records)):
            raise PackprepError(_single_messages(survey))
        singles = _by_content(survey, kind)
    if len(singles) == 1:
        return singles[0]
    if singles:
        options = "; ".join(f"{_flags(*one, survey, kind)} for {one[0].name}" for one in singles)
        raise PackprepError(
            f"the records fit more than one shape ({survey.listing()}). Choose with {options}"
        )
    if named:
        given = " ".join(f"--field {role}={column}" for role, column in named.items())
        what = f"{given} does not make a complete shape"
    else:
        what = "the records have no shape that is known"
    flags = "; ".join(f"{flag} for {k}" for k, flag in _FLAGS.items() if kind in ("auto", k))
    under = "" if kind == "auto" else f" under --kind {kind}"
    raise UnknownShape(f"{what}{under} ({survey.listing()})", flags)


def _is_whole(known: KnownShape, columns: dict[str, str], survey: Survey) -> bool:
    if "messages" not in known.needs:
        return not known.grouped
    chats = map(each_of, survey.filled(columns["messages"]))
    return not known.grouped and any(chat and is_turn(chat[-1], "assistant") for chat in chats)


def _single_messages(survey: Survey) -> str:
    text = next((name for name in ("content", "value") if survey.has(name)), "COLUMN")
    return (
        f"each record is a single message ({survey.listing()}). If the file is one chat, write it "
        f'as {{"messages": [...]}}. To train on each as plain text, pass --field text={text}'
    )


def _matches(survey: Survey, kind: str, named: dict[str, str]) -> list[Match]:
    fitting = [(known, _columns(known, survey, named)) for known in KNOWN_SHAPES]
    found = [(known, own) for known, own in fitting if own and _allowed(kind, known, own, survey)]
    if "prompt" in named and found:
        # Every shape with a prompt now fits, and the file's own goes first.
        own = next((match for match in found if _is_native(match[0], survey)), found[0])
        reads_more = set(filter(survey.filled, own[1].values())) - set(found[0][1].values())
        # Naming a prompt and its answers is also how to ask for plain text.
        if reads_more or not named.keys() >= own[0].needs.keys():
            found.sort(key=lambda match: match is not own)
    return found


def _is_native(known: KnownShape, survey: Survey) -> bool:
    return any(survey.fits("prompt", name) for name in known.needs.get("prompt", ()))


def _columns(known: KnownShape, survey: Survey, named: dict[str, str]) -> dict[str, str] | None:
    """The shape's columns in this file, if it has them all and has a use for each named one."""
    extras = {"input"} if "prompt" in known.needs else set()
    extras |= {"history"} if known.may_have else set()
    if not named.keys() <= {*known.needs, *known.may_have, *extras}:
        return None
    columns = dict(named)
    for role, names in (known.needs | known.may_have).items():
        if role in named or (role in survey.ignored and role not in known.needs):
            continue
        taken = {fold(part) for column in columns.values() for part in parts_of(column)}
        free = [name for name in names if name not in taken]
        found = next((name for name in free if survey.fits(role, name)), None)
        if found is None and role in known.needs:
            return None
        if found is None:
            # Only some records have a system prompt or tools, perhaps none of the first.
            found = next((name for name in free if not survey.values(name)), None)
        if found is not None:
            columns[role] = survey.spelling(found)
    return columns


def _spares(
    known: KnownShape, survey: Survey, columns: dict[str, str], named: dict[str, str]
) -> dict[str, tuple[str, ...]]:
    taken = {fold(part) for column in columns.values() for part in parts_of(column)}
    return {
        role: tuple(
            n for n in names if n not in taken and (survey.fits(role, n) or not survey.filled(n))
        )
        for role, names in known.may_have.items()
        if role in columns and role not in named
    }


def _allowed(kind: str, known: KnownShape, columns: dict[str, str], survey: Survey) -> bool:
    if kind == "auto" or "text" in (kind, known.kind):
        return kind in ("auto", known.kind)
    if kind == "preference":
        return known.paired or ("label" in columns and bool(survey.values(columns["label"])))
    return ("segments" if kind == "chat" else "messages") not in columns


def _needed(known: KnownShape, columns: dict[str, str]) -> set[str]:
    return {columns[role] for role in known.needs}


def _distinct(matches: list[Match]) -> list[Match]:
    """Drops a match that only reads columns which an earlier one reads too."""
    kept: list[Match] = []
    for known, columns in matches:
        if not any(_needed(known, columns) <= set(earlier.values()) for _, earlier in kept):
            kept.append((known, columns))
    return kept


def _by_content(survey: Survey, kind: str) -> list[Match]:
    """Columns of messages under any name, or else text under a less common one."""
    names = list(survey.names.values())
    guesses = [{"messages": name} for name in names if survey.fits("messages", name)]
    if kind == "text" or not guesses:
        strings = [name for name in names if survey.form(name) in ("string", "json")]
        lone = kind == "text" or len(names) == 1
        common = [name for name in strings if fold(name) in OTHER_TEXT_NAMES]
        guesses = [{"text": name} for name in common or (strings if lone else [])]
    return [found[0] for guess in guesses if (found := _matches(survey, kind, guess))]


def as_flags(fields: dict[str, str]) -> str:
    return " ".join(f"--field {shlex.quote(f'{role}={name}')}" for role, name in fields.items())


def _flags(known: KnownShape, columns: dict[str, str], survey: Survey, kind: str) -> str:
    """Those that choose this shape."""
    named = {role: columns[role] for role in known.needs}
    plain = known.kind == "chat" and _matches(survey, kind, named)[0][0].kind == "completion"
    return as_flags(named) + " --kind chat" * (plain and kind == "auto")


def _strings(records: list[Any], columns: list[str]) -> list[list[str]]:
    """Of the records that have text in all these columns."""
    rows = [[getter(column)(record) for column in columns] for record in records]
    return [row for row in rows if all(isinstance(value, str) and value for value in row)]


def answer_column(columns: dict[str, str]) -> str:
    """That of the first answer, where there are several."""
    return columns.get("completion") or columns.get("chosen") or columns["completions"] + ".0"


def _glued(records: list[Any], columns: dict[str, str]) -> bool:
    if "prompt" not in columns:
        return False
    rows = _strings(records, [columns["prompt"], answer_column(columns)])
    glued = sum(not (p[-1].isspace() or a[0].isspace() or _FINAL_TAG.search(p)) for p, a in rows)
    return glued > _GLUED_SHARE * len(rows)


def _repeats_prompt(records: list[Any], columns: dict[str, str]) -> bool:
    if "prompt" not in columns:
        return False
    answers = [columns[role] for role in ("chosen", "rejected") if role in columns]
    answers = answers or [f"{columns['completions']}.{number}" for number in (0, 1)]
    rows = _strings(records, [columns["prompt"], *answers])
    return bool(rows) and all(a.startswith(p) and b.startswith(p) for p, a, b in rows)
