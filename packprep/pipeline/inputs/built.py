"""A built dataset as an input."""

from packprep.formats.manifest import MANIFEST, read_manifest
from packprep.pipeline.inputs.source import EarlierSplit
from packprep.pipeline.shapes.detect import Shape
from packprep.storage.checksum import checksum_of
from packprep.storage.paths import as_location


def describe_dataset(path: str) -> tuple[int, Shape, str]:
    """Its size, its shape and its manifest's checksum."""
    folder = as_location(path)
    manifest = read_manifest(folder)
    names = (entry.shape.removesuffix(", repacked") for entry in manifest.inputs if entry.shape)
    shape = Shape(
        name=", ".join(dict.fromkeys(names)) + ", repacked",
        kind=manifest.kind,
        columns={},
        labelled=manifest.labelled,
        grouped=manifest.groups,
        kept=manifest.kept_columns,
    )
    size = sum(shard.bytes for shard in manifest.shards)
    return size, shape, checksum_of((folder / MANIFEST).read_bytes())


def earlier_split(path: str) -> EarlierSplit | None:
    manifest = read_manifest(as_location(path))
    size = manifest.options.get("validation")
    # Only the training side counts the documents that were held out of it.
    return EarlierSplit(held_out=not manifest.stats.held_out, size=size) if size else None
