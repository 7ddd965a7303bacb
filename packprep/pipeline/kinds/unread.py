"""Counts the values of a batch's records that were not read, and finds those that matter."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import repeat
from operator import eq, is_
from statistics import median
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.accounting.ledger import MOST_NAMES, OTHER_NAMES
from packprep.pipeline.accounting.problems import Problem, Problems
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.options import Options, fold
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.shapes.advice import Adviser, ignore_flag
from packprep.pipeline.shapes.content import (
    choices_in,
    describes_document,
    marks_in,
    needs_a_look,
    passages,
    strings_in,
    words_of,
)
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.fields import as_text, below, getter, is_empty, parts_of, rest_of
from packprep.pipeline.shapes.forms import ROLES
from packprep.pipeline.shapes.images import looks_like_images
from packprep.pipeline.shapes.known import BODY_ROLES, KNOWN_NAMES, usual_names
from packprep.pipeline.shapes.structured import decoded_or_same

_TEXT, _MARK = "holds text that", "looks like a training mark, and"
_IMAGES = "holds images, and"
_IDS = "says more about the tokens, and"
# A second column for one of these is another choice, and no addition.
_RIVAL_ROLES = ("text", "prompt", "completion", "chosen", "rejected")
_LIST_INDEX = re.compile(r"\.\d+(?=\.|$)")
_LONGEST_MARK = len("assistant")
# Such as rejected_input_ids and prompt_len
_BESIDE_IDS = re.compile(
    r"(prompt|completion|response|target|chosen|rejected)\w*_ids$|prompt_len", re.I
)
# Such as B, (b) and 2
_PICK = re.compile(r"\s*\(?[A-Ja-j0-9][).]?\s*")
_LISTS_CHOICES = re.compile(r"\b[Aa1][).:]\s.{1,500}?\b[Bb2][).:]\s", re.DOTALL)
Advise = Callable[[Adviser], str]


class Unread:
    def __init__(self, records: list[Any], shape: Shape, recipe: Recipe) -> None:
        self._records, self._shape, self._recipe = records, shape, recipe
        options = recipe.options
        self._objects = records
        if set(map(type, records)) != {dict}:
            self._objects = [record if type(record) is dict else {} for record in records]
        self._keys: set[str] = set().union(*self._objects)
        self._ignored = list(map(fold, options.ignore_columns))
        self._passed_over = _passed_over(shape, options)
        self._used = list(map(fold, shape.used))
        self._getters = list(map(getter, self.present(shape.used)))
        # By name: a value or None for each record, or else the indexes of those that have one
        self._columns: dict[str, list[Any]] = {}
        self._holders: dict[str, set[int]] = defaultdict(set)
        # By a record's index: the columns of the choices that its answer picks from
        self._choices: dict[int, list[str]] = {}
        # By (name, what it holds): the problem, and the records that have it
        self._losses: dict[tuple[str, str], tuple[Problem, set[int]]] = {}

    def present(self, columns: Iterable[str]) -> list[str]:
        """Those that some record of the batch may have."""
        return [own for own in columns if any(below([fold(own)], key) for key in self._keys)]

    def check_columns(self) -> list[Any]:
        """The records, with those that may not lose a column made unreadable."""
        objects = self._objects
        keys = sorted(key for key in self._keys if "" not in below(self._used, key))
        suspects: dict[int, list[tuple[str, Any]]] = defaultdict(list)
        for key in keys[:MOST_NAMES]:
            column, inner = [record.get(key) for record in objects], below(self._used, key)
            self._columns[key] = column
            if not (
                inner
                or self._goes_with_ids(key)
                or self._names_images(key)
                or needs_a_look(key, column)
            ):
                continue
            for index, value in enumerate(column):
                # Many chats have a copy of their first message as `prompt`.
                if type(value) is not str or inner or not self._is_copy(value, objects[index]):
                    suspects[index] += rest_of(value, inner, key)
                    column[index] = None  # `add` counts it.
        if many := set(keys[MOST_NAMES:]):
            for index, record in enumerate(objects):
                for key in filter(many.__contains__, record):
                    suspects[index] += rest_of(record[key], below(self._used, key), key)
        for index, key in self._twins():
            suspects[index].append((key, objects[index][key]))

        picks = bool(keys) and self._answers_are_picks()
        for index, record in enumerate(objects) if picks else ():
            self._choices[index] = self._unread_choices(record)
            for key in self._columns.keys() & self._choices[index]:
                self._columns[key][index] = None  # `add` counts it.
            suspects[index] += [(key, record[key]) for key in self._choices[index]]

        records = self._records.copy()
        for index, found in sorted(suspects.items()):
            try:
                self.add(index, found, self._strings_used(records[index]))
            except RecordError as error:
                records[index] = Unreadable(str(error))
        return records

    def add(self, index: int, found: Iterable[tuple[str, Any]], read: Iterable[str]) -> None:
        """`read` is the record's text that was. A copy of a part of that is no loss."""
        texts: list[str] | None = None
        for name, value in found:
            if self._is_ignored(name):
                continue
            self._holders[self._shown(name)].add(index)
            if fold(name) in self._passed_over or self._is_formatted_copy(index, name, value):
                continue
            for path, mark in marks_in(name, value):
                if not self._is_ignored(path):
                    self._lose(index, path, _MARK, partial(Adviser.on_mark, name=path, value=mark))
            if self._goes_with_ids(name):
                self._lose(index, name, _IDS, partial(_on_ids, name=name))
            if self._names_images(name) and looks_like_images(value):
                self._lose(index, name, _IMAGES, partial(Adviser.on_images, name=name))
            for path, text in self._content(index, name, value):
                texts = list(read) if texts is None else texts
                if not any(text in own for own in texts):
                    advise = partial(Adviser.on_content, name=name, path=path, text=text)
                    self._lose(index, name, _TEXT, advise, partial(advise, sparse=True))
                    break

    def counts(self, bad: Iterable[int]) -> Counter[str]:
        """The records by name. A bad record is counted as that alone."""
        bad = set(bad)
        unread = Counter({name: len(own - bad) for name, own in self._holders.items()})
        for name, column in self._columns.items():
            if not self._is_ignored(name):
                good = [value for i, value in enumerate(column) if i not in bad] if bad else column
                unread[self._shown(name)] += _count_filled(good)
        return +unread

    def problems(self) -> Problems:
        return {problem: sorted(held) for problem, held in self._losses.values() if held}

    def _lose(
        self, index: int, name: str, what: str, advise: Advise, if_sparse: Advise | None = None
    ) -> None:
        key = (self._shown(name), what)
        if key not in self._losses:
            templates = "".join(self._recipe.templates.values())
            adviser = Adviser(self._shape, self._records[index], self._recipe.options, templates)
            cause = f"the field {name[:80]!r} {what} was not read"
            problem = Problem(cause, advise(adviser), if_sparse(adviser) if if_sparse else "")
            self._losses[key] = problem, set()
        problem, holders = self._losses[key]
        if what == _TEXT and self._comes_late(name):
            raise RecordError(
                f"the file's first records lack this field, so {problem.what}. {problem.fix}"
            )
        holders.add(index)

    def _content(self, index: int, name: str, value: Any) -> Iterator[tuple[str, str]]:
        """The texts in an unread value that must not be lost, each with its path."""
        kind = self._shape.kind
        if kind == "tokens":  # The text beside token ids is what they were made of.
            return
        for path, text in passages(name, value):
            if not (kind == "text" and describes_document(path, text, self._usual_length)):
                yield path, text
        if name in self._choices.get(index, ()):
            for text in list(strings_in(value)) or [as_text(value)]:
                yield name, text

    @cached_property
    def _usual_length(self) -> float:
        texts = map(getter(self._shape.columns["text"]), self._objects)
        return median(len(text) if isinstance(text, str) else 0 for text in texts)

    def _answers_are_picks(self) -> bool:
        """Whether most are a bare letter or digit, which means nothing without its choices."""
        columns = self._shape.columns
        column = columns.get("completion") or columns.get("chosen") or columns.get("messages")
        if column is None:
            return False
        picks = 0
        for answer in map(getter(column), self._objects):
            if isinstance(answer, list) and answer and isinstance(answer[-1], dict):
                answer = answer[-1].get("content") or answer[-1].get("value")
            picks += isinstance(answer, str | int) and bool(_PICK.fullmatch(str(answer)))
        return picks > len(self._objects) / 2

    def _unread_choices(self, record: dict[str, Any]) -> list[str]:
        keys = [key for key in choices_in(record) if not below(self._used, key)]
        if keys and any(map(_LISTS_CHOICES.search, self._strings_used(record))):
            return []
        return [key for key in keys if not is_empty(record[key])]

    def _twins(self) -> Iterator[tuple[int, str]]:
        """Each record and key where `Text` stands beside the `text` that is read."""
        spellings = defaultdict(list)
        for key in sorted(key for key in self._keys if "" in below(self._used, key)):
            spellings[fold(key)].append(key)
        for column in self._shape.used:
            keys = spellings.pop(fold(column), [])
            for key in keys if len(keys) > 1 else ():
                for index, record in enumerate(self._objects):
                    if not is_empty(own := record.get(key)) and own is not getter(column)(record):
                        yield index, key

    def _goes_with_ids(self, name: str) -> bool:
        return self._shape.kind == "tokens" and _BESIDE_IDS.search(name) is not None

    def _names_images(self, name: str) -> bool:
        # A Hub image folder's metadata has the file_name of each.
        if fold(name) in ("file_name", "filename"):
            return self._shape.kind not in ("text", "tokens")
        return not {"image", "img", "picture", "photo", "figure"}.isdisjoint(words_of(name))

    def _comes_late(self, name: str) -> bool:
        """Among the first records, a column of this name could have made them another shape."""
        shape = self._shape
        seen = any(filled and fold(own) == fold(name) for own, filled in shape.others.items())
        known = fold(name) in KNOWN_NAMES and not below(self._used, name)
        return known and not seen and shape.kind != "text"

    def _is_copy(self, text: str, record: Any) -> bool:
        return len(text) > _LONGEST_MARK and any(text in own for own in self._strings_used(record))

    def _is_formatted_copy(self, index: int, name: str, value: Any) -> bool:
        """As in Alpaca, whose `text` is the instruction and its answer in a fixed wording."""
        if fold(name) != "text" or not isinstance(value, str) or self._shape.kind == "text":
            return False
        columns = (column for role, column in self._shape.columns.items() if role in BODY_ROLES)
        read = strings_in([getter(column)(self._records[index]) for column in columns])
        return all(text.strip() in value for text in read if text not in ROLES)

    def _strings_used(self, record: Any) -> Iterator[str]:
        for get in self._getters:
            yield from strings_in(value := get(record))
            if (decoded := decoded_or_same(value)) is not value:
                yield from strings_in(decoded)

    def _is_ignored(self, name: str) -> bool:
        """By its path, by the start of that, or by its own key."""
        path = fold(name)
        return any(below([path], own) or path.endswith(f".{own}") for own in self._ignored)

    def _shown(self, name: str) -> str:
        name = name[:80] or "(unnamed)"
        listed = name in self._holders or name in self._columns
        return name if listed or len(self._holders) < MOST_NAMES else OTHER_NAMES


def _passed_over(shape: Shape, options: Options) -> set[str]:
    """The columns that the flags have chosen against, and lists of which they name one entry."""
    names = set()
    if options.kind in ("chat", "completion"):  # A record's own answer is chosen over its pair.
        names |= {"chosen", *usual_names("rejected")}
    for role, column in options.fields.items():
        if fold(role) == "completions":
            names |= {*usual_names("completion"), fold(shape.columns.get("messages", ""))}
        elif fold(role) in _RIVAL_ROLES:
            names |= usual_names(fold(role))
        for path in parts_of(fold(column)):
            names.update(path[: entry.start()] for entry in _LIST_INDEX.finditer(path))
    return names


def _on_ids(_: Adviser, name: str) -> str:
    return f"Give all ids in one list with a loss_mask, or leave it out with {ignore_flag(name)}"


def _count_filled(column: list[Any]) -> int:
    types = set(map(type, column)) - {type(None)}
    if types <= {str, list, dict}:
        return sum(map(bool, column))
    if types <= {int, float, bool}:  # Only NaN differs from itself.
        return sum(map(eq, column, column)) - sum(map(is_, column, repeat(None)))
    return len(column) - sum(map(is_empty, column))
