"""Objects that are kept alive for queued work, in the order of their stream.

Nothing here takes a lock, and each step can be repeated. So `__del__` may call it, Ctrl-C may end
it anywhere, and several threads may release at once.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from typing import Any

from devstreams.backends.base import EventPrimitives, StreamPrimitives

#: Numbers that are taken just before a record. So the work that was queued on a stream before one
#: number was taken comes before every record there that has a higher number.
serials = itertools.count(1)


class Hold:
    """Keeps `objects` alive for the work before an event's record."""

    __slots__ = ("bytes_so_far", "event", "objects", "serial")

    #: Where bytes are counted: those of this hold, and of all before it in its queue.
    bytes_so_far: int

    def __init__(self, event: EventPrimitives | None, serial: int, objects: Any) -> None:
        #: If it is recorded again, a stand-in takes its place.
        self.event = event
        self.serial = serial
        #: None once they have been released.
        self.objects = objects

    def pass_to(self, stream: Any) -> None:
        """`stream` has waited for the work, and takes over the care of the objects."""
        raise NotImplementedError


class Holds(collections.deque[Hold]):
    """The holds of one queue, oldest first."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, stream: StreamPrimitives) -> None:
        super().__init__()
        self.stream = stream
        self.bytes_so_far = 0

    def release(self, serial: int, waiter: StreamPrimitives | None = None) -> None:
        """Lets go of the holds up to `serial`, whose work is done or was waited for by `waiter`."""
        while self:
            try:
                hold = self[0]
                if hold.serial > serial and hold.event is not None:
                    return
                if waiter is not None:
                    hold.pass_to(waiter)
                hold.event = hold.objects = None
                self.remove(hold)
            except (IndexError, ValueError):  # Another thread has just taken it.
                continue

    def release_finished(self, serial: int | None = None) -> None:
        """Lets go of what the device is done with. Without a `serial`, the driver is asked."""
        stream = self.stream
        try:
            # Freeing pinned memory records events on its streams, which a capture swallows.
            if stream._lender is None and stream._capturing():
                return
        except RuntimeError:
            pass
        # Freeing another library's pinned memory would otherwise break a capture elsewhere.
        with stream._backend.polling():
            self.release(self._last_finished() if serial is None else serial)

    def _last_finished(self) -> int:
        """The serial of the last hold that is done, by bisection. Usually all are."""
        finished, low, high = 0, 0, len(self)
        position = high - 1
        while low < high:
            try:
                hold = self[position]
            except IndexError:
                break
            event = hold.event
            if event is not None and is_over(event) and hold.event is event:
                finished, low = hold.serial, position + 1
            elif event is None:  # Another thread is releasing it, or was until Ctrl-C came.
                break
            else:
                high = position
            position = (low + high) // 2
        return finished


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


def is_over(event: EventPrimitives) -> bool:
    """A device that has failed finishes nothing more. Whoever waits for the event is told."""
    try:
        return event._done()
    except RuntimeError:
        return True
