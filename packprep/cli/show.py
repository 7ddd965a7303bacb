"""packprep show"""

import os
import sys
from typing import Annotated

import typer

from packprep.errors import UsageError
from packprep.formats.storage import locate


def show(
    dataset: Annotated[str, typer.Argument(metavar="OUT", help="A built dataset's folder.")],
    row: Annotated[int | None, typer.Option(metavar="N", help="A row, from 0.")] = None,
    doc: Annotated[int | None, typer.Option(metavar="N", help="A document id, from 0.")] = None,
) -> None:
    """Print a row or a document, with its boundaries and the tokens that are trained."""
    from packprep.cli.segments import Viewer

    if (row is None) == (doc is None):
        raise UsageError("Say what to show: either --row N or --doc N.")
    viewer = Viewer(locate(dataset), colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR"))
    for block in viewer.document(doc or 0) if row is None else viewer.row(row):
        print(block)
