"""Attributes of a `threading.local` that `__del__` may read at any moment."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class PerThread(Generic[T]):
    """Made at each thread's first read, and an ordinary attribute from then on.

    An `__init__` will not do: a garbage collection inside it finds the object half built.
    `functools.cached_property` would replace the value that such a collection has used.
    """

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, local: threading.local, owner: Any = None) -> T:
        value: T = vars(local).setdefault(self._make.__name__, self._make(local))
        return value
