"""Flags that several commands take."""

from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Container
from typing import Any

from packprep.pipeline.options import GROUPS, OPTIONS, Option, flag


def add_dataset(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="OUT", help="a built dataset's folder or URL")


def add_options(parser: ArgumentParser, without: Container[str] = ()) -> dict[str, Any]:
    """Adds the inputs and a build's options, and returns the groups by title."""
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a file, folder, glob, URL, Hub dataset or built dataset; - for standard input",
    )
    groups = {title: parser.add_argument_group(title) for title in GROUPS}
    for keyword, option in OPTIONS.items():
        if keyword not in without:
            groups[option.group].add_argument(flag(keyword), **_how_to_parse(option))
    return groups


def _how_to_parse(option: Option) -> dict[str, Any]:
    """The build checks the value, so that Python callers get the same message."""
    if option.metavar is None:
        action = BooleanOptionalAction if option.default else "store_true"
        return {"action": action, "help": option.help}
    help = option.help.replace("%", "%%") + "; repeatable" * (option.default == ())
    return {
        "action": "append" if option.default == () else "store",
        "type": int if option.metavar == "N" else str,
        "metavar": option.metavar,
        "help": help if option.default in (None, ()) else f"{help} (default: {option.default})",
    }
