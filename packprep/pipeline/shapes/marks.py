"""Training marks: the weight of a record, a message, a part or a range of characters."""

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
# The one that --field weight=messages.KEY names
_NAMED = Mark(any_speaker=True, weighs=True)
# Far beyond any use, and well within what a float32 sum holds
MOST_WEIGHT = 10**6
# Above this, a column that is merely called `weight` is as likely a parcel's or a count of votes.
LIKELY_WEIGHT = 10
# As in 0,5. With three digits after it, a comma may mark thousands.
_DECIMAL_COMMA = re.compile(r"0,\d+|\d+,\d{1,2}")


def as_label(value: Any) -> bool | None:
    """True or false in the spellings of JSON, Parquet and CSV; None for anything else."""
    return _LABELS.get(str(value).strip().lower())


def as_switch(value: Any) -> bool | None:
    return _SWITCHES.get(str(value).strip().lower())


def is_number(value: Any) -> bool:
    """Also as text, as in CSV."""
    return _NUMBER.fullmatch(str(value).strip()) is not None


def as_number(value: Any) -> float | None:
    """Also with a decimal comma."""
    text = str(value).strip()
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    return float(text) if is_number(text) else None


def read_switch(value: Any, what: str) -> bool:
    if (switch := as_switch(value)) is None:
        raise RecordError(
            f"{what} is {str(value)[:40]!r}, but it is a switch; use 0 or 1, "
            f"or pass over the mark with --ignore-column {what}"
        )
    return switch


def read_weight(value: Any, what: str) -> float:
    if (switch := as_switch(value)) is not None:
        return switch
    weight = as_number(value)
    if weight is None or not 0 <= weight <= MOST_WEIGHT:
        raise RecordError(
            f"{what} is {str(value)[:40]!r}; give a weight from 0 to {MOST_WEIGHT:,}, "
            f"or pass over the mark with --ignore-column {what}"
        )
    return weight


def take_mark(keys: Keys, reading: Reading, assistant: bool) -> float | None:
    """The object's weight, if it has a mark. Several marks are multiplied."""
    said = None
    own = plain(reading.named["weight"]) if "weight" in reading.named else None
    names = [name for name in keys.names() if name == own or name in MARKS]
    if not names:
        return None
    marks = {name: _NAMED if name == own else MARKS[name] for name in names}
    may_train = assistant or any(m.any_speaker and keys.peek(name) for name, m in marks.items())
    for name, mark in marks.items():
        what, value = keys.name_of(name), keys.take((name,))
        if not (may_train or mark.any_speaker) and as_switch(value) in (mark.trained, None):
            reading.unread.append((what, value))
        elif not is_empty(value):
            read = read_weight if mark.weighs else read_switch
            weight = read(value, what) if mark.trained else not read(value, what)
            said = weight if said is None else said * weight
    return said


def take_ranges(keys: Keys, reading: Reading, length: int) -> list[float] | None:
    """Each character's weight, if the message lists ranges. Their ends come inclusive."""
    if not (listed := keys.take(RANGES)):
        return None
    weights = [0.0] * length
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
        weights[start:stop] = [trained or 0.0] * (stop - start)
        own.leave_to(reading.unread)
    return weights
