"""Judges a value that was not read: does it look like content, or like a training mark?

The verdict only decides how loudly it is reported. Ids, URLs, dates and scores are neither.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from packprep.pipeline.shapes.marks import as_switch
from packprep.pipeline.shapes.structured import decoded_or_same

# Under a name that ends in one of these, even "4" is content.
ANSWERS = {"answer", "response", "reply", "replie", "solution", "output", "completion", "truth"}
ANSWERS |= {"chosen", "rejected"}
THOUGHTS = {"reasoning", "thinking", "thought", "cot", "rationale", "explanation"}
QUESTIONS = {"prompt", "question", "query", "instruction", "problem"}
_CONTENT = {*ANSWERS, *THOUGHTS, *QUESTIONS, "text", "content", "context", "input", "passage"}
_CONTENT |= {"choice", "option", "call", "hint"}
# Under these, a line or two of words is still a label.
_LABELS = {"title", "name", "author", "license", "licence", "topic", "subject", "tag", "keyword"}
_LABELS |= {"category", "categorie", "path", "url", "id", "date", "agent"}
_LONGEST_LABEL = 300
_MARK = re.compile(r"weight|loss|(un)?train|(un)?mask|supervis|learn|skip|ignor|exclu")
_SETTINGS = {"on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high"}

_WORD = r"[^\W\d_]\S{0,30}+"
# Five words, a short sentence, or a run of a script that has no spaces
_PROSE = re.compile(
    rf"(?<!\S)(?:(?:{_WORD}\s++){{4}}[^\W\d_]|{_WORD} {_WORD}(?<=\w\w[.?!])(?!\S))"
    r"|[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{8}"
)
_URL = re.compile(r"\w+://\S+")


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """'meta.altAnswers_2' -> ('meta', 'alt', 'answer')"""
    words = re.findall(r"[a-z]{2,}", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower())
    return tuple(word if word.endswith("ss") else word.removesuffix("s") for word in words) or ("",)


def is_setting(value: Any) -> bool:
    """As in {"reasoning": "on"}"""
    return str(value).strip().lower() in _SETTINGS


def _says_content(name: str) -> bool:
    return words_of(name)[-1] in _CONTENT or "argument" in words_of(name)


def _is_content(name: str, text: str) -> bool:
    if _says_content(name):
        is_switch = words_of(name)[-1] in THOUGHTS and is_setting(text)
        return bool(text.strip()) and not is_switch and not _URL.fullmatch(text)
    if words_of(name)[-1] in _LABELS and len(text) <= _LONGEST_LABEL:
        return False
    return _PROSE.search(text) is not None


def _key_name(name: str, key: Any, holder: dict[Any, Any]) -> str:
    """A message's `value` is its content. Elsewhere that word says nothing."""
    return f"{name}.{'content' if key == 'value' and 'from' in holder else key}"


def passages(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """The strings in `value` that look like content, each with its path."""
    if isinstance(value, str):
        if (inner := value if _says_content(name) else decoded_or_same(value)) is not value:
            yield from ((name, text) for _, text in passages(name, inner))
        elif _is_content(name, value):
            yield name, value.strip()
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from passages(_key_name(name, key, value), item)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from passages(f"{name}.{index}", item)


def any_passages(name: str, values: list[Any]) -> bool:
    """Whether `passages` could find one in a whole column, which is far quicker to rule out."""
    types = set(map(type, values))
    if str in types:
        texts = values if len(types) == 1 else [value for value in values if type(value) is str]
        joined = "\0".join(texts)
        if _says_content(name):
            return True
        if " " in joined or "\n" in joined or "{" in joined or not joined.isascii():
            if "{" in joined or "[" in joined:
                inner = [own for own in map(decoded_or_same, set(texts)) if type(own) is not str]
                if any_passages(name, inner):
                    return True
                texts = [text for text in set(texts) if decoded_or_same(text) is text]
            if words_of(name)[-1] in _LABELS:
                texts = [text for text in texts if len(text) > _LONGEST_LABEL]
            if _PROSE.search(" \0 ".join(set(texts))):
                return True
    if list in types and any_passages(name, [*chain(*(v for v in values if type(v) is list))]):
        return True
    columns = defaultdict(list)
    for value in values if dict in types else ():
        for key, item in value.items() if type(value) is dict else ():
            columns["content" if key == "value" else key].append(item)
    return any(any_passages(f"{name}.{key}", column) for key, column in columns.items())


@lru_cache(maxsize=4096)
def names_a_mark(name: str) -> bool:
    words = words_of(name.rpartition(".")[2])
    return any(map(_MARK.match, words)) and not {"attention", "special"}.intersection(words)


def is_mark(name: str, value: Any) -> bool:
    """`is_trainable: false` or `turn_weight: 0.5`, but not `training_set: "web"`."""
    if not names_a_mark(name):
        return False
    if isinstance(value, list) or hasattr(value, "dtype"):
        return len(value) > 0 and not isinstance(value[0], str)
    if as_switch(value) is not None:
        return True
    return (
        bool({"weight", "scale"} & {*words_of(name)}) and str(value).replace(".", "", 1).isdecimal()
    )


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
