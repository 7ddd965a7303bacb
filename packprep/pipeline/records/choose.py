"""Chooses the known shape that a file's first records have. When several fit, these rules decide:

1. A record that is a bare string is a text, and a bare list of messages is a chat.
2. A pair wins over all else, and of several pairs the first in `KNOWN_SHAPES`. Only under --kind
   chat or completion does it give way, to an answer that the record also has.
3. A record's one answer, or its text, wins over a group of other answers.
4. A shape gives way to an earlier one in `KNOWN_SHAPES` that reads all the columns which it needs.
5. If no shape is left, messages are looked for under any name, and then text under a rarer one.
6. If none or several are left, the error gives the flags that settle it.

    {"instruction": "?", "input": "a", "output": "b"}    Alpaca, by 4, and not input and output
    {"text": "a", "question": "?", "answer": "b"}        the user is asked, by 6

A shape fits only if it has every role that --field names, and if --kind allows it.
"""

import shlex
from typing import NamedTuple

from packprep.errors import PackprepError
from packprep.pipeline.options import fold
from packprep.pipeline.records.fields import WHOLE_RECORD, as_list, possible_columns
from packprep.pipeline.records.forms import role_of
from packprep.pipeline.records.refusals import refuse_single_messages, refuse_verdicts
from packprep.pipeline.records.shapes import KNOWN_SHAPES, OTHER_TEXT_NAMES, KnownShape, NamesByRole
from packprep.pipeline.records.survey import Survey

_FLAGS_BY_KIND = {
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


def field_flags(fields: dict[str, str]) -> str:
    """The --field flags that give these columns these roles, quoted for a shell."""
    return " ".join(f"--field {shlex.quote(f'{role}={name}')}" for role, name in fields.items())


class _ShapeMatch(NamedTuple):
    """A known shape that fits the records, and the column that has each of its roles."""

    known: KnownShape
    columns: dict[str, str]

    @property
    def needed(self) -> dict[str, str]:
        return {role: self.columns[role] for role in self.known.needs}


class ShapeChooser:
    """Chooses among the known shapes. In its methods, `named` gives some roles their columns."""

    def __init__(self, survey: Survey, kind: str, switched_off: set[str]) -> None:
        self._survey = survey
        self._kind = kind
        self._switched_off = switched_off

    def choose(self, named: dict[str, str]) -> _ShapeMatch:
        """Applies the rules at the top of this file, in their order."""
        bare = None if named else self._match_bare_records()
        if bare:
            return bare

        matches = self._matches(named)
        pairs = [match for match in matches if match.known.paired]
        if pairs and self._kind in ("auto", "preference"):
            return pairs[0]

        unpaired = [match for match in matches if not match.known.paired]
        if "completions" not in named and any(map(self._is_complete_without_group, unpaired)):
            unpaired = [match for match in unpaired if not match.known.grouped]
        candidates = _distinct(unpaired)
        if pairs:
            candidates = [match for match in candidates if _has_answer_beside(pairs[0], match)]
            if not candidates:
                return pairs[0]

        if not named:
            if self._kind != "text" and all(match.known.kind == "text" for match in candidates):
                refuse_single_messages(self._survey)
                refuse_verdicts(self._survey)
            candidates = candidates or self._guess_by_content()
        if not candidates:
            raise self._unknown_shape_error(named)
        if len(candidates) > 1:
            raise self._ambiguity_error(candidates)
        return candidates[0]

    def _match_bare_records(self) -> _ShapeMatch | None:
        found = self._survey.usual_type(WHOLE_RECORD) if self._survey.bare else None
        if found == "messages" and self._kind in ("auto", "chat"):
            known = KnownShape("lists of messages", "chat", {})
            return _ShapeMatch(known, {"messages": WHOLE_RECORD})
        if found == "string" and self._kind in ("auto", "text"):
            return _ShapeMatch(KnownShape("text", "text", {}), {"text": WHOLE_RECORD})
        return None

    def _matches(self, named: dict[str, str]) -> list[_ShapeMatch]:
        """Every known shape that fits, the likeliest first."""
        matches = []
        for known in KNOWN_SHAPES:
            columns = self._find_columns(known, named)
            if columns and self._kind_allows(known, columns):
                matches.append(_ShapeMatch(known, columns))
        if "prompt" in named and matches:
            # Every shape with a prompt now fits, so the one that the file has by its names leads.
            native = next(filter(self._has_native_prompt, matches), matches[0])
            filled = set(filter(self._survey.filled, native.columns.values()))
            reads_more = not filled.issubset(matches[0].columns.values())
            # But naming a prompt and its answers is also the way to ask for plain text.
            if reads_more or not named.keys() >= native.known.needs.keys():
                matches.sort(key=lambda match: match is not native)
        return matches

    def _find_columns(self, known: KnownShape, named: dict[str, str]) -> dict[str, str] | None:
        """The shape's columns, if the file has all that it needs and it has all the named roles."""
        roles = {*known.needs, *known.may_have}
        if "prompt" in known.needs:
            roles.add("input")
        if known.may_have:
            roles.add("history")
        if not roles.issuperset(named):
            return None
        columns = dict(named)
        for role, names in (known.needs | known.may_have).items():
            if role in named or (role in self._switched_off and role not in known.needs):
                continue
            free = _names_not_in(columns, names)
            found = next((name for name in free if self._survey.fits(role, name)), None)
            if found is None and role in known.needs:
                return None
            if found is None:
                # Only some records have a system prompt or tools, and perhaps none of the first.
                found = next((name for name in free if not self._survey.values(name)), None)
            if found is not None:
                columns[role] = self._survey.spelling(found)
        return columns

    def _kind_allows(self, known: KnownShape, columns: dict[str, str]) -> bool:
        if self._kind == "auto":
            return True
        if "text" in (self._kind, known.kind):
            return self._kind == known.kind
        if self._kind == "preference":
            has_labels = "label" in columns and bool(self._survey.values(columns["label"]))
            return known.paired or has_labels
        if self._kind == "chat":
            return "segments" not in columns
        return "messages" not in columns

    def _has_native_prompt(self, match: _ShapeMatch) -> bool:
        names = match.known.needs.get("prompt", ())
        return any(self._survey.fits("prompt", name) for name in names)

    def _is_complete_without_group(self, match: _ShapeMatch) -> bool:
        """Whether the match has something to train on, and is no group."""
        if match.known.grouped:
            return False
        if "messages" not in match.known.needs:
            return True
        chats = map(as_list, self._survey.filled(match.columns["messages"]))
        return any(chat and role_of(chat[-1]) == "assistant" for chat in chats)

    def _guess_by_content(self) -> list[_ShapeMatch]:
        """Finds messages under any name, or else text under a less common one."""
        survey = self._survey
        names = list(survey.names.values())
        guesses = [{"messages": name} for name in names if survey.fits("messages", name)]
        if self._kind == "text" or not guesses:
            strings = [name for name in names if survey.usual_type(name) in ("string", "encoded")]
            texts = [name for name in strings if fold(name) in OTHER_TEXT_NAMES]
            if not texts and (self._kind == "text" or len(names) == 1):
                texts = [name for name in strings if name != survey.id_column()]
            guesses = [{"text": name} for name in texts]
        return [matches[0] for matches in map(self._matches, guesses) if matches]

    def _unknown_shape_error(self, named: dict[str, str]) -> UnknownShape:
        cause = "the records have no shape that is known"
        if named:
            typed = " ".join(f"--field {role}={column}" for role, column in named.items())
            cause = f"{typed} does not make a complete shape"
        kinds = list(_FLAGS_BY_KIND)
        if self._kind != "auto":
            cause += f" under --kind {self._kind}"
            kinds = [kind for kind in kinds if kind == self._kind]
        flags = "; ".join(f"{_FLAGS_BY_KIND[kind]} for {kind}" for kind in kinds)
        return UnknownShape(f"{cause} ({self._survey.listing()})", flags)

    def _ambiguity_error(self, candidates: list[_ShapeMatch]) -> PackprepError:
        choices = []
        for match in candidates:
            flags = field_flags(match.needed)
            is_chat = match.known.kind == "chat" and self._kind == "auto"
            if is_chat and self._matches(match.needed)[0].known.kind == "completion":
                flags += " --kind chat"  # The other flags alone would ask for plain text.
            choices.append(f"{flags} for {match.known.name}")
        return PackprepError(
            f"the records fit more than one shape ({self._survey.listing()}). "
            f"Choose with {'; '.join(choices)}"
        )


def _has_answer_beside(pair: _ShapeMatch, match: _ShapeMatch) -> bool:
    """Whether the match needs more than the pair's prompt. The chosen side counts as an answer."""
    without_answer = {column for role, column in pair.columns.items() if role != "chosen"}
    return not without_answer.issuperset(match.needed.values())


def _distinct(matches: list[_ShapeMatch]) -> list[_ShapeMatch]:
    """Leaves out each match that needs only columns which an earlier one reads too."""
    distinct: list[_ShapeMatch] = []
    for match in matches:
        needed = set(match.needed.values())
        if not any(needed.issubset(earlier.columns.values()) for earlier in distinct):
            distinct.append(match)
    return distinct


def _names_not_in(columns: dict[str, str], names: tuple[str, ...]) -> list[str]:
    """Those of the names that have no role yet."""
    taken = {fold(name) for column in columns.values() for name in possible_columns(column)}
    return [name for name in names if name not in taken]


def alternative_names(
    survey: Survey, known: KnownShape, columns: dict[str, str], named: dict[str, str]
) -> NamesByRole:
    """For each optional role, the other names under which a later record may give it."""
    alternatives = {}
    for role, names in known.may_have.items():
        if role in columns and role not in named:
            free = _names_not_in(columns, names)
            usable = (name for name in free if survey.fits(role, name) or not survey.filled(name))
            alternatives[role] = tuple(usable)
    return alternatives
