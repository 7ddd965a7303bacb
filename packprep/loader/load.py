"""`packprep.load`: opens whatever `packprep build` wrote, be it a recipe's mix or one dataset."""

import math
import os
from collections.abc import Iterable
from typing import Any

from packprep.errors import PackprepError
from packprep.formats.manifest import VALIDATION, is_dataset, is_recipe, read_manifest
from packprep.formats.recipe import MixSettings, read_built_recipe
from packprep.loader.dataset import PackedArrowDataset, PackedDataset, exclude_from, parse_ids
from packprep.loader.mix import mix
from packprep.storage.paths import as_location


def load(
    path: str | os.PathLike[str],
    *,
    validation: bool = False,
    exclude: Iterable[str | int] = (),
    **options: Any,
) -> PackedDataset:
    """The mix that `packprep build --recipe` wrote to `path`, or the one dataset that is there.

    Args:
        validation: Opens the held-out documents instead. A recipe gives a mix of the sources that
            have any, which shows each document once.
        exclude: As in `PackedArrowDataset`, but an id may be in any source, and on either side.
        options: The other keywords of `PackedArrowDataset`, which apply to every source.
    """
    folder = as_location(path)
    if is_recipe(folder):
        record, manifests = read_built_recipe(folder)
        folders = {name: folder / name for name in manifests}
    else:
        record, manifests = None, {"": read_manifest(folder)}
        folders = {"": folder}
    held_out_folders = {
        name: folders[name] / VALIDATION
        for name, manifest in manifests.items()
        if manifest.stats.held_out
    }
    if validation and not held_out_folders:
        raise PackprepError(f"{folder} has no validation set. Build it with --validation.")

    wanted, others = (held_out_folders, folders) if validation else (folders, held_out_folders)
    datasets = {name: PackedArrowDataset(str(where), **options) for name, where in wanted.items()}
    ids = parse_ids(exclude)
    if ids:
        # The other side is searched too, so that an id that lies there is not taken for a mistake.
        options["shared_prefixes"] = True
        other_side = [
            PackedArrowDataset(str(where), **options)
            for where in filter(is_dataset, others.values())
        ]
        exclude_from(str(folder), [*datasets.values(), *other_side], ids)
    if record is None:
        return datasets[""]
    settings = MixSettings(allow_different_eos=True) if validation else record.mix
    return mix(
        datasets,
        settings.phases,
        by=settings.by,
        rows=settings.rows,
        # `mix` counts repeats from a run's start. The build has checked those that remain.
        max_repeats=math.inf if settings.trained else settings.max_repeats,
        allow_different_eos=settings.allow_different_eos,
    )
