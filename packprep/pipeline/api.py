"""`packprep.build`."""

import inspect
import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from packprep.pipeline.build.job import run_build
from packprep.pipeline.inputs.streamed import as_inputs
from packprep.pipeline.options import OPTIONS, check_path, read_keywords
from packprep.pipeline.progress.observer import current_observer
from packprep.pipeline.stages.run import Request
from packprep.storage.paths import as_location

StrPath = str | os.PathLike[str]


def build(inputs: StrPath | Iterable[Any], output: StrPath, **keywords: Any) -> dict[str, Any]:
    """Tokenizes and packs `inputs` into the folder or URL `output`, and returns the statistics.

        packprep.build("corpus/", "out", tokenizer="openai-community/gpt2", seq_len=1024)

    An input is a path, a `datasets.Dataset`, a data frame or an iterable of dicts; a list gives
    several. A string is always a path. Progress and warnings go to the "packprep" logger, and
    mistakes raise `PackprepError`. So does input that would lose content, unless `strict=False`.

    The keywords are the flags of `packprep build`. A flag that can be repeated takes a list,
    `field`, `template_var` and `processor_option` also take a dict, and `scheduler` a
    dask.distributed Client.
    """
    options, settings = read_keywords(**keywords)
    folder = as_location(check_path("output", output))
    request = Request(as_inputs(inputs), options, settings, observer=current_observer.get())
    return asdict(run_build(request, folder).stats)


def _show_keywords(function: Any) -> None:
    """Puts the options where `help()` and `inspect.signature` find them."""
    signature, new = inspect.signature(function), inspect.Parameter
    *parameters, _ = signature.parameters.values()
    lines = [function.__doc__ or ""]
    for keyword, option in OPTIONS.items():
        parameters.append(new(keyword, new.KEYWORD_ONLY, default=option.default))
        lines.append(f"    {keyword} ({option.metavar or 'bool'}): {option.help}")
    function.__signature__ = signature.replace(parameters=parameters)
    function.__doc__ = "\n".join(lines)


_show_keywords(build)
