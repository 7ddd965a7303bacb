"""Proofs that no packing has fewer rows. All arithmetic is in integers."""

import numpy as np
from numpy.typing import ArrayLike

from packprep.jit import offsets_of


def lower_bound(
    sizes: ArrayLike, counts: ArrayLike, capacity: int, max_items: int | None = None
) -> int:
    """Rows needed for `counts[i]` uncut items of `sizes[i]`, from 1 to `capacity`, in any order.

    Take any size s and ignore the items below it. Those above capacity - s then sit alone. The rest
    need enough rows for their total, for their number, and for those too long to meet each other.
    This is Martello and Toth's L2 with a limit on items added.
    """
    sizes, counts = np.asarray(sizes, np.int64), np.asarray(counts, np.int64)
    ascending = np.argsort(sizes, kind="stable")
    ascending = ascending[counts[ascending] > 0]
    sizes, counts = sizes[ascending], counts[ascending]
    number, total = offsets_of(counts), offsets_of(sizes * counts)
    items = int(number[-1])
    if items == 0:
        return 0
    capacity = min(capacity, int(total[-1]))
    half = int(np.searchsorted(sizes, capacity // 2, side="right"))
    long_items = items - int(number[half])
    if half == 0:
        return long_items

    small = sizes[:half]
    end = np.searchsorted(sizes, capacity - small, side="right")
    per_row = np.minimum(capacity // small, min(max_items or items, items))
    by_total = -((total[:half] - total[end]) // capacity)
    by_number = -((number[:half] - number[end]) // per_row)
    alone = items - number[end]
    return max(long_items, int((alone + np.maximum(by_total, by_number)).max()))
