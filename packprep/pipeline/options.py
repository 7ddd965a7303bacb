"""Every option of a build, declared once with its default, its help and its check.

The command's flags, the keywords of `packprep.build` and the reference's table all follow from
`Options` and `Settings`. The attribute `max_doc_len` is `--max-doc-len` on the command line, and
`max_doc_len=` in Python.
"""

# ruff: noqa: RUF009 (these calls return dataclass fields)

import json
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from packprep.errors import UsageError
from packprep.pipeline.option_checks import (
    HelpGroup,
    Option,
    check_column_names,
    check_comparisons,
    check_date,
    check_encoding,
    check_kept_columns,
    check_local_folder,
    check_number,
    check_pairs,
    check_path,
    check_rate,
    check_special_tokens,
    check_validation,
    check_variables,
    flag,
)
from packprep.pipeline.option_checks import fold as fold

# Offsets within a shard have 32 bits.
MAX_SEQ_LEN = 2**30
# A shorter row would hold little but the sentinels.
_MIN_FIM_LENGTH = 32
# A manifest records these even at their defaults: the options of 0.1, and `strict`, whose absence
# marks a dataset of 0.1 or 0.2.
_ALWAYS_RECORDED = frozenset(
    {"seq_len", "kind", "fields", "format", "encoding", "config", "split", "on_bad_record"}
    | {"special_tokens", "train_on", "template_vars", "template_date", "strategy", "overflow"}
    | {"max_doc_len", "max_docs_per_row", "align", "seed", "strict"}
)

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
_MAIN, _READING, _TOKENIZING, _CHATS, _IMAGES, _CHOOSING, _PACKING, _RUNNING = map(
    HelpGroup, GROUPS
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options that the manifest records.

    Together with the inputs, the tokenizer and the template, they decide every byte of a dataset.
    """

    seq_len: int = _MAIN.number(
        "tokens in a row (default, except for text: enough for the longest)", 2, MAX_SEQ_LEN
    )
    # If no length was given, `seq_len` is the largest possible until the records are measured.
    automatic_seq_len: bool = False

    kind: str = _READING.choice(
        "auto|text|completion|chat|preference|tokens", "what the records are", default="auto"
    )
    fields: dict[str, str] = _READING.repeatable(
        "field", "ROLE=COLUMN", "names a column, as in text=content", check_pairs
    )
    keep_columns: tuple[str, ...] = _READING.repeatable(
        "keep_column", "NAME", "stores a number for each record or token", check_kept_columns
    )
    ignore_columns: tuple[str, ...] = _READING.repeatable(
        "ignore_column", "NAME", "leaves out a column or key on purpose", check_column_names
    )
    format: str = _READING.choice(
        "auto|jsonl|json|csv|tsv|raw-tsv|lines|paragraphs|files",
        "how files hold records",
        default="auto",
    )
    encoding: str | None = _READING.option(
        "NAME",
        "of all inputs without a byte order mark, if not UTF-8, such as cp1252",
        check_encoding,
    )
    config: str | None = _READING.option("NAME", "a Hugging Face dataset's config")
    split: str | None = _READING.option(
        "NAME", "its split or a folder's, or all (default: train, or the only one)"
    )
    on_bad_record: str = _READING.choice(
        "error|skip", "stop, or count it and go on", default="error"
    )
    strict: bool = _READING.switch(
        "stop if content would be lost or input is ambiguous; --no-strict only warns", default=True
    )

    special_tokens: str | None = _TOKENIZING.option(
        "text|parse|TOKEN,...",
        "control tokens typed inside content: parse none, all or those named (default: text, but "
        "stop at formatted records)",
        check_special_tokens,
    )
    fim: float | None = _TOKENIZING.option(
        "RATE", "the share of text documents to rearrange for fill-in-the-middle", check_rate
    )

    train_on: str = _CHATS.choice(
        "assistant|last|all|each",
        "which turns are trained; each gives every turn a sequence",
        default="assistant",
    )
    empty_thinking: str = _CHATS.choice(
        "train|context", "what an empty <think></think> is", default="train"
    )
    template_vars: dict[str, Any] = _CHATS.repeatable(
        "template_var", "NAME=VALUE", "a variable for the template: JSON or text", check_variables
    )
    # The default is a fixed day, because the same input must give the same bytes tomorrow.
    template_date: str = _CHATS.option(
        "YYYY-MM-DD", "the date that templates see", check_date, default="2026-01-01"
    )

    image_root: str | None = _IMAGES.option(
        "DIR", "where paths start (default: the input file's folder)", check_path
    )
    allow_outside_images: bool = _IMAGES.switch("let paths leave that folder")
    processor_options: dict[str, Any] = _IMAGES.repeatable(
        "processor_option", "NAME=VALUE", "such as max_pixels=1003520", check_variables
    )

    where: tuple[str, ...] = _CHOOSING.repeatable(
        "where", "COLUMN>=3", "keep only the records that pass this comparison", check_comparisons
    )
    max_tokens: int | None = _CHOOSING.number(
        "keep a random sample of whole documents, with at most N tokens", 1, 2**62
    )
    validation: str | int | None = _CHOOSING.option(
        "2%|N", "hold out a share or a count of documents, in OUT/validation", check_validation
    )
    drop_duplicates: bool = _CHOOSING.switch("keep only the first of exact copies")

    share_prefixes: bool = _PACKING.switch("store and compute a common start once in each row")
    strategy: str = _PACKING.choice(
        "optimal|bfd|sequential|concat", "how rows are filled", default="optimal"
    )
    keep_order: bool = _PACKING.switch("concat without shuffling the documents first")
    overflow: str | None = _PACKING.choice(
        "split|drop|keep-start|keep-end|keep-turns|error",
        "for long documents (default: split text, stop at any other)",
        default=None,
    )
    max_doc_len: int | None = _PACKING.option("N", "the longest segment (default: --seq-len)")
    max_docs_per_row: int | None = _PACKING.number(
        "the most documents in a row; a pair counts as one", 1, MAX_SEQ_LEN
    )
    align: int = _PACKING.option("N", "leave room to pad segments to a multiple of N", default=1)
    seed: int = _PACKING.number("decides every shuffle and random choice", 0, 2**63 - 1, default=0)

    def __post_init__(self) -> None:
        assign = partial(object.__setattr__, self)  # The class is frozen.
        if self.seq_len is None:
            assign("seq_len", MAX_SEQ_LEN)
            assign("automatic_seq_len", True)
        _run_checks(self)
        # The limit of these two is the row's length, so their declarations cannot check them.
        if self.max_doc_len is not None:
            assign("max_doc_len", check_number("max_doc_len", self.max_doc_len, 2, self.seq_len))
        assign("align", check_number("align", self.align, 1, self.seq_len))
        if self.keep_order and self.strategy != "concat":
            raise UsageError(
                "--keep-order is for --strategy concat. Add that, or replace it with --strategy "
                "sequential, which keeps the order without cutting documents."
            )
        if self.fim and self.segment_limit < _MIN_FIM_LENGTH:
            limit = "--max-doc-len" if self.segment_limit == self.max_doc_len else "--seq-len"
            raise UsageError(
                f"--fim needs room for {_MIN_FIM_LENGTH} tokens. Give a larger {limit}."
            )
        if self.fim and self.cuts_anywhere:
            raise UsageError(f"{self.cuts_anywhere} would cut the examples of --fim. Leave it out.")

    def to_json(self) -> dict[str, Any]:
        """Returns the manifest's entry.

        Most options are left out at their defaults. A dataset that was built before an option
        existed therefore stays up to date.
        """
        defaults = {entry.name: entry.default for entry in fields(self)}
        recorded = {}
        for name, value in asdict(self).items():
            if name in _ALWAYS_RECORDED or value not in (defaults[name], {}):
                recorded[name] = value
        recorded["special_tokens"] = self.special_tokens or "text"
        return dict(json.loads(json.dumps(recorded, sort_keys=True)))

    @property
    def row_capacity(self) -> int:
        """The number of tokens that aligned segments can fill in one row."""
        return self.seq_len - self.seq_len % self.align

    @property
    def segment_limit(self) -> int:
        """The length of the longest segment that is allowed."""
        return min(self.max_doc_len or self.seq_len, self.row_capacity)

    @property
    def parsed_tokens(self) -> list[str]:
        """The control tokens that --special-tokens names."""
        if self.special_tokens is None or self.special_tokens in ("text", "parse"):
            return []
        return self.special_tokens.split(",")

    @property
    def cuts_anywhere(self) -> str | None:
        """The flag, if any, under which text may be cut at whichever token a row ends."""
        if self.strategy == "concat":
            return "--strategy concat"
        is_truncating = self.overflow in ("keep-start", "keep-end")
        return f"--overflow {self.overflow}" if is_truncating else None

    def overflow_for(self, kind: str) -> str:
        """Returns what happens to a document of this kind that is too long."""
        return self.overflow or ("split" if kind == "text" else "error")

    @property
    def stops_at_long_records(self) -> bool:
        """Whether the build stops at a record that is too long and is not split."""
        return self.overflow in (None, "error")

    @property
    def skips_losses(self) -> bool:
        """Whether a record that would lose content is dropped as a bad one."""
        return self.strict and self.on_bad_record == "skip"

    def check_kind(self, kind: str, source: str) -> None:
        """Refuses the options that cannot work for a source with records of this kind."""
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
class Settings:
    """The other options: where the tokenizer and template are found, and how the work is run."""

    tokenizer: str | None = _MAIN.option(
        "NAME_OR_PATH",
        "a Hub NAME or NAME@REVISION, a folder or a tokenizer.json; not needed for token ids",
        check_path,
    )
    workers: int | None = _RUNNING.number(
        "local processes (default: one a core, at most one a GiB)", 1, 4096
    )
    eos_token: str | None = _TOKENIZING.option("TEXT", "the EOS, in place of the tokenizer's")
    engine: str = _TOKENIZING.choice(
        "auto|hf", "hf uses only the tokenizers library", default="auto"
    )
    chat_template: Path | None = _CHATS.option(
        "FILE", "a template in place of the tokenizer's", lambda keyword, path: Path(path)
    )
    exclude: str | None = _CHOOSING.option(
        "FILE", "drop the records whose ids it lists, and their copies", check_path
    )
    skip_seen: str | None = _CHOOSING.option(
        "STATE.json", "when repacking, leave out what this loader's state has seen", check_path
    )
    scheduler: Any = _RUNNING.option("ADDRESS", "run on a Dask cluster")
    work_dir: Path | None = _RUNNING.option(
        "DIR", "a folder for the working files (default: inside OUT)", check_local_folder
    )
    overwrite: bool = _RUNNING.switch("replace the dataset in OUT")

    def __post_init__(self) -> None:
        _run_checks(self)

    @property
    def removes_records(self) -> bool:
        """Whether records may be excluded: by a list, or because a loader's state excludes them."""
        return bool(self.exclude or self.skip_seen)


def _declarations(holder: type) -> dict[str, Option]:
    """Returns the options that `Options` or `Settings` declares, by their attributes' names."""
    options = {}
    for entry in fields(holder):
        if "option" in entry.metadata:
            option = entry.metadata["option"]
            options[entry.name] = replace(option, keyword=option.keyword or entry.name)
    return options


def _run_checks(holder: Options | Settings) -> None:
    """Replaces each value with what its check returns."""
    for name, option in _declarations(type(holder)).items():
        value = getattr(holder, name)
        is_unset = value is None and option.default is None
        if option.check and not is_unset:
            object.__setattr__(holder, name, option.check(option.keyword, value))


# Every option, by its keyword
OPTIONS = {
    option.keyword: option for option in (_declarations(Options) | _declarations(Settings)).values()
}
# These say how the work is run, and so hold for all the sources of a recipe.
RUNNING_KEYWORDS = {key for key, option in OPTIONS.items() if option.group == _RUNNING.title}


def describe_changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Compares two manifests' entries, in words such as "--seq-len was 1024 and is now 2048"."""
    changes = []
    for name, option in _declarations(Options).items():
        before, now = (_spell_value(name, option, recorded) for recorded in (old, new))
        if before != now:
            changes.append(f"{flag(option.keyword)} was {before} and is now {now}")
    # A later version's dataset may record an option that this version lacks.
    unknown = sorted(old.keys() - {entry.name for entry in fields(Options)})
    changes += [f"{flag(name)} was {old[name]} and is unknown now" for name in unknown]
    return "; ".join(changes)


def _spell_value(name: str, option: Option, recorded: dict[str, Any]) -> str:
    value = recorded.get(name, option.default)
    if option.metavar is None:
        return "on" if value else "off"
    if value in (None, (), [], {}) or (name == "seq_len" and recorded.get("automatic_seq_len")):
        return "not given"
    if isinstance(value, dict):
        # JSON tells the variable 0 from "0" and from false.
        value = [f"{key}={json.dumps(item, ensure_ascii=False)}" for key, item in value.items()]
    return ", ".join(value) if isinstance(value, list) else str(value)


def read_keywords(**keywords: Any) -> tuple[Options, Settings]:
    """Checks the keywords of a call, or the flags of a command."""
    unknown = keywords.keys() - OPTIONS
    if unknown:
        raise TypeError(f"build() got an unexpected keyword argument {min(unknown)!r}")

    def values_for(holder: type) -> dict[str, Any]:
        names = {option.keyword: name for name, option in _declarations(holder).items()}
        return {names[keyword]: value for keyword, value in keywords.items() if keyword in names}

    return Options(**values_for(Options)), Settings(**values_for(Settings))
