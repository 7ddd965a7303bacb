"""A built dataset as an input."""

from pathlib import Path

from packprep.errors import PackprepError
from packprep.formats.manifest import MANIFEST, read_manifest
from packprep.pipeline.shapes.detect import Shape
from packprep.storage.checksum import checksum_of, describe_file
from packprep.storage.paths import Url, as_location


def describe_dataset(path: str) -> tuple[int, Shape]:
    """Its size and shape."""
    folder = as_location(path)
    if isinstance(folder, Url):
        raise PackprepError(f"{path}: a built dataset is read in random order. Copy it to a disk.")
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
    return sum(shard.bytes for shard in manifest.shards), shape


def verified_checksum(path: str) -> str:
    """The manifest's. Its files are checked, or damage would come out under fresh checksums."""
    folder = Path(path)
    manifest = read_manifest(folder)
    for file in (*manifest.shards, *manifest.files):
        if describe_file(folder / file.name).checksum != file.checksum:
            raise PackprepError(f"{path}/{file.name}: its checksum differs. Copy the file again.")
    return checksum_of((folder / MANIFEST).read_bytes())
