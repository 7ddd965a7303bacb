"""Records that are already tokenized. Their ids are stored as they are, less any padding."""

from collections import Counter
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import msgspec
import numpy as np

from packprep.errors import RecordError
from packprep.formats.columns import IGNORE, LOSS_MASK, LOSS_WEIGHTS
from packprep.pipeline.documents.document import Documents
from packprep.pipeline.kinds.kept import narrowest, read_per_token
from packprep.pipeline.kinds.recipe import Recipe
from packprep.pipeline.kinds.unread import Unread
from packprep.pipeline.options import fold
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.shapes.advice import ignore_flag
from packprep.pipeline.shapes.boundaries import shows_boundaries
from packprep.pipeline.shapes.detect import Shape
from packprep.pipeline.shapes.fields import below, getter
from packprep.pipeline.shapes.marks import MOST_WEIGHT
from packprep.pipeline.shapes.tokens import ROLES
from packprep.pipeline.tokenizing.encoder import Encoder
from packprep.pipeline.tokenizing.tokens import Tokens

PADDING = "padding under an attention_mask of 0 was removed"
_PACKED = "shows that the record holds several documents. Give one document a record."


def encode_tokens(
    values: list[Any], shape: Shape, encoder: Encoder | None, recipe: Recipe, _: Unread
) -> Documents:
    batch = _FlatRecords(values, shape)
    ids = batch.flat["input_ids"]
    real = batch.real_tokens()
    if recipe.tokenizer:
        limit, fix = recipe.tokenizer.vocab_size, "Give the tokenizer that made the ids."
    else:
        limit, fix = 1 << 32, "Mend the record."
    outside = ((ids < 0) | (ids >= limit)) & real
    batch.refuse(outside, "input_ids", f"holds {{}}, but ids run from 0 to {limit - 1:,}. {fix}")
    weights = batch.weights(real)
    batch.require_single_documents(real)

    usable = ~np.isin(batch.records, list(batch.unusable))
    whole = np.diff(batch.bounds)
    lengths = whole
    if not (real.all() and usable.all()):
        kept = real & np.repeat(usable, whole)
        lengths = np.diff(np.concatenate([[0], np.cumsum(kept)])[batch.bounds])
        ids, weights = ids[kept], None if weights is None else weights[kept]
    columns = {} if weights is None else {LOSS_MASK.name: weights != 0}
    if weights is not None and ((weights != 0) & (weights != 1)).any():
        columns[LOSS_WEIGHTS.name] = weights
    for name, own in batch.kept.items():
        arrays = [own[index] for index in batch.records[usable].tolist()]
        columns[name] = narrowest(np.concatenate([np.zeros(0, bool), *arrays]))
    return Documents(
        kind=shape.stored_kind,
        tokens=Tokens(ids.astype(np.uint32), np.concatenate([[0], np.cumsum(lengths[usable])])),
        records=batch.records[usable],
        sequence_counts=np.ones(usable.sum(), np.int64),
        columns=columns,
        unusable=batch.unusable,
        notes=+Counter({PADDING: int((lengths < whole)[usable].sum())}),
    )


class _FlatRecords:
    """Each column of the records as one flat array, so that they are checked together."""

    def __init__(self, values: list[Any], shape: Shape) -> None:
        self.names = {role: name for role, name in shape.columns.items() if role != "id"}
        self.getters = {role: getter(name) for role, name in self.names.items()}
        self.unknown = {name for role in ROLES.keys() - self.names for name in ROLES[role]}
        self.unknown -= set(self.names.values())
        used = list(map(fold, shape.used))
        self.is_spare = cache(lambda key: not below(used, key))
        self.unusable: dict[int, str] = {}
        # Per-token kept columns: an array for each record, without its padding
        self.kept: dict[str, dict[int, np.ndarray]] = {
            c.name: {} for c in shape.kept if c.per == "token"
        }
        rows, records = [], []
        for index, value in enumerate(values):
            try:
                row = self._arrays(value)
                for name, own in self.kept.items():
                    real = row.get("attention_mask", np.ones_like(row["input_ids"])) != 0
                    own[index] = read_per_token(value, name, shape, real)
                rows.append(row)
                records.append(index)
            except RecordError as error:
                self.unusable[index] = str(error)
        self.records = np.array(records, np.int64)
        self.bounds = np.cumsum([0, *(len(row["input_ids"]) for row in rows)], dtype=np.int64)
        self.flat: dict[str, np.ndarray] = {
            role: np.concatenate(
                [np.empty(0, int), *(row[role] for row in rows)],
                dtype=np.float32 if _is_mask(role) else np.int64,
            )
            for role in self.names.keys() - {"seq_lengths", "cu_seqlens"}
        }

    def _arrays(self, value: Any) -> dict[str, np.ndarray]:
        if isinstance(value, Unreadable):
            raise RecordError(value.cause)
        row = {
            role: _numbers(get(value), self.names[role], _is_mask(role))
            for role, get in self.getters.items()
        }
        for role, most in (("seq_lengths", 1), ("cu_seqlens", 2)):
            if len(row.pop(role, ())) > most:
                raise RecordError(f"field {self.names[role]!r} {_PACKED}")
        for role, numbers in row.items():
            if len(numbers) != len(row["input_ids"]):
                raise RecordError(
                    f"field {self.names[role]!r} has {len(numbers):,} entries for "
                    f"{len(row['input_ids']):,} tokens. Give one for each token."
                )
            # 1, 2 and 3 may well be the numbers of documents or turns.
            is_switch = _is_mask(role) and "mask" in fold(self.names[role])
            if is_switch and numbers.dtype.kind != "f" and (top := numbers.max(initial=0)) > 1:
                raise RecordError(
                    f"field {self.names[role]!r} holds {top}. Use only 0 and 1, or write a weight "
                    f"as {top}.0."
                )
        for name in self.unknown.intersection(value) if isinstance(value, dict) else ():
            if isinstance(value[name], list):
                raise RecordError(
                    f"field {name!r} is here but not in the file's first records, so it would be "
                    "ignored. Give it in every record."
                )
        for name in filter(self.is_spare, value) if isinstance(value, dict) else ():
            if shows_boundaries(name, value[name], len(row["input_ids"])):
                raise RecordError(
                    f"field {name!r} {_PACKED} If it does not, pass {ignore_flag(name)}."
                )
        return row

    def refuse(self, wrong: np.ndarray, role: str, why: str | Callable[[slice], str]) -> None:
        """Marks the records that have a wrong token. `why` may quote the first, as {}."""
        places = np.flatnonzero(wrong)
        owners, firsts = np.unique(np.searchsorted(self.bounds, places, "right") - 1, True)
        for owner, place in zip(owners, places[firsts], strict=True):
            if isinstance(why, str):
                cause = why.format(self.flat[role][place])
            else:
                cause = why(slice(*self.bounds[owner : owner + 2]))
            what = _subject(self.names[role])
            self.unusable.setdefault(int(self.records[owner]), f"{what} {cause}")

    def _after_real(self, real: np.ndarray) -> np.ndarray:
        """Per token, whether one before it in its record is real."""
        before = np.concatenate([[0], np.cumsum(real)])
        return np.asarray(before[:-1] > np.repeat(before[self.bounds[:-1]], np.diff(self.bounds)))

    def real_tokens(self) -> np.ndarray:
        if (attention := self.flat.get("attention_mask")) is None:
            return np.ones(self.bounds[-1], bool)
        real: np.ndarray = attention != 0
        self.refuse(real & (attention != 1), "attention_mask", f"holds {{}}, which {_PACKED}")
        if not real.all():
            resumed = real & ~np.roll(real, 1) & self._after_real(real)
            self.refuse(resumed, "attention_mask", "has a 0 between 1s. Pad only at the ends.")
        return real

    def weights(self, real: np.ndarray) -> np.ndarray | None:
        """The product of all the masks"""
        masks = []
        if (labels := self.flat.get("labels")) is not None:
            masks.append(labels != IGNORE)
            self.refuse(masks[0] & real & (labels != self.flat["input_ids"]), "labels", self._shift)
        for role in sorted(filter(_is_mask, self.flat)):
            masks.append(own := self.flat[role])
            fix = f"holds {{}}. Give weights from 0 to {MOST_WEIGHT:,}."
            self.refuse(~((own >= 0) & (own <= MOST_WEIGHT)), role, fix)
        return reduce(np.multiply, masks).astype(np.float32) if masks else None

    def _shift(self, record: slice) -> str:
        ids, labels = self.flat["input_ids"][record], self.flat["labels"][record]
        if len(ids) > 1 and ((labels[:-1] == ids[1:]) | (labels[:-1] == IGNORE)).all():
            return "is shifted by one token. Give each label at its own token's place."
        return "differs from the ids. Each label must be its own token's id, or -100."

    def require_single_documents(self, real: np.ndarray) -> None:
        if (positions := self.flat.get("position_ids")) is not None:
            restarts = real & (positions <= np.roll(positions, 1)) & self._after_real(real)
            self.refuse(restarts, "position_ids", f"starts again, which {_PACKED}")


def _is_mask(role: str) -> bool:
    return role.startswith("mask")


def _subject(name: str) -> str:
    return f"field {name!r}" if name else "the record"


def _numbers(value: Any, name: str, fractions: bool) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    what = _subject(name)
    if value is None:
        raise RecordError(f"{what} is missing or null. Give it a list of whole numbers.")
    try:
        # CSV can hold a list only as text.
        listed = msgspec.json.decode(value) if isinstance(value, str) else value
        # Checked first: numpy would pad every number to the width of the longest string.
        if isinstance(listed, list) and set(map(type, listed)) <= {int, bool, float}:
            numbers = np.array(listed)
            if fractions and numbers.dtype.kind == "f":
                return numbers
            # pandas turns whole numbers into floats.
            if (
                numbers.dtype.kind in "ib"
                or ((abs(numbers) < 2**53) & (numbers == numbers.round())).all()
            ):
                return numbers.astype(np.int64, copy=False)
    except (ValueError, TypeError, RecursionError):
        pass
    whole = "whole " * (not fractions)
    raise RecordError(f"{what} is not a flat list of {whole}numbers. Mend the record.")
