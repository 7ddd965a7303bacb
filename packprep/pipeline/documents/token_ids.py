"""Makes documents of records that are already tokenized. Their ids are stored as they are.

    input_ids        5     6   7   0   0
    attention_mask   1     1   1   0   0         ->     tokens      5 6 7
    labels           -100  6   7   0   0                loss_mask   0 1 1

Padding is removed, and the labels and all masks are multiplied into one weight for each token. A
record is refused if it seems to hold several documents, since those would attend to each other.
"""

import struct
from collections import Counter
from contextlib import suppress
from functools import cache, reduce
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from packprep.errors import RecordError
from packprep.formats.columns import IGNORE, LOSS_MASK, LOSS_WEIGHTS
from packprep.pipeline.documents.document import Conversion, Documents
from packprep.pipeline.ledger import MOST_NAMES
from packprep.pipeline.options import fold
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.records.advice import ignore_flag
from packprep.pipeline.records.fields import column_getter, column_values, paths_under
from packprep.pipeline.records.kept import narrowest_array, read_per_token
from packprep.pipeline.records.shapes import Shape
from packprep.pipeline.records.token_ids import MASK_NAMES, shows_boundaries
from packprep.pipeline.records.unread import UnreadValues
from packprep.pipeline.tokenize.encoder import Encoder
from packprep.pipeline.tokenize.tokens import Tokens
from packprep.weights.marks import MAX_WEIGHT

_PADDING_REMOVED = "padding under an attention_mask of 0 was removed"
_SEVERAL_DOCUMENTS = "shows that the record holds several documents. Give one document a record."
# These fields list a record's documents. For a single one, they have this many entries.
_ENTRIES_FOR_ONE_DOCUMENT = {"seq_lengths": 1, "cu_seqlens": 2}


def read_token_ids(
    records: list[Any],
    shape: Shape,
    encoder: Encoder | None,
    conversion: Conversion,
    unread: UnreadValues,
) -> Documents:
    """Checks tokenized records, and takes their padding off."""
    batch = _FlatRecords(records, unread.keys, shape)
    batch.check_attention_mask()
    batch.check_ids(conversion.tokenizer.vocab_size if conversion.tokenizer else None)
    weights = batch.read_weights()
    batch.check_positions()

    is_usable = ~np.isin(batch.records, list(batch.unusable))
    usable = batch.records[is_usable]
    ids = batch.fields["input_ids"]
    lengths = padded_lengths = np.diff(batch.bounds)
    if not (batch.is_real.all() and is_usable.all()):
        is_kept = batch.is_real & np.repeat(is_usable, padded_lengths)
        lengths = np.diff(np.append(0, is_kept.cumsum())[batch.bounds])
        ids = ids[is_kept]
        weights = None if weights is None else weights[is_kept]

    columns = {}
    if weights is not None:
        columns[LOSS_MASK.name] = weights != 0
        if ((weights != 0) & (weights != 1)).any():
            columns[LOSS_WEIGHTS.name] = weights
    for name, by_record in batch.kept_columns.items():
        arrays = [by_record[index] for index in usable.tolist()]
        columns[name] = narrowest_array(np.concatenate([np.zeros(0, bool), *arrays]))
    padded_count = int((lengths < padded_lengths)[is_usable].sum())
    return Documents(
        kind=shape.stored_kind,
        tokens=Tokens(ids.astype(np.uint32), np.append(0, lengths[is_usable].cumsum())),
        records=usable,
        sequence_counts=np.ones_like(usable),
        columns=columns,
        unusable=batch.unusable,
        notes=Counter({_PADDING_REMOVED: padded_count} if padded_count else {}),
    )


class _FlatRecords:
    """A batch's records end to end, in one array for each role, to be checked all at once."""

    def __init__(self, records: list[Any], keys: set[str], shape: Shape) -> None:
        """Leaves out the records whose fields do not line up. `keys` are those of all records."""
        self._names = {role: name for role, name in shape.columns.items() if role != "id"}
        # These are the usual names of the roles for which the file's first records had no field.
        self._late_names = {
            name for role in MASK_NAMES.keys() - self._names for name in MASK_NAMES[role]
        }
        self._late_names -= set(self._names.values())
        used_names = [fold(name) for name in shape.used]
        self._is_unused = cache(lambda name: not paths_under(used_names, name))

        self.unusable: dict[int, str] = {}
        # For each kept column that is per token, an array for each record, without its padding.
        self.kept_columns: dict[str, dict[int, np.ndarray]] = {
            column.name: {} for column in shape.kept if column.per == "token"
        }
        for index, record in enumerate(records):
            if isinstance(record, Unreadable):
                self.unusable[index] = record.cause
        columns = {role: self._read_column(records, role) for role in self._names}
        for role, entries in _ENTRIES_FOR_ONE_DOCUMENT.items():
            if role in columns:
                cause = f"field {self._names[role]!r} {_SEVERAL_DOCUMENTS}"
                for index in np.flatnonzero(columns.pop(role).lengths > entries).tolist():
                    self.unusable.setdefault(index, cause)
        lengths = columns["input_ids"].lengths
        for role, column in columns.items():
            self._check_column(records, role, column, lengths)
        other_keys = [key for key in keys if key in self._late_names or self._is_unused(key)]
        if self.kept_columns or _may_hold_lists(records, other_keys):
            self._read_other_fields(records, shape, columns)

        is_usable = np.ones(len(records), bool)
        is_usable[list(self.unusable)] = False
        self.records = np.flatnonzero(is_usable)
        self.bounds = np.append(0, lengths[is_usable].cumsum())
        self.fields: dict[str, np.ndarray] = {
            role: column.ids[np.repeat(is_usable, column.lengths)] if self.unusable else column.ids
            for role, column in columns.items()
        }
        # For each token, whether it is no padding.
        self.is_real = np.ones(self.bounds[-1], bool)
        if "attention_mask" in self.fields:
            self.is_real = self.fields["attention_mask"] != 0

    def _read_column(self, records: list[Any], role: str) -> Tokens:
        """Returns each record's numbers in this role. A record with bad ones gets none."""
        name = self._names[role]
        values = column_values(records, name)
        dtype = np.float32 if _is_mask(role) else np.int64
        numbers = _join_whole_numbers(values)
        if numbers is None:
            for index, value in enumerate(values):
                try:
                    values[index] = _to_numbers(value, name, allow_fractions=_is_mask(role))
                except RecordError as error:
                    self.unusable.setdefault(index, str(error))
                    values[index] = np.empty(0, int)
            numbers = np.concatenate(values, dtype=dtype)
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        return Tokens(numbers.astype(dtype, copy=False), np.append(0, lengths.cumsum()))

    def _check_column(
        self, records: list[Any], role: str, column: Tokens, lengths: np.ndarray
    ) -> None:
        """Checks that each record has a number for each token, and that a mask is one."""
        name = self._names[role]
        for index in np.flatnonzero(column.lengths != lengths).tolist():
            self.unusable.setdefault(
                index,
                f"field {name!r} has {len(column[index]):,} entries for {lengths[index]:,} tokens. "
                "Give one for each token.",
            )
        if not (_is_mask(role) and "mask" in fold(name)):
            return
        # In a field that is called a mask, 1, 2 and 3 may well number documents or turns.
        suspects = np.searchsorted(column.bounds, np.flatnonzero(column.ids > 1), "right") - 1
        for index in np.unique(suspects).tolist():
            numbers = _to_numbers(column_getter(name)(records[index]), name, allow_fractions=True)
            if numbers.dtype.kind != "f":
                largest = numbers.max()
                self.unusable.setdefault(
                    index,
                    f"field {name!r} holds {largest}. Use only 0 and 1, or write a weight "
                    f"as {largest}.0.",
                )

    def _read_other_fields(
        self, records: list[Any], shape: Shape, columns: dict[str, Tokens]
    ) -> None:
        """Reads the kept columns, and checks the fields that have no role."""
        lengths = columns["input_ids"].lengths.tolist()
        attention = columns.get("attention_mask")
        for index, record in enumerate(records):
            if index in self.unusable:
                continue
            try:
                if isinstance(record, dict):
                    self._check_other_fields(record, lengths[index])
                for name, by_record in self.kept_columns.items():
                    is_real = attention[index] != 0 if attention else np.ones(lengths[index], bool)
                    by_record[index] = read_per_token(record, name, shape, is_real)
            except RecordError as error:
                self.unusable[index] = str(error)

    def _check_other_fields(self, record: dict[str, Any], length: int) -> None:
        for name in self._late_names.intersection(record):
            if isinstance(record[name], list):
                raise RecordError(
                    f"field {name!r} is here but not in the file's first records, so it would be "
                    "ignored. Give it in every record."
                )
        for name in filter(self._is_unused, record):
            if shows_boundaries(name, record[name], length):
                raise RecordError(
                    f"field {name!r} {_SEVERAL_DOCUMENTS} If it does not, pass {ignore_flag(name)}."
                )

    def check_attention_mask(self) -> None:
        attention = self.fields.get("attention_mask")
        if attention is None:
            return
        for token in self._first_in_each_record(self.is_real & (attention != 1)):
            cause = f"holds {attention[token]}, which {_SEVERAL_DOCUMENTS}"
            self._refuse(token, "attention_mask", cause)
        if not self.is_real.all():
            resumes = self.is_real & ~np.roll(self.is_real, 1) & self._follows_real_token()
            for token in self._first_in_each_record(resumes):
                self._refuse(token, "attention_mask", "has a 0 between 1s. Pad only at the ends.")

    def check_ids(self, vocab_size: int | None) -> None:
        ids = self.fields["input_ids"]
        limit = 1 << 32 if vocab_size is None else vocab_size
        fix = "Mend the record." if vocab_size is None else "Give the tokenizer that made the ids."
        for token in self._first_in_each_record(((ids < 0) | (ids >= limit)) & self.is_real):
            cause = f"holds {ids[token]}, but ids run from 0 to {limit - 1:,}. {fix}"
            self._refuse(token, "input_ids", cause)

    def read_weights(self) -> np.ndarray | None:
        """Checks the labels and the masks, and returns their product if there are any."""
        factors = []
        labels = self.fields.get("labels")
        if labels is not None:
            is_target = labels != IGNORE
            differs = is_target & self.is_real & (labels != self.fields["input_ids"])
            for token in self._first_in_each_record(differs):
                self._refuse(token, "labels", self._why_labels_differ(token))
            factors.append(is_target)
        for role in sorted(filter(_is_mask, self.fields)):
            weights = self.fields[role]
            in_range = (weights >= 0) & (weights <= MAX_WEIGHT)
            for token in self._first_in_each_record(~in_range):
                cause = f"holds {weights[token]}. Give weights from 0 to {MAX_WEIGHT:,}."
                self._refuse(token, role, cause)
            factors.append(weights)
        return reduce(np.multiply, factors).astype(np.float32) if factors else None

    def check_positions(self) -> None:
        positions = self.fields.get("position_ids")
        if positions is None:
            return
        restarts = self.is_real & (positions <= np.roll(positions, 1)) & self._follows_real_token()
        for token in self._first_in_each_record(restarts):
            self._refuse(token, "position_ids", f"starts again, which {_SEVERAL_DOCUMENTS}")

    def _why_labels_differ(self, token: int) -> str:
        row = self._row_of(token)
        span = slice(self.bounds[row], self.bounds[row + 1])
        ids, labels = self.fields["input_ids"][span], self.fields["labels"][span]
        if len(ids) > 1 and ((labels[:-1] == ids[1:]) | (labels[:-1] == IGNORE)).all():
            return "is shifted by one token. Give each label at its own token's place."
        return "differs from the ids. Each label must be its own token's id, or -100."

    def _follows_real_token(self) -> np.ndarray:
        """Returns, for each token, whether some earlier token of its record is no padding."""
        real_before = np.append(0, self.is_real.cumsum())
        real_before_record = np.repeat(real_before[self.bounds[:-1]], np.diff(self.bounds))
        return np.asarray(real_before[:-1] > real_before_record)

    def _first_in_each_record(self, is_wrong: np.ndarray) -> list[int]:
        """Returns the first wrong token of each record that has one."""
        tokens = np.flatnonzero(is_wrong)
        _, firsts = np.unique(self._row_of(tokens), return_index=True)
        return tokens[firsts].tolist()

    def _row_of(self, tokens: Any) -> Any:
        return np.searchsorted(self.bounds, tokens, "right") - 1

    def _refuse(self, token: int, role: str, cause: str) -> None:
        """Makes the token's record unusable. A record keeps the first cause that is found."""
        index = int(self.records[self._row_of(token)])
        self.unusable.setdefault(index, f"{_field_or_record(self._names[role])} {cause}")


def _is_mask(role: str) -> bool:
    """A record may have several masks of the loss. All their roles start with this word."""
    return role.startswith("mask")


def _field_or_record(name: str) -> str:
    """A record that is a bare list of ids has no name for them."""
    return f"field {name!r}" if name else "the record"


def _may_hold_lists(records: list[Any], keys: list[str]) -> bool:
    """Tells quickly whether any record could have a list under these keys, or spell one."""
    if len(keys) > MOST_NAMES:
        return True
    for key in keys:
        values = [record.get(key) for record in records if type(record) is dict]
        if not set(map(type, values)) <= {str, int, float, bool, type(None)}:
            return True
        if any(value.startswith(("[", "{")) for value in values if type(value) is str):
            return True
    return False


def _join_whole_numbers(values: list[Any]) -> np.ndarray | None:
    """Returns the values end to end, if all are arrays or all are lists of whole numbers."""
    types = set(map(type, values))
    if types == {np.ndarray}:
        return np.concatenate(values)
    if types == {list}:
        # Unlike NumPy, `struct` converts no string and rounds no fraction. It is also quicker.
        with suppress(struct.error):
            packer = struct.Struct(f"{sum(map(len, values))}q")
            return np.frombuffer(packer.pack(*chain.from_iterable(values)), np.int64)
    return None


def _to_numbers(value: Any, name: str, allow_fractions: bool) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    subject = _field_or_record(name)
    if value is None:
        raise RecordError(f"{subject} is missing or null. Give it a list of whole numbers.")
    try:
        # CSV can hold a list only as text.
        listed = msgspec.json.decode(value) if isinstance(value, str) else value
        # The types are checked first, or numpy would pad every item to the longest string.
        if isinstance(listed, list) and set(map(type, listed)) <= {int, bool, float}:
            numbers = np.array(listed)
            if numbers.dtype.kind in "ib":
                return numbers.astype(np.int64, copy=False)
            if allow_fractions and numbers.dtype.kind == "f":
                return numbers
            # pandas turns whole numbers into floats.
            if ((abs(numbers) < 2**53) & (numbers == numbers.round())).all():
                return numbers.astype(np.int64)
    except (ValueError, TypeError, RecursionError):
        pass
    wanted = "numbers" if allow_fractions else "whole numbers"
    raise RecordError(f"{subject} is not a flat list of {wanted}. Mend the record.")
