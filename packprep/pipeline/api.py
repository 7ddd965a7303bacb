"""`packprep.build`."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from packprep.errors import UsageError
from packprep.pipeline.build.job import Job
from packprep.pipeline.inputs.streamed import as_inputs
from packprep.pipeline.options import DEFAULT_DATE, DEFAULT_STRATEGY, Options
from packprep.pipeline.progress.observer import current_observer
from packprep.storage.paths import as_location

StrPath = str | os.PathLike[str]


def build(
    inputs: StrPath | Iterable[Any],
    output: StrPath,
    *,
    tokenizer: StrPath | None = None,
    seq_len: int,
    kind: str = "auto",
    field: Mapping[str, str] | Iterable[str] = (),
    format: str = "auto",
    encoding: str | None = None,
    config: str | None = None,
    split: str | None = None,
    overflow: str | None = None,
    max_doc_len: int | None = None,
    train_on: str = "assistant",
    chat_template: StrPath | None = None,
    template_var: Mapping[str, Any] | Iterable[str] = (),
    template_date: str = DEFAULT_DATE,
    eos_token: str | None = None,
    special_tokens: str = "text",
    strategy: str = DEFAULT_STRATEGY,
    max_docs_per_row: int | None = None,
    align: int = 1,
    on_bad_record: str = "error",
    engine: str = "auto",
    seed: int = 0,
    workers: int | None = None,
    scheduler: Any = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Tokenizes and packs `inputs` into the folder `output`, and returns the statistics.

    An input is a path, a `datasets.Dataset`, a data frame or an iterable of dicts; a list gives
    several. A string is always a path.
    The keywords are the flags of `packprep build`; `field` and `template_var` also take a dict,
    and `scheduler` a dask.distributed Client.
    Progress and warnings go to the "packprep" logger. Mistakes raise `PackprepError`.
    """
    options = Options(
        seq_len=seq_len,
        kind=kind,
        fields=parse_fields(field or ()),
        format=format,
        encoding=encoding,
        config=config,
        split=split,
        overflow=overflow,
        max_doc_len=max_doc_len,
        train_on=train_on,
        template_vars=parse_template_vars(template_var or ()),
        template_date=template_date,
        special_tokens=special_tokens,
        strategy=strategy,
        max_docs_per_row=max_docs_per_row,
        align=align,
        on_bad_record=on_bad_record,
        seed=seed,
    )
    job = Job(
        inputs=as_inputs(inputs),
        output=as_location(_path("output", output)),
        tokenizer=None if tokenizer is None else _path("tokenizer", tokenizer),
        options=options,
        eos_token=eos_token,
        chat_template=None if chat_template is None else Path(chat_template),
        engine=engine,
        workers=workers,
        scheduler=scheduler,
        overwrite=overwrite,
        observer=current_observer.get(),
    )
    return job.run().stats


def _path(what: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{what} is a {type(value).__name__}. Give a name or a path.")
    text = str(os.fspath(value))
    if not text or any("\ud800" <= character <= "\udfff" for character in text):
        raise UsageError(f"{what} is {text!r}. Give a name that is UTF-8 and not empty.")
    return text


def parse_fields(given: Mapping[str, str] | Iterable[str]) -> dict[str, str]:
    return dict(given) if isinstance(given, Mapping) else _pairs("--field", "ROLE=COLUMN", given)


def parse_template_vars(given: Mapping[str, Any] | Iterable[str]) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    return {k: _value(v) for k, v in _pairs("--template-var", "NAME=VALUE", given).items()}


def _pairs(flag: str, form: str, given: Iterable[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in [given] if isinstance(given, str) else given:
        name, equals, value = item.partition("=")
        if not (name and equals):
            raise UsageError(f"{flag} is {item!r}. Write it as {form}.")
        if pairs.setdefault(name, value) != value:
            raise UsageError(f"{flag} sets {name} twice. Give it once.")
    return pairs


def _value(text: str) -> Any:
    # As a string, "False" would be true in a template.
    python = {"True": True, "False": False, "None": None}
    try:
        return python[text] if text in python else json.loads(text)
    except ValueError:
        return text
