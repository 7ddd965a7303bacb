"""What the first records of a file hold in each column."""

from collections import Counter
from contextlib import suppress
from typing import Any

import msgspec

from packprep.errors import PackprepError
from packprep.pipeline.options import fold
from packprep.pipeline.shapes.fields import WHOLE_RECORD, getter
from packprep.pipeline.shapes.known import ID_NAMES

_CHAT = {"messages", "json"}
_ACCEPTS = {
    "text": {"string"},
    "system": {"string"},
    "input": {"string"},
    "messages": _CHAT,
    "prompt": {"string"} | _CHAT,
    "completion": {"string", "number"} | _CHAT,
    "chosen": {"string"} | _CHAT,
    "rejected": {"string"} | _CHAT,
}
_LABELS = dict.fromkeys(("true", "1", "1.0", "good", "desirable"), True)
_LABELS |= dict.fromkeys(("false", "0", "0.0", "-1", "bad", "undesirable"), False)


def as_label(value: Any) -> bool | None:
    """True or false in the spellings of JSON, Parquet and CSV; None for anything else."""
    return _LABELS.get(str(value).strip().lower())


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(fold(key) in ("role", "from") for key in value)


def _form(value: Any) -> str:
    if isinstance(value, str):
        # CSV can hold a chat only as JSON.
        if value.startswith("[") and value.endswith("]"):
            with suppress(ValueError, RecursionError):
                if _form(msgspec.json.decode(value)) == "messages":
                    return "json"
        return "string"
    if _is_message(value) or (isinstance(value, list) and any(map(_is_message, value))):
        return "messages"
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
        # Optional columns may first appear later in the file, but a typing slip is likelier.
        if not self.has(column):
            raise PackprepError(
                f"--field {role}={column} names a column that the first records lack "
                f"({self.listing()}); name one of these"
            )
        return self.spelling(column)

    def id_column(self) -> str | None:
        return next((self.spelling(name) for name in ID_NAMES if self.has(name)), None)

    def form(self, column: str) -> str | None:
        """`string`, `number`, `messages`, `json` (messages in a string), `other` or None."""
        forms = Counter(_form(value) for value in self.values(column) if value != [])
        return forms.most_common(1)[0][0] if forms else None

    def fits(self, role: str, column: str) -> bool:
        if role == "label":
            values = self.values(column)
            if any(isinstance(value, bool) for value in values):
                return True
            return bool(values) and all(as_label(value) is not None for value in values)
        form = self.form(column)
        if role == "text" and form == "json":
            return True
        return form is not None and form in _ACCEPTS.get(role, {form})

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
