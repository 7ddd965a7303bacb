"""The options of a build that decide its bytes, checked once."""

import codecs
import datetime
import json
import operator
from dataclasses import dataclass, field
from typing import Any

from packprep.errors import UsageError

CHOICES = {
    "kind": ("auto", "text", "completion", "chat", "preference", "tokens"),
    "format": ("auto", "jsonl", "json", "csv", "tsv", "raw-tsv", "lines", "paragraphs", "files"),
    "overflow": ("split", "drop", "keep-start", "keep-end", "keep-turns", "error"),
    "train_on": ("assistant", "last", "all"),
    "special_tokens": ("text", "parse"),
    "strategy": ("optimal", "bfd", "sequential", "concat"),
    "on_bad_record": ("error", "skip"),
    "engine": ("auto", "hf"),
}
DEFAULT_STRATEGY = "optimal"
# Not today's: the same input must give the same bytes tomorrow.
DEFAULT_DATE = "2026-01-01"
# Offsets within a shard are 32-bit.
MAX_SEQ_LEN = 2**30


@dataclass(frozen=True, kw_only=True)
class Options:
    seq_len: int
    kind: str = "auto"
    fields: dict[str, str] = field(default_factory=dict)
    format: str = "auto"
    encoding: str | None = None
    config: str | None = None
    split: str | None = None
    overflow: str | None = None
    max_doc_len: int | None = None
    train_on: str = "assistant"
    template_vars: dict[str, Any] = field(default_factory=dict)
    template_date: str = DEFAULT_DATE
    special_tokens: str = "text"
    strategy: str = DEFAULT_STRATEGY
    max_docs_per_row: int | None = None
    align: int = 1
    on_bad_record: str = "error"
    seed: int = 0

    def __post_init__(self) -> None:
        for name in CHOICES:
            if hasattr(self, name) and (name, getattr(self, name)) != ("overflow", None):
                check_choice(name, getattr(self, name))
        self._number("seq_len", 2, MAX_SEQ_LEN)
        self._number("align", 1, self.seq_len)
        self._number("seed", 0, 2**63 - 1)
        if self.max_doc_len is not None:
            self._number("max_doc_len", 2, self.seq_len)
        if self.max_docs_per_row is not None:
            self._number("max_docs_per_row", 1, MAX_SEQ_LEN)
        if self.encoding is not None:
            object.__setattr__(self, "encoding", _check_encoding(self.encoding))
        try:
            datetime.date.fromisoformat(self.template_date)
        except (TypeError, ValueError):
            raise UsageError(
                f"--template-date is {self.template_date!r}. Write it as YYYY-MM-DD."
            ) from None
        try:
            json.dumps(self.template_vars)
        except (TypeError, ValueError) as error:
            raise UsageError(f"Template variables must be JSON values: {error}.") from None

    def _number(self, name: str, low: int, high: int) -> None:
        object.__setattr__(self, name, check_number(name, getattr(self, name), low, high))

    @property
    def row_capacity(self) -> int:
        """Tokens that aligned segments can fill in one row."""
        return self.seq_len - self.seq_len % self.align

    @property
    def segment_limit(self) -> int:
        return min(self.max_doc_len or self.seq_len, self.row_capacity)

    def overflow_for(self, kind: str) -> str:
        return self.overflow or ("split" if kind == "text" else "drop")

    def check_kind(self, kind: str, source: str) -> None:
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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_choice(name: str, value: object) -> None:
    if value not in CHOICES[name]:
        raise UsageError(f"{flag(name)} is {value!r}. Choose from: {', '.join(CHOICES[name])}.")


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)  # Unlike a look-up, this refuses codecs such as base64.
        usual = codecs.lookup(name).name
        codecs.decode(b"\xff", usual, "ignore")
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"--encoding is {name!r}. Give one such as cp1252 or shift_jis.") from None
    # A byte order mark overrides this.
    return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(usual, usual)


def check_number(name: str, value: Any, low: int, high: int) -> int:
    try:
        if low <= operator.index(value) <= high:
            return operator.index(value)
    except TypeError:
        pass
    raise UsageError(f"{flag(name)} is {value!r}. Give a whole number from {low:,} to {high:,}.")


def fold(name: object) -> str:
    """The form in which column names are compared."""
    lower = str(name).lower()
    return ".".join(map(str.strip, lower.split("."))) if "." in lower else lower.strip()
