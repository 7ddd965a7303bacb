"""Report the fill, and where every token went."""

import json
import sys
from argparse import ArgumentParser
from dataclasses import asdict
from pathlib import Path

from packprep.cli.flags import add_dataset
from packprep.cli.report import report
from packprep.cli.text import printable
from packprep.errors import PackprepError, UsageError
from packprep.formats.manifest import MANIFEST, Manifest, read_manifest
from packprep.storage.paths import Location, as_location


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s OUT [--json] [--html FILE]"
    add_dataset(parser)
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="FILE", help="also write a page with charts")


def run(*, dataset: str, as_json: bool = False, html: str | None = None) -> int:
    folder = as_location(dataset)
    manifest = read_manifest(folder)
    if html is not None:
        _write_page(as_location(html), folder, manifest)
    print(json.dumps(asdict(manifest.stats), indent=2) if as_json else report(manifest))
    return 0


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
