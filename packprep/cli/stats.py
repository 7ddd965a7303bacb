"""packprep stats"""

import json
from typing import Annotated

import typer

from packprep.cli.report import report
from packprep.formats.manifest import read_manifest
from packprep.formats.storage import locate


def stats(
    dataset: Annotated[str, typer.Argument(metavar="OUT", help="A built dataset's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Report how well a dataset is packed and where every token went."""
    manifest = read_manifest(locate(dataset))
    print(json.dumps(manifest.stats, indent=2) if as_json else report(manifest))
