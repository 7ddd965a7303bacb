"""packprep stats"""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from packprep.cli.report import report
from packprep.cli.text import printable
from packprep.errors import PackprepError, UsageError
from packprep.formats.manifest import MANIFEST, Manifest, read_manifest
from packprep.formats.storage import Location, locate


def stats(
    dataset: Annotated[str, typer.Argument(metavar="OUT", help="A built dataset's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also write a page with charts.")
    ] = None,
) -> None:
    """Report how well a dataset is packed and where every token went."""
    folder = locate(dataset)
    manifest = read_manifest(folder)
    if html is not None:
        _write_page(locate(html), folder, manifest)
    print(json.dumps(manifest.stats, indent=2) if as_json else report(manifest))


def _write_page(file: Location, folder: Location, manifest: Manifest) -> None:
    from packprep.cli.page import page

    names = (MANIFEST, *(entry.name for entry in (*manifest.shards, *manifest.files)))
    if _real(file) in (_real(folder / name) for name in names):
        raise UsageError(f"{file} is a part of the dataset. Give --html another file name.")
    data = page(folder, manifest).encode()
    try:
        file.write_bytes(data)
    except OSError as error:
        raise PackprepError(
            f"{file}: {error.strerror or error}. Give --html a file in a folder that you can write."
        ) from error
    print(printable(f"Wrote {file}."), file=sys.stderr)


def _real(file: Location) -> Location:
    return file.resolve() if isinstance(file, Path) else file
