"""How an option is declared, and the checks of its value. options.py declares them all."""

import codecs
import datetime
import json
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from packprep.errors import UsageError
from packprep.formats.columns import RESERVED_NAMES
from packprep.storage.paths import as_location

# If --field names several columns for one of these roles, they are read one after the other.
REPEATABLE_ROLES = ("text", "input", "system", "images")
_PYTHON_TO_JSON = {"True": "true", "False": "false", "None": "null"}

# A check takes an option's keyword and value. It returns the value to use, or raises UsageError.
Check = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Option:
    """The declaration of one option."""

    # The title under which `--help` lists it
    group: str
    # How its value is written. A switch has None, and a whole number has "N".
    metavar: str | None
    help: str
    check: Check | None
    # An option that can be repeated has the default ().
    default: Any
    # A declaration gives this only where it differs from the attribute's name.
    keyword: str

    @property
    def choices(self) -> list[str]:
        return (self.metavar or "").split("|")


@dataclass(frozen=True)
class HelpGroup:
    """Declares, as dataclass fields, the options that `--help` lists under one title."""

    title: str

    def option(
        self,
        metavar: str | None,
        help: str,
        check: Check | None = None,
        default: Any = None,
        keyword: str = "",
    ) -> Any:
        option = Option(self.title, metavar, help, check, default, keyword)
        return field(default=default, metadata={"option": option})

    def choice(self, choices: str, help: str, default: str | None) -> Any:
        return self.option(choices, help, partial(_check_choice, choices.split("|")), default)

    def number(self, help: str, low: int, high: int, default: int | None = None) -> Any:
        return self.option("N", help, partial(check_number, low=low, high=high), default)

    def switch(self, help: str, default: bool = False) -> Any:
        """A switch that is on by default also has a flag that starts with --no-."""
        return self.option(None, help, partial(_check_switch, default), default)

    def repeatable(self, keyword: str, metavar: str, help: str, check: Check) -> Any:
        return self.option(metavar, help, check, default=(), keyword=keyword)


def flag(keyword: str) -> str:
    """Returns a keyword's flag: "--seq-len" for "seq_len"."""
    return "--" + keyword.replace("_", "-")


def fold(name: object) -> str:
    """Returns the form in which column names are compared: "meta.url" for " Meta . URL"."""
    lower = str(name).lower()
    return ".".join(map(str.strip, lower.split("."))) if "." in lower else lower.strip()


def check_number(keyword: str, value: Any, low: int, high: int) -> int:
    """Accepts a whole number from `low` to `high`."""
    with suppress(TypeError):
        number = operator.index(value)
        if low <= number <= high:
            return number
    raise UsageError(f"{flag(keyword)} is {value!r}. Give a whole number from {low:,} to {high:,}.")


def check_path(keyword: str, value: object) -> str:
    """Accepts a name, a path or a URL that a manifest can store."""
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{keyword} is a {type(value).__name__}. Give a name or a path.")
    text = str(os.fspath(value))
    has_surrogates = any("\ud800" <= character <= "\udfff" for character in text)
    if not text or has_surrogates:
        raise UsageError(f"{keyword} is {text!r}. Give a name that is UTF-8 and not empty.")
    return text


def _check_choice(choices: list[str], keyword: str, value: object) -> object:
    if value not in choices:
        raise UsageError(f"{flag(keyword)} is {value!r}. Choose from: {', '.join(choices)}.")
    return value


def _check_switch(default: bool, keyword: str, value: object) -> bool:
    return default if value is None else bool(value)


def check_local_folder(keyword: str, value: object) -> Path:
    folder = as_location(check_path(keyword, value))
    if not isinstance(folder, Path):
        raise UsageError(f"{flag(keyword)} is a URL. Give a folder on a disk.")
    return folder


def check_encoding(keyword: str, name: str) -> str:
    try:
        "a".encode(name)  # Unlike a look-up, this refuses codecs such as base64.
        codec = codecs.lookup(name).name
        codecs.decode(b"\xff", codec, "ignore")
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"--encoding is {name!r}. Give one such as cp1252 or shift_jis.") from None
    # The readers obey a byte order mark themselves, so they need the codec that expects none.
    return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(codec, codec)


def check_date(keyword: str, date: str) -> str:
    try:
        datetime.date.fromisoformat(date)
    except (TypeError, ValueError):
        raise UsageError(f"{flag(keyword)} is {date!r}. Write it as YYYY-MM-DD.") from None
    return date


def check_pairs(keyword: str, items: Any) -> dict[str, Any]:
    """Turns "a=b" or ["a=b"] into {"a": "b"}. A dict stays as it is."""
    if isinstance(items, Mapping):
        return dict(items)
    if items and isinstance(items, str):
        items = [items]
    pairs: dict[str, str] = {}
    for item in items or ():
        name, equals, value = item.partition("=")
        if not (name and equals):
            form = "ROLE=COLUMN" if keyword == "field" else "NAME=VALUE"
            raise UsageError(f"{flag(keyword)} is {item!r}. Write it as {form}.")
        if name not in pairs:
            pairs[name] = value
        elif keyword == "field" and fold(name) in REPEATABLE_ROLES:
            columns = [*pairs[name].split("+"), *value.split("+")]
            pairs[name] = "+".join(dict.fromkeys(columns))
        elif pairs[name] != value:
            joining = ", and join columns with +" if keyword == "field" else ""
            raise UsageError(f"{flag(keyword)} sets {name} twice. Give it once{joining}.")
    return pairs


def check_variables(keyword: str, items: Any) -> dict[str, Any]:
    variables = check_pairs(keyword, items)
    if not isinstance(items, Mapping):
        # Text is read as JSON where possible, since a template takes the string "False" as true.
        for name, text in variables.items():
            with suppress(ValueError):
                variables[name] = json.loads(_PYTHON_TO_JSON.get(text, text))
    try:
        json.dumps(variables)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{flag(keyword)} takes JSON values: {error}.") from None
    return variables


def check_validation(keyword: str, size: Any) -> str | int:
    """Returns a count as a number, and a share as text such as "2%"."""
    text = f"{100 * size:.10g}%" if isinstance(size, float) else str(size).replace(" ", "")
    with suppress(ValueError):
        if text.endswith("%"):
            percent = float(text[:-1])
            if 0 < percent < 100:
                return f"{percent:.10g}%"
        elif int(text) > 0:
            return int(text)
    raise UsageError(
        f"{flag(keyword)} is {size!r}. Give a share between 0% and 100%, such as 2%, or a count."
    )


def check_rate(keyword: str, rate: Any) -> float | None:
    with suppress(TypeError, ValueError):
        if 0 <= float(rate) <= 1:
            return float(rate) or None
    raise UsageError(f"{flag(keyword)} is {rate!r}. Give a share from 0 to 1, such as 0.5.")


def _check_texts(wanted: str, keyword: str, texts: Any) -> tuple[str, ...]:
    if not isinstance(texts, Iterable | None) or isinstance(texts, str):
        texts = [texts]
    texts = list(texts or ())
    for text in texts:
        if not isinstance(text, str) or not text.strip() or not text.isprintable():
            raise UsageError(f"{flag(keyword)} is {text!r}. Give {wanted}.")
    return tuple(dict.fromkeys(texts))


check_column_names = partial(_check_texts, "the name of a column")
check_comparisons = partial(_check_texts, "a comparison such as 'score>=3'")


def check_special_tokens(keyword: str, value: Any) -> str:
    """Returns "text", "parse", or the tokens in order and with commas between them."""
    names = value.split(",") if isinstance(value, str) else value
    names = _check_texts("text, parse or a list of control tokens", keyword, names)
    return ",".join(sorted(map(str.strip, names))) or "text"


def check_kept_columns(keyword: str, names: Any) -> tuple[str, ...]:
    distinct = check_column_names(keyword, names)
    for name in distinct:
        if name in RESERVED_NAMES:
            raise UsageError(
                f"{flag(keyword)} is {name!r}, which shards use for a column of their own. "
                "Rename it in the input."
            )
    return distinct
