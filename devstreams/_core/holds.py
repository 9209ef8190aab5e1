"""Objects that are kept alive until an event is done. Every pinned copy adds one."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from devstreams._core.event import Event
    from devstreams.backends.base.backend import Key

# A busy program starves the monitor of the GIL, so after this many holds it sweeps for itself.
_BACKLOG = 64


class Holds:
    """An event carries what it holds, and waits in its stream's lane for a sweep.

    Adding takes no lock, so `__del__` may do it.
    """

    def __init__(self) -> None:
        self._lanes: dict[Key, collections.deque[Event]] = {}
        self._sweeping = threading.Lock()
        #: Whether the program has swept for itself since the monitor did.
        self.tended = False

    def __bool__(self) -> bool:
        return any(list(self._lanes.values()))

    def add(self, event: Event, held: object, sweep: bool) -> None:
        """`event` must be new, so that each lane is in the order of its stream."""
        key = event._stream._key  # type: ignore[union-attr]
        lane = self._lanes.get(key)
        if lane is None:  # A `defaultdict` would replace one that a collection has just added.
            lane = self._lanes.setdefault(key, collections.deque())
        event._held = held, event._held
        # Before the event joins, so that the monitor finds the lane in use and stays awake.
        try:
            if (sweep or len(lane) >= _BACKLOG) and not self._sweeping.locked():
                self.sweep(background=False)
        finally:
            lane.append(event)

    def sweep(self, *, background: bool) -> None:
        """Releases all that can be. In the `background` it changes the thread's device."""
        self.tended = not background
        for key, lane in self._lanes.copy().items():  # A collection can add a lane inside `list`.
            if lane:
                self._release(key, lane, background=background)

    def _release(self, key: Key, lane: collections.deque[Event], *, background: bool) -> None:
        """On the program's own thread Ctrl-C can end it anywhere, so no step loses an event."""
        # It is freed on return, outside the lock: freeing memory gives up the GIL.
        finished: list[object] = []
        with self._sweeping:
            # An event that was recorded again has handed over what it held, and may have moved.
            _trim(lane, lambda event: False, finished)
            if not lane or (stream := lane[0]._recorded_on())._key != key:
                return
            with contextlib.suppress(RuntimeError):
                if background:  # A new thread is on device 0, and would create a context there.
                    stream._backend.exchange_device(stream.device_index)
                # Freeing pinned memory records events on its streams, which a capture swallows.
                if stream._lender is None and stream._capturing():
                    return
            with stream._backend.polling():
                _trim(lane, is_over, finished)


def _trim(
    lane: collections.deque[Event], over: Callable[[Event], bool], finished: list[object]
) -> None:
    """Apart from `_release`: on Python 3.13, Ctrl-C in a loop can skip a `with` block's exit."""
    while lane and ((event := lane[0])._held is None or over(event)):
        finished.append(event._held)
        event._held = None
        lane.popleft()


def is_over(event: Event) -> bool:
    """A device that has failed finishes nothing more. Whoever waits for the event is told."""
    try:
        return event._done()
    except RuntimeError:
        return True
