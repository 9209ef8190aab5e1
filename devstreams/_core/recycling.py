"""Uses again the events that nobody refers to any more.

Making and destroying a driver's event takes longer than recording it, and waits while any thread
is stuck in a launch. A torch event cannot be revived from its `__del__` more than once, so the
latest ones are kept, and their reference counts tell which are free.
"""

from __future__ import annotations

import collections
import sys
import weakref
from typing import Any

_KEPT = 256

#: The latest events of each backend and device index, oldest first.
_recent: dict[tuple[object, int], collections.deque[Any]] = {}


def recent_events(backend: object, index: int) -> collections.deque[Any]:
    return _recent.setdefault((backend, index), collections.deque(maxlen=_KEPT))


def take_unused(events: collections.deque[Any], references: int | None = None) -> Any:
    """The oldest of `events`, if nothing else refers to it. Whoever takes it appends it again."""
    try:
        event = events.popleft()
    except IndexError:
        return None
    if sys.getrefcount(event) == (references or _UNUSED) and not weakref.getweakrefcount(event):
        return event
    events.appendleft(event)
    return None


# What `take_unused` counts for an object that only it refers to varies with the interpreter.
_UNUSED: int = next(n for n in range(1, 9) if take_unused(collections.deque([{0}]), n))
