"""Report the fill, and where every token went."""

import json
import sys
from argparse import ArgumentParser
from dataclasses import asdict

from packprep.cli.flags import add_dataset
from packprep.cli.report import report
from packprep.cli.text import printable
from packprep.errors import PackprepError, UsageError
from packprep.formats.manifest import Manifest, read_manifest
from packprep.storage.paths import Location, as_location

# Within the first bytes of every page
_PAGE_MARK = b": packprep report</title>"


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

    data = page(folder, manifest).encode()
    try:
        if not _is_replaceable(file):
            raise UsageError(
                f"{file} is not a page that packprep wrote, so it will not be replaced. "
                "Give --html another file name."
            )
        file.write_bytes(data)
    except OSError as error:
        raise PackprepError(
            f"{file}: {error.strerror or error}. Give --html a file in a folder that you can write."
        ) from error
    print(printable(f"Wrote {file}."), file=sys.stderr)


def _is_replaceable(file: Location) -> bool:
    if not file.is_file():
        return True
    with file.open("rb") as opened:
        head = opened.read(1 << 16)
    return not head or _PAGE_MARK in head
