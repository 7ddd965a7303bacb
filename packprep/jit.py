"""How kernels are compiled.

Numba's cache notices changes to a kernel's own file only, so kernels never call across files.
Callers pass writable, contiguous arrays of fixed types: each kernel is then compiled once.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numpy.typing import NDArray

Ints = NDArray[np.int64]
# Numbers of items or rows in the long arrays, whose speed is that of memory.
Indices = NDArray[np.uint32]
MAX_INDEX = 2**32 - 1
Floats = NDArray[np.float64]
Function = TypeVar("Function", bound=Callable)


class _OptionalCache(FunctionCache):
    """The cache only saves time, so a full disk or another user's file must not stop a build."""

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(*arguments)

    def save_overload(self, *arguments: Any) -> None:
        try:
            super().save_overload(*arguments)
        except OSError:
            # The index is written first, and could now name an older version's code.
            with suppress(OSError):
                self.flush()


def kernel(function: Function) -> Function:
    compiled: Any = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # Nowhere to keep a cache, as in a read-only container.
        compiled._cache = _OptionalCache(function)
    return cast(Function, compiled)


def offsets_of(counts: Ints) -> Ints:
    """0, then the running total."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets
