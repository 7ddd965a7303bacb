"""Check a dataset's checksums, structure and ledger."""

from argparse import ArgumentParser

from packprep.cli.common import add_dataset_argument, counted, printable
from packprep.cli.progress import choose_observer
from packprep.formats.manifest import VALIDATION, Manifest, is_recipe, read_manifest
from packprep.formats.recipe import read_built_recipe
from packprep.storage.paths import Location, as_location


def add_flags(parser: ArgumentParser) -> None:
    add_dataset_argument(parser)


def run(*, dataset: str) -> int:
    folder = as_location(dataset)
    if is_recipe(folder):
        _, manifests = read_built_recipe(folder)
        verdicts = [
            _verify_both_sides(folder / name, manifest, f"{name}: ")
            for name, manifest in manifests.items()
        ]
        is_sound = all(verdicts)
    else:
        is_sound = _verify_both_sides(folder, read_manifest(folder))
    if not is_sound:
        print("FAILED. Copy the damaged or missing files again, or build again with --overwrite.")
    return 0 if is_sound else 1


def _verify_both_sides(folder: Location, manifest: Manifest, label: str = "") -> bool:
    is_sound = _verify(folder, manifest, f"{label}OK")
    validation = folder / VALIDATION
    if manifest.stats.held_out and validation.is_dir():
        is_sound &= _verify(validation, read_manifest(validation), f"{label}Validation OK")
    return is_sound


def _verify(folder: Location, manifest: Manifest, verdict: str) -> bool:
    """Prints the dataset's faults, or else `verdict`. Returns whether it is sound."""
    from packprep.verify import find_faults

    total_bytes = sum(file.bytes for file in (*manifest.shards, *manifest.files))
    with choose_observer().stage("Verifying", total_bytes, "bytes") as advance:
        faults = find_faults(folder, manifest, advance)
    for fault in faults:
        print(printable(fault))
    if not faults:
        stats = manifest.stats
        print(
            f"{verdict}: {counted(len(manifest.shards), 'shard')}, {counted(stats.rows, 'row')}, "
            f"{stats.tokens.packed:,} tokens. Checksums, structure and ledger hold."
        )
    return not faults
