"""How kernels are compiled.

Numba's cache notices changes to a kernel's own file only, so kernels never call across files.
Callers pass writable, contiguous arrays of fixed types: each kernel is then compiled once.

Loading Numba takes half a second, and compiling takes several. So a caller with little work has
its kernels `interpreted`: run as the plain Python that they are, to the same result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
# Numbers of items or rows in the long arrays, whose speed is that of memory.
Indices = NDArray[np.uint32]
MAX_INDEX = 2**32 - 1
Floats = NDArray[np.float64]
Function = TypeVar("Function", bound=Callable)

# Python gets through this many items in less time than Numba takes to load.
FEW_ITEMS = 5000

_interpreting = ContextVar[bool | None]("interpreting", default=None)
_listeners: list[Callable[[], None]] = []


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        return (self.function if _interpreting.get() else self.compiled)(*arguments)

    @cached_property
    def compiled(self) -> Any:
        import numba

        compiled: Any = numba.njit(nogil=True, error_model="numpy")(self.function)
        with suppress(RuntimeError):  # Nowhere to keep a cache, as in a read-only container.
            compiled._cache = _cache_class()(self.function)
        return compiled

    @property
    def _numba_type_(self) -> Any:
        """What Numba asks for when another kernel calls this one."""
        return self.compiled._numba_type_


def kernel(function: Function) -> Function:
    return cast(Function, Kernel(function))


@contextmanager
def interpreted(whether: bool) -> Iterator[None]:
    """Within a caller that has much work, it has no effect."""
    whether = whether and _interpreting.get() is not False
    token = _interpreting.set(whether)
    try:
        with np.errstate(all="ignore" if whether else None):  # Compiled integers wrap silently.
            yield
    finally:
        _interpreting.reset(token)


@contextmanager
def before_compiling(tell: Callable[[], None]) -> Iterator[None]:
    """Calls `tell` once, if this process meets a kernel that is not in the cache."""
    _listeners.append(once := cache(tell))
    try:
        yield
    finally:
        _listeners.remove(once)


@cache
def _cache_class() -> type:
    from numba.core.caching import FunctionCache

    class OptionalCache(FunctionCache):
        """It only saves time, so a full disk or another user's file must not stop a build."""

        def load_overload(self, *arguments: Any) -> Any:
            with suppress(OSError):
                if (found := super().load_overload(*arguments)) is not None:
                    return found
            for tell in _listeners:
                tell()
            return None

        def save_overload(self, *arguments: Any) -> None:
            try:
                super().save_overload(*arguments)
            except OSError:
                # The index is written first, and could now name an older version's code.
                with suppress(OSError):
                    self.flush()

    return OptionalCache


def offsets_of(counts: Ints) -> Ints:
    """0, then the running total."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets
