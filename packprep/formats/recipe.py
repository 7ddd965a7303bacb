"""recipe.json: the record of a recipe's sources and their mix.

    OUT/recipe.json
    OUT/web/, OUT/code/     an ordinary dataset for each source

A first build claims the folder with a record that has no sources. Every build ends by writing the
whole record, whose fingerprints then show whether a source has changed since.
"""

import json
import re
from dataclasses import asdict, dataclass
from typing import Any

from packprep.errors import PackprepError
from packprep.formats.manifest import RECIPE, Manifest, digest, read_manifest
from packprep.storage.paths import Location, write_whole
from packprep.version import __version__

_VERSION = 1
# A source's name is also that of its folder.
SOURCE_NAME = re.compile(r"\w[\w.+-]{0,99}")


@dataclass(frozen=True, kw_only=True)
class MixSettings:
    """The arguments of `packprep.mix`, and the count from which the mix is used."""

    by: str = "rows"
    # Each phase's weights by name, under the count at which it starts. None gives each source once.
    phases: dict[int, dict[str, float]] | None = None
    rows: int | None = None
    max_repeats: float | None = None
    allow_different_eos: bool = False
    # Under skip_seen, how much the run has trained already, in the unit of `by`.
    trained: int = 0


@dataclass(frozen=True, kw_only=True)
class RecipeRecord:
    """The entries of recipe.json."""

    format_version: int = _VERSION
    packprep_version: str = __version__
    # The fingerprint of each source's rows, by its name and in the order of the mix.
    sources: dict[str, str]
    mix: MixSettings
    # The names of all sources that have ever been built here. Only those are replaced unasked.
    claimed: tuple[str, ...] = ()
    # The recipe as its user wrote it. It is only for people.
    text: str

    def write(self, folder: Location) -> None:
        entries = asdict(self)
        text = json.dumps(entries | {"checksum": _checksum(entries)}, indent=1) + "\n"
        write_whole(folder / RECIPE, text.encode(), durable=True)


def _checksum(entries: dict[str, Any]) -> str:
    """Hashes the entries that decide what is trained. Stored files hold it, so it cannot change."""
    return digest([entries["sources"], entries["mix"]])


def read_record(folder: Location) -> RecipeRecord:
    """Reads recipe.json, and refuses one that is damaged or needs a newer packprep."""
    import msgspec

    path = folder / RECIPE
    try:
        entries = json.loads(path.read_bytes())
        if entries["format_version"] > _VERSION:
            raise PackprepError(f"{path} is newer than this packprep reads. Upgrade packprep.")
        record = msgspec.convert(entries, RecipeRecord, str_keys=True)
        if not all(map(SOURCE_NAME.fullmatch, record.sources)):
            raise ValueError("a source is no folder's name")
        if entries["checksum"] != _checksum(entries):
            raise ValueError("its checksum differs")
    except (msgspec.ValidationError, ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"no entry {error}" if isinstance(error, KeyError) else error
        raise PackprepError(
            f"{path}: damaged, or not written by packprep ({cause}). Restore the file, or move it "
            "away and build the recipe again with --overwrite."
        ) from error
    return record


def read_built_recipe(folder: Location) -> tuple[RecipeRecord, dict[str, Manifest]]:
    """Returns the record and each source's manifest, if the folder holds just what it records."""
    record = read_record(folder)
    if not record.sources:
        raise PackprepError(
            f"{folder}: the recipe's build has not finished. Wait for it, or run it again."
        )
    manifests = {name: read_manifest(folder / name) for name in record.sources}
    for name, manifest in manifests.items():
        if manifest.fingerprint != record.sources[name]:
            raise PackprepError(
                f"{folder / name} is not the dataset that {RECIPE} records: a later build has "
                "replaced it. Run `packprep build --recipe` to its end."
            )
    return record, manifests
