"""Every option of a build, declared once with its default, its help and its check.

The command's flags, the keywords of `packprep.build` and the reference's table follow from the two
classes here. `max_doc_len` is `--max-doc-len` on the command line, and `max_doc_len=` in Python.
"""

# ruff: noqa: RUF009 (these calls return dataclass fields)

import codecs
import datetime
import json
import operator
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from packprep.errors import UsageError
from packprep.formats.columns import RESERVED_NAMES
from packprep.storage.paths import as_location

# Offsets within a shard are 32-bit.
MAX_SEQ_LEN = 2**30
# Those of the first release, and `strict`, whose default has changed since
_ALWAYS_RECORDED = frozenset(
    {"seq_len", "kind", "fields", "format", "encoding", "config", "split", "on_bad_record"}
    | {"special_tokens", "train_on", "template_vars", "template_date", "strategy", "overflow"}
    | {"max_doc_len", "max_docs_per_row", "align", "seed", "strict"}
)
# The roles that can take several columns, one after the other
_JOINED_ROLES = ("text", "input", "system", "images")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class Option:
    group: str
    # How its value is written. A switch has none, and N is a whole number.
    metavar: str | None
    help: str
    # (keyword, value, the options checked so far) -> the value to use
    check: Callable[[str, Any, Any], Any] | None
    # () if it can be repeated
    default: Any = None
    # Declared only where it differs from the attribute's name.
    keyword: str = ""

    @property
    def choices(self) -> list[str]:
        return (self.metavar or "").split("|")


@dataclass(frozen=True)
class _Group:
    """Declares the options that `--help` lists under one title."""

    title: str

    def option(self, metavar: str | None, help: str, check: Any = None, **rest: Any) -> Any:
        option = Option(self.title, metavar, help, check, **rest)
        return field(default=option.default, metadata={"option": option})

    def choice(self, choices: str, help: str, **rest: Any) -> Any:
        """The first is the default, unless another is given."""

        def check(keyword: str, value: object, _: Any) -> object:
            if value not in choices.split("|"):
                listed = choices.replace("|", ", ")
                raise UsageError(f"{flag(keyword)} is {value!r}. Choose from: {listed}.")
            return value

        return self.option(choices, help, check, **{"default": choices.split("|")[0]} | rest)

    def number(self, default: Any, low: int, high: int | None, help: str) -> Any:
        """Without `high`, the limit is the row's length."""

        def check(keyword: str, value: Any, options: Any) -> int:
            return check_number(keyword, value, low, high or options.seq_len)

        return self.option("N", help, check, default=default)

    def switch(self, help: str, default: bool = False) -> Any:
        """One that is on by default also has a flag that starts with --no-."""

        def check(keyword: str, given: object, _: Any) -> bool:
            return default if given is None else bool(given)

        return self.option(None, help, check, default=default)

    def repeatable(self, keyword: str, metavar: str, help: str, check: Any) -> Any:
        return self.option(metavar, help, check, default=(), keyword=keyword)


GROUPS = (
    "main options",
    "reading",
    "tokenizing",
    "chats",
    "images",
    "choosing",
    "packing",
    "running",
)
_MAIN, _READING, _TOKENIZING, _CHATS, _IMAGES, _CHOOSING, _PACKING, _RUNNING = map(_Group, GROUPS)


def flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def check_number(keyword: str, value: Any, low: int, high: int) -> int:
    try:
        if low <= operator.index(value) <= high:
            return operator.index(value)
    except TypeError:
        pass
    raise UsageError(f"{flag(keyword)} is {value!r}. Give a whole number from {low:,} to {high:,}.")


def check_path(keyword: str, value: object, _: Any = None) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{keyword} is a {type(value).__name__}. Give a name or a path.")
    text = str(os.fspath(value))
    if not text or any("\ud800" <= character <= "\udfff" for character in text):
        raise UsageError(f"{keyword} is {text!r}. Give a name that is UTF-8 and not empty.")
    return text


def _check_folder(keyword: str, value: object, _: Any) -> Path:
    if not isinstance(folder := as_location(check_path(keyword, value)), Path):
        raise UsageError(f"{flag(keyword)} is a URL. Give a folder on a disk.")
    return folder


def _check_encoding(keyword: str, name: str, _: Any) -> str:
    try:
        "a".encode(name)  # Unlike a look-up, this refuses codecs such as base64.
        usual = codecs.lookup(name).name
        codecs.decode(b"\xff", usual, "ignore")
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"--encoding is {name!r}. Give one such as cp1252 or shift_jis.") from None
    # A byte order mark overrides this.
    return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(usual, usual)


def _check_date(keyword: str, date: str, _: Any) -> str:
    try:
        datetime.date.fromisoformat(date)
    except (TypeError, ValueError):
        raise UsageError(f"{flag(keyword)} is {date!r}. Write it as YYYY-MM-DD.") from None
    return date


def _check_pairs(keyword: str, given: Any, _: Any) -> dict[str, Any]:
    """["a=b"] -> {"a": "b"}. A dict stays as it is."""
    if isinstance(given, Mapping):
        return dict(given)
    pairs: dict[str, str] = {}
    for item in [given] if given and isinstance(given, str) else given or ():
        name, equals, value = item.partition("=")
        if not (name and equals):
            form = OPTIONS[keyword].metavar
            raise UsageError(f"{flag(keyword)} is {item!r}. Write it as {form}.")
        if name in pairs and keyword == "field" and fold(name) in _JOINED_ROLES:
            pairs[name] = "+".join(dict.fromkeys(f"{pairs[name]}+{value}".split("+")))
        elif pairs.setdefault(name, value) != value:
            raise UsageError(f"{flag(keyword)} sets {name} twice. Give it once.")
    return pairs


def _check_variables(keyword: str, given: Any, options: Any) -> dict[str, Any]:
    variables = _check_pairs(keyword, given, options)
    for name, text in () if isinstance(given, Mapping) else variables.items():
        # As a string, "False" would be true in a template.
        with suppress(ValueError):
            variables[name] = json.loads(_PYTHON_WORDS.get(text, text))
    try:
        json.dumps(variables)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{flag(keyword)} takes JSON values: {error}.") from None
    return variables


def _check_validation(keyword: str, given: Any, _: Any) -> str | int:
    """A share as "2%", or a count."""
    text = f"{100 * given:.10g}%" if isinstance(given, float) else str(given).replace(" ", "")
    with suppress(ValueError):
        if not text.endswith("%") and int(text) > 0:
            return int(text)
        if text.endswith("%") and 0 < float(text[:-1]) < 100:
            return f"{float(text[:-1]):.10g}%"
    raise UsageError(
        f"{flag(keyword)} is {given!r}. Give a share between 0% and 100%, such as 2%, or a count."
    )


def _check_names(keyword: str, given: Any, _: Any) -> tuple[str, ...]:
    names = tuple(dict.fromkeys([given] if isinstance(given, str) else given or ()))
    for name in names:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise UsageError(f"{flag(keyword)} is {name!r}. Give the name of a column.")
    return names


def _check_kept(keyword: str, given: Any, options: Any) -> tuple[str, ...]:
    for name in (names := _check_names(keyword, given, options)):
        if name in RESERVED_NAMES:
            raise UsageError(
                f"{flag(keyword)} is {name!r}, which shards use for a column of their own. "
                "Rename it in the input."
            )
    return names


class _Checked:
    def __post_init__(self: Any) -> None:
        for name, option in _declared(type(self)).items():
            value = getattr(self, name)
            if option.check and (value is not None or option.default is not None):
                object.__setattr__(self, name, option.check(option.keyword, value, self))


@dataclass(frozen=True, kw_only=True)
class Options(_Checked):
    """Those that the manifest records. With the inputs and tokenizer, they decide every byte."""

    seq_len: int = _MAIN.number(
        None, 2, MAX_SEQ_LEN, "tokens in a row (default, except for text: enough for the longest)"
    )
    # No length was given. `seq_len` is the largest possible until the records are measured.
    automatic_seq_len: bool = False

    kind: str = _READING.choice(
        "auto|text|completion|chat|preference|tokens", "what the records are"
    )
    fields: dict[str, str] = _READING.repeatable(
        "field", "ROLE=COLUMN", "names a column, as in text=content", _check_pairs
    )
    keep_columns: tuple[str, ...] = _READING.repeatable(
        "keep_column", "NAME", "stores a number for each record or token", _check_kept
    )
    ignore_columns: tuple[str, ...] = _READING.repeatable(
        "ignore_column", "NAME", "leaves out a column or key on purpose", _check_names
    )
    format: str = _READING.choice(
        "auto|jsonl|json|csv|tsv|raw-tsv|lines|paragraphs|files", "how files hold records"
    )
    encoding: str | None = _READING.option(
        "NAME", "of all inputs, if not UTF-8 or UTF-16, such as cp1252", _check_encoding
    )
    config: str | None = _READING.option("NAME", "a Hugging Face dataset's config")
    split: str | None = _READING.option(
        "NAME", "its split or a folder's, or all (default: train, or the only one)"
    )
    on_bad_record: str = _READING.choice("error|skip", "stop, or count it and go on")
    strict: bool = _READING.switch(
        "stop if content would be lost or input is ambiguous; --no-strict only warns", default=True
    )

    special_tokens: str | None = _TOKENIZING.choice(
        "text|parse",
        "control tokens typed inside content (default: text, but stop at formatted records)",
        default=None,
    )

    train_on: str = _CHATS.choice(
        "assistant|last|all|each", "which turns are trained; each gives every turn a sequence"
    )
    empty_thinking: str = _CHATS.choice("train|context", "what an empty <think></think> is")
    template_vars: dict[str, Any] = _CHATS.repeatable(
        "template_var", "NAME=VALUE", "a variable for the template: JSON or text", _check_variables
    )
    # Not today's: the same input must give the same bytes tomorrow.
    template_date: str = _CHATS.option(
        "YYYY-MM-DD", "the date that templates see", _check_date, default="2026-01-01"
    )

    image_root: str | None = _IMAGES.option(
        "DIR", "where paths start (default: the input file's folder)", check_path
    )
    allow_outside_images: bool = _IMAGES.switch("let paths leave that folder")
    processor_options: dict[str, Any] = _IMAGES.repeatable(
        "processor_option", "NAME=VALUE", "such as max_pixels=1003520", _check_variables
    )

    validation: str | int | None = _CHOOSING.option(
        "2%|N", "hold out a share or a count of documents, in OUT/validation", _check_validation
    )
    drop_duplicates: bool = _CHOOSING.switch("keep only the first of exact copies")

    share_prefixes: bool = _PACKING.switch("store and compute a common start once in each row")
    strategy: str = _PACKING.choice("optimal|bfd|sequential|concat", "how rows are filled")
    overflow: str | None = _PACKING.choice(
        "split|drop|keep-start|keep-end|keep-turns|error",
        "for long documents (default: split text, stop at any other)",
        default=None,
    )
    max_doc_len: int | None = _PACKING.number(
        None, 2, None, "the longest segment (default: --seq-len)"
    )
    max_docs_per_row: int | None = _PACKING.number(
        None, 1, MAX_SEQ_LEN, "the most documents in a row; a pair counts as one"
    )
    align: int = _PACKING.number(1, 1, None, "leave room to pad segments to a multiple of N")
    seed: int = _PACKING.number(0, 0, 2**63 - 1, "orders rows, and documents of equal length")

    def __post_init__(self) -> None:
        if self.seq_len is None:
            object.__setattr__(self, "seq_len", MAX_SEQ_LEN)
            object.__setattr__(self, "automatic_seq_len", True)
        super().__post_init__()

    def to_json(self) -> dict[str, Any]:
        """A later option is left out unless used, so that a dataset from before it is current."""
        unused: dict[str, Any] = {
            f.name: (f.default, {}) for f in fields(self) if f.name not in _ALWAYS_RECORDED
        }
        used = {n: value for n, value in asdict(self).items() if value not in unused.get(n, ())}
        used["special_tokens"] = self.special_tokens or "text"
        return dict(json.loads(json.dumps(used, sort_keys=True)))

    @property
    def row_capacity(self) -> int:
        """Tokens that aligned segments can fill in one row."""
        return self.seq_len - self.seq_len % self.align

    @property
    def segment_limit(self) -> int:
        return min(self.max_doc_len or self.seq_len, self.row_capacity)

    def overflow_for(self, kind: str) -> str:
        return self.overflow or ("split" if kind == "text" else "error")

    @property
    def stops_at_long_records(self) -> bool:
        """At those that are not split."""
        return self.overflow in (None, "error")

    @property
    def skips_losses(self) -> bool:
        """Whether a record that would lose content is dropped as a bad one."""
        return self.strict and self.on_bad_record == "skip"

    def check_kind(self, kind: str, source: str) -> None:
        if kind == "text" and self.automatic_seq_len:
            raise UsageError(
                f"{source} holds plain text, which is split to fit a row. Give the row's length, "
                "such as --seq-len 4096."
            )
        if kind == "text" and self.overflow == "keep-turns":
            raise UsageError(
                f"{source} holds plain text, which has no turns. "
                "Use --overflow split, keep-start, keep-end, drop or error."
            )
        if kind == "masked token" and self.overflow == "keep-turns":
            raise UsageError(
                f"{source} holds token ids, whose turns are not known. "
                "Use --overflow keep-start, keep-end, drop or error."
            )
        if kind != "text" and (self.overflow == "split" or self.strategy == "concat"):
            culprit = "--overflow split" if self.overflow == "split" else "--strategy concat"
            raise UsageError(
                f"{source} holds {kind} records, and {culprit} would train answers without "
                "their prompts. Leave it out; --overflow says what happens to long records."
            )


@dataclass(frozen=True, kw_only=True)
class Settings(_Checked):
    """The other options: where the tokenizer and template are found, and how the work is run."""

    tokenizer: str | None = _MAIN.option(
        "NAME_OR_PATH",
        "a Hub NAME or NAME@REVISION, a folder or a tokenizer.json; not needed for token ids",
        check_path,
    )
    workers: int | None = _RUNNING.number(
        None, 1, 4096, "local processes (default: one a core, at most one a GiB)"
    )
    eos_token: str | None = _TOKENIZING.option("TEXT", "the EOS, in place of the tokenizer's")
    engine: str = _TOKENIZING.choice("auto|hf", "hf uses only the tokenizers library")
    chat_template: Path | None = _CHATS.option(
        "FILE", "a template in place of the tokenizer's", lambda _, path, __: Path(path)
    )
    exclude: str | None = _CHOOSING.option(
        "FILE", "drop the records whose ids it lists, and their copies", check_path
    )
    scheduler: Any = _RUNNING.option("ADDRESS", "run on a Dask cluster")
    work_dir: Path | None = _RUNNING.option(
        "DIR", "a folder for the working files (default: inside OUT)", _check_folder
    )
    overwrite: bool = _RUNNING.option(None, "replace the dataset in OUT", default=False)


def _declared(holder: type) -> dict[str, Option]:
    options = {entry.name: entry.metadata["option"] for entry in fields(holder) if entry.metadata}
    return {name: replace(own, keyword=own.keyword or name) for name, own in options.items()}


# By keyword
OPTIONS = {own.keyword: own for own in (_declared(Options) | _declared(Settings)).values()}


def read_keywords(**keywords: Any) -> tuple[Options, Settings]:
    """Checks the keywords of a call, or the flags of a command."""
    if unknown := sorted(keywords.keys() - OPTIONS):
        raise TypeError(f"build() got an unexpected keyword argument {unknown[0]!r}")
    options, settings = (
        {
            name: keywords[o.keyword]
            for name, o in _declared(holder).items()
            if o.keyword in keywords
        }
        for holder in (Options, Settings)
    )
    return Options(**options), Settings(**settings)


def fold(name: object) -> str:
    """The form in which column names are compared."""
    lower = str(name).lower()
    return ".".join(map(str.strip, lower.split("."))) if "." in lower else lower.strip()
