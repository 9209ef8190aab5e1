"""Hands out distinct queues, and takes them back when nothing holds their lease.

Torch's allocators keep memory and events per stream, so a queue is never destroyed. There is no
lock, because a garbage collection can end a lease at any point.
"""

from __future__ import annotations

import gc
import time
from typing import Any, TypeAlias

from devstreams._core import scopes
from devstreams._core.errors import DevStreamsError
from devstreams.backends.base import Backend, StreamPrimitives

#: The free queues of one device, priority and set of options, by stream id.
Shelf: TypeAlias = dict[int, StreamPrimitives]

_RECLAIM_SECONDS = 0.5

_shelves: dict[tuple[Any, ...], Shelf] = {}


class Lease:
    """The sole right to a queue. Its `Stream()` holds it, and so does a thread that selects it."""

    __slots__ = ("__weakref__", "_shelf", "stream")

    def __init__(self, stream: StreamPrimitives, shelf: Shelf) -> None:
        self.stream, self._shelf = stream, shelf

    def __del__(self) -> None:
        self._shelf[self.stream.stream_id] = self.stream


def lease(backend: Backend, index: int, priority: int, options: dict[str, Any]) -> Lease:
    """A lease on a queue that nobody else has."""
    shelf = _shelves.setdefault((backend, index, priority, *sorted(options.items())), {})
    stream = _reuse(backend, index, shelf) if shelf else None
    if stream is None:
        try:
            stream = backend.stream_for(backend.create_stream(index, priority, **options))
        except DevStreamsError:
            if (stream := _reclaim(backend, index, shelf)) is None:
                raise
    stream._reset()
    return Lease(stream, shelf)


def _reclaim(backend: Backend, index: int, shelf: Shelf) -> StreamPrimitives | None:
    """At the backend's limit, streams in dead cycles or still busy are worth a short wait."""
    deadline = time.perf_counter() + _RECLAIM_SECONDS
    while True:
        late = time.perf_counter() > deadline
        gc.collect()  # Repeated, because it does nothing while another thread is collecting.
        if (stream := _reuse(backend, index, shelf)) is not None or late:
            return stream
        scopes.release_unselected(backend.current(index))
        time.sleep(_RECLAIM_SECONDS / 100)


def _reuse(backend: Backend, index: int, shelf: Shelf) -> StreamPrimitives | None:
    current = backend.current(index)  # Torch's own `set_stream` holds no lease.
    with backend.polling():
        return _take_idle(shelf, current)


def _take_idle(shelf: Shelf, current: StreamPrimitives) -> StreamPrimitives | None:
    for stream in reversed(list(shelf.values())):
        free = stream is not current and not stream._capturing() and stream._idle()
        if free and shelf.pop(stream.stream_id, None) is not None:
            return stream
    return None
