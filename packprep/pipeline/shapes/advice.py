"""The flags that would read a value. Each is tried on the record before it is suggested."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, replace
from typing import Any

from packprep.errors import PackprepError
from packprep.pipeline.options import Options, fold
from packprep.pipeline.shapes import content
from packprep.pipeline.shapes.content import passages, strings_in, words_of
from packprep.pipeline.shapes.detect import Shape, as_flags
from packprep.pipeline.shapes.example import Chat, Example
from packprep.pipeline.shapes.fields import getter
from packprep.pipeline.shapes.head import shape_of
from packprep.pipeline.shapes.known import BODY_ROLES, usual_names
from packprep.pipeline.shapes.parse import parse
from packprep.pipeline.shapes.survey import form_of

Fields = dict[str, str]
_REASONING_KEY = re.compile(r"\b(reasoning_content|thinking)\b")


def ignore_flag(name: str) -> str:
    return f"--ignore-column {shlex.quote(name)}"


class Adviser:
    def __init__(self, shape: Shape, record: Any, options: Options, templates: str) -> None:
        """`templates` is the source of the chat templates, if any are used."""
        self._shape, self._record, self._options = shape, record, options
        self._writes_reasoning = _REASONING_KEY.search(templates) is not None
        # Of the shape's columns, those that this record has
        self._columns = {r: c for r, c in shape.columns.items() if getter(c)(record) is not None}

    def on_content(self, name: str, path: str, text: str, sparse: bool = False) -> str:
        """`text` lies at `path`, within the unread `name`. Other records lack a `sparse` one."""
        for fields in self._uses(name, path, text):
            if sparse and "completion" in fields and "completion" in self._columns:
                # Every record needs an answer, so this one goes before that which they all have.
                both = f"{fields['completion']}+{self._columns['completion']}"
                fields = {"completion": "+".join(dict.fromkeys(both.split("+")))}
            if any(text in own for own in _strings_read(self._record, fields, self._options)):
                return (
                    f"Use it with {self._flags(fields)}, or leave it out with {ignore_flag(name)}"
                )
        return (
            f"No flag reads it, so move it into the text, or leave it out with {ignore_flag(name)}"
        )

    def on_mark(self, name: str, value: Any) -> str:
        listed = isinstance(value, list) or hasattr(value, "dtype")
        fields = {"mask" if listed else "weight": name}
        if content.may_be_negative(name) or not self._honours(fields, name):
            usual = "loss_mask for each token" if self._shape.kind == "tokens" else "weight"
            return f"Make it a {usual} (0 is untrained), or leave it out with {ignore_flag(name)}"
        return (
            f'If 0 or false means "do not train", use it with {self._flags(fields)}, '
            f"or else leave it out with {ignore_flag(name)}"
        )

    def on_images(self, name: str) -> str:
        both = "+".join(filter(None, [self._columns.get("images"), name]))
        if getattr(_read(self._record, {"images": both}, self._options), "listed_images", None):
            use = f"Use it with {self._flags({'images': both})}"
        else:
            use = "Images need a prompt and its answer, so write the record as a chat"
        return f"{use}, or leave it out with {ignore_flag(name)}"

    def _honours(self, fields: Fields, name: str) -> bool:
        if getter(name)(self._record) is not None:  # The record's own
            return "mask" not in fields or self._shape.kind == "tokens"
        example = _read(self._record, fields, self._options)
        left = [*example.unread, *example.passed_on] if isinstance(example, Example) else None
        return left is not None and not any(f"{name}.".startswith(f"{own}.") for own, _ in left)

    def _flags(self, fields: Fields) -> str:
        replaced = " and ".join(_replaced(fields, self._options))
        glued = _is_glued(self._record, fields, self._options)
        flags = as_flags(fields) + (" --kind chat" if glued else "")
        return flags + f" (in place of what you gave for {replaced})" * bool(replaced)

    def _uses(self, name: str, path: str, text: str) -> Iterator[Fields]:
        """The likeliest first. An answer is never offered as a part of the prompt."""
        words, value = set(words_of(path)), getter(name)(self._record)
        answer = self._columns.get("completion")
        if fold(name) == "text" and answer and str(getter(answer)(self._record)) in text:
            yield {"text": name}  # The whole record, already formatted
        elif words & content.THOUGHTS and "text" not in self._columns:
            if "chosen" not in self._columns:
                if self._writes_reasoning:
                    yield {"reasoning": name if value is None else path}
                yield from [self._beside("completion", path, first=True)] * bool(answer)
        elif words & content.ANSWERS or not self._has_answer():
            whole = form_of(value) in ("messages", "json") and "text" not in self._columns
            yield from self._as_answer(name if whole else path, "rejected" in words)
        elif value is None:  # A key of the messages
            yield {"input": name}
        else:
            yield from self._as_context(name, path, words)

    def _has_answer(self) -> bool:
        return "messages" not in self._columns or bool(_read(self._record, {}, self._options))

    def _as_answer(self, column: str, rejected: bool) -> Iterator[Fields]:
        own = self._columns
        question = own.get("prompt") or own.get("messages") or own.get("text") or ""
        if "chosen" in own:
            yield {"rejected" if rejected else "chosen": column}
        elif rejected:
            yield {"chosen": own.get("completion") or question, "rejected": column}
        elif fold(column.partition(".")[0]) in usual_names("completions"):
            yield {"completions": column.partition(".")[0]}
        elif "completion" in own:
            yield {"completion": column}
        else:
            yield {"prompt": question, "completion": column}

    def _as_context(self, name: str, path: str, words: set[str]) -> Iterator[Fields]:
        own = self._columns
        if "system" in words:
            yield self._beside("system", path)
        if words & {"tool", "function"}:
            yield {"tools": name}
        elif form_of(getter(name)(self._record)) in ("messages", "json") or "history" in words:
            yield {"history" if "prompt" in own or "messages" in own else "prompt": name}
            yield from [{"messages": name}] * ("text" in own)
        else:
            # All of a list or of lettered options, and not just the entry that was noticed
            column = re.sub(r"\.(\d+(\..*)?|[A-Za-z])$", "", path)
            if "text" in own:
                yield self._beside("text", column, bool(words & {"context", *content.QUESTIONS}))
            else:
                yield self._beside("input" if "prompt" in own else "system", column)
                yield self._beside("system", column)

    def _beside(self, role: str, column: str, first: bool = False) -> Fields:
        both = [column, *filter(None, [self._columns.get(role)])]
        return {role: "+".join(dict.fromkeys(both if first else both[::-1]))}


def for_unknown_shape(record: Any, options: Options) -> str:
    """Flags that make a shape of the columns whose names say question and answer, if any do."""
    found = [path[1:] for path, _ in passages("", record)] if isinstance(record, dict) else []
    questions = [path for path in found if content.QUESTIONS.intersection(words_of(path))]
    answers = [path for path in found if content.ANSWERS.intersection(words_of(path))]
    if questions and answers:
        # A prompt that is found without its flag keeps the shape that its name stands for.
        answer = {"completion": answers[0]}
        for fields in (answer, {"prompt": questions[0]} | answer):
            if _read(record, fields, options):
                kind = " --kind chat (or --kind completion, for no chat template)"
                return as_flags(fields) + (kind if _is_glued(record, fields, options) else "")
    return ""


def _is_glued(record: Any, fields: Fields, options: Options) -> bool:
    """Whether these flags would make the prompt run on into its answer."""
    with suppress(PackprepError):
        return _shape(record, fields, options).glued
    return False


def _replaced(fields: Fields, options: Options) -> list[str]:
    """The roles that the user named, and that cannot stay beside `fields`."""
    rivals = BODY_ROLES if "text" in fields else ("text",) if fields.keys() & BODY_ROLES else ()
    return [role for role in options.fields if fold(role) in (*fields, *rivals)]


def _shape(record: Any, fields: Fields, options: Options) -> Shape:
    replaced = _replaced(fields, options)
    given = {role: name for role, name in options.fields.items() if role not in replaced}
    return shape_of([record], replace(options, fields=given | fields), columnar=True)[0]


def _read(record: Any, fields: Fields, options: Options) -> Any:
    """The record's example or text under these flags. None if they fail, or leave no answer."""
    try:
        shape = _shape(record, fields, options)
        if shape.kind in ("text", "tokens"):
            return getter(shape.columns.get("text", ""))(record)
        example = parse(shape, record)
    except PackprepError:
        return None
    side = example.sides[0]
    answered = not isinstance(side, Chat) or any(m["role"] == "assistant" for m in side.messages)
    return example if answered else None


def _strings_read(record: Any, fields: Fields, options: Options) -> Iterator[str]:
    read = _read(record, fields, options)
    return strings_in(list(map(astuple, read.sides)) if isinstance(read, Example) else read)
