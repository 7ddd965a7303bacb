"""Compare row lengths and strategies without building."""

import json
import math
import signal
from argparse import ArgumentParser
from dataclasses import asdict
from typing import Any

from packprep.cli.flags import add_options
from packprep.cli.plan_report import comparison
from packprep.cli.progress import choose_observer
from packprep.errors import UsageError
from packprep.pipeline.options import check_number, read_keywords


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT... --tokenizer NAME_OR_PATH --seq-len N,N,... [flags]"
    groups = add_options(parser, without=("seq_len", "strategy", "scheduler", "overwrite"))
    add = groups["main options"].add_argument
    add("--seq-len", required=True, metavar="N,N,...", help="the row lengths to compare")
    add("--strategy", metavar="NAME,...", help="those to compare (default: all that suit)")
    add("--batch-size", type=int, metavar="N", help="rows in a step, over all devices")
    add("--sample", type=float, metavar="MB", help="estimate from this much of the input")
    add("--json", dest="as_json", action="store_true", help="print JSON")


def run(
    *,
    inputs: list[str],
    seq_len: str,
    strategy: str | None = None,
    batch_size: int | None = None,
    sample: float | None = None,
    as_json: bool = False,
    **flags: Any,
) -> int:
    from packprep.pipeline.forecast.forecast import Forecast
    from packprep.pipeline.stages.run import Request

    if batch_size is not None:
        check_number("batch_size", batch_size, 1, 2**31)
    if sample is not None and not 0 < sample < math.inf:
        raise UsageError(f"--sample is {sample:g}. Give a number of megabytes above 0.")
    lengths = _lengths(seq_len)
    options, settings = read_keywords(seq_len=lengths[0], **flags)
    # Unwinding removes the working files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    result = Forecast(
        Request(inputs, options, settings, observer=choose_observer()),
        seq_lens=lengths,
        strategies=() if strategy is None else [name.strip() for name in strategy.split(",")],
        sample_bytes=sample and sample * 1e6,
        batch_size=batch_size,
    ).run()
    print(json.dumps(asdict(result), indent=2) if as_json else comparison(result))
    return 0


def _lengths(given: str) -> list[int]:
    try:
        return [int(word) for word in given.split(",")]
    except ValueError:
        raise UsageError(f"--seq-len is {given!r}. Write it as 2048,4096,8192.") from None
