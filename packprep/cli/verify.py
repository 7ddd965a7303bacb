"""packprep verify"""

from typing import Annotated

import typer

from packprep.cli.progress import choose_observer
from packprep.cli.text import printable
from packprep.formats.manifest import read_manifest
from packprep.formats.storage import locate


def verify(
    dataset: Annotated[str, typer.Argument(metavar="OUT", help="A built dataset's folder.")],
) -> None:
    """Check a dataset's checksums, structure and ledger."""
    from packprep.formats.verification import find_faults

    folder = locate(dataset)
    manifest = read_manifest(folder)
    total = sum(file.bytes for file in (*manifest.shards, *manifest.files))
    with choose_observer().stage("Verifying", total, "bytes") as advance:
        faults = find_faults(folder, manifest, advance)
    for fault in faults:
        print(printable(fault))
    if faults:
        print("FAILED. Copy the files named above again, or build again with --overwrite.")
        raise typer.Exit(1)
    print(
        f"OK: {len(manifest.shards):,} shard(s), {manifest.stats['rows']:,} rows, "
        f"{manifest.stats['tokens']['packed']:,} tokens. Checksums, structure and ledger hold."
    )
