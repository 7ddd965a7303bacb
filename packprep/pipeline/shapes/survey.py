"""What the first records of a file hold in each column."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from packprep.errors import PackprepError
from packprep.pipeline.options import fold
from packprep.pipeline.shapes import forms
from packprep.pipeline.shapes.content import is_setting
from packprep.pipeline.shapes.fields import WHOLE_RECORD, each_of, getter, is_empty, parts_of
from packprep.pipeline.shapes.keys import Keys
from packprep.pipeline.shapes.known import ID_NAMES
from packprep.pipeline.shapes.marks import as_label, as_switch
from packprep.pipeline.shapes.messages import is_chat, is_message
from packprep.pipeline.shapes.structured import REPR, decoded_or_same

_CHAT = {"messages", "json"}
_ACCEPTS = {
    "text": {"string"},
    "system": {"string", "blocks", "messages"},
    "input": {"string"},
    "reasoning": {"string"},
    "messages": _CHAT,
    "prompt": {"string"} | _CHAT,
    "completion": {"string", "number"} | _CHAT,
    "completions": {"string", "number", "messages"},
    "chosen": {"string"} | _CHAT,
    "rejected": {"string"} | _CHAT,
}
# For roles whose usual names also have other meanings: a value that tells that this one is meant
_TELLS: dict[str, Callable[[Any], bool]] = {
    "reasoning": lambda value: not is_setting(value),
    "completions": lambda value: isinstance(decoded_or_same(value), list),
    "history": lambda value: isinstance(decoded_or_same(value), list),
    "segments": lambda value: (
        form_of(own := decoded_or_same(value)) == "blocks"
        and isinstance(own, list)
        and any(isinstance(segment, dict) and "label" in segment for segment in own)
    ),
    "enable_thinking": lambda value: as_switch(value) is not None,
}
_QUOTED_SPEAKER = re.compile(rf"[\"'](?:{'|'.join(forms.ROLES)}|\w*_call)[\"']", re.I)


def spells_structure(text: str) -> bool:
    """Whether a string is no prose, but a chat or NumPy's arrays. A CSV cell can hold no more."""
    if not text.startswith(("[", "{")):
        return False
    if REPR.match(text) and "dtype=object)" in text:
        return True
    if not _QUOTED_SPEAKER.search(text):
        return False
    if (value := decoded_or_same(text)) is text:
        return bool(REPR.match(text)) and ("'role':" in text or "'from':" in text)
    # An answer may well be {"role": "user", "id": 7}.
    items = value if isinstance(value, list) else [value]
    return any(is_chat([item]) and _says_something(item) for item in items) or (
        not is_message(value) and isinstance(value, dict) and is_chat(value)
    )


def _says_something(item: Any) -> bool:
    said = (*forms.CONTENT, *forms.CALLS)
    return not is_message(item) or Keys(item, "").take(said) is not None


def form_of(value: Any) -> str:
    if isinstance(value, str):
        return "json" if spells_structure(value) else "string"
    if is_chat(value):
        return "messages"
    blocks = value.get("parts") if isinstance(value, dict) else value
    if isinstance(blocks, list) and any(isinstance(b, dict) and "text" in b for b in blocks):
        return "blocks"
    return "number" if isinstance(value, int | float) else "other"


class Survey:
    """Judges a column by most of its values, so that one bad record does not decide."""

    def __init__(self, records: list[Any]) -> None:
        self.records = records
        objects = [record for record in records if isinstance(record, dict)]
        self.bare = 2 * len(objects) < len(records)
        self.ignored: set[str] = set()
        """Optional roles that the user switched off."""
        self._values: dict[str, list[Any]] = {}
        self.names: dict[str, str] = {}
        """The spelling of each folded column name."""
        for record in objects:
            for key in record:
                self.names.setdefault(fold(key), str(key))

    def spelling(self, column: str) -> str:
        return self.names.get(fold(column), column)

    def values(self, column: str) -> list[Any]:
        if column not in self._values:
            found = map(getter(self.spelling(column)), self.records)
            self._values[column] = [value for value in found if value is not None]
        return self._values[column]

    def has(self, column: str) -> bool:
        return fold(column) in self.names or bool(self.values(column))

    def require(self, role: str, column: str) -> str:
        """The spelling of a column that --field names."""
        if fold(column) in self.names:
            return self.spelling(column)
        if not all(map(self.has, parts_of(column)[1:] or [column])):
            raise PackprepError(
                f"--field {role}={column} names a column that the records lack "
                f"({self.listing()}); name one of these"
            )
        return self.spelling(column)

    def id_column(self) -> str | None:
        return next((self.spelling(name) for name in ID_NAMES if self.has(name)), None)

    def form(self, column: str, role: str = "") -> str | None:
        """`string`, `number`, `messages`, `json` (messages in a string), `blocks` or `other`."""
        values = self.values(column)
        if role == "completions":
            values = [own for value in values for own in each_of(value)]
        found = Counter(form_of(value) for value in values if value not in ("", []))
        found = found or Counter("string" for value in values if value == "")
        return found.most_common(1)[0][0] if found else None

    def filled(self, column: str) -> list[Any]:
        return [value for value in self.values(column) if not is_empty(value)]

    def fits(self, role: str, column: str) -> bool:
        if role == "label":
            values = self.values(column)
            if any(isinstance(value, bool) for value in values):
                return True
            return bool(values) and all(as_label(value) is not None for value in values)
        form = self.form(column, role)
        if form is None or form not in _ACCEPTS.get(role, {form}):
            return False
        if role not in _TELLS:
            return True
        filled = self.filled(column)
        return not filled or any(map(_TELLS[role], filled))

    def listing(self) -> str:
        """The fields found, for messages."""
        if self.bare:
            return "the records are neither objects, strings nor lists of messages"
        names = []
        for name in self.names.values():
            inner = next((v for v in self.values(name) if isinstance(v, dict)), None)
            names += [f"{name}.{key}" for key in inner] if inner else [name]
        shown = ", ".join(repr(name) for name in names[:40] if name != WHOLE_RECORD)
        more = f" and {len(names) - 40} more" if len(names) > 40 else ""
        return f"fields found: {shown or 'none'}{more}"
