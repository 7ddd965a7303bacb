"""Text with blanks where the contents of messages go, to be run through a template in their place.

An operation on it either gives what it would for any contents that meet the assumptions, which
it adds to, or raises Peek. It is no subclass of str, so nothing can read it unnoticed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NoReturn

from packprep.pipeline.chat.sandbox import BASE_LIMIT, GROWTH_LIMIT

# A blank is written as half of a surrogate pair, which valid text never holds.
FIRST_BLANK, MOST_BLANKS = 0xD800, 0x800
BLANK = re.compile("([\ud800-\udfff])")
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))


class Peek(Exception):
    """The result would depend on the contents in a way that no assumption covers."""


class Assumptions:
    """What must be true of each blank's text, by its number, besides that it is not empty."""

    def __init__(self, texts: int) -> None:
        self._texts = texts
        self.never_holds: defaultdict[int, set[str]] = defaultdict(set)
        self.never_first: defaultdict[int, set[str]] = defaultdict(set)
        self.never_last: defaultdict[int, set[str]] = defaultdict(set)
        # How the blanks after the chat's own texts are made: a function, and its argument
        self.derived: list[tuple[Callable[[Any], str], Any]] = []

    def blank(self, number: int) -> "Blanked":
        if number >= MOST_BLANKS:
            raise Peek
        return Blanked(chr(FIRST_BLANK + number), self)

    def derive(self, function: Callable[[Any], str], argument: Any) -> "Blanked":
        """A blank for what `function`, such as tojson, will make of the filled-in argument."""
        self.derived.append((function, argument))
        return self.blank(self._texts + len(self.derived) - 1)

    def text(self, outline: str) -> "Blanked | str":
        return Blanked(outline, self) if BLANK.search(outline) else outline


class Opaque:
    """Refuses whatever Python would otherwise answer, or fail at in a way that Jinja forgives."""

    def _peek(self, *_: object) -> NoReturn:
        raise Peek

    __getattr__ = __getitem__ = __iter__ = __len__ = __index__ = __hash__ = _peek
    __str__ = __repr__ = __format__ = __eq__ = __bool__ = _peek


class BlankValue(Opaque):
    """Stands for an object, a list or a number, which is neither empty nor 0."""

    def __init__(self, number: int, kind: type, assumptions: Assumptions) -> None:
        self._number, self._kind, self._assumed = number, kind, assumptions

    def __bool__(self) -> bool:  # type: ignore[override]
        return True


def example_of(blank: "Blanked | BlankValue") -> Any:
    """Of the same type."""
    return "" if isinstance(blank, Blanked) else blank._kind()


def written(function: Callable[[Any], str], value: Any) -> Any:
    """`function(value)`, or a blank for it."""
    return value._assumed.derive(function, value) if type(value) is BlankValue else function(value)


def filled_in(value: Any, texts: list[str], values: list[Any]) -> Any:
    kind = type(value)
    if kind is BlankValue:
        return values[value._number]
    if kind is Blanked:
        return BLANK.sub(lambda blank: texts[number_of(blank[0])], value.outline)
    if kind is dict:
        return {key: filled_in(item, texts, values) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(filled_in(item, texts, values) for item in value)
    return value


def number_of(blank: str) -> int:
    return ord(blank) - FIRST_BLANK


def outline_of(text: object) -> str:
    return text.outline if isinstance(text, Blanked) else _known(text)


def _known(text: object) -> str:
    if type(text) is not str or BLANK.search(text):
        raise Peek
    return text


class Blanked(Opaque):
    """Positions count each blank as one character, so templates are never given any."""

    def __init__(self, outline: str, assumptions: Assumptions) -> None:
        # Filled in, it must stay within the sandbox's limit for any chat.
        repeats = Counter(BLANK.findall(outline)).values()
        if len(outline) > BASE_LIMIT or max(repeats, default=0) > GROWTH_LIMIT:
            raise Peek
        self.outline, self._assumed = outline, assumptions

    def __bool__(self) -> bool:  # type: ignore[override]
        return bool(self.outline)

    def __add__(self, other: object) -> "Blanked | str":
        return self._assumed.text(self.outline + outline_of(other))

    def __radd__(self, other: object) -> "Blanked | str":
        return self._assumed.text(_known(other) + self.outline)

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        if isinstance(other, Blanked) and other.outline == self.outline:
            return True
        if isinstance(other, str | Opaque) and (known := _known(other)):
            self._avoid(known)
        return False

    __hash__ = Opaque._peek

    def __contains__(self, part: object) -> bool:
        return self._avoid(part) in self.outline

    def split(self, separator: object = None, most: int = -1) -> list["Blanked | str"]:
        return list(map(self._assumed.text, self.outline.split(self._avoid(separator), most)))

    def replace(self, old: object, new: object, most: int = -1) -> "Blanked | str":
        return self._assumed.text(self.outline.replace(self._avoid(old), _known(new), most))

    def lstrip(self, chars: object = None) -> "Blanked":
        chars = _WHITESPACE if chars is None else _known(chars)
        outline = self.outline.lstrip(chars)
        if BLANK.match(outline):
            self._assumed.never_first[number_of(outline[0])].update(chars)
        return Blanked(outline, self._assumed)

    def rstrip(self, chars: object = None) -> "Blanked":
        chars = _WHITESPACE if chars is None else _known(chars)
        outline = self.outline.rstrip(chars)
        if BLANK.match(outline[-1:]):
            self._assumed.never_last[number_of(outline[-1])].update(chars)
        return Blanked(outline, self._assumed)

    def strip(self, chars: object = None) -> "Blanked":
        return self.lstrip(chars).rstrip(chars)

    def startswith(self, prefix: object, start: int = 0, end: int | None = None) -> bool:
        return _matches(self.outline[start:end], _known(prefix), self._assumed.never_first)

    def endswith(self, suffix: object, start: int = 0, end: int | None = None) -> bool:
        backwards = self.outline[start:end][::-1]
        return _matches(backwards, _known(suffix)[::-1], self._assumed.never_last)

    # These three are for the search for turns, whose positions count blanks in the same way.
    def find(self, part: str, start: int, end: int) -> int:
        return self.outline.find(self._avoid(part), start, end)

    def rfind(self, part: str, start: int, end: int) -> int:
        return self.outline.rfind(self._avoid(part), start, end)

    def count(self, part: str, start: int, end: int) -> int:
        return self.outline.count(self._avoid(part), start, end)

    def _avoid(self, part: object) -> str:
        """Assumes that `part` occurs neither within a content nor across the edge of one."""
        if not (part := _known(part)):
            raise Peek
        for blank in BLANK.finditer(self.outline):
            number = number_of(blank[0])
            self._assumed.never_holds[number].add(part)
            before, after = self.outline[: blank.start()][-1:], self.outline[blank.end() :][:1]
            for left, right in pairwise(part):
                if left == before or BLANK.match(before):
                    self._assumed.never_first[number].add(right)
                if right == after:
                    self._assumed.never_last[number].add(left)
        return part


def _matches(outline: str, prefix: str, never: dict[int, set[str]]) -> bool:
    """Where a match runs into a blank, assumes that the content does not carry it on."""
    for found, wanted in zip(outline, prefix, strict=False):
        if found != wanted:
            if BLANK.match(found):
                never[number_of(found)].add(wanted)
            return False
    return len(outline) >= len(prefix)


class BlankedLength(Opaque):
    """The length of a text with blanks: enough to tell that it is not empty."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return True

    def __gt__(self, other: Any) -> bool:
        return (type(other) is int and other <= 0) or self._peek()

    def __eq__(self, other: Any) -> bool:  # type: ignore[override]
        return not self > other

    __hash__ = Opaque._peek
