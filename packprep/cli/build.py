"""Tokenize records and pack them into rows."""

import sys
from argparse import ArgumentParser
from typing import Any

from packprep.cli.flags import add_options
from packprep.cli.progress import choose_observer
from packprep.cli.report import summary
from packprep.cli.text import printable
from packprep.formats.manifest import read_manifest
from packprep.pipeline.progress.observer import current_observer
from packprep.storage.paths import as_location


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT... -o OUT --tokenizer NAME_OR_PATH [--seq-len N] [flags]"
    add = add_options(parser)["main options"].add_argument
    add("-o", "--output", required=True, metavar="OUT", help="the dataset's folder or URL")


def run(*, output: str, **flags: Any) -> int:
    from packprep.pipeline.api import build
    from packprep.pipeline.stages.stop import BuildStopped

    current_observer.set(observer := choose_observer())
    try:
        build(output=output, **flags)
    except BuildStopped as stop:
        # Only these line breaks are the message's own. Any within a line came from the input.
        for line in stop.args:
            print(f"error: {printable(line)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise
    print(summary(output, read_manifest(as_location(output)), observer.anything_left_out))
    return 0
