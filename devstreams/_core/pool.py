"""Hands out distinct queues, and takes them back when nothing holds their lease.

Torch's allocators keep memory and events per stream, so a queue is never destroyed. There is no
lock, because a garbage collection can end a lease at any point.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import time
from typing import Any

from devstreams._core import scopes
from devstreams._core.errors import DevStreamsError
from devstreams.backends.base import Backend, StreamPrimitives

# Torch's own streams rotate through this many queues. Its allocators and libraries keep memory for
# each queue, so more would cost memory. Fewer would reuse a dropped tensor's memory sooner, and so
# expose a missing `record_stream` that torch's rotation hides.
_ROTATION = 32
# However many streams are alive, this many free queues take turns.
_LEAST_FREE = 16
_RECLAIM_SECONDS = 0.5
# A collection in a large process can outlast that. None ends while a finalizer of its own waits.
_COLLECTION_SECONDS = 10


class Shelf(collections.deque[StreamPrimitives]):
    """The free queues of one device, priority and set of options, longest free first."""

    def __init__(self) -> None:
        super().__init__()
        #: How many queues were made for it.
        self.made = 0
        #: Those beyond the rotation, which are left alone until they are needed.
        self._spare: list[StreamPrimitives] = []

    def balance(self) -> None:
        with contextlib.suppress(IndexError):
            while len(self) > _ROTATION:
                self._spare.append(self.popleft())
            while len(self) < _LEAST_FREE:
                self.appendleft(self._spare.pop())


_shelves: dict[tuple[Any, ...], Shelf] = {}


class Lease:
    """The sole right to a queue. Its `Stream()` holds it, and so does a thread that selects it."""

    __slots__ = ("__weakref__", "_shelf", "stream")

    def __init__(self, stream: StreamPrimitives, shelf: Shelf) -> None:
        self.stream, self._shelf = stream, shelf

    def __del__(self) -> None:
        self._shelf.append(self.stream)


def lease(backend: Backend, index: int, priority: int, options: dict[str, Any]) -> Lease:
    """A lease on a queue that nobody else has."""
    kind = backend, index, priority, *sorted(options.items())
    shelf = _shelves.setdefault(kind, Shelf())
    shelf.balance()
    full = shelf.made >= _ROTATION and len(shelf) >= _LEAST_FREE
    stream = _reuse(backend, index, shelf) if full else None
    if stream is None:
        try:
            stream = backend.stream_for(backend.create_stream(index, priority, **options))
            shelf.made += 1
        except DevStreamsError:
            if (stream := _reclaim(backend, index, shelf)) is None:
                raise
    stream._reset()
    return Lease(stream, shelf)


def _reclaim(backend: Backend, index: int, shelf: Shelf) -> StreamPrimitives | None:
    """At the backend's limit any free queue will do, and those in dead cycles are worth a wait."""
    start, before = time.perf_counter(), _full_collections()
    while (stream := _reuse(backend, index, shelf)) is None:
        # A collection that was under way at the start may have missed the latest cycles.
        patience = _RECLAIM_SECONDS if _full_collections() > before + 1 else _COLLECTION_SECONDS
        if time.perf_counter() - start > patience:
            break
        scopes.release_unselected(backend.current(index))
        gc.collect()  # Repeated, because it does nothing while another thread is collecting.
        if not shelf:
            time.sleep(_RECLAIM_SECONDS / 100)
    return stream


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


def _reuse(backend: Backend, index: int, shelf: Shelf) -> StreamPrimitives | None:
    current = backend.current(index)  # Torch's own `set_stream` holds no lease.
    with backend.polling():
        return _take(shelf, current)


def _take(shelf: Shelf, current: StreamPrimitives) -> StreamPrimitives | None:
    """The idle queue that has been free the longest, or else such a busy one."""
    for busy_too in (False, True):
        for _ in range(len(shelf)):
            try:
                stream = shelf.popleft()
            except IndexError:  # Another thread has taken the last.
                return None
            if stream is not current and not stream._capturing() and (busy_too or stream._idle()):
                return stream
            shelf.append(stream)
    return None
