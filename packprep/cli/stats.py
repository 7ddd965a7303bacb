"""packprep stats"""

import json
from pathlib import Path
from typing import Annotated

import typer

from packprep.cli.report import report
from packprep.formats.manifest import read_manifest


def stats(
    dataset: Annotated[Path, typer.Argument(metavar="OUT", help="A built dataset's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Report how well a dataset is packed and where every token went."""
    manifest = read_manifest(dataset)
    print(json.dumps(manifest.stats, indent=2) if as_json else report(manifest))
