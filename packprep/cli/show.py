"""Print a row or a document, and what is trained."""

import os
import sys
from argparse import ArgumentParser

from packprep.cli.flags import add_dataset
from packprep.storage.paths import as_location


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s OUT (--row N | --doc N | --id ID)"
    add_dataset(parser)
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("--row", type=int, metavar="N", help="a row, from 0")
    either.add_argument("--doc", type=int, metavar="N", help="a document id, from 0")
    either.add_argument("--id", dest="own_id", metavar="ID", help="a record's own id")


def run(*, dataset: str, row: int | None = None, doc: int = 0, own_id: str | None = None) -> int:
    from packprep.cli.viewer import Viewer

    viewer = Viewer(
        as_location(dataset), colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    )
    if own_id is not None:
        blocks = viewer.records(own_id)
    else:
        blocks = viewer.document(doc) if row is None else viewer.row(row)
    for block in blocks:
        print(block)
    return 0
