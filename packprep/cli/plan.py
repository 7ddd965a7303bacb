"""packprep plan"""

import inspect
import json
import math
import signal
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from packprep.cli.build import build
from packprep.cli.progress import choose_observer
from packprep.cli.report import comparison
from packprep.errors import UsageError
from packprep.pipeline.options import Options, check_number

# The flags of build that concern only its output
_NOT_TAKEN = ("output", "overwrite", "scheduler")


def plan(
    *,
    seq_len: Annotated[str, typer.Option(metavar="N,N,...", help="The row lengths to compare.")],
    strategy: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="Else all that suit the records.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="Rows in a step, over all devices.")
    ] = None,
    sample: Annotated[
        float | None, typer.Option(metavar="MB", help="Estimate from this much of the input.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    **flags: Any,
) -> None:
    """Compare row lengths and strategies without building."""
    from packprep.pipeline.api import parse_fields, parse_template_vars
    from packprep.pipeline.forecast import Forecast

    if batch_size is not None:
        check_number("batch_size", batch_size, 1, 2**31)
    if sample is not None and not 0 < sample < math.inf:
        raise UsageError(f"--sample is {sample:g}. Give a number of megabytes above 0.")
    lengths = _lengths(seq_len)
    options = Options(
        seq_len=lengths[0],
        fields=parse_fields(flags["field"] or ()),
        template_vars=parse_template_vars(flags["template_var"] or ()),
        **{field.name: flags[field.name] for field in fields(Options) if field.name in flags},
    )
    # Unwinding removes the working files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    result = Forecast(
        options=options,
        seq_lens=lengths,
        strategies=() if strategy is None else [name.strip() for name in strategy.split(",")],
        sample_bytes=sample and sample * 1e6,
        chat_template=flags["chat_template"] and Path(flags["chat_template"]),
        observer=choose_observer(),
        **{name: flags[name] for name in ("inputs", "tokenizer", "eos_token", "engine", "workers")},
    ).run()
    for entry in result["plans"]:
        entry["steps"] = batch_size and -(-entry["rows"] // batch_size)
    print(json.dumps(result, indent=2) if as_json else comparison(result))


def _lengths(given: str) -> list[int]:
    try:
        return [int(word) for word in given.split(",")]
    except ValueError:
        raise UsageError(f"--seq-len is {given!r}. Write it as 2048,4096,8192.") from None


def _take_the_flags_of_build() -> None:
    """Typer reads a command's flags from its signature."""
    taken = {n: p for n, p in inspect.signature(plan).parameters.items() if n != "flags"}
    for name, parameter in inspect.signature(build).parameters.items():
        if name not in ("context", *_NOT_TAKEN):
            taken.setdefault(name, parameter.replace(kind=parameter.KEYWORD_ONLY))
    plan.__signature__ = inspect.Signature(list(taken.values()))  # type: ignore[attr-defined]
    plan.__annotations__ = {name: parameter.annotation for name, parameter in taken.items()}


_take_the_flags_of_build()
