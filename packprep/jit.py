"""How kernels are compiled.

Numba's cache notices changes to a kernel's own file only, so kernels never call across files.
Callers pass writable, contiguous arrays of fixed types: each kernel is then compiled once.
"""

from collections.abc import Callable
from typing import TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
# Numbers of items or rows in the long arrays, whose speed is that of memory.
Indices = NDArray[np.uint32]
MAX_INDEX = 2**32 - 1
Floats = NDArray[np.float64]
Function = TypeVar("Function", bound=Callable)


def kernel(function: Function) -> Function:
    try:
        compiled = numba.njit(cache=True, nogil=True, error_model="numpy")(function)
    except RuntimeError:  # Nowhere to write a cache, as in a read-only container.
        compiled = numba.njit(nogil=True, error_model="numpy")(function)
    return cast(Function, compiled)


def offsets_of(counts: Ints) -> Ints:
    """0, then the running total."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets
