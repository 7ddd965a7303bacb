"""Write a dataset as files that another trainer reads without packprep."""

from argparse import ArgumentParser
from pathlib import Path

from packprep.cli.figures import counted
from packprep.cli.flags import add_dataset
from packprep.cli.progress import choose_observer
from packprep.cli.text import printable
from packprep.errors import UsageError
from packprep.formats.manifest import VALIDATION, is_dataset, read_manifest
from packprep.storage.paths import as_location


def add_flags(parser: ArgumentParser) -> None:
    add_dataset(parser)
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="a new local folder")
    parser.add_argument(
        "--to",
        required=True,
        choices=("rows", "documents", "llamafactory", "megatron"),
        metavar="FORM",
        help="rows or documents, in Parquet; llamafactory; or megatron",
    )


def run(*, dataset: str, output: str, to: str) -> int:
    from packprep.export import targets
    from packprep.export.blocks import Source

    folder, destination = as_location(dataset), as_location(output)
    if not isinstance(destination, Path):
        raise UsageError(f"{destination}: an export goes to a local folder. Upload it afterwards.")
    manifest, target, observer = read_manifest(folder), targets.TARGETS[to], choose_observer()
    targets.check(to, manifest, destination)
    rows = manifest.stats.rows
    title = f"Exporting in {target.passes} passes" if target.passes > 1 else "Exporting"
    with observer.stage(title, rows * target.passes, "rows") as advance:
        targets.export(to, Source(folder, manifest, advance), destination)
    if manifest.kept_columns and not target.keeps_columns:
        names = ", ".join(column.name for column in manifest.kept_columns)
        observer.warn(f"This form has no place for the kept columns, which were left out: {names}")
    if is_dataset(folder / VALIDATION):
        observer.note(
            f"{folder / VALIDATION} is a dataset of its own. Export it to another folder."
        )
    print(printable(f"Exported {counted(rows, 'row')} to {destination}.\n", keep="\n"))
    print(printable(targets.settings(to, manifest, destination), keep="\n"))
    return 0
