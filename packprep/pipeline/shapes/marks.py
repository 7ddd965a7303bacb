"""Training marks: which records, messages, parts and ranges of characters are trained."""

import re
from typing import Any

from packprep.errors import RecordError
from packprep.pipeline.shapes.fields import is_empty
from packprep.pipeline.shapes.forms import MARKS, RANGES, Mark, plain
from packprep.pipeline.shapes.keys import Keys, Reading

_LABELS = dict.fromkeys(("true", "1", "1.0", "good", "desirable"), True)
_LABELS |= dict.fromkeys(("false", "0", "0.0", "-1", "bad", "undesirable"), False)
_SWITCHES = dict.fromkeys(("true", "1", "1.0", "yes"), True)
_SWITCHES |= dict.fromkeys(("false", "0", "0.0", "no"), False)
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", re.I)


def as_label(value: Any) -> bool | None:
    """True or false in the spellings of JSON, Parquet and CSV; None for anything else."""
    return _LABELS.get(str(value).strip().lower())


def as_switch(value: Any) -> bool | None:
    return _SWITCHES.get(str(value).strip().lower())


def is_number(value: Any) -> bool:
    """Also as text, as in CSV."""
    return _NUMBER.fullmatch(str(value).strip()) is not None


def read_switch(value: Any, what: str) -> bool:
    if (switch := as_switch(value)) is None:
        raise RecordError(
            f"{what} is {str(value)[:40]!r}, but a token is trained or not; use 0 or 1, "
            f"or pass over the mark with --ignore-column {what}"
        )
    return switch


def take_mark(keys: Keys, reading: Reading, assistant: bool) -> bool | None:
    """Whether the object is trained, if it says. Of several marks, all must allow it."""
    said = None
    own = plain(reading.named["weight"]) if "weight" in reading.named else None
    for name in keys.names():
        if mark := Mark(any_speaker=True) if name == own else MARKS.get(name):
            what, value = keys.name_of(name), keys.take((name,))
            if not (assistant or mark.any_speaker) and as_switch(value) in (mark.trained, None):
                reading.unread.append((what, value))
            elif not is_empty(value):
                said = read_switch(value, what) == mark.trained and said is not False
    return said


def take_ranges(keys: Keys, reading: Reading, length: int) -> list[tuple[int, int]] | None:
    """The trained ranges of a message's text, if it lists any. Their ends come inclusive."""
    if not (listed := keys.take(RANGES)):
        return None
    flags = bytearray(length + 1)
    for entry in listed if isinstance(listed, list) else [None]:
        own = Keys(entry if isinstance(entry, dict) else {}, f"{keys.path}.train_detail")
        start, last = own.take(("beginoffset",)), own.take(("endoffset",))
        trained = take_mark(own, reading, True)
        whole = type(start) is int and type(last) is int and trained is not None
        if not (whole and 0 <= start <= last and start < length):
            raise RecordError(
                f"its train_detail holds {str(entry)[:80]}; give each range a begin_offset and an "
                f"end_offset within the {length:,} characters of the text, and train true or false"
            )
        stop = min(last + 1, length)
        flags[start:stop] = bytes([bool(trained)]) * (stop - start)
        own.leave_to(reading.unread)
    ranges, stop = [], 0
    while (start := flags.find(1, stop)) >= 0:
        ranges.append((start, stop := flags.find(0, start)))
    return ranges
