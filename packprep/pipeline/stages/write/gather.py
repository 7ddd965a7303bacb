"""Copies runs of tokens out of the working files."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from packprep.formats.columns import Column
from packprep.formats.segments import starts_of
from packprep.pipeline.stages.encode.files import Chunk
from packprep.storage.paths import Location, Url


def gather(work: Location, chunks: list[Chunk], placed: np.ndarray, column: Column) -> np.ndarray:
    """Opens one chunk at a time, so that neither open files nor memory follow the corpus."""
    into = np.empty(placed["length"].sum(), column.dtype)
    if column.default is not None:
        into.fill(column.default)
    places = starts_of(placed["length"])
    order = np.lexsort((placed["start"], placed["chunk"]))
    indexes, firsts = np.unique(placed["chunk"][order], return_index=True)
    for index, own in zip(indexes.tolist(), np.split(order, firsts[1:]), strict=True):
        if (dtype := chunks[index].token_columns.get(column.name)) is None:
            continue
        file = work / chunks[index].token_files()[column.name]
        starts, lengths = placed["start"][own], placed["length"][own]
        size = np.dtype(dtype).itemsize
        with _view(file, int(starts[0]) * size, int(starts[-1] + lengths[-1]) * size) as data:
            if dtype == into.dtype:
                _copy(into, places[own], data, starts - starts[0], lengths)
            else:
                converted = join_runs(data, starts - starts[0], lengths, dtype).astype(into.dtype)
                _copy(into, places[own], converted.data.cast("B"), starts_of(lengths), lengths)
    return into


@contextmanager
def _view(file: Location, start: int, stop: int) -> Iterator[memoryview]:
    if isinstance(file, Url):
        yield memoryview(file.read_range(start, stop))
        return
    with (
        file.open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        memoryview(mapped) as whole,
        whole[start:stop] as part,
    ):
        yield part


def join_runs(data: memoryview, starts: np.ndarray, lengths: np.ndarray, dtype: str) -> np.ndarray:
    joined = np.empty(int(lengths.sum()), dtype)
    _copy(joined, starts_of(lengths), data, starts, lengths)
    return joined


def _copy(
    into: np.ndarray, places: np.ndarray, data: memoryview, starts: np.ndarray, lengths: np.ndarray
) -> None:
    target = into.data.cast("B")
    for to, start, size in zip(
        *(np.stack([places, starts, lengths]) * into.itemsize).tolist(), strict=True
    ):
        target[to : to + size] = data[start : start + size]
