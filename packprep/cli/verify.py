"""Check a dataset's checksums, structure and ledger."""

from argparse import ArgumentParser

from packprep.cli.figures import counted
from packprep.cli.flags import add_dataset
from packprep.cli.progress import choose_observer
from packprep.cli.text import printable
from packprep.formats.manifest import VALIDATION, Manifest, read_manifest
from packprep.storage.paths import Location, as_location


def add_flags(parser: ArgumentParser) -> None:
    add_dataset(parser)


def run(*, dataset: str) -> int:
    folder = as_location(dataset)
    manifest = read_manifest(folder)
    sound = _verify(folder, manifest, "OK")
    if manifest.stats.held_out and (folder / VALIDATION).is_dir():
        sound &= _verify(folder / VALIDATION, read_manifest(folder / VALIDATION), "Validation OK")
    if not sound:
        print("FAILED. Copy the files named above again, or build again with --overwrite.")
    return 0 if sound else 1


def _verify(folder: Location, manifest: Manifest, verdict: str) -> bool:
    from packprep.formats.verification import find_faults

    total = sum(file.bytes for file in (*manifest.shards, *manifest.files))
    with choose_observer().stage("Verifying", total, "bytes") as advance:
        faults = find_faults(folder, manifest, advance)
    for fault in faults:
        print(printable(fault))
    if not faults:
        stats, shards = manifest.stats, counted(len(manifest.shards), "shard")
        print(
            f"{verdict}: {shards}, {counted(stats.rows, 'row')}, {stats.tokens.packed:,} tokens. "
            "Checksums, structure and ledger hold."
        )
    return not faults
