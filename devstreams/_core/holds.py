"""Objects that are kept alive for queued work, in the order of their stream.

Nothing here takes a lock, and each step can be repeated. So `__del__` may call it, Ctrl-C may end
it anywhere, and several threads may release at once.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from devstreams.backends.base import EventPrimitives, StreamPrimitives

#: Numbers that are taken just before a record. So the work that was queued on a stream before one
#: number was taken comes before every record there that has a higher number.
serials = itertools.count(1)


class Hold:
    """Keeps `objects` alive for the work before an event's record."""

    __slots__ = ("event", "objects", "serial")

    def __init__(self, event: EventPrimitives, serial: int, objects: Any) -> None:
        #: None once it has been released. If it is recorded again, a stand-in takes its place.
        self.event: EventPrimitives | None = event
        self.serial = serial
        self.objects = objects


class Holds(collections.deque[Hold]):
    """The holds of one queue, oldest first."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, stream: StreamPrimitives) -> None:
        super().__init__()
        self.stream = stream

    def add(self, hold: Hold) -> None:
        self.append(hold)
        busy.add(self)

    def release(self, may_go: Callable[[Hold], bool]) -> None:
        """Lets go of the oldest holds, for as long as `may_go` says so."""
        while self:
            try:
                hold = self[0]
            except IndexError:  # Another thread has just taken the last.
                return
            if hold.event is not None and not may_go(hold):
                return
            hold.event = hold.objects = None
            with contextlib.suppress(ValueError):
                self.remove(hold)

    def release_finished(self, may_go: Callable[[Hold], bool] | None = None) -> None:
        """Lets go of what the device is done with. By default the driver is asked which that is."""
        stream = self.stream
        with contextlib.suppress(RuntimeError):
            # Freeing pinned memory records events on its streams, which a capture swallows.
            if stream._lender is None and stream._capturing():
                return
        with stream._backend.polling():
            self.release(may_go or _is_finished)


#: Every `Holds` that is not empty, and some that have just been emptied.
busy: set[Holds] = set()


def sweep(*, background: bool) -> None:
    """Releases all that can be. In the `background` it changes the thread's device."""
    for holds in busy.copy():
        if holds:
            if background:
                move_to_device_of(holds.stream)
            holds.release_finished()
        if not holds:
            busy.discard(holds)
            if holds:  # It was added to meanwhile.
                busy.add(holds)


def move_to_device_of(stream: StreamPrimitives) -> None:
    """For a thread of ours. It starts on device 0, and would create a context there."""
    with contextlib.suppress(RuntimeError):
        stream._backend.exchange_device(stream.device_index)


def _is_finished(hold: Hold) -> bool:
    event = hold.event
    return event is None or (is_over(event) and hold.event is event)


def is_over(event: EventPrimitives) -> bool:
    """A device that has failed finishes nothing more. Whoever waits for the event is told."""
    try:
        return event._done()
    except RuntimeError:
        return True
