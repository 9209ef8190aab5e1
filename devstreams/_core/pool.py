"""Hands out distinct queues, and takes them back when their `Stream` is dropped."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from devstreams._core.errors import DevStreamsError
from devstreams._core.scopes import forget_unsure, keys_in_use, local, note_drop

if TYPE_CHECKING:
    from devstreams._core.stream import Stream
    from devstreams.backends.base.backend import Backend

#: The dropped queues of one device, priority and set of options, by stream id.
Shelf = dict[int, "Stream"]

_RECLAIM_SECONDS = 0.5


class StreamPool:
    """Torch's allocator keeps blocks and events per stream, so a queue is never destroyed.

    There is no lock, because a stream can be dropped by a garbage collection at any point.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._shelves: dict[tuple[Any, ...], Shelf] = {}
        self.created: list[Stream] = []

    def take(self, index: int, priority: int, options: dict[str, Any]) -> tuple[Stream, Shelf]:
        """A queue that nobody owns, and the shelf to give it back to."""
        shelf = self._shelves.setdefault((index, priority, *sorted(options.items())), {})
        stream = self._reuse(shelf, index) if shelf else None
        if stream is None:
            try:
                key = self._backend.create_stream(index, priority, **options)
            except DevStreamsError:
                if (stream := self._reclaim(shelf, index)) is None:
                    raise
            else:
                stream = self._backend.stream_for(key)
                self.created.append(stream)
        return stream, shelf

    def give_back(
        self, stream: Stream, shelf: Shelf, exiting: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        if exiting():  # This module's names may be gone.
            return
        key = stream._key
        # Torch's own `set_stream` keeps no reference, and no other thread can see its effect.
        note_drop(key, current=self._backend.get_stream(key[1]) == key)
        shelf[key[0]] = stream

    def _reclaim(self, shelf: Shelf, index: int) -> Stream | None:
        """At the backend's limit, streams in dead cycles or still busy are worth a short wait."""
        deadline = time.perf_counter() + _RECLAIM_SECONDS
        while True:
            late = time.perf_counter() > deadline
            gc.collect()  # Repeated, because it does nothing while another thread is collecting.
            if (stream := self._reuse(shelf, index)) is not None or late:
                return stream
            # Rather than fail, give up the streams that only an unseen block could go back to.
            forget_unsure(current := self._backend.get_stream(index))
            if current[0] == 0 and not local.blocks:
                local.selected.pop(current[1:], None)
            time.sleep(_RECLAIM_SECONDS / 100)

    def _reuse(self, shelf: Shelf, index: int) -> Stream | None:
        current = self._backend.get_stream(index)
        if current[0] == 0 and not local.blocks:
            forget_unsure(current)
        in_use = keys_in_use() | {current}
        with self._backend.polling():
            return _take_idle(shelf, in_use)


def _take_idle(shelf: Shelf, in_use: set[tuple[Any, ...]]) -> Stream | None:
    # The latest first: the allocator's cached blocks are on the streams used last.
    for stream in reversed(list(shelf.values())):
        if stream._key in in_use or stream._capturing() or not stream._idle():
            continue
        if shelf.pop(stream.stream_id, None) is not None:
            stream._reset()
            return stream
    return None
