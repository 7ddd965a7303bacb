"""The process group that holds a batch's parts."""

from typing import Any

from torch import distributed

from packprep.errors import UsageError
from packprep.tensors import PartTensors


def has_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def process_group(part: PartTensors, group: Any) -> Any:
    """The group to use, checked where there is one: a wrong group would mix unrelated rows."""
    group = part._group if group is None else group
    if has_process_group():
        rank, size = distributed.get_rank(group), distributed.get_world_size(group)
        if (rank, size) != (part.rank, part.world_size):
            raise UsageError(
                f"This part is for rank {part.rank} of {part.world_size}, but this process is rank "
                f"{rank} of {size} in the group. Pass the context-parallel process group as "
                "`group`, or give PackedLoader a DeviceMesh."
            )
        loaders, processes = part.batch.world_size, distributed.get_world_size()
        if size > 1 and loaders * size > processes:
            raise UsageError(
                f"This batch's loader deals other rows to each of {loaders} ranks, so the {size} "
                f"ranks of this group, of {processes} in all, hold parts of different batches. "
                f"Give PackedLoader context_parallel={size}, and it yields the parts."
            )
    return group
