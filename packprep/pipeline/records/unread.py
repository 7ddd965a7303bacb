"""Counts the values of a batch's records that were not read, and finds those that matter.

    {"text": "Cod", "url": "https://a.example"}     `url` is counted, for the build's summary
    {"text": "Cod", "abstract": "It is a fish."}    `abstract` is counted, and is a problem too

Unread values come to light in two ways. `check_columns` looks at the columns that the shape gives
no role, a whole column at a time. Once a record is parsed and rendered, `add` takes what was left
within its messages. content.py judges both, and advice.py words the problems.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import repeat
from operator import eq
from statistics import median
from typing import Any, NamedTuple, Protocol

from packprep.errors import RecordError
from packprep.images.placement import looks_like_images
from packprep.pipeline.ledger import MOST_NAMES, OTHER_NAMES, Problem, Problems
from packprep.pipeline.options import Options, fold
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.records.advice import Adviser, Offered
from packprep.pipeline.records.content import (
    IMAGE_WORDS,
    choice_keys,
    describes_document,
    find_content,
    find_marks,
    is_harmless,
    may_hold_content_or_marks,
    words_of,
)
from packprep.pipeline.records.example import NamedValue
from packprep.pipeline.records.fields import (
    as_text,
    column_getter,
    decoded_or_same,
    fold_key,
    is_empty,
    paths_under,
    possible_columns,
    strings_in,
    values_beside,
)
from packprep.pipeline.records.forms import PROVIDER_KEYS, SPEAKER_ROLES
from packprep.pipeline.records.shapes import BODY_ROLES, Shape, all_known_names, usual_names

_KNOWN_NAMES = all_known_names()
# A second column for one of these roles is another choice, and no addition to the first.
_SINGLE_COLUMN_ROLES = ("text", "prompt", "completion", "chosen", "rejected")
_LIST_INDEX = re.compile(r"\.\d+(?=\.|$)")
# A string of this length may be a training mark, even if the record's text happens to contain it.
_LONGEST_MARK = len("assistant")
# This matches names such as `rejected_input_ids` and `prompt_len`.
_ABOUT_TOKEN_IDS = re.compile(
    r"(prompt|completion|response|target|chosen|rejected)\w*_ids$|prompt_len", re.I
)
# This matches an answer that only picks a choice, such as B, (b) or 2.
_PICK = re.compile(r"\s*\(?[A-Ja-j0-9][).]?\s*")
_CHOICES_IN_TEXT = re.compile(r"\b[Aa1][).:]\s.{1,500}?\b[Bb2][).:]\s", re.DOTALL)


class AdviceContext(Protocol):
    """The part of a build's conversion that advice depends on."""

    @property
    def options(self) -> Options: ...
    @property
    def templates(self) -> dict[str, str]: ...


class _Finding(NamedTuple):
    """A problem, and the indexes of the records that have it."""

    problem: Problem
    records: set[int]


class UnreadValues:
    """The unread values of one batch of records. A record is known by its index in the batch."""

    def __init__(self, records: list[Any], shape: Shape, conversion: AdviceContext) -> None:
        self._records = records
        self._shape = shape
        self._conversion = conversion
        # A record that is no object has no columns, so an empty object stands in for it.
        self._objects = records
        if set(map(type, records)) != {dict}:
            self._objects = [record if type(record) is dict else {} for record in records]
        self.keys: set[str] = set().union(*self._objects)
        self._used = [fold(column) for column in shape.used]
        self._used_getters = [column_getter(column) for column in self.present(shape.used)]
        self._ignored = [fold(column) for column in conversion.options.ignore_columns]
        self._passed_over = _passed_over_columns(shape, conversion.options)

        # A value is counted in one of these two. The first has whole columns that need no closer
        # look, with None for no value. The second has the records for which `add` saw each name.
        self._columns: dict[str, list[Any]] = {}
        self._records_by_name: dict[str, set[int]] = defaultdict(set)
        # These are the columns from which each record's answer picks a choice.
        self._choices: dict[int, list[str]] = {}
        self._findings: dict[tuple[str, Callable[..., Problem]], _Finding] = {}
        # A role that a key of the messages has can take nothing more.
        self._offered: Offered = dict.fromkeys(shape.message_keys)

    def present(self, columns: Iterable[str]) -> list[str]:
        """Those of the columns that some record of the batch may have."""
        keys = self.keys
        return [name for name in columns if any(paths_under([fold(name)], key) for key in keys)]

    def check_columns(self) -> list[Any]:
        """Counts the columns without a role. Returns the records, with any bad ones unreadable."""
        keys = sorted(key for key in self.keys if "" not in paths_under(self._used, key))
        suspects: dict[int, list[NamedValue]] = defaultdict(list)
        for key in keys[:MOST_NAMES]:
            self._check_column(key, suspects)
        # Where the keys are data, each is in few records, and a whole column for it would be waste.
        rare_keys = set(keys[MOST_NAMES:])
        if rare_keys:
            for index, record in enumerate(self._objects):
                for key in filter(rare_keys.__contains__, record):
                    suspects[index] += values_beside(record[key], paths_under(self._used, key), key)
        self._check_other_spellings(suspects)
        if keys and self._answers_are_picks():
            self._check_choices(suspects)

        records = self._records.copy()
        for index in sorted(suspects):
            try:
                self.add(index, suspects[index], self._used_strings(records[index]))
            except RecordError as error:
                records[index] = Unreadable(str(error))
        return records

    def add(
        self, index: int, found: Iterable[NamedValue], read: Iterable[str], in_message: bool = False
    ) -> None:
        """Counts and judges a record's unread values. A copy of text that was `read` is no loss."""
        read_texts = None
        for name, value in found:
            if self._is_ignored(name):
                continue
            self._records_by_name[self._counted_as(name)].add(index)
            if fold(name) in self._passed_over or self._is_formatted_copy(index, name, value):
                continue
            key = name.rpartition(".")[2]
            if in_message and fold_key(key) in PROVIDER_KEYS:
                continue
            # The most telling advice is given, and an unknown key's only if there is no other.
            is_unknown = in_message and not is_harmless(key, value)
            for path, mark in find_marks(name, value):
                is_unknown = False
                if not self._is_ignored(path):
                    self._finding(Adviser.lost_mark, index, path, mark).records.add(index)
            if self._is_about_token_ids(name):
                self._finding(Adviser.lost_token_ids, index, name).records.add(index)
            if self._names_images(name) and looks_like_images(value):
                is_unknown = False
                self._finding(Adviser.lost_images, index, name).records.add(index)
            for path, text in self._content_in(index, name, value):
                if read_texts is None:
                    read_texts = list(read)
                if not any(text in read_text for read_text in read_texts):
                    is_unknown = False
                    self._lose_content(index, name, path, text)
                    break
                is_unknown = is_unknown and not isinstance(value, str)
            if is_unknown and not (type(value) is str and self._is_copy_of(value, read)):
                self._finding(Adviser.unknown_key, index, name, value).records.add(index)

    def take_columns(self, names: Collection[str]) -> dict[str, str]:
        """Counts the columns of these names as read after all. Returns each one's name."""
        by_folded = {fold(name): name for name in names}
        kept = {fold(column.name) for column in self._shape.kept}
        with_roles = [column for column in self._used if column not in kept]
        taken = {
            key: by_folded[fold(key)]
            for key in sorted(self.keys)
            if fold(key) in by_folded and not paths_under(with_roles, key)
        }
        for key in taken:
            self._columns.pop(key, None)
            self._records_by_name.pop(key, None)
        for name, advise in list(self._findings):
            if name.partition(".")[0] in taken:
                del self._findings[name, advise]
        return taken

    def counts(self, bad: Iterable[int]) -> Counter[str]:
        """How many records left each name unread. The `bad` records are not counted here."""
        bad = set(bad)
        counts = Counter({name: len(found - bad) for name, found in self._records_by_name.items()})
        for name, column in self._columns.items():
            if not self._is_ignored(name):
                if bad:
                    column = [value for index, value in enumerate(column) if index not in bad]
                counts[self._counted_as(name)] += _count_filled(column)
        return +counts

    def problems(self) -> Problems:
        """The records that have each problem."""
        return {problem: sorted(found) for problem, found in self._findings.values() if found}

    # Finding the values that need a closer look. Each check adds them to `suspects`, by record.

    def _check_column(self, key: str, suspects: dict[int, list[NamedValue]]) -> None:
        column: list[Any] = list(map(dict.get, self._objects, repeat(key)))
        self._columns[key] = column
        used_paths = paths_under(self._used, key)
        is_suspect = used_paths or self._is_about_token_ids(key) or self._names_images(key)
        if not (is_suspect or may_hold_content_or_marks(key, column)):
            return
        for index, value in enumerate(column):
            # Many chats have a copy of their first message as `prompt`.
            may_be_copy = type(value) is str and not used_paths
            if may_be_copy and self._is_copy_of(value, self._used_strings(self._objects[index])):
                continue
            suspects[index] += values_beside(value, used_paths, key)
            column[index] = None

    def _check_other_spellings(self, suspects: dict[int, list[NamedValue]]) -> None:
        """Finds a `Text` that stands beside the `text` which is read."""
        spellings = defaultdict(list)
        for key in sorted(key for key in self.keys if "" in paths_under(self._used, key)):
            spellings[fold(key)].append(key)
        for column in self._shape.used:
            keys = spellings.pop(fold(column), [])
            if len(keys) < 2:
                continue
            for index, record in enumerate(self._objects):
                for key in keys:
                    value = record.get(key)
                    if not is_empty(value) and value is not column_getter(column)(record):
                        suspects[index].append((key, value))

    def _answers_are_picks(self) -> bool:
        """Whether most answers are a bare letter or digit, which is nothing without its choices."""
        columns = self._shape.columns
        column = columns.get("completion") or columns.get("chosen") or columns.get("messages")
        if column is None:
            return False
        pick_count = 0
        for answer in map(column_getter(column), self._objects):
            if isinstance(answer, list) and answer and isinstance(answer[-1], dict):
                answer = answer[-1].get("content") or answer[-1].get("value")
            if isinstance(answer, str | int) and _PICK.fullmatch(str(answer)):
                pick_count += 1
        return pick_count > len(self._objects) / 2

    def _check_choices(self, suspects: dict[int, list[NamedValue]]) -> None:
        """Finds the choices that a record's answer picks from, unless its question lists them."""
        for index, record in enumerate(self._objects):
            keys = [key for key in choice_keys(record) if not paths_under(self._used, key)]
            if not keys or any(map(_CHOICES_IN_TEXT.search, self._used_strings(record))):
                continue
            self._choices[index] = [key for key in keys if not is_empty(record[key])]
            for key in self._choices[index]:
                suspects[index].append((key, record[key]))
                if key in self._columns:
                    self._columns[key][index] = None

    # Judging one value

    def _content_in(self, index: int, name: str, value: Any) -> Iterator[tuple[str, str]]:
        """The path and the text of all in an unread value that must not be lost."""
        kind = self._shape.kind
        if kind == "tokens":  # The text beside token ids is what they were made from.
            return
        for path, text in find_content(name, value):
            if not (kind == "text" and describes_document(path, text, self._usual_text_length)):
                yield path, text
        if name in self._choices.get(index, ()):
            for text in list(strings_in(value)) or [as_text(value)]:
                yield name, text

    def _lose_content(self, index: int, name: str, path: str, text: str) -> None:
        problem, records = self._finding(Adviser.lost_content, index, name, path, text)
        if self._could_change_shape(name):
            raise RecordError(
                f"the file's first records lack this field, so {problem.what}. {problem.fix}"
            )
        records.add(index)

    def _finding(
        self, advise: Callable[..., Problem], index: int, name: str, *details: Any
    ) -> _Finding:
        """The finding for a name. Advice is slow, so the `Adviser`'s method runs only once."""
        key = (self._counted_as(name), advise)
        if key not in self._findings:
            templates = "".join(self._conversion.templates.values())
            adviser = Adviser(
                self._shape,
                self._records[index],
                self._conversion.options,
                templates,
                self._offered,
            )
            self._findings[key] = _Finding(advise(adviser, name, *details), set())
        return self._findings[key]

    def _could_change_shape(self, name: str) -> bool:
        """Whether the file might have got another shape, had its first records had this column."""
        if self._shape.kind == "text" or fold(name) not in _KNOWN_NAMES:
            return False
        seen = {fold(column) for column, is_filled in self._shape.others.items() if is_filled}
        return fold(name) not in seen and not paths_under(self._used, name)

    def _is_about_token_ids(self, name: str) -> bool:
        return self._shape.kind == "tokens" and _ABOUT_TOKEN_IDS.search(name) is not None

    def _names_images(self, name: str) -> bool:
        # The metadata of an image folder on the Hub has each image's `file_name`.
        if fold(name) in ("file_name", "filename"):
            return self._shape.kind not in ("text", "tokens")
        return not IMAGE_WORDS.isdisjoint(words_of(name))

    def _is_copy_of(self, text: str, read: Iterable[str]) -> bool:
        return len(text) > _LONGEST_MARK and any(text in read_text for read_text in read)

    def _is_formatted_copy(self, index: int, name: str, value: Any) -> bool:
        """Alpaca has a `text` that is only the instruction and its answer in a fixed wording."""
        if fold(name) != "text" or not isinstance(value, str) or self._shape.kind == "text":
            return False
        columns = [column for role, column in self._shape.columns.items() if role in BODY_ROLES]
        texts = strings_in([column_getter(column)(self._records[index]) for column in columns])
        return all(text.strip() in value for text in texts if text not in SPEAKER_ROLES)

    def _is_ignored(self, name: str) -> bool:
        """--ignore-column may give a value's whole path, the start of it, or its last key."""
        path = fold(name)
        return any(
            paths_under([path], ignored) or path.endswith(f".{ignored}")
            for ignored in self._ignored
        )

    def _counted_as(self, name: str) -> str:
        """The name under which a value is counted. Past a limit, all new ones share one."""
        name = name[:80] or "(unnamed)"
        is_listed = name in self._records_by_name or name in self._columns
        return name if is_listed or len(self._records_by_name) < MOST_NAMES else OTHER_NAMES

    def _used_strings(self, record: Any) -> Iterator[str]:
        for get in self._used_getters:
            value = get(record)
            yield from strings_in(value)
            decoded = decoded_or_same(value)
            if decoded is not value:
                yield from strings_in(decoded)

    @cached_property
    def _usual_text_length(self) -> float:
        texts = map(column_getter(self._shape.columns["text"]), self._objects)
        return median(len(text) if isinstance(text, str) else 0 for text in texts)


def _passed_over_columns(shape: Shape, options: Options) -> set[str]:
    """The columns that the user's flags have chosen against, which are therefore no loss."""
    names = set()
    if options.kind in ("chat", "completion"):  # These choose a record's one answer over its pair.
        names |= {"chosen", *usual_names("rejected")}
    for role, column in options.fields.items():
        if fold(role) == "completions":
            names |= {*usual_names("completion"), fold(shape.columns.get("messages", ""))}
        elif fold(role) in _SINGLE_COLUMN_ROLES:
            names |= usual_names(fold(role))
        # A flag that names one entry of a list chooses against the other entries.
        for path in possible_columns(fold(column)):
            names.update(path[: entry.start()] for entry in _LIST_INDEX.finditer(path))
    return names


def _count_filled(column: list[Any]) -> int:
    """Counts the values that are not empty. The usual columns are spared a call for each value."""
    types = set(map(type, column)) - {type(None)}
    if types <= {str, list, dict}:
        return len(list(filter(None, column)))
    if types <= {int, float, bool}:  # Only NaN differs from itself.
        return sum(map(eq, column, column)) - column.count(None)
    return len(column) - sum(map(is_empty, column))
