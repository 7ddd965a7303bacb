"""A loader's state: writing it, reading it, and refusing one that is damaged.

    {"version": 3, "dataset": "...", "seed": 7, "shuffle": true, "epoch": 0, "rows": 4,
     "batches": 0, "world_size": 1, "accumulation_steps": 1, "rows_per_batch": 2, "balance": false}

Every version has these keys, because torch.distributed.checkpoint loads only those that it finds
in a new loader's state. What differs is the text under "dataset":

    version 1   the fingerprint of the dataset or the mix
    version 2   JSON: the run's history, which is a list of the `RowOrder`s that it has had
    version 3   JSON: the history, the excluded documents, and a checksum of the whole state

The place is "epoch" and "rows", which count over all ranks. So a state fits any number of them. The
last four entries say how the step was divided, which must recur only if "batches" is above 0.

In steps of samples, "rows" counts documents, and the JSON also says how those steps are packed.

The first two have no checksum, so their values can only be tested against each other.
"""

import base64
import json
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from packprep.errors import PackprepError
from packprep.formats.manifest import digest
from packprep.ordering.order import (
    MAX_POSITION,
    UNITS,
    WINDOW_SUFFIX,
    DatasetProgress,
    MixSchedule,
    Phase,
    RowOrder,
)

# A dataset's fingerprint and its excluded doc ids, as text. A mix may list a dataset twice.
Exclusions = list[tuple[str, str]]
# A step, counted over the whole run, and how many of this rank's batches in it have been delivered.
Place = tuple[int, int]

_VERSION = 3
_FINGERPRINT = re.compile(rf"[0-9a-f]{{32}}({WINDOW_SUFFIX}\d+)?")
# The fields of a `RowOrder` that a state stores under another name.
_STORED_NAMES = {
    "start_step": "step",
    "start_epoch": "epoch",
    "start_row": "rows",
    "start_position": "position",
    "rows_per_step": "step_rows",
    "schedule": "blend",
    "progress": "cursors",
}


@dataclass(frozen=True, kw_only=True)
class StepSplit:
    """How a step's rows are divided into batches. A saved state has an entry for each field."""

    world_size: int
    accumulation_steps: int
    rows_per_batch: int
    balance: bool

    @property
    def rows_per_step(self) -> int:
        """The rows of a whole step, over all ranks."""
        return self.world_size * self.accumulation_steps * self.rows_per_batch

    def resized(self, rows_per_step: int) -> "StepSplit":
        """Returns the split of a step of that many rows into as many batches."""
        batches = self.world_size * self.accumulation_steps
        return replace(self, rows_per_batch=rows_per_step // batches)


@dataclass(frozen=True, kw_only=True)
class SamplePacking:
    """What decides, beside the world size, how a step's samples are divided into batches."""

    samples_per_step: int
    max_tokens: int
    shared_prefixes: bool


@dataclass(frozen=True, kw_only=True)
class SavedRun:
    """A state that has been read and found undamaged."""

    seed: int
    shuffle: bool
    # The next step's epoch, the rows of that epoch before it, and its batches already delivered.
    epoch: int
    rows: int
    batches: int
    split: StepSplit
    # This is None for steps of rows.
    packing: SamplePacking | None = None
    # A state of version 1 has the fingerprint in place of a history.
    history: list[RowOrder] = field(default_factory=list)
    fingerprint: str = ""
    exclusions: Exclusions = field(default_factory=list)

    @property
    def progress(self) -> list[DatasetProgress]:
        """How far the run has come through each dataset that it ever had. Version 1 gives none."""
        if not self.history:
            return []
        order = self.history[-1]
        return order.progress_at(order.position_at(self.epoch, self.rows))

    def plain_entries(self) -> dict[str, Any]:
        """Returns the state's numbers and flags, in the order that its checksum depends on."""
        names = ("seed", "shuffle", "epoch", "rows", "batches")
        return {name: getattr(self, name) for name in names} | asdict(self.split)


def write_state(
    history: Sequence[RowOrder],
    place: Place,
    split: StepSplit,
    packing: SamplePacking | None,
    exclusions: Exclusions,
) -> dict[str, Any]:
    """Returns the state of a run that has come to that place."""
    order = history[-1]
    step, batches = place
    epoch, rows = order.locate_step(step)
    entries = SavedRun(
        seed=order.seed, shuffle=order.shuffle, epoch=epoch, rows=rows, batches=batches, split=split
    ).plain_entries()
    run: dict[str, Any] = {"legs": list(map(_order_to_json, history)), "excluded": exclusions}
    if packing:
        run["packing"] = asdict(packing)
    text = json.dumps(run | {"checksum": digest([entries, run])})
    return {"version": _VERSION, "dataset": text, **entries}


def _order_to_json(order: RowOrder) -> dict[str, Any]:
    return {_STORED_NAMES.get(name, name): value for name, value in asdict(order).items()}


def encode_doc_ids(doc_ids: np.ndarray) -> str:
    """The gaps between sorted ids are small, and compress to two or three bytes each."""
    if not len(doc_ids):
        return ""
    gaps = np.diff(doc_ids, prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(gaps.tobytes(), 1)).decode()


def decode_doc_ids(text: str) -> np.ndarray:
    gaps = zlib.decompress(base64.b64decode(text)) if text else b""
    return np.frombuffer(gaps, "<i8").cumsum()


# Reading. Below `read_state`, any damage raises a ValueError, or the error that it leads to.


def read_state(state: object) -> SavedRun:
    """Reads a state of any version, and refuses one that is damaged."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise PackprepError("This is not a state that PackedLoader.state_dict() gave.")
    try:
        version = _read_number(state, "version", least=1)
        if version > _VERSION:
            raise PackprepError(
                f"This loader state has version {version}, which is newer than this packprep reads "
                f"({_VERSION}). Upgrade packprep."
            )
        saved = _read_dataset_entry(state["dataset"], version, _read_plain_entries(state))
        is_in_step = saved.packing or saved.batches < saved.split.accumulation_steps
        _require(is_in_step, "it has done more batches than a step has")
        return saved
    except KeyError as error:
        raise damaged_state(f"it has no entry {error}") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise damaged_state(str(error)) from error


def damaged_state(cause: str) -> PackprepError:
    return PackprepError(f"This loader state is damaged: {cause}. Resume from another checkpoint.")


def _read_plain_entries(state: Mapping[str, Any]) -> SavedRun:
    saved = SavedRun(
        seed=_read_number(state, "seed", least=-math.inf, limit=math.inf),
        shuffle=_read_flag(state, "shuffle"),
        epoch=_read_number(state, "epoch", least=0),
        rows=_read_number(state, "rows", least=0),
        batches=_read_number(state, "batches", least=0),
        split=StepSplit(
            world_size=_read_number(state, "world_size", least=1),
            accumulation_steps=_read_number(state, "accumulation_steps", least=1),
            rows_per_batch=_read_number(state, "rows_per_batch", least=1),
            balance=_read_flag(state, "balance"),
        ),
    )
    _require(saved.split.rows_per_step < MAX_POSITION, "its step is too large")
    return saved


def _read_number(
    state: Mapping[str, Any], name: str, least: float, limit: float = MAX_POSITION
) -> int:
    value = _as_python(state[name])
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    _require(is_whole and least <= value < limit, f"{name} cannot be {value!r:.40}")
    return int(value)


def _read_flag(state: Mapping[str, Any], name: str) -> bool:
    value = _as_python(state[name])
    _require(value in (False, True), f"{name} is {value!r:.40}, and not true or false")
    return bool(value)


def _as_python(value: Any) -> Any:
    """Some checkpoints give numbers back as tensors, or as NumPy's scalars."""
    return value.tolist() if hasattr(value, "tolist") else value


def _read_dataset_entry(text: Any, version: int, saved: SavedRun) -> SavedRun:
    _require(isinstance(text, str), "its entry 'dataset' is not text")
    if version == 1:
        _require(_FINGERPRINT.fullmatch(text), "its entry 'dataset' is not a fingerprint")
        return replace(saved, fingerprint=text)
    try:
        run = json.loads(text)
    except ValueError as error:
        raise ValueError(f"its entry 'dataset' is cut short or garbled ({error})") from error
    _require(isinstance(run, list if version == 2 else dict), f"it is not of version {version}")
    if version == 2:
        saved = replace(saved, history=list(map(_order_from_json, run)))
        _check_history(saved)
        return saved
    _require(run.pop("checksum") == digest([saved.plain_entries(), run]), "its checksum differs")
    history = list(map(_order_from_json, run["legs"]))
    packing = SamplePacking(**run["packing"]) if "packing" in run else None
    exclusions = list(map(tuple, run["excluded"]))
    return replace(saved, history=history, packing=packing, exclusions=exclusions)


def _order_from_json(data: dict[str, Any]) -> RowOrder:
    field_names = {stored: name for name, stored in _STORED_NAMES.items()}
    data = _lists_to_tuples(data)
    values = {field_names.get(name, name): value for name, value in data.items()}
    values["schedule"] = _schedule_from_json(data["blend"])
    values["progress"] = tuple(DatasetProgress(**progress) for progress in data["cursors"])
    return RowOrder(**values)


def _schedule_from_json(data: dict[str, Any]) -> MixSchedule:
    values = dict(data)
    values["parts"] = tuple(map(_schedule_from_json, data["parts"]))
    values["phases"] = tuple(Phase(**phase) for phase in data["phases"])
    return MixSchedule(**values)


def _lists_to_tuples(value: Any) -> Any:
    """JSON has only lists, but the shuffle hashes its key as a tuple, and phases are compared."""
    if isinstance(value, dict):
        return {name: _lists_to_tuples(item) for name, item in value.items()}
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value


def _check_history(saved: SavedRun) -> None:
    """Tests the values of a state of version 2, which has no checksum, against each other."""
    _require(saved.history, "its entry 'dataset' is empty")
    for order in saved.history:
        _check_order(order)
    first, last = saved.history[0], saved.history[-1]
    has_begun = first.start_step or first.start_epoch or first.start_row or first.start_position
    is_fresh = all(not item.drawn and item.key[0] == first.seed for item in first.progress)
    _require(is_fresh and not has_begun, "its history does not begin at the run's start")
    for earlier, later in pairwise(saved.history):
        _require(earlier.start_step < later.start_step, "its history is out of order")
    _require(saved.seed == last.seed, "it has two values of seed")
    _require(saved.shuffle == last.shuffle, "it has two values of shuffle")
    _require(saved.split.rows_per_step == last.rows_per_step, "it has two values of step_rows")
    rows = saved.rows - last.start_row if saved.epoch == last.start_epoch else saved.rows
    _require(rows % last.rows_per_step == 0, "its count of rows lies inside a step")


def _check_order(order: RowOrder) -> None:
    start = [order.start_step, order.start_epoch, order.start_row, order.start_position]
    _require_counts("a change of the run", start)
    _require_counts("the size of a step", [order.rows_per_step], least=1)
    types = [type(order.shuffle), type(order.drop_last), type(order.seed)]
    _require(types == [bool, bool, int], "a change of the run has the wrong types")
    dataset_rows = _check_schedule(order.schedule)
    in_epoch = order.start_row < order.schedule.rows and order.steps_left(0)
    _require(in_epoch, "a step lies outside its epoch")
    rows_in_mix = [progress.rows for progress in order.progress[: len(dataset_rows)]]
    _require(rows_in_mix == dataset_rows, "its datasets are not those of its mix")
    for progress in order.progress:
        offsets = [offset for offset, _ in progress.reshuffles]
        seeds = [*progress.key, *(seed for _, seed in progress.reshuffles)]
        _require(_FINGERPRINT.fullmatch(progress.fingerprint), "a dataset has no fingerprint")
        _require_counts("a dataset's length", [progress.rows], least=1)
        _require_counts("a dataset's place", [progress.drawn, *offsets])
        _require(progress.key and all(type(seed) is int for seed in seeds), "a seed is no number")
        sizes_fit = all(0 <= progress.row_size[unit] < MAX_POSITION for unit in UNITS)
        _require(sizes_fit, "a dataset's mean row has an impossible size")
        rows_done = progress.drawn % progress.rows
        _require(max(offsets, default=0) <= rows_done, "a new seed lies in the future")


def _check_schedule(schedule: MixSchedule) -> list[int]:
    """Returns the number of rows in each of the schedule's datasets."""
    _require_counts("an epoch's length", [schedule.rows], least=1)
    _require(schedule.by in UNITS, "its weights have no known unit")
    if not schedule.parts and not schedule.phases:
        return [schedule.rows]
    starts = [phase.start for phase in schedule.phases]
    _require_counts("the start of a phase", starts + [phase.count for phase in schedule.phases])
    _require(starts[:1] == [0] and starts == sorted(starts), "its phases are out of order")
    for phase in schedule.phases:
        _require_counts("a weight", phase.quotas)
        one_a_part = len(phase.quotas) == len(phase.shares) == len(schedule.parts)
        shares_fit = all(0 <= share <= 1 for share in phase.shares)
        _require(one_a_part and shares_fit and any(phase.quotas), "its weights do not fit its mix")
    return [rows for part in schedule.parts for rows in _check_schedule(part)]


def _require_counts(what: str, values: Sequence[Any], least: int = 0) -> None:
    for value in values:
        is_count = type(value) is int and least <= value < MAX_POSITION
        _require(is_count, f"{what} cannot be {value!r:.40}")


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise ValueError(cause)
