"""The flags that would read a value. Each is tried on the record before it is suggested."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import Any

from packprep.errors import PackprepError
from packprep.pipeline.options import Options, fold
from packprep.pipeline.shapes import content
from packprep.pipeline.shapes.content import passages, strings_in, words_of
from packprep.pipeline.shapes.detect import Shape, as_flags
from packprep.pipeline.shapes.fields import getter
from packprep.pipeline.shapes.head import shape_of
from packprep.pipeline.shapes.known import BODY_ROLES
from packprep.pipeline.shapes.parse import parse
from packprep.pipeline.shapes.survey import form_of

Fields = dict[str, str]
_NEGATIVE = re.compile(r"skip|ignor|exclu|masked|not?_|dont")


def ignore_flag(name: str) -> str:
    return f"--ignore-column {shlex.quote(name)}"


def for_content(
    shape: Shape, record: Any, name: str, passage: tuple[str, str], options: Options
) -> str:
    """`passage` is a path within the unread `name`, and the text there."""
    path, text = passage
    for fields in _uses(shape, record, name, path):
        if any(text in own for own in _strings_read(record, fields, options, shape.columnar)):
            return _use_or_ignore(fields, name, options)
    return f"No flag reads it, so move it into the text, or leave it out with {ignore_flag(name)}"


def for_mark(shape: Shape, name: str, value: Any, options: Options) -> str:
    listed = isinstance(value, list | dict) or hasattr(value, "dtype")
    if _NEGATIVE.search(name.lower()) or (listed and shape.kind != "tokens"):
        return f"Write it as a weight of 0 or 1, or leave it out with {ignore_flag(name)}"
    return _use_or_ignore({"mask" if listed else "weight": name}, name, options)


def for_unknown_shape(record: Any, options: Options, columnar: bool) -> str:
    """Flags that make a shape of the columns whose names say question and answer, if any do."""
    found = [path[1:] for path, _ in passages("", record)] if isinstance(record, dict) else []
    questions = [path for path in found if content.QUESTIONS.intersection(words_of(path))]
    answers = [path for path in found if content.ANSWERS.intersection(words_of(path))]
    for fields in [{"prompt": q, "completion": a} for q in questions[:1] for a in answers[:1]]:
        # A prompt that is found without its flag keeps the shape that its name stands for.
        for own in ({"completion": fields["completion"]}, fields):
            if _strings_read(record, own, options, columnar):
                return as_flags(own)
    return ""


def _use_or_ignore(fields: Fields, name: str, options: Options) -> str:
    replaced = " and ".join(_replaced(fields, options))
    instead = f" (in place of what you gave for {replaced})" if replaced else ""
    return f"Use it with {as_flags(fields)}{instead}, or leave it out with {ignore_flag(name)}"


def _replaced(fields: Fields, options: Options) -> list[str]:
    """The roles that the user named, and that cannot stay beside `fields`."""
    rivals = BODY_ROLES if "text" in fields else ("text",) if fields.keys() & BODY_ROLES else ()
    return [role for role in options.fields if fold(role) in (*fields, *rivals)]


def _uses(shape: Shape, record: Any, name: str, path: str) -> Iterator[Fields]:
    """The likeliest first. Only another answer takes the place of what is read now."""
    words, value = set(words_of(path)), getter(name)(record)
    columns = {role: own for role, own in shape.columns.items() if getter(own)(record) is not None}
    is_chat = form_of(value) in ("messages", "json")
    # A list of strings is read whole.
    whole = isinstance(value, list) and all(isinstance(item, str) for item in value)
    question = columns.get("prompt") or columns.get("messages") or columns.get("text")

    def beside(role: str, first: bool = False) -> Fields:
        both = [name if whole else path, *filter(None, [columns.get(role)])]
        return {role: "+".join(dict.fromkeys(both if first else both[::-1]))}

    answer = getter(columns["completion"])(record) if "completion" in columns else None
    if fold(name) == "text" and isinstance(answer, str) and answer in str(value):
        yield {"text": name}  # The whole record, already formatted
    if words & content.THOUGHTS:
        yield {"reasoning": name if value is None else path}
        yield beside("completion", first=True)
    elif words & content.ANSWERS:
        side = "rejected" if "rejected" in words else "chosen"
        if "chosen" in columns:
            yield {side: name if is_chat else path}
        elif side == "rejected":
            yield {"chosen": columns.get("completion") or question or "", side: name}
        elif "completion" in columns:
            yield {"completion": name if is_chat else path}
        elif question:
            yield {"prompt": question, "completion": path}
    elif "system" in words:
        yield {"system": path}
    elif "tool" in words:
        yield {"tools": name}
    if is_chat:
        yield {"history" if "prompt" in columns or "messages" in columns else "prompt": name}
        yield {"messages": name}
    elif value is None:  # A key of the messages
        yield {"input": name}
    elif "text" in columns:
        yield beside("text", first=bool(words & {"title", "context", *content.QUESTIONS}))
    else:
        yield beside("input")
        yield beside("system")


def _strings_read(record: Any, fields: Fields, options: Options, columnar: bool) -> list[str]:
    """Of the record under these flags: none if they fail."""
    replaced = _replaced(fields, options)
    given = {role: name for role, name in options.fields.items() if role not in replaced}
    try:
        shape, _ = shape_of([record], replace(options, fields=given | fields), columnar)
        if shape.kind == "text":
            return list(strings_in(getter(shape.columns["text"])(record)))
        sides = [astuple(side) for side in parse(shape, record).sides]
    except PackprepError:
        return []
    return list(strings_in(sides))
