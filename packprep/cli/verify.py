"""Check a dataset's checksums, structure and ledger."""

from argparse import ArgumentParser

from packprep.cli.figures import counted
from packprep.cli.flags import add_dataset
from packprep.cli.progress import choose_observer
from packprep.cli.text import printable
from packprep.formats.manifest import read_manifest
from packprep.storage.paths import as_location


def add_flags(parser: ArgumentParser) -> None:
    add_dataset(parser)


def run(*, dataset: str) -> int:
    from packprep.formats.verification import find_faults

    folder = as_location(dataset)
    manifest = read_manifest(folder)
    total = sum(file.bytes for file in (*manifest.shards, *manifest.files))
    with choose_observer().stage("Verifying", total, "bytes") as advance:
        faults = find_faults(folder, manifest, advance)
    for fault in faults:
        print(printable(fault))
    if faults:
        print("FAILED. Copy the files named above again, or build again with --overwrite.")
        return 1
    print(
        f"OK: {counted(len(manifest.shards), 'shard')}, {counted(manifest.stats.rows, 'row')}, "
        f"{manifest.stats.tokens.packed:,} tokens. Checksums, structure and ledger hold."
    )
    return 0
