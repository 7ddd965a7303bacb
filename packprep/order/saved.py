"""A loader's state as a checkpoint holds it: writing it, and reading it back if it is undamaged.

Every version has the same keys, because torch.distributed.checkpoint loads only those that it
finds in a new loader's state. What differs is the text under "dataset":

    version 1   the dataset's fingerprint
    version 2   JSON: the run's legs
    version 3   JSON: the legs, the excluded documents, and a checksum of the whole state

The first two have no checksum, so their values can only be tested against each other.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from itertools import pairwise
from typing import Any

from packprep.errors import PackprepError
from packprep.formats.manifest import digest
from packprep.order.blend import UNITS, Blend
from packprep.order.exclusions import Exclusions
from packprep.order.run import Leg

_VERSION = 3
_FINGERPRINT = re.compile(r"[0-9a-f]{32}(-window\d+)?")
# Positions are 64-bit numbers.
_TOO_LARGE = 2**62


@dataclass(frozen=True, kw_only=True)
class Place:
    """The state's plain entries: where the run stands, and how a step is divided."""

    seed: int
    shuffle: bool
    epoch: int
    rows: int
    batches: int
    world_size: int
    accumulation_steps: int
    rows_per_batch: int
    balance: bool

    @property
    def step_rows(self) -> int:
        return self.world_size * self.accumulation_steps * self.rows_per_batch


@dataclass(frozen=True)
class SavedRun:
    place: Place
    # A state of version 1 has the fingerprint, and no legs.
    legs: list[Leg] = field(default_factory=list)
    exclusions: Exclusions = field(default_factory=list)
    fingerprint: str = ""


def write_state(place: Place, legs: Sequence[Leg], exclusions: Exclusions) -> dict[str, Any]:
    run = {"legs": list(map(asdict, legs)), "excluded": exclusions}
    text = json.dumps(run | {"checksum": digest([asdict(place), run])})
    return {"version": _VERSION, "dataset": text, **asdict(place)}


def read_state(state: object) -> SavedRun:
    if not isinstance(state, Mapping) or "version" not in state:
        raise PackprepError("This is not a state that PackedLoader.state_dict() gave.")
    try:
        version = _whole_number("version", state["version"], least=1)
        if version > _VERSION:
            raise PackprepError(
                f"This loader state has version {version}, which is newer than this packprep reads "
                f"({_VERSION}). Upgrade packprep."
            )
        run = _read_run(version, state["dataset"], _read_place(state))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else str(error)
        raise damaged_state(cause) from error
    return run


def damaged_state(cause: str) -> PackprepError:
    return PackprepError(f"This loader state is damaged: {cause}. Resume from another checkpoint.")


def _read_place(state: Mapping[str, Any]) -> Place:
    values: dict[str, Any] = {}
    for name in (entry.name for entry in fields(Place)):
        value = _plain(state[name])
        if name in ("shuffle", "balance"):
            _require(value in (False, True), f"{name} is {value!r:.40}, and not true or false")
            values[name] = bool(value)
        elif name == "seed":
            values[name] = _whole_number(name, value, -math.inf, math.inf)
        else:
            least = 0 if name in ("epoch", "rows", "batches") else 1
            values[name] = _whole_number(name, value, least)
    place = Place(**values)
    _require(place.batches < place.accumulation_steps, "it has done more batches than a step has")
    _require(place.step_rows < _TOO_LARGE, "its step is too large")
    return place


def _read_run(version: int, text: Any, place: Place) -> SavedRun:
    _require(isinstance(text, str), "its entry 'dataset' is not text")
    if version == 1:
        _require(_FINGERPRINT.fullmatch(text), "its entry 'dataset' is not a fingerprint")
        return SavedRun(place, fingerprint=text)
    try:
        run = json.loads(text)
    except ValueError as error:
        raise ValueError(f"its entry 'dataset' is cut short or garbled ({error})") from error
    _require(isinstance(run, list if version == 2 else dict), f"it is not of version {version}")
    if version == 2:
        legs = list(map(Leg.from_json, run))
        _check_legs(legs, place)
        return SavedRun(place, legs)
    _require(run.pop("checksum") == digest([asdict(place), run]), "its checksum differs")
    exclusions = [(fingerprint, doc_ids) for fingerprint, doc_ids in run["excluded"]]
    return SavedRun(place, list(map(Leg.from_json, run["legs"])), exclusions)


def _check_legs(legs: list[Leg], place: Place) -> None:
    _require(legs, "its entry 'dataset' is empty")
    for leg in legs:
        _check_leg(leg)
    first, last = legs[0], legs[-1]
    at_start = [first.step, first.epoch, first.rows, first.position]
    at_start += [cursor.drawn or cursor.key[0] != first.seed for cursor in first.cursors]
    _require(not any(at_start), "its history does not begin at the run's start")
    _require(all(a.step < b.step for a, b in pairwise(legs)), "its history is out of order")
    for name in ("seed", "shuffle", "step_rows"):
        _require(getattr(place, name) == getattr(last, name), f"it has two values of {name}")
    rows_into_leg = place.rows - (last.rows if place.epoch == last.epoch else 0)
    _require(rows_into_leg % last.step_rows == 0, "its count of rows lies inside a step")


def _check_leg(leg: Leg) -> None:
    _require_counts("a change of the run", leg.step, leg.epoch, leg.rows, leg.position)
    _require_counts("the size of a step", leg.step_rows, least=1)
    flags_fit = isinstance(leg.shuffle, bool) and isinstance(leg.drop_last, bool)
    _require(flags_fit and type(leg.seed) is int, "a change of the run has the wrong types")
    lengths = _check_blend(leg.blend)
    _require(leg.rows < leg.blend.rows and leg.steps_after(0), "a step lies outside its epoch")
    in_use = [cursor.rows for cursor in leg.cursors[: len(lengths)]]
    _require(in_use == lengths, "its datasets are not those of its mix")
    for cursor in leg.cursors:
        _require(_FINGERPRINT.fullmatch(cursor.fingerprint), "a dataset has no fingerprint")
        _require_counts("a dataset's length", cursor.rows, least=1)
        _require_counts("a dataset's place", cursor.drawn, *(at for at, _ in cursor.reshuffles))
        seeds = [*cursor.key, *(seed for _, seed in cursor.reshuffles)]
        _require(cursor.key and all(type(seed) is int for seed in seeds), "a seed is no number")
        sizes_fit = all(0 <= cursor.row_size[unit] < _TOO_LARGE for unit in UNITS)
        _require(sizes_fit, "a dataset's mean row has an impossible size")
        shown = cursor.drawn % cursor.rows
        _require(all(at <= shown for at, _ in cursor.reshuffles), "a new seed lies in the future")


def _check_blend(blend: Blend) -> list[int]:
    """Returns the lengths of its datasets."""
    _require_counts("an epoch's length", blend.rows, least=1)
    _require(blend.by in UNITS, "its weights have no known unit")
    if not (blend.parts or blend.phases):
        return [blend.rows]
    starts = [phase.start for phase in blend.phases]
    _require_counts("the start of a phase", *starts, *(phase.count for phase in blend.phases))
    _require(starts[:1] == [0] and starts == sorted(starts), "its phases are out of order")
    for phase in blend.phases:
        _require_counts("a weight", *phase.quotas)
        one_each = len(phase.quotas) == len(phase.shares) == len(blend.parts)
        shares_fit = all(0 <= share <= 1 for share in phase.shares)
        _require(one_each and shares_fit and any(phase.quotas), "its weights do not fit its mix")
    return [length for part in blend.parts for length in _check_blend(part)]


def _plain(value: Any) -> Any:
    """Some checkpoints give numbers back as tensors or as NumPy's scalars."""
    return value.tolist() if hasattr(value, "tolist") else value


def _whole_number(name: str, value: Any, least: float, limit: float = _TOO_LARGE) -> int:
    value = _plain(value)
    whole = type(value) is int or (type(value) is float and value.is_integer())
    _require(whole and least <= value < limit, f"{name} cannot be {value!r:.40}")
    return int(value)


def _require_counts(what: str, *values: Any, least: int = 0) -> None:
    for value in values:
        fits = type(value) is int and least <= value < _TOO_LARGE
        _require(fits, f"{what} cannot be {value!r:.40}")


def _require(holds: object, cause: str) -> None:
    if not holds:
        raise ValueError(cause)
