"""Protects the memory of work that is queued again and again, at a fixed cost each time."""

from __future__ import annotations

from devstreams._core.containers import Memory
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.holds import Hold
from devstreams._core.lifetime import announce, hold
from devstreams._core.observer import observers
from devstreams._core.sentries import sentry_of
from devstreams._core.stream import Stream


class Standing:
    """Keeps `memory` until its owner has dropped it, and its last work on `stream` is done.

    It is for work outside a graph capture, on storages that have not been given other memory.
    """

    def __init__(self, stream: Stream, memory: Memory) -> None:
        self._stream, self._memory = stream._shared, memory
        # The sentries refer to this, so it must not refer to their storages.
        self._latest = Hold(None, 1, None)
        for storage in memory:
            sentry = sentry_of(storage)
            if sentry.pinned and stream._key not in sentry.announced:
                announce(stream, storage, sentry)
            sentry.holds[self._latest] = self._stream, self._latest

    def renew(self, done: Event) -> None:
        """The work has been queued once more, and `done` comes after it."""
        self._latest.event, self._latest.objects = done, ()
        done._duties.append(self._latest)
        hold(self._stream, self, done)
        for observer in observers:
            observer.protected(self._stream, self._memory)

    @eager
    def __del__(self) -> None:
        for storage in self._memory:
            sentry_of(storage).holds.pop(self._latest, None)
