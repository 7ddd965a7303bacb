"""Decides from a file's first records which shape it has."""

from dataclasses import dataclass
from typing import Any

from packprep.errors import PackprepError, UsageError
from packprep.formats.columns import Column
from packprep.pipeline.options import fold
from packprep.pipeline.shapes.fields import WHOLE_RECORD, getter
from packprep.pipeline.shapes.known import (
    BODY_ROLES,
    KNOWN_SHAPES,
    OTHER_TEXT_NAMES,
    ROLES,
    KnownShape,
)
from packprep.pipeline.shapes.survey import Survey

Match = tuple[KnownShape, dict[str, str]]
UNUSED = "none"
"""As the column of an optional role, switches it off: --field label=none."""
_FLAGS = {
    "text": "--field text=COLUMN",
    "chat": "--field messages=COLUMN",
    "completion": "--field prompt=COLUMN --field completion=COLUMN",
    "preference": "--field chosen=COLUMN --field rejected=COLUMN",
}


@dataclass(frozen=True, kw_only=True)
class Shape:
    name: str
    kind: str
    columns: dict[str, str]
    """Role to column."""
    labelled: bool = False
    """Each record is marked desirable or not (KTO)."""
    templated: bool = False
    """The records go through the chat template."""
    instruction: bool = False
    """The prompt was not written to run on into its answer: plain text needs a break there."""
    encoded: tuple[str, ...] = ()
    """Roles whose messages are stored as a JSON string."""
    prompt_repeated: bool = False
    """The strings of a pair both start with the text of the prompt column."""
    columnar: bool = True
    """Null keys in tools and tool arguments come from a table's schema and are removed."""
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


def detect(records: list[Any], kind: str, fields: dict[str, str], columnar: bool = True) -> Shape:
    """The shape of `records`. Pass `columnar=False` for JSON, whose null keys are the author's."""
    survey = Survey(records)
    named = _named_columns(survey, fields)
    user_id = named.pop("id", None) or survey.id_column()
    known, columns = _choose(survey, kind, named)
    labelled = "label" in columns and ("label" in named or bool(survey.values(columns["label"])))

    forms = {role: survey.form(columns[role]) for role in BODY_ROLES if role in columns}
    structured = "messages" in columns or bool({"messages", "json"} & set(forms.values()))
    wanted = kind if kind in ("chat", "completion") else known.kind
    # System prompts and tools have no place in plain text.
    has_context = any(any(survey.values(columns[r])) for r in ("system", "tools") if r in columns)
    templated = structured or wanted == "chat" or (has_context and kind != "completion")
    name = f"labelled {known.name}" if labelled else known.name
    if known.kind != "text" and not structured:
        name += " (through the chat template)" if templated else " (as plain text)"
    if user_id is not None:
        columns["id"] = user_id
    return Shape(
        name=name,
        kind="preference" if known.paired else "chat" if templated else wanted,
        columns=columns,
        labelled=labelled,
        templated=templated,
        instruction=known.kind == "chat",
        encoded=tuple(role for role, form in forms.items() if form == "json"),
        prompt_repeated=known.paired and _repeats_prompt(records, columns),
        columnar=columnar,
    )


def _named_columns(survey: Survey, fields: dict[str, str]) -> dict[str, str]:
    named = {}
    for role, column in fields.items():
        if fold(role) not in ROLES:
            raise UsageError(f"--field {role}={column}: the role must be one of {', '.join(ROLES)}")
        if column == UNUSED and not survey.has(column):
            survey.ignored.add(fold(role))
        else:
            named[fold(role)] = survey.require(role, column)
    return named


def _choose(survey: Survey, kind: str, named: dict[str, str]) -> Match:
    if survey.bare and not named:
        form = survey.form(WHOLE_RECORD)
        if form == "messages" and kind in ("auto", "chat"):
            return KnownShape("lists of messages", "chat", {}), {"messages": WHOLE_RECORD}
        if form == "string" and kind in ("auto", "text"):
            return KnownShape("text", "text", {}), {"text": WHOLE_RECORD}

    matches = _matches(survey, kind, named)
    pairs = [match for match in matches if match[0].paired]
    singles = _distinct([match for match in matches if not match[0].paired])
    if pairs:
        # --kind chat picks a record's own answer over its pair, but never the pair's bare prompt.
        singles = _distinct([pairs[0], *singles])[1:]
        if kind in ("auto", "preference") or not singles:
            return pairs[0]
    if not singles and not named:
        singles = _by_content(survey, kind)
    if len(singles) == 1:
        return singles[0]
    if singles:
        options = "; ".join(f"{_flags(known, cols)} for {known.name}" for known, cols in singles)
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
    raise PackprepError(f"{what}{under} ({survey.listing()}). Name the columns: {flags}")


def _matches(survey: Survey, kind: str, named: dict[str, str]) -> list[Match]:
    fitting = [(known, _columns(known, survey, named)) for known in KNOWN_SHAPES]
    return [(known, own) for known, own in fitting if own and _allowed(kind, known, own, survey)]


def _columns(known: KnownShape, survey: Survey, named: dict[str, str]) -> dict[str, str] | None:
    """The shape's columns in this file, if it has them all and has a use for each named one."""
    extras = {"input", "history"} if "prompt" in known.needs else set()
    if not named.keys() <= {*known.needs, *known.may_have, *extras}:
        return None
    columns = dict(named)
    for role, names in (known.needs | known.may_have).items():
        if role in named or (role in survey.ignored and role not in known.needs):
            continue
        taken = set(map(fold, columns.values()))
        free = [name for name in names if name not in taken]
        found = next((name for name in free if survey.fits(role, name)), None)
        if found is None and role in known.needs:
            return None
        if found is None:
            # Only some records have a system prompt or tools, perhaps none of the first.
            found = next((n for n in free if n == names[0] and survey.form(n) is None), None)
        if found is not None:
            columns[role] = survey.spelling(found)
    return columns


def _allowed(kind: str, known: KnownShape, columns: dict[str, str], survey: Survey) -> bool:
    if kind == "auto" or "text" in (kind, known.kind):
        return kind in ("auto", known.kind)
    if kind == "preference":
        return known.paired or ("label" in columns and bool(survey.values(columns["label"])))
    return kind == "chat" or "messages" not in columns


def _distinct(matches: list[Match]) -> list[Match]:
    """Drops a match that only reads columns which an earlier one reads too."""
    kept: list[Match] = []
    for known, columns in matches:
        needed = {columns[role] for role in known.needs}
        if not any(needed <= set(earlier.values()) for _, earlier in kept):
            kept.append((known, columns))
    return kept


def _by_content(survey: Survey, kind: str) -> list[Match]:
    """Columns of messages under any name, or else text under a less common one."""
    names = list(survey.names.values())
    guesses = [{"messages": name} for name in names if survey.fits("messages", name)]
    if kind == "text" or not guesses:
        strings = [name for name in names if survey.fits("text", name)]
        lone = kind == "text" or len(names) == 1
        common = [name for name in strings if fold(name) in OTHER_TEXT_NAMES]
        guesses = [{"text": name} for name in common or (strings if lone else [])]
    return [found[0] for guess in guesses if (found := _matches(survey, kind, guess))]


def _flags(known: KnownShape, columns: dict[str, str]) -> str:
    return " ".join(f"--field {role}={columns[role]}" for role in known.needs)


def _repeats_prompt(records: list[Any], columns: dict[str, str]) -> bool:
    if "prompt" not in columns:
        return False
    getters = [getter(columns[role]) for role in ("prompt", "chosen", "rejected")]
    rows = [[get(record) for get in getters] for record in records]
    rows = [row for row in rows if all(isinstance(value, str) and value for value in row)]
    return bool(rows) and all(a.startswith(p) and b.startswith(p) for p, a, b in rows)
