"""Resuming from a loader's state: which changes it allows, and how a run goes on after them."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from packprep.errors import PackprepError
from packprep.order.blend import Blend
from packprep.order.first_release import find_saved_source
from packprep.order.run import Cursor, Leg
from packprep.order.saved import Place, SavedRun, damaged_state
from packprep.order.sources import Source

_WINDOW = "-window"
_REBUILT = (
    " A dataset that was built again counts as a new one: it starts at its first row, and leaves "
    "out only what its own exclude= lists."
)


def resume(
    saved: SavedRun,
    source: Source,
    wanted: Leg,
    split: dict[str, int],
    *,
    seed_given: bool,
    allow_changes: bool,
) -> tuple[list[Leg], int, int]:
    """The run's legs, its next step, and the batches done of that. `wanted` is a new run's leg."""
    legs = saved.legs or [_only_leg(saved, source, wanted.drop_last)]
    last = legs[-1]
    epoch, rows, batches = saved.place.epoch, saved.place.rows, saved.place.batches
    inside = rows < last.blend.rows and last.position_at(epoch, rows) < 2**62
    if (epoch, rows) < (last.epoch, last.rows) or not inside:
        raise damaged_state("its place lies outside the dataset")

    _require_common_datasets(last, wanted)
    changes = list(_changes(last, wanted))
    if changes and not allow_changes:
        raise PackprepError(
            f"This state does not fit the loader: {'; '.join(changes)}. If that is meant, pass "
            "allow_changes=True, and each dataset goes on where it was."
            + (_REBUILT if _without(wanted.fingerprints, last.fingerprints) else "")
        )
    seed = _choose_seed(last, wanted, seed_given, allow_changes)
    if batches:
        _require_same_step(saved.place, split, changed=bool(changes) or seed != last.seed)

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


def _only_leg(saved: SavedRun, source: Source, drop_last: bool) -> Leg:
    """Of a state of version 1, which does not say whether an incomplete step was dropped."""
    _require_same_window(saved.fingerprint, [own.fingerprint for own in source.datasets])
    blend, datasets = find_saved_source(saved.fingerprint, source)
    place = saved.place
    drop_last = drop_last and place.step_rows <= blend.rows
    options = {"step_rows": place.step_rows, "drop_last": drop_last, "shuffle": place.shuffle}
    return Leg.first(blend, datasets, place.seed, **options)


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


def _require_same_step(place: Place, split: dict[str, int], changed: bool) -> None:
    saved = vars(place)
    needed = [f"{name}={saved[name]}" for name, value in split.items() if saved[name] != value]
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
