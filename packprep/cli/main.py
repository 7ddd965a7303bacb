"""The `packprep` program.

A command is a module of this package. Its docstring is its help, `add_flags` declares its flags,
and `run` takes them as keywords and returns the exit status. It imports slow libraries only when
it runs, so that help is quick.
"""

import gc
import io
import os
import sys
from argparse import SUPPRESS, ArgumentParser, HelpFormatter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from packprep.cli.common import printable
from packprep.cli.startup import quick_start
from packprep.errors import PackprepError, UsageError
from packprep.version import __version__

COMMANDS = ("build", "stats", "plan", "show", "verify", "check", "score", "export")
_STDOUT = 1
_STDERR = 2


def main() -> None:
    """Runs the command that the process was started with, and exits."""
    # Collecting garbage during imports, and again on exit, would take a tenth of a short build.
    gc.set_threshold(100_000)
    # On a CPU, torch would otherwise fetch each large tensor's memory a small page at a time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    _guard_streams()
    try:
        try:
            status = run(sys.argv[1:], owns_process=True)
        finally:
            sys.stdout.flush()
    except _OutputFailed as failure:
        status = 1
        if not isinstance(failure.__cause__, BrokenPipeError):  # `| head` deserves no message.
            print(f"error: {failure}", file=sys.stderr)
    gc.freeze()
    sys.exit(status)


def run(arguments: Sequence[str], owns_process: bool = False) -> int:
    """Runs a command line, and returns its exit status. A mistake is printed as one message."""
    if not arguments or arguments[0] not in COMMANDS:
        parser = _root_parser()
        parser.parse_args(arguments)
        parser.print_help(sys.stderr)
        return 2
    command, *words = arguments
    try:
        # The root parser is passed by, because it would not let flags stand between inputs.
        flags = vars(command_parser(command).parse_intermixed_args(words))
        with quick_start(command, flags) if owns_process else nullcontext():
            return _import_command(command).run(**flags)
    except (PackprepError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130


def command_parser(command: str) -> ArgumentParser:
    """The parser of one command's flags."""
    module = _import_command(command)
    parser = _CommandLineParser(
        prog=f"packprep {command}",
        description=module.__doc__,
        # A flag that is not given is not passed, so defaults are those of the Python functions.
        argument_default=SUPPRESS,
        # Any abbreviation that works would be a promise, and a new flag could break it.
        allow_abbrev=False,
        formatter_class=partial(HelpFormatter, max_help_position=28),
    )
    module.add_flags(parser)
    return parser


def _root_parser() -> ArgumentParser:
    parser = _CommandLineParser(
        prog="packprep",
        description="Fast, exact sequence packing for LLM training.",
        epilog="For a command's flags, run: packprep COMMAND --help",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"packprep {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in COMMANDS:
        subparsers.add_parser(command, help=_import_command(command).__doc__)
    return parser


def _import_command(command: str) -> ModuleType:
    return import_module(f"packprep.cli.{command}")


class _CommandLineParser(ArgumentParser):
    """Keeps a mistyped argument from acting on the terminal when it is quoted back."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


class _OutputFailed(Exception):
    """Results were lost. This is no OSError, which a command would blame on one of its files."""


class _StandardStream(io.FileIO):
    """Standard output or error, which may be closed or full. Only losing output is a failure."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # On exit, Python writes what is left once more, and would complain of a second failure.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if self.fileno() == _STDOUT:
                message = f"standard output: {error.strerror}. Send it somewhere else."
                raise _OutputFailed(message) from error
            return len(data)


def _guard_streams() -> None:
    # The next file to be opened would take a closed stream's number and get its text, so
    # /dev/null takes those numbers first.
    while (null := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(null, True)
    os.close(null)
    sys.stdout = _reopen(_STDOUT, sys.stdout)
    sys.stderr = _reopen(_STDERR, sys.stderr)


def _reopen(descriptor: int, stream: Any) -> io.TextIOWrapper:
    binary = io.BufferedWriter(_StandardStream(descriptor, "w", closefd=False))
    encoding = stream.encoding if stream else "utf-8"
    return io.TextIOWrapper(binary, encoding, "backslashreplace", line_buffering=True)
