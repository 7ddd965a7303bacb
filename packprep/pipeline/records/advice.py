"""Words the problem of an unread value, with the flags that would read it.

    {"question": "Which?", "answer": "Cod", "hint": "It swims."}
    -> the field 'hint' holds text that was not read.
       Use it with --field input=hint, or leave it out with --ignore-column hint

The value's name suggests some roles for it. Each is tried on the record, by detecting the shape and
parsing again, so flags are offered only if they work. A user may obey every line of a message at
once, so they must also agree with the flags that were offered for other values.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import Any

from packprep.errors import PackprepError
from packprep.pipeline.ledger import Problem
from packprep.pipeline.option_checks import REPEATABLE_ROLES
from packprep.pipeline.options import Options, fold
from packprep.pipeline.records.choose import field_flags
from packprep.pipeline.records.content import (
    ANSWER_WORDS,
    QUESTION_WORDS,
    REASONING_WORDS,
    find_content,
    may_be_negative,
    words_of,
)
from packprep.pipeline.records.detect import shape_of
from packprep.pipeline.records.example import Chat, Example
from packprep.pipeline.records.fields import (
    WHOLE_RECORD,
    column_getter,
    fold_key,
    is_list,
    strings_in,
)
from packprep.pipeline.records.forms import HARMLESS_VALUES
from packprep.pipeline.records.parse import parse
from packprep.pipeline.records.shapes import BODY_ROLES, Shape, usual_names
from packprep.pipeline.records.survey import CHAT_TYPES, value_type
from packprep.weights.marks import as_switch

Fields = dict[str, str]
"""The column for each of some roles, as --field flags give them."""
Offered = dict[str, str | None]
"""The column that advice has given each role so far, or None if no other could be joined to it."""

# For these roles, a single --field can join several columns.
_JOINABLE_ROLES = (*REPEATABLE_ROLES, "completion", "reasoning")

_REASONING_KEY = re.compile(r"\b(reasoning_content|thinking)\b")
# This is the end of a path that leads to one entry of a list, or to one lettered option.
_ENTRY_OF_PATH = re.compile(r"\.(\d+(\..*)?|[A-Za-z])$")
_FIRST_ENTRY = re.compile(r".*?\.0\.")


def ignore_flag(name: str) -> str:
    """The flag that leaves a column out, quoted for a shell."""
    return f"--ignore-column {shlex.quote(name)}"


def flags_for_unknown_shape(record: Any, options: Options) -> str:
    """Flags that make a shape of columns whose names say question and answer, if there are any."""
    if not isinstance(record, dict):
        return ""
    paths = [path.removeprefix(".") for path, _ in find_content("", record)]
    questions = [path for path in paths if QUESTION_WORDS.intersection(words_of(path))]
    answers = [path for path in paths if ANSWER_WORDS.intersection(words_of(path))]
    if not (questions and answers):
        return ""
    entry = _FIRST_ENTRY.match(questions[0])
    if entry and answers[0].startswith(entry[0]):  # Flags would read only this entry of the list.
        return ""
    # A prompt that is found without a flag keeps the shape that its name stands for.
    for fields in ({"completion": answers[0]}, {"prompt": questions[0], "completion": answers[0]}):
        trial = _FlagTrial(record, options, fields)
        if trial.result:
            kinds = " --kind chat (or --kind completion, for no chat template)"
            return field_flags(fields) + (kinds if trial.is_glued else "")
    return ""


class _FlagTrial:
    """What becomes of a record under some more --field flags."""

    def __init__(self, record: Any, options: Options, fields: Fields) -> None:
        self.fields = fields
        # A record is a text or has a body such as a prompt, so flags for one replace the other's.
        self.rivals = set(fields)
        if "text" in fields:
            self.rivals.update(BODY_ROLES)
        elif not self.rivals.isdisjoint(BODY_ROLES):
            self.rivals.add("text")
        self.replaced = [role for role in options.fields if fold(role) in self.rivals]
        remaining = {
            role: name for role, name in options.fields.items() if role not in self.replaced
        }

        self.result: Any = None
        """The record's example or its text. It is None if the flags fail, or leave no answer."""
        self.is_glued = False
        """Whether the prompt would run on into its answer."""
        try:
            shape, _ = shape_of(
                [record], replace(options, fields=remaining | fields), columnar=True
            )
            self.is_glued = shape.glued
            self.result = _read_record(shape, record)
        except PackprepError:
            pass

    def reads(self, text: str) -> bool:
        """Whether this text of the record reaches what is tokenized."""
        read = self.result
        if isinstance(read, Example):
            read = [astuple(side) for side in read.sides]
        return any(text in string for string in strings_in(read))

    def reads_key(self, name: str) -> bool:
        """Whether the key of a message that has this path is no longer left over."""
        if not isinstance(self.result, Example):
            return False
        left = self.result.unread + self.result.unread_keys + self.result.passed_on
        return not any(f"{name}.".startswith(f"{path}.") for path, _ in left)


def _read_record(shape: Shape, record: Any) -> Any:
    if shape.kind in ("text", "tokens"):
        return column_getter(shape.columns.get("text", WHOLE_RECORD))(record)
    example = parse(shape, record)
    side = example.sides[0]
    if isinstance(side, Chat) and not any(m["role"] == "assistant" for m in side.messages):
        return None
    return example


class Adviser:
    """Makes the problem for an unread value of one record. `name` is that value's path."""

    def __init__(
        self, shape: Shape, record: Any, options: Options, template_source: str, offered: Offered
    ) -> None:
        """The advice that it gives is added to `offered`, which a batch's advisers share."""
        self._offered = offered
        self._shape = shape
        self._record = record
        self._options = options
        self._template_writes_reasoning = _REASONING_KEY.search(template_source) is not None
        # Of the shape's columns, these are the ones that this record has.
        self._columns = {
            role: name for role, name in shape.columns.items() if self._value(name) is not None
        }

    def lost_content(self, name: str, path: str, text: str) -> Problem:
        """For content: `text`, which lies at `path` within the value."""
        proposals = list(self._propose_roles(name, path, text))
        if_sparse = list(map(self._for_sparse_column, proposals))
        fix_if_sparse = self._advise_on_content(name, text, if_sparse, self._offered.copy())
        fix = self._advise_on_content(name, text, proposals, self._offered)
        return Problem(_not_read(name, "holds text that"), fix, fix_if_sparse)

    def lost_mark(self, name: str, value: Any) -> Problem:
        """For a value that looks like a training mark."""
        is_for_tokens = is_list(value) and self._shape.kind == "tokens"
        trial = self._try({"mask" if is_for_tokens else "weight": name})
        if self._value(name) is None:  # The mark is a message's, and not the record's.
            is_honoured = trial.reads_key(name)
        elif is_list(value):
            is_honoured = is_for_tokens or (self._shape.is_whole_chat and trial.result is not None)
        else:
            is_honoured = True
        flags = is_honoured and not may_be_negative(name) and self._offer(trial, self._offered)
        if flags:
            fix = f'If 0 or false means "do not train", use it with {flags}, or else'
        else:
            usual = "loss_mask for each token" if self._shape.kind == "tokens" else "weight"
            fix = f"Make it a {usual} (0 is untrained), or"
        return Problem(
            _not_read(name, "looks like a training mark, and"),
            f"{fix} leave it out with {ignore_flag(name)}",
        )

    def unknown_key(self, name: str, value: Any) -> Problem:
        """For a key of a message that is not known to be harmless."""
        if fold_key(name.rpartition(".")[2]) in HARMLESS_VALUES:
            fix = f"It is {str(value)[:40]!r}, so remove any message that must not be trained"
            return Problem(_not_read(name, "has an unusual value, and"), _or_ignore(fix, name))
        fix = "No flag reads it, so move what matters of it into the text"
        switch = as_switch(value)
        if switch is False and not may_be_negative(name):
            trial = self._try({"weight": name})
            if trial.reads_key(name) and (flags := self._offer(trial, self._offered)):
                fix = f'If 0 or false means "do not train", use it with {flags}'
        elif switch is None and isinstance(value, str):
            trial = self._try({"input": name})
            if trial.reads_key(name) and (flags := self._offer(trial, self._offered)):
                fix = f"Add it to the message's text with {flags}"
        return Problem(_not_read(name, "is not known, and"), _or_ignore(fix, name))

    def lost_images(self, name: str) -> Problem:
        """For a value that looks like images."""
        trial = self._try(self._joined("images", name))
        if isinstance(trial.result, Example) and trial.result.listed_images:
            fix = f"Use it with {self._offer(trial, {})}"  # Images never compete for their role.
        else:
            fix = "Images need a prompt and its answer, so write the record as a chat"
        return Problem(_not_read(name, "holds images, and"), _or_ignore(fix, name))

    def lost_token_ids(self, name: str) -> Problem:
        """For a value such as `prompt_len` beside token ids."""
        fix = "Give all ids in one list with a loss_mask"
        return Problem(_not_read(name, "says more about the tokens, and"), _or_ignore(fix, name))

    def _advise_on_content(
        self, name: str, text: str, proposals: list[Fields], offered: Offered
    ) -> str:
        for trial in map(self._try, proposals):
            if trial.reads(text) and (flags := self._offer(trial, offered)):
                return _or_ignore(f"Use it with {flags}", name)
        return _or_ignore("No flag reads it, so move it into the text", name)

    def _offer(self, trial: _FlagTrial, offered: Offered) -> str | None:
        """The trial's flags as the user should type them, or None if they clash with `offered`."""
        fields = trial.fields.copy()
        replaced = [f"what you gave for {role}" for role in trial.replaced]
        for role in sorted(trial.rivals & offered.keys()):
            earlier = offered[role]
            if earlier is None or role not in fields or not self._can_join(role, fields[role]):
                return None
            if earlier != fields[role] and role not in REPEATABLE_ROLES:
                fields[role] = _join_keeping_last(earlier, fields[role])
                replaced = [f"any other --field for {role}"]
        for role, column in fields.items():
            offered[role] = column if self._can_join(role, trial.fields[role]) else None

        flags = field_flags(fields) + (" --kind chat" if trial.is_glued else "")
        return f"{flags} (in place of {' and '.join(replaced)})" if replaced else flags

    def _can_join(self, role: str, column: str) -> bool:
        """Only columns of text can be joined. A key of the messages has no value in the record."""
        value = self._value(column)
        return role in _JOINABLE_ROLES and value is not None and value_type(value) not in CHAT_TYPES

    def _for_sparse_column(self, fields: Fields) -> Fields:
        """An answer that only some records have must join the usual one, and not replace it."""
        if "completion" not in fields or "completion" not in self._columns:
            return fields
        return {"completion": _join_keeping_last(fields["completion"], self._columns["completion"])}

    def _propose_roles(self, name: str, path: str, text: str) -> Iterator[Fields]:
        """Flags to try, the likeliest first. An answer is never offered as part of the prompt."""
        words = set(words_of(path))
        value = self._value(name)
        is_message_key = value is None
        is_text_record = "text" in self._columns
        answer = self._columns.get("completion")
        if fold(name) == "text" and answer and str(self._value(answer)) in text:
            yield {"text": name}  # This column is the whole record, formatted already.
        elif words & REASONING_WORDS and not is_text_record:
            # In a pair, nothing says which side the reasoning belongs to.
            if "chosen" in self._columns:
                return
            if self._template_writes_reasoning:
                yield {"reasoning": name if is_message_key else path}
            if answer:
                yield self._joined("completion", path, first=True)
        elif words & ANSWER_WORDS or self._lacks_answer():
            is_chat = value_type(value) in CHAT_TYPES and not is_text_record
            yield self._propose_as_answer(name if is_chat else path, "rejected" in words)
        elif is_message_key:
            yield {"input": name}
        else:
            yield from self._propose_as_context(name, path, words)

    def _lacks_answer(self) -> bool:
        return "messages" in self._columns and not self._try({}).result

    def _propose_as_answer(self, column: str, is_rejected: bool) -> Fields:
        columns = self._columns
        question = columns.get("prompt") or columns.get("messages") or columns.get("text") or ""
        top_column = column.partition(".")[0]
        if "chosen" in columns:
            return {"rejected" if is_rejected else "chosen": column}
        if is_rejected:
            return {"chosen": columns.get("completion") or question, "rejected": column}
        if fold(top_column) in usual_names("completions"):
            return {"completions": top_column}
        if "completion" in columns:
            return {"completion": column}
        return {"prompt": question, "completion": column}

    def _propose_as_context(self, name: str, path: str, words: set[str]) -> Iterator[Fields]:
        columns = self._columns
        if "system" in words:
            yield self._joined("system", path)
        if words & {"tool", "function"}:
            yield {"tools": name}
        elif value_type(self._value(name)) in CHAT_TYPES or "history" in words:
            yield {"history" if "prompt" in columns or "messages" in columns else "prompt": name}
            if "text" in columns:
                yield {"messages": name}
        else:
            # All of a list is proposed, and not only the entry that was noticed.
            column = _ENTRY_OF_PATH.sub("", path)
            if "text" in columns:
                goes_first = "context" in words or not words.isdisjoint(QUESTION_WORDS)
                yield self._joined("text", column, first=goes_first)
            else:
                if "prompt" in columns:
                    yield self._joined("input", column)
                yield self._joined("system", column)

    def _joined(self, role: str, column: str, first: bool = False) -> Fields:
        """Gives a role this column, after or before any that it has."""
        current = self._columns.get(role)
        if not current or current == column:
            return {role: column}
        return {role: f"{column}+{current}" if first else f"{current}+{column}"}

    def _value(self, column: str) -> Any:
        return column_getter(column)(self._record)

    def _try(self, fields: Fields) -> _FlagTrial:
        return _FlagTrial(self._record, self._options, fields)


def _join_keeping_last(first: str, second: str) -> str:
    """Each column stands once, where it stood last: "a+answer", "b+answer" -> "a+b+answer"."""
    added = second.split("+")
    return "+".join([name for name in first.split("+") if name not in added] + added)


def _not_read(name: str, finding: str) -> str:
    return f"the field {name[:80]!r} {finding} was not read"


def _or_ignore(fix: str, name: str) -> str:
    return f"{fix}, or leave it out with {ignore_flag(name)}"
