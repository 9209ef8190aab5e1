"""Watches events in the background, to release memory and to start callbacks.

A driver's own callbacks are not used: one that needs the GIL can deadlock with the driver's lock.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import heapq
import itertools
import os
import queue
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from devstreams._core.daemon import Bell, Daemon
from devstreams._core.holds import Holds, is_over

if TYPE_CHECKING:
    from devstreams._core.event import Event
    from devstreams._core.stream import Stream

# Someone who waits is answered within 2% of the time waited, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_FRACTION = 5e-5, 1e-3, 0.02
# Nobody waits for memory, and each look takes the GIL from the program.
_MEMORY_PAUSE = 0.01
# A program that keeps adding holds releases the earlier ones itself.
_TENDED_PAUSE = 0.05


class Watch:
    """Calls `action` once `event` is done."""

    __slots__ = ("action", "event")

    def __init__(self, event: Event, action: Callable[[], object]) -> None:
        self.event = event
        self.action = action


Lane = list[tuple[int, int, Watch]]


class Monitor:
    """Its two threads start on first use. Adding a watch takes no lock, so `__del__` may do it."""

    def __init__(self) -> None:
        self._holds = Holds()
        self._new: collections.deque[Watch] = collections.deque()
        # For each stream, a heap of watches in the order of their events: only the first is polled.
        self._lanes: dict[Stream, Lane] = {}
        self._numbers = itertools.count()
        self._awaited_since = 0.0
        self._asleep = True
        self._stopped = False
        self._alarm = Bell()
        self._callbacks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._last_calls: list[Callable[[], object]] = []
        self._watcher = Daemon("devstreams-monitor", self._run)
        self._caller = Daemon("devstreams-callbacks", self._run_callbacks)

    def hold(self, event: Event, held: object, sweep: bool = False) -> None:
        """Keeps `held` alive until a new `event` is done. `sweep` first frees what it can."""
        self._holds.add(event, held, sweep)
        if self._asleep:
            self._wake()

    def notify(self, event: Event, action: Callable[[], object]) -> None:
        """Calls `action`, which must not block or raise, once `event` is done or has failed."""
        self._awaited_since = time.perf_counter()
        watch = Watch(event, action)
        if event._watches is None:
            event._watches = set()
        event._watches.add(watch)
        self._new.append(watch)
        self._wake()

    def call(self, callback: Callable[[], object]) -> None:
        """Runs a user's callback on a thread of its own, where it delays only other callbacks."""
        if self._stopped:  # No thread may start at exit, so this one makes the call afterwards.
            self._last_calls.append(callback)
            return
        self._callbacks.put(callback)
        self._caller.start()

    def hand_over(self, event: Event) -> None:
        """Moves the duties of an event that is about to be recorded again to a stand-in."""
        stream = event._recorded_on()
        if stream._capturing():  # A stand-in could never be polled.
            with stream._backend.polling():
                event._block(float("inf"))
            stream = stream._backend.default(stream.device_index)
        watches, event._watches = event._watches or set(), None
        stand_in = type(event)._after(stream)
        stand_in._watches = watches
        for watch in watches.copy():
            watch.event = stand_in
        if (held := event._held) is not None:
            self.hold(stand_in, held)
            event._held = None

    def _wake(self) -> None:
        if not self._stopped:
            self._watcher.start()
        self._alarm.ring()

    def _run(self) -> None:
        while not self._stopped:
            self._asleep = False
            # Waking this thread costs more than a small copy, so it stays up while holds come.
            quiet = not self._holds
            pause: float | None = _TENDED_PAUSE if self._holds.tended else _MEMORY_PAUSE
            self._sweep()
            if self._lanes:
                pause = (time.perf_counter() - self._awaited_since) * _PAUSE_FRACTION
                pause = max(_SHORTEST_PAUSE, min(pause, _LONGEST_PAUSE))
            elif quiet:
                # Set before the last look, so that a watch added meanwhile rings the alarm.
                self._asleep = True
                pause = _MEMORY_PAUSE if self._holds else None
            self._alarm.wait(pause)

    def _run_callbacks(self) -> None:
        while (callback := self._callbacks.get()) is not None:
            callback()
            del callback

    def _sweep(self) -> None:
        self._holds.sweep(background=True)
        while self._new:
            self._file(self._new.popleft())
        for stream, lane in list(self._lanes.items()):
            # A new thread is on device 0, and would create a context there.
            with contextlib.suppress(RuntimeError):
                stream._backend.exchange_device(stream.device_index)
            with stream._backend.polling():
                while lane and self._advance(lane):
                    heapq.heappop(lane)
            if not lane:
                del self._lanes[stream]

    def _file(self, watch: Watch) -> None:
        lane = self._lanes.setdefault(watch.event._recorded_on(), [])
        heapq.heappush(lane, (watch.event._serial, next(self._numbers), watch))

    def _advance(self, lane: Lane) -> bool:
        """Finishes the first watch of a lane, if its event is done."""
        while (serial := lane[0][2].event._serial) != lane[0][0]:  # It has a later stand-in now.
            heapq.heapreplace(lane, (serial, *lane[0][1:]))
        watch = lane[0][2]
        event = watch.event
        if not is_over(event) or watch.event is not event:
            return False
        if event._watches is not None:
            event._watches.discard(watch)
        watch.action()
        return True

    def _stop(self) -> None:
        """A thread that is inside torch when the interpreter ends aborts the process."""
        self._stopped = True
        self._alarm.ring()
        self._watcher.join()
        self._sweep()
        self._callbacks.put(None)
        self._caller.join()
        for callback in self._last_calls:
            callback()

    def _restart_in_child(self) -> None:
        # The parent's events are kept: destroying one needs the driver, which a child lacks.
        inherited = vars(self).copy()
        Monitor.__init__(self)
        self._inherited = inherited


monitor = Monitor()
atexit.register(monitor._stop)
os.register_at_fork(after_in_child=monitor._restart_in_child)
