"""This process's place among the others: which rows it gets, and which part of them."""

import heapq
import math
import operator
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import distributed

from packprep.errors import UsageError
from packprep.loader.batch import PackedBatch, PackedPart
from packprep.parallel.groups import has_process_group
from packprep.parallel.layouts import misaligned, segment_multiple

# Ranks along these dimensions of a mesh work on the same rows.
_SAME_ROWS = ("cp", "tp", "pp")


@dataclass(frozen=True)
class ContextRank:
    rank: int
    size: int
    layout: str
    group: Any = None

    def part(self, batch: PackedBatch) -> PackedPart:
        part = replace(batch.shard(self.rank, self.size, self.layout), _group=self.group)
        return part.pin_memory() if batch.input_ids.is_pinned() else part


def find_ranks(
    rank: int | None, world_size: int | None, context_parallel: Any, layout: str, align: int
) -> tuple[int, int, ContextRank | None]:
    """The rank and count among the data-parallel groups, and the place within this one."""
    if context_parallel is None:
        if layout != "contiguous":
            raise UsageError(f"layout={layout!r} needs context_parallel: a size or a DeviceMesh.")
        return *_find_rank(rank, world_size), None
    if hasattr(context_parallel, "mesh_dim_names"):
        if rank is not None or world_size is not None:
            raise UsageError("A DeviceMesh already says where this rank is. Omit rank, world_size.")
        rank, world_size, context = _from_mesh(context_parallel, layout)
    else:
        rank, world_size = _find_rank(rank, world_size)
        size = operator.index(context_parallel)
        if size < 1 or world_size % size:
            raise UsageError(
                f"context_parallel is {size}. Give a divisor of the world size, {world_size}."
            )
        context = ContextRank(rank % size, size, layout)
        rank, world_size = rank // size, world_size // size
    if align % segment_multiple(layout, context.size):
        raise misaligned(layout, context.size, align)
    return rank, world_size, context


def require_no_new_ranks() -> None:
    """For a loader that found no process group, and so took itself for the only rank."""
    if has_process_group() and distributed.get_world_size() > 1:
        raise UsageError(
            "This loader was made before torch.distributed.init_process_group, so every process "
            "would train on the same rows. Make it afterwards."
        )


def split_evenly(rows: int, ranks: int) -> list[np.ndarray]:
    """Each rank's places among a step's rows: consecutive, and as equal in number as can be."""
    return np.array_split(np.arange(rows), ranks)


def split_by_cost(costs: np.ndarray, ranks: int) -> list[np.ndarray]:
    """As `split_evenly`, but the costliest row left goes to the least loaded rank with room."""
    room = [len(own) for own in split_evenly(len(costs), ranks)]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks) if room[rank]]
    for place in np.argsort(-costs, kind="stable").tolist():
        load, rank = heapq.heappop(loads)
        shares[rank].append(place)
        if len(shares[rank]) < room[rank]:
            heapq.heappush(loads, (load + int(costs[place]), rank))
    return [np.array(own, np.int64) for own in shares]


def _from_mesh(mesh: Any, layout: str) -> tuple[int, int, ContextRank]:
    names = mesh.mesh_dim_names or ()
    data = [name for name in names if name not in _SAME_ROWS]
    if "cp" not in names or not all(name.startswith("dp") for name in data):
        raise UsageError(
            f"The mesh's dimensions are named {names}, so it is unclear which ranks share rows. "
            'Name one "cp", and the others "tp", "pp" or, for data parallelism, "dp...".'
        )
    if mesh.size() != distributed.get_world_size():
        raise UsageError(
            f"The mesh has {mesh.size()} of the {distributed.get_world_size()} ranks, so the "
            "others would train on the same rows. Pass the whole mesh, not a slice of it."
        )
    sizes, rank = dict(zip(names, mesh.shape, strict=True)), 0
    for name in data:
        rank = rank * sizes[name] + mesh.get_local_rank(name)
    context = ContextRank(mesh.get_local_rank("cp"), sizes["cp"], layout, mesh.get_group("cp"))
    return rank, math.prod(sizes[name] for name in data), context


def _find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size == 1:
        rank = 0
    if has_process_group():
        rank = distributed.get_rank() if rank is None else rank
        world_size = distributed.get_world_size() if world_size is None else world_size
    elif not rank and world_size is None and os.environ.get("WORLD_SIZE", "1") == "1":
        rank, world_size = 0, 1
    if rank is None or world_size is None:
        raise UsageError(
            "The rank is unknown, so every process would train on the same rows. Call "
            "torch.distributed.init_process_group first, or give both rank and world_size."
        )
    if not 0 <= rank < world_size:
        raise UsageError(f"rank is {rank}, but must be from 0 to world_size - 1, {world_size - 1}.")
    return operator.index(rank), operator.index(world_size)
