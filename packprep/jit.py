"""Compiles hot loops with Numba, or runs them as plain Python when there is little work.

    @jit
    def _count(keys: Ints, counts: Ints) -> None: ...

    with interpreted(len(keys) <= FEW_ITEMS):
        _count(keys, counts)

Loading Numba takes 0.3 seconds, and compiling takes several. A function that is `interpreted`
needs neither, and gives the same result.

There are two rules for a `jit` function. It calls other such functions only in its file, because
Numba's cache notices changes to that file alone. And its callers always pass the same types, with
arrays writable and contiguous, so that it is compiled only once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
_Function = TypeVar("_Function", bound=Callable)

# Python gets through this many items in less time than Numba takes to load.
FEW_ITEMS = 5000

# None means that no caller has chosen, and functions are then compiled.
_is_interpreting = ContextVar[bool | None]("is_interpreting", default=None)
_compile_callbacks: list[Callable[[], None]] = []


def jit(function: _Function) -> _Function:
    """Marks a function to be compiled by Numba when it is first called."""
    return cast(_Function, JitFunction(function))


@contextmanager
def interpreted(enabled: bool) -> Iterator[None]:
    """Runs `jit` functions as plain Python, if `enabled`.

    An enclosing `interpreted(False)` wins, since a caller with much work loads Numba anyway.
    """
    if _is_interpreting.get() is False:
        enabled = False
    token = _is_interpreting.set(enabled)
    try:
        # Compiled integers wrap around silently, so NumPy's must not warn when they do.
        with np.errstate(all="ignore" if enabled else None):
            yield
    finally:
        _is_interpreting.reset(token)


@contextmanager
def before_compiling(callback: Callable[[], None]) -> Iterator[None]:
    """Calls `callback` the first time that this process misses Numba's cache and must compile."""
    call_once = cache(callback)
    _compile_callbacks.append(call_once)
    try:
        yield
    finally:
        _compile_callbacks.remove(call_once)


class JitFunction:
    """A function that can run compiled or interpreted. Numba is imported only when it is needed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        if _is_interpreting.get():
            return self.function(*arguments)
        return self.compiled(*arguments)

    @cached_property
    def compiled(self) -> Any:
        import numba

        # Nothing calls these functions through a C pointer, so no wrapper is compiled for that.
        options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
        compiled: Any = numba.njit(**options)(self.function)
        # Numba raises this if it has nowhere to keep a cache, as in a read-only container.
        with suppress(RuntimeError):
            compiled._cache = _define_optional_cache()(self.function)
        return compiled

    @property
    def _numba_type_(self) -> Any:
        """Numba reads this when one compiled function calls another."""
        return self.compiled._numba_type_


@cache
def _define_optional_cache() -> type:
    """Defines the class on first use, because its base class needs Numba to be imported."""
    from numba.core.caching import FunctionCache
    from numba.core.runtime import rtsys

    class OptionalCache(FunctionCache):
        """A cache only saves time, so a full disk or another user's file must not stop a build."""

        def load_overload(self, signature: Any, context: Any) -> Any:
            # The base class would first import all that compiling needs, which doubles the time
            # that Numba takes to load. Code that is already compiled needs only the runtime.
            rtsys.initialize(context)
            try:
                overload = self._load_overload(signature, context)
            except OSError:
                overload = None
            if overload is None:
                for callback in _compile_callbacks:
                    callback()
            return overload

        def save_overload(self, *arguments: Any) -> None:
            try:
                super().save_overload(*arguments)
            except OSError:
                # Numba writes its index first, and that could now name an older version's code.
                with suppress(OSError):
                    self.flush()

    return OptionalCache
