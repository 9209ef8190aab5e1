"""Support for code that a garbage collection may run, on any thread and at any moment."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class PerThread(Generic[T]):
    """An attribute of a `threading.local`, which the decorated method makes at the first read.

    An `__init__` will not do: a garbage collection inside it finds the object half built.
    `functools.cached_property` would replace the value that such a collection has used.
    """

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, local: threading.local, owner: Any = None) -> T:
        value: T = vars(local).setdefault(self._make.__name__, self._make(local))
        return value


class _Finalizing(threading.local):
    active = False


_finalizing = _Finalizing()


def in_finalizer() -> bool:
    """Whether this thread is tidying up after a dropped object, where nobody sees an exception."""
    return _finalizing.active


def finalize(tidy: Callable[[], object], exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    """Calls `tidy` for a dropped object. At exit nothing is left to order, so it does not."""
    if exiting():
        return
    outer = _finalizing.active
    try:
        _finalizing.active = True
        tidy()
    finally:
        _finalizing.active = outer
