"""A loader's state: what it holds, which changes it allows, and how a run goes on after them."""

import json
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from packprep.errors import PackprepError
from packprep.order.blend import Blend
from packprep.order.first_release import find_saved_source
from packprep.order.run import Cursor, Leg
from packprep.order.sources import Source

# Version 1 has a fingerprint as its "dataset", and version 2 has the run's legs there, as JSON
# text. The keys never change, because torch.distributed.checkpoint loads only those that it finds
# in a new loader's state.
_VERSION = 2
_KEYS = {"dataset", "seed", "shuffle", "epoch", "rows", "batches"}
_SPLIT = ("world_size", "accumulation_steps", "rows_per_batch", "balance")
_WINDOW = "-window"


def save(legs: Sequence[Leg], step: int, batches: int, split: dict[str, int]) -> dict[str, Any]:
    leg = legs[-1]
    epoch, rows = leg.place_of(step)
    simple = leg.step == 0 and [cursor.key for cursor in leg.cursors] == [(leg.seed,)]
    return {
        "version": 1 if simple else _VERSION,
        "dataset": leg.fingerprints[0] if simple else json.dumps(list(map(asdict, legs))),
        "seed": leg.seed,
        "shuffle": leg.shuffle,
        "epoch": epoch,
        "rows": rows,
        "batches": batches,
        **split,
    }


def resume(
    state: Mapping[str, Any],
    source: Source,
    wanted: Leg,
    split: dict[str, int],
    *,
    seed_given: bool,
    allow_changes: bool,
) -> tuple[list[Leg], int, int]:
    """The run's legs, its next step, and the batches done of that. `wanted` is a new run's leg."""
    legs = _read_legs(state, source, wanted.drop_last)
    last = legs[-1]
    epoch, rows, batches = (int(state[name]) for name in ("epoch", "rows", "batches"))
    if (epoch, rows) < (last.epoch, last.rows) or not (
        0 <= rows < last.blend.rows and 0 <= batches < state["accumulation_steps"]
    ):
        raise PackprepError("This state is damaged: its place lies outside the dataset.")

    _require_common_datasets(last, wanted)
    changes = list(_changes(last, wanted))
    if changes and not allow_changes:
        raise PackprepError(
            f"This state does not fit the loader: {'; '.join(changes)}. If that is meant, pass "
            "allow_changes=True, and each dataset goes on where it was."
        )
    seed = _choose_seed(last, wanted, seed_given, allow_changes)
    if batches:
        _require_same_step(state, split, changed=bool(changes) or seed != last.seed)

    step = last.step_at(epoch, rows)
    leg = replace(wanted, step=step, epoch=epoch, rows=rows, seed=seed, shuffle=last.shuffle)
    same_steps = (last.step_rows, last.drop_last) == (leg.step_rows, leg.drop_last)
    if not changes and seed == last.seed and same_steps and last.place_of(step) == (epoch, rows):
        return legs, step, batches
    position = last.position_at(epoch, rows)
    cursors = last.cursors_at(position)
    if seed != last.seed:
        cursors = [cursor.reseeded(seed) for cursor in cursors]
    leg = replace(leg, position=position, cursors=_carry_over(cursors, leg, source, last))
    if changes:
        leg = _place_in_new_blend(leg, last)
    kept = batches if leg.place_of(step) == (epoch, rows) else 0  # drop_last may drop this step.
    return [*(own for own in legs if own.step < step), leg], step, kept


def _read_legs(state: Mapping[str, Any], source: Source, drop_last: bool) -> list[Leg]:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > _VERSION:
        raise PackprepError(
            f"This loader state has version {version}, which is newer than this packprep reads "
            f"({_VERSION}). Upgrade packprep."
        )
    if version not in (1, _VERSION) or not {*_KEYS, *_SPLIT} <= state.keys():
        raise PackprepError("This is not a state that PackedLoader.state_dict() gave.")
    if version == _VERSION:
        try:
            first, *others = map(Leg.from_json, json.loads(state["dataset"]))
        except (ValueError, KeyError, TypeError) as error:
            raise PackprepError(f"This state is damaged ({error!r}).") from error
        return [first, *others]

    _require_same_window(state["dataset"], [own.fingerprint for own in source.datasets])
    blend, datasets = find_saved_source(state["dataset"], source)
    step_rows = math.prod(int(state[name]) for name in _SPLIT[:3])
    drop_last = drop_last and step_rows <= blend.rows  # Version 1 does not say.
    options = {"step_rows": step_rows, "drop_last": drop_last, "shuffle": bool(state["shuffle"])}
    return [Leg.first(blend, datasets, int(state["seed"]), **options)]


def _require_common_datasets(last: Leg, wanted: Leg) -> None:
    for cursor in last.cursors:
        _require_same_window(cursor.fingerprint, wanted.fingerprints)
    if not {cursor.fingerprint for cursor in last.cursors} & {*wanted.fingerprints}:
        raise PackprepError(
            "This state was saved for another dataset: none of its rows are the loader's. A "
            "dataset that was built again with other records or options is another one. Resume on "
            "the old one, and add new data as a dataset of its own, in a mix."
        )


def _require_same_window(saved: str, present: list[str]) -> None:
    rows, _, window = saved.partition(_WINDOW)
    if saved not in present and any(own.partition(_WINDOW)[0] == rows for own in present):
        raise PackprepError(
            f"This state was saved with shuffle_window={window or None}, and under another window "
            "its dataset would skip and repeat rows. Open the dataset as before."
        )


def _changes(last: Leg, wanted: Leg) -> Iterator[str]:
    """A change of the datasets changes the weights and the length too, so it alone is named."""
    old, new = last.blend, wanted.blend
    before, now = last.fingerprints, wanted.fingerprints
    if (before, old) == (now, new):
        return
    if sorted(before) != sorted(now):
        added, removed = _without(now, before), _without(before, now)
        if added:
            yield f"it has {_count(len(added))} more"
        if removed:
            yield f"it lacks {_count(len(removed))} of the saved mix"
    elif before != now:
        yield "the datasets are listed in another order"
    elif old.paths != new.paths or old.parts != new.parts:
        yield "the datasets are mixed in another way, or a mix within the mix has changed"
    else:
        reweighted = _weights(old) != _weights(new)
        if reweighted:
            yield f"the weights were {_weights(old)}, and are now {_weights(new)}"
        if old.rows != new.rows and (new.sized or not reweighted):
            yield f"an epoch had {old.rows:,} rows, and now has {new.rows:,}"
        elif not reweighted:
            yield "the weights have changed slightly"


def _without(items: list[str], others: list[str]) -> list[str]:
    return list((Counter(items) - Counter(others)).elements())


def _count(datasets: int) -> str:
    return "one dataset" if datasets == 1 else f"{datasets} datasets"


def _weights(blend: Blend) -> str:
    phases = {p.count: [float(f"{share:.3g}") for share in p.shares] for p in blend.phases}
    return f"{phases if len(phases) > 1 else phases[0]} by {blend.by}"


def _choose_seed(last: Leg, wanted: Leg, seed_given: bool, allow_changes: bool) -> int:
    if wanted.shuffle != last.shuffle:
        warnings.warn(
            f"The state's shuffle={last.shuffle} overrides the loader's, since another order "
            "would skip and repeat rows.",
            stacklevel=4,
        )
    if not (seed_given and last.shuffle):
        return last.seed
    if wanted.seed != last.seed and not allow_changes:
        warnings.warn(
            f"The state's seed, {last.seed}, overrides the loader's, {wanted.seed}. To go on with "
            "the new seed, pass allow_changes=True.",
            stacklevel=4,
        )
    return wanted.seed if allow_changes else last.seed


def _require_same_step(state: Mapping[str, Any], split: dict[str, int], changed: bool) -> None:
    needed = [f"{name}={state[name]}" for name, own in split.items() if state[name] != own]
    if needed := needed + ["its own mix and seed"] * changed:
        raise PackprepError(
            "This state was saved between a step's accumulated batches, so it needs "
            f"{', '.join(needed)} again. Save after the optimizer steps to be free to change them."
        )


def _carry_over(saved: list[Cursor], leg: Leg, source: Source, last: Leg) -> tuple[Cursor, ...]:
    """Each dataset's saved cursor or else a new one, and then the saved ones that are left."""
    left, cursors, new = list(saved), [], []
    for dataset, path in zip(source.datasets, leg.blend.paths, strict=True):
        found = next((own for own in left if own.fingerprint == dataset.fingerprint), None)
        if found:
            left.remove(found)
        else:
            new.append(str(dataset.path))
        cursors.append(found or Cursor.at_start(dataset, (leg.seed, *path)))
    if new and _without(last.fingerprints, leg.fingerprints):
        warnings.warn(
            f"A dataset of the saved mix is gone, and these start at their first row: "
            f"{', '.join(new)}. If one is that dataset built again, its documents will repeat.",
            stacklevel=4,
        )
    return (*cursors, *left)


def _place_in_new_blend(leg: Leg, last: Leg) -> Leg:
    """The run's count finds its phase of the schedule, and the epoch keeps the rows it has done."""
    blend, epoch, rows = leg.blend, leg.epoch, leg.rows
    if not blend.parts:  # A lone dataset's epoch is its pass.
        return replace(leg, position=leg.cursors[0].drawn, rows=leg.cursors[0].drawn % blend.rows)
    if (epoch, rows) == (1, 0) and blend.sized and blend.rows > last.blend.rows:
        epoch, rows = 0, last.blend.rows  # A run of one epoch that has ended is made longer.
    elif rows >= blend.rows:
        epoch, rows = epoch + 1, 0
    count = math.fsum(cursor.drawn * cursor.row_size[blend.by] for cursor in leg.cursors)
    sizes = [cursor.row_size[blend.by] for cursor in leg.cursors[: len(blend.paths)]]
    return replace(leg, epoch=epoch, rows=rows, position=blend.position_of(count, sizes))
