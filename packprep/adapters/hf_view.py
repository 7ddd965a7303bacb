"""What `to_hf_dataset()` returns: a `datasets.Dataset` whose rows can be read and chosen, no more.

Behind it is a table of row numbers, with a transform that reads those rows. Whatever works on the
table itself, such as `map` or `to_parquet`, would get the numbers. So the view has no table, and
all that asks for one raises, even methods newer than this file.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import datasets

from packprep.errors import UsageError

COLUMNS = ("input_ids", "labels", "seq_lengths")
# Their collators are known to be pure functions, so it does no harm to try one.
_LIBRARIES = ("trl", "transformers", "unsloth", "unsloth_zoo")


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError(
        "The result of to_hf_dataset() is a view of the shards: its rows can be read, selected and "
        "shuffled, but not changed, joined or saved. For a plain dataset, run `packprep export "
        "--to rows`. For TRL, use packprep.trl.SFTTrainer, or else give SFTConfig "
        'dataset_kwargs={"skip_prepare_dataset": True}, padding_free=True and max_length=None.'
    )


def _passed_on(name: str) -> Callable[..., Any]:
    """The method of that name, for one that only reads or chooses rows."""

    def method(self: "PackedView", *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._rows, name)(*args, **kwargs)
        if isinstance(result, datasets.DatasetDict):
            return datasets.DatasetDict({key: PackedView(own) for key, own in result.items()})
        return PackedView(result) if isinstance(result, datasets.Dataset) else result

    return method


class PackedView(datasets.Dataset):
    def __init__(self, rows: datasets.Dataset) -> None:
        self._rows, self._fingerprint = rows, rows._fingerprint

    _data = _indices = _indexes = _info = _format_columns = property(_refuse)
    _format_type = "custom"
    # These would not reach for the table at once, or not at all.
    map = set_format = set_transform = with_format = with_transform = reset_format = _refuse
    to_iterable_dataset = _refuse

    select, shuffle, shard = _passed_on("select"), _passed_on("shuffle"), _passed_on("shard")
    take, skip, iter = _passed_on("take"), _passed_on("skip"), _passed_on("iter")
    train_test_split = _passed_on("train_test_split")
    num_rows = property(lambda self: self._rows.num_rows)
    shape = property(lambda self: self._rows.shape)
    format = property(lambda self: self._rows.format)
    column_names = property(lambda self: list(COLUMNS))
    num_columns = len(COLUMNS)
    cache_files = property(lambda self: [])

    @property
    def features(self) -> datasets.Features:
        return datasets.Features(dict.fromkeys(COLUMNS, datasets.List(datasets.Value("int64"))))

    def filter(self, function: Callable[[dict[str, Any]], bool], **options: Any) -> "PackedView":
        if options.keys() - {"desc", "num_proc"}:
            _refuse()
        return self.select([number for number, row in enumerate(self) if function(row)])

    def remove_columns(self, column_names: Any, **options: Any) -> "PackedView":
        if column_names:  # Trainer drops those that its model does not name: the boundaries.
            raise UsageError(
                f"Without {column_names}, these rows would be trained wrongly. Give Trainer the "
                "packprep dataset itself, and data_collator=packprep.collate_for_transformers."
            )
        return self

    def __getitem__(self, key: Any) -> Any:
        return self._rows[:][key] if isinstance(key, str) else self._rows[key]

    def __getitems__(self, keys: list[int]) -> list[dict[str, Any]]:
        if (collate := _collator_in_use()) is not None:
            _check_collator(collate)
        return self._rows.__getitems__(keys)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self._rows)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state

    def __del__(self) -> None:
        """The base class would ask for the table."""


def _collator_in_use() -> Any:
    """A dataset is not told who collates it. But the DataLoader that calls it is on the stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "fetch":
            return getattr(frame.f_locals.get("self"), "collate_fn", None)
    return None


def _check_collator(collate: Any) -> None:
    """Tries it on a row of two documents. Older TRL heeds `seq_lengths` only if `padding_free`."""
    modules = [kind.__module__ for kind in type(collate).__mro__]
    modules.append(getattr(collate, "__module__", None) or "")
    if not any(module.partition(".")[0] in _LIBRARIES for module in modules):
        return
    row = {"input_ids": [1, 1, 1, 1], "labels": [-100, 1, -100, 1], "seq_lengths": [2, 2]}
    batch = collate([row])
    if not isinstance(batch, Mapping):
        return
    positions = batch.get("position_ids")
    if positions is None or positions.flatten()[2] != 0 or batch.get("attention_mask") is not None:
        raise UsageError(
            f"{getattr(collate, '__name__', type(collate).__name__)} ignores seq_lengths, so "
            "packed documents would see each other. Give SFTConfig padding_free=True and no "
            "data_collator, or use packprep.trl.SFTTrainer."
        )
