"""The `packprep` program.

A command is a module: its docstring is the help, `add_flags` declares the flags, and `run` takes
them as keywords and returns the exit status. It imports heavy libraries only when it runs.
"""

import gc
import sys
from argparse import SUPPRESS, ArgumentParser, HelpFormatter
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

from packprep.cli import build, check, export, plan, show, stats, verify
from packprep.cli.streams import OutputFailed, guard_streams
from packprep.cli.text import printable
from packprep.errors import PackprepError, UsageError
from packprep.version import __version__

COMMANDS = {
    "build": build,
    "stats": stats,
    "plan": plan,
    "show": show,
    "verify": verify,
    "check": check,
    "export": export,
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def command_parser(name: str) -> ArgumentParser:
    parser = _Parser(
        prog=f"packprep {name}",
        description=COMMANDS[name].__doc__,
        # A flag that is not given is not passed, so defaults are those of the Python functions.
        argument_default=SUPPRESS,
        # Any abbreviation that works would be a promise, and a new flag could break it.
        allow_abbrev=False,
        formatter_class=partial(HelpFormatter, max_help_position=28),
    )
    COMMANDS[name].add_flags(parser)
    return parser


def _root_parser() -> ArgumentParser:
    parser = _Parser(
        prog="packprep",
        description="Fast, exact sequence packing for LLM training.",
        epilog="For a command's flags, run: packprep COMMAND --help",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"packprep {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in COMMANDS.items():
        commands.add_parser(name, help=module.__doc__)
    return parser


def run(arguments: Sequence[str]) -> int:
    name, *rest = arguments or [""]
    if name not in COMMANDS:
        parser = _root_parser()
        parser.parse_args(arguments)
        parser.print_help(sys.stderr)
        return 2
    # Not through the root parser, which would not let flags stand between inputs.
    flags = command_parser(name).parse_intermixed_args(rest)
    try:
        return COMMANDS[name].run(**vars(flags))
    except (PackprepError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130


def main() -> None:
    # Collecting during imports, and again on exit, would take a tenth of a short build.
    gc.set_threshold(100_000)
    guard_streams()
    try:
        try:
            status = run(sys.argv[1:])
        finally:
            sys.stdout.flush()
    except OutputFailed as failure:
        status = 1
        if not isinstance(failure.__cause__, BrokenPipeError):  # As after `| head`.
            print(f"error: {failure}", file=sys.stderr)
    gc.freeze()
    sys.exit(status)
