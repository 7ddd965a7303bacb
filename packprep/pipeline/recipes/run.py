"""Builds or plans all the sources of a recipe, one after another, and works out their mix.

Each source runs with the recipe's folder as the current one. Its manifest thus has the paths as the
recipe spells them, and is the same from wherever the command is run.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packprep.errors import PackprepError, UsageError
from packprep.formats.documents import find_ids
from packprep.formats.manifest import Manifest, is_dataset, is_recipe, read_manifest
from packprep.formats.mixable import require_mixable
from packprep.formats.recipe import MixSettings, RecipeRecord, read_record
from packprep.formats.statistics import SEEN
from packprep.ordering.order import amount_drawn
from packprep.ordering.shares import MixShares, SourceSize, compute_shares
from packprep.pipeline.build import run_build
from packprep.pipeline.inputs.listing import real_path
from packprep.pipeline.options import read_keywords
from packprep.pipeline.output import require_usable
from packprep.pipeline.plan import Planner
from packprep.pipeline.plan_result import Comparison
from packprep.pipeline.progress import Observer, SilentObserver
from packprep.pipeline.recipes.file import Recipe
from packprep.pipeline.runtime.work import names_in
from packprep.pipeline.stages.excluded import (
    no_excluded_id_found,
    read_excluded_ids,
    warn_of_missing_ids,
)
from packprep.pipeline.stages.run import BuildRequest, find_run_inputs, make_executor
from packprep.pipeline.stages.seen import read_saved_run
from packprep.storage.paths import Location, as_location


@dataclass(frozen=True)
class RecipePlan:
    """What a recipe's build would give, in the order in which `--json` prints it."""

    sources: dict[str, Comparison]
    mix: MixShares


def build_recipe(
    recipe: Recipe, folder: Location, flags: dict[str, Any], observer: Observer
) -> tuple[dict[str, Manifest], MixShares]:
    """Builds the sources that are new or have changed. `flags` say how the work is run."""
    folder = _absolute(folder)
    requests = _make_requests(recipe, flags, observer)
    first = next(iter(requests.values()))
    require_usable(folder)

    manifests: dict[str, Manifest] = {}
    with chdir(recipe.folder):
        _check_inputs(requests, folder)
        mix = _continued_mix(recipe.mix, requests)
        record = _claim_folder(folder, recipe, first.settings.overwrite)
        with make_executor(first) as executor:
            for name, request in _announce(requests, observer):
                request = replace(request, executor=executor)
                manifests[name] = run_build(request, folder / name, recipe_output=folder)
                require_mixable(list(manifests.items()), recipe.mix.allow_different_eos)
        _check_excluded_ids(requests, folder, observer)

    sizes = {name: SourceSize.of(manifest) for name, manifest in manifests.items()}
    shares = compute_shares(sizes, mix)
    _warn_of_repeated_rests(manifests, shares, observer)
    fingerprints = {name: manifest.fingerprint for name, manifest in manifests.items()}
    record = RecipeRecord(sources=fingerprints, mix=mix, claimed=record.claimed, text=recipe.text)
    record.write(folder)
    for name in sorted(names_in(folder) - manifests.keys()):
        if is_dataset(folder / name):
            observer.warn(f"{folder / name} is no source of this recipe. It stays on the disk.")
    return manifests, shares


def plan_recipe(
    recipe: Recipe, flags: dict[str, Any], sample_bytes: float | None, observer: Observer
) -> RecipePlan:
    """Plans each source at its own length, and with its own strategy."""
    requests = _make_requests(recipe, flags | {"scheduler": None}, observer)
    comparisons, sizes = {}, {}
    with chdir(recipe.folder), make_executor(next(iter(requests.values()))) as executor:
        mix = _continued_mix(recipe.mix, requests)
        for name, request in _announce(requests, observer):
            options = request.options
            planner = Planner(
                replace(request, executor=executor),
                seq_lens=[options.seq_len],
                strategies=[options.strategy],
                sample_bytes=sample_bytes,
            )
            comparisons[name] = planner.run()
            (plan,) = comparisons[name].plans
            if not plan.rows:
                raise PackprepError(f"{name} would have no rows. Plan it alone to see why.")
            sizes[name] = SourceSize(plan.rows, plan.tokens.packed, plan.targets)

    # As ever, a plan gives its figures even where a build would stop.
    try:
        return RecipePlan(comparisons, compute_shares(sizes, mix))
    except PackprepError as error:
        shares = compute_shares(sizes, replace(mix, max_repeats=None))
        observer.warn(f"A build would stop. {error}")
        return RecipePlan(comparisons, shares)


def _absolute(location: Location) -> Location:
    return location.absolute() if isinstance(location, Path) else location


def _make_requests(
    recipe: Recipe, flags: dict[str, Any], observer: Observer
) -> dict[str, BuildRequest]:
    if "work_dir" in flags:
        flags = flags | {"work_dir": str(_absolute(as_location(flags["work_dir"])))}
    requests = {}
    for name, source in recipe.sources.items():
        options, settings = read_keywords(**source.keywords | flags)
        requests[name] = BuildRequest(
            source.inputs, options, settings, observer=observer, in_recipe=True
        )
    return requests


def _continued_mix(mix: MixSettings, requests: dict[str, BuildRequest]) -> MixSettings:
    """Notes how far the run has come, since what it has trained repeats nothing of the rest."""
    states = {request.settings.skip_seen for request in requests.values()}
    amounts = [amount_drawn(read_saved_run(path).progress, mix.by) for path in states if path]
    return replace(mix, trained=round(max(amounts, default=0)))


def _warn_of_repeated_rests(
    manifests: dict[str, Manifest], shares: MixShares, observer: Observer
) -> None:
    for name, repeats in shares.repeats.items():
        if repeats >= 2 and SEEN in manifests[name].stats.drop_reasons:
            observer.warn(
                f"{name} holds only what the run has yet to see, and the mix repeats that "
                f"{repeats:,.1f} times. To keep all of it, repack its first dataset with "
                "skip_seen: null, and exclude there any ids that the run has excluded."
            )


def _announce(
    requests: dict[str, BuildRequest], observer: Observer
) -> Iterator[tuple[str, BuildRequest]]:
    for number, (name, request) in enumerate(requests.items(), 1):
        observer.note(f"Source {number} of {len(requests)}: {name}")
        yield name, request


def _check_inputs(requests: dict[str, BuildRequest], folder: Location) -> None:
    """Finds a wrong path in the last source before hours are spent on the first."""
    for name, request in requests.items():
        try:
            # The source's own build reports whatever this would.
            _, found = find_run_inputs(replace(request, observer=SilentObserver()), folder)
        except OSError:
            continue  # The source's own build explains this.
        for item in found:
            if real_path(item.path).startswith(f"{real_path(folder)}/"):
                raise UsageError(
                    f"{item.path}, an input of {name}, lies in the output. Choose another output "
                    "folder."
                )


def _claim_folder(folder: Location, recipe: Recipe, overwrite: bool) -> RecipeRecord:
    """Records the sources' folders as the recipe's, since they will be replaced unasked."""
    if is_dataset(folder):
        raise PackprepError(f"{folder} holds a single dataset. Choose another output folder.")
    entries = names_in(folder)
    if is_recipe(folder):
        record = read_record(folder)
        # Only what has the name of a new source is in the way.
        entries &= recipe.sources.keys() - set(record.claimed)
    else:
        record = RecipeRecord(sources={}, mix=recipe.mix, text=recipe.text)
    if entries and not overwrite:
        raise PackprepError(
            f"{folder} holds {min(entries)}, which no recipe has built. Choose a new or empty "
            "folder, or pass --overwrite to build there all the same."
        )
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
    record = replace(record, claimed=tuple(sorted({*record.claimed, *recipe.sources})))
    record.write(folder)
    return record


def _check_excluded_ids(
    requests: dict[str, BuildRequest], folder: Location, observer: Observer
) -> None:
    """One list may serve many sources, so an id is missing only if none of those has it."""
    names_by_list = defaultdict(list)
    for name, request in requests.items():
        if request.settings.exclude:
            names_by_list[request.settings.exclude].append(name)
    for file, names in names_by_list.items():
        ids = read_excluded_ids(file)
        missing = set(ids)
        # The ledger of the training side lists every excluded record.
        for name in names:
            if missing:
                missing = find_ids(folder / name, read_manifest(folder / name), missing).missing
        is_strict = any(requests[name].options.strict for name in names)
        if ids and len(missing) == len(ids) and is_strict:
            raise no_excluded_id_found(ids)
        warn_of_missing_ids(observer, sorted(missing), ids)
