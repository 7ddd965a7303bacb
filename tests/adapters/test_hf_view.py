"""Whatever is done to the result of `to_hf_dataset()` is right, or raises."""

import copy
import pickle

import datasets
import pytest
import transformers
from torch.utils.data import DataLoader

from packprep.errors import UsageError
from tests.training import flat, labels_of, random_rows, stored, tiny_model

ROWS = random_rows(6, masked=True)
RECORDS = [
    {
        "input_ids": flat(piece["ids"] for piece in row),
        "labels": flat(map(labels_of, row)),
        "seq_lengths": [len(piece["ids"]) for piece in row],
    }
    for row in ROWS
]
RIGHT = {
    "iteration": list,
    "slice": lambda d: d[1:4],
    "column": lambda d: list(d["labels"]),
    "select": lambda d: list(d.select([4, 0]).select([1])),
    "shuffle": lambda d: list(d.shuffle(seed=1)),
    "shard": lambda d: list(d.shard(2, 1)),
    "take, skip": lambda d: list(d.skip(1).take(2)),
    "iter": lambda d: list(d.iter(4)),
    "split": lambda d: list(d.train_test_split(2, seed=0)["test"]),
    "filter": lambda d: list(d.filter(lambda row: len(row["seq_lengths"]) > 2)),
    "pickle": lambda d: list(pickle.loads(pickle.dumps(d))),
    "copy": lambda d: list(copy.deepcopy(d)),
    "loader": lambda d: list(DataLoader(d, 4, collate_fn=list)),
    "description": lambda d: (len(d), d.shape, d.column_names, list(d.features)),
}
REFUSED = {
    "map": lambda d, _: d.map(lambda row: row),
    "batched filter": lambda d, _: d.filter(lambda rows: [], batched=True),
    "to_parquet": lambda d, path: d.to_parquet(path),
    "to_json": lambda d, path: d.to_json(path),
    "to_csv": lambda d, path: d.to_csv(path),
    "save_to_disk": lambda d, path: d.save_to_disk(path),
    "to_pandas": lambda d, _: d.to_pandas(),
    "to_dict": lambda d, _: d.to_dict(),
    "to_list": lambda d, _: d.to_list(),
    "to_iterable_dataset": lambda d, _: d.to_iterable_dataset(),
    "data": lambda d, _: d.data,
    "with_format": lambda d, _: d.with_format("torch"),
    "sort": lambda d, _: d.sort("labels"),
    "unique": lambda d, _: d.unique("labels"),
    "batch": lambda d, _: d.batch(2),
    "repeat": lambda d, _: d.repeat(2),
    "flatten": lambda d, _: d.flatten(),
    "flatten_indices": lambda d, _: d.flatten_indices(),
    "add_column": lambda d, _: d.add_column("n", list(range(6))),
    "rename_column": lambda d, _: d.rename_column("labels", "targets"),
    "remove_columns": lambda d, _: d.remove_columns("seq_lengths"),
    "select_columns": lambda d, _: d.select_columns(["labels"]),
    "concatenate": lambda d, _: datasets.concatenate_datasets([d, d]),
    "interleave": lambda d, _: datasets.interleave_datasets([d, d]),
}


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("view"), ROWS, 32).to_hf_dataset()


@pytest.mark.parametrize("name", RIGHT)
def test_it_does_what_a_plain_dataset_does(view, name):
    assert RIGHT[name](view) == RIGHT[name](datasets.Dataset.from_list(RECORDS))


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses(view, tmp_path, name):
    with pytest.raises(UsageError, match=r"view of the shards|trained wrongly"):
        REFUSED[name](view, str(tmp_path / "file"))
    assert list(view) == RECORDS


def test_a_collator_that_ignores_the_boundaries_is_refused(view):
    with pytest.raises(UsageError, match="DataCollatorWithFlattening ignores seq_lengths"):
        list(DataLoader(view, 2, collate_fn=transformers.DataCollatorWithFlattening()))


def test_trainer_cannot_drop_the_boundaries(view, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    with pytest.raises(UsageError, match="collate_for_transformers"):
        transformers.Trainer(tiny_model(), arguments, train_dataset=view).train()
