"""Polls events in the background, to release memory and to start callbacks.

A driver's own callbacks are not used: one that needs the GIL can deadlock with the driver's lock.
"""

from __future__ import annotations

import atexit
import collections
import heapq
import itertools
import os
import queue
import time
from collections.abc import Callable
from typing import Any, TypeAlias

from devstreams._core import holds
from devstreams._core.daemon import Bell, Daemon
from devstreams._core.holds import Hold, Holds

# Someone who waits is answered within 2% of the time waited, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_FRACTION = 5e-5, 1e-3, 0.02
# Nobody waits for memory, and each look takes the GIL from the program.
_MEMORY_PAUSE = 0.01
# A program that keeps adding holds releases the earlier ones itself.
_TENDED_PAUSE = 0.05
# A busy program starves the monitor of the GIL, so at every this many holds it sweeps for itself.
_BACKLOG = 64


class Notice:
    """Calls `action` once `event` is done. `fn` is the callback that it stands for, if any."""

    __slots__ = ("_actions", "event", "fn")

    def __init__(self, event: Any, action: Callable[[], object], fn: object) -> None:
        #: None once the monitor has let go of it.
        self.event = event
        self.fn = fn
        self._actions = [action]  # So that only one thread can take it.

    def withdraw(self) -> Callable[[], object] | None:
        """The action, unless it has been taken already. Nobody else will call it."""
        self.fn = None
        try:
            return self._actions.pop()
        except IndexError:
            return None

    @property
    def is_wanted(self) -> bool:
        return bool(self._actions)


#: One stream's notices, as a heap in the order of their events: only the first is polled. An open
#: event is in no stream's order, so it has its own.
_Notices: TypeAlias = list[tuple[int, int, Notice]]


class Monitor:
    """Its two threads start on first use. Adding a duty takes no lock, so `__del__` may do it."""

    def __init__(self) -> None:
        self._new: collections.deque[Notice] = collections.deque()
        self._notices: dict[object, _Notices] = {}
        self._numbers = itertools.count()
        self._awaited_since = 0.0
        self._asleep = True
        self._stopped = False
        # Whether the program has swept for itself since the monitor did.
        self._tended = False
        self._alarm = Bell()
        self._callbacks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._last_calls: list[Callable[[], object]] = []
        self._poller = Daemon("devstreams-monitor", self._run)
        self._caller = Daemon("devstreams-callbacks", self._run_callbacks)

    def hold(self, kept: Holds, hold: Hold, sweep: bool) -> None:
        """Adds `hold`, and sees to its release. `sweep` first frees what can be freed."""
        try:
            # Before it joins, so that the monitor finds holds whenever it looks, and stays awake.
            if sweep or len(kept) % _BACKLOG == _BACKLOG - 1:
                self._tended = True
                holds.sweep(background=False)
        finally:
            kept.append(hold)
            holds.busy.add(kept)
        if self._asleep:
            self._wake()

    def notify(self, notice: Notice) -> None:
        """Calls its action, which must not block or raise, once its event is done or has failed."""
        self._awaited_since = time.perf_counter()
        self._new.append(notice)
        self._wake()

    def call(self, callback: Callable[[], object]) -> None:
        """Runs a user's callback on a thread of its own, where it delays only other callbacks."""
        if self._stopped:  # No thread may start at exit, so this one makes the call afterwards.
            self._last_calls.append(callback)
            return
        self._callbacks.put(callback)
        self._caller.start()

    def _wake(self) -> None:
        if not self._stopped:
            self._poller.start()
        self._alarm.ring()

    def _run(self) -> None:
        while not self._stopped:
            self._asleep = False
            # Waking this thread costs more than a small copy, so it stays up while holds come.
            quiet = not holds.busy
            pause: float | None = _TENDED_PAUSE if self._tended else _MEMORY_PAUSE
            self._tended = False
            self._sweep()
            if self._notices:
                pause = (time.perf_counter() - self._awaited_since) * _PAUSE_FRACTION
                pause = max(_SHORTEST_PAUSE, min(pause, _LONGEST_PAUSE))
            elif quiet:
                # Set before the last look, so that a hold added meanwhile rings the alarm.
                self._asleep = True
                pause = _MEMORY_PAUSE if holds.busy else None
            self._alarm.wait(pause)

    def _run_callbacks(self) -> None:
        while (callback := self._callbacks.get()) is not None:
            callback()
            del callback

    def _sweep(self) -> None:
        holds.sweep(background=True)
        while self._new:
            notice = self._new.popleft()
            event = notice.event
            notices = self._notices.setdefault(event if event._is_open else event._stream, [])
            if len(notices).bit_count() == 1:  # Withdrawn ones may be stuck behind the first.
                notices[:] = sorted(entry for entry in notices if entry[2].is_wanted)
            heapq.heappush(notices, (event._serial, next(self._numbers), notice))
        for key, notices in list(self._notices.items()):
            stream = notices[0][2].event._stream
            holds.move_to_device_of(stream)
            with stream._backend.polling():
                while notices and self._advance(notices):
                    heapq.heappop(notices)
            if not notices:
                del self._notices[key]

    def _advance(self, notices: _Notices) -> bool:
        """Finishes the first notice of a stream, if its event is done or nobody waits any more."""
        while True:
            serial, number, notice = notices[0]
            event = notice.event
            if event._serial == serial:
                break
            heapq.heapreplace(notices, (event._serial, number, notice))  # It has a stand-in now.
        if notice.is_wanted and (not holds.is_over(event) or notice.event is not event):
            return False
        notice.event = None
        if action := notice.withdraw():
            action()
        return True

    def _stop(self) -> None:
        """A thread that is inside torch when the interpreter ends aborts the process."""
        self._stopped = True
        self._alarm.ring()
        self._poller.join()
        self._sweep()
        self._callbacks.put(None)
        self._caller.join()
        for callback in self._last_calls:
            callback()

    def _restart_in_child(self) -> None:
        # The parent's events are kept: destroying one needs the driver, which a child lacks.
        inherited = vars(self).copy(), [list(kept) for kept in holds.busy]
        for kept in holds.busy:
            kept.clear()
        Monitor.__init__(self)
        self._inherited = inherited


monitor = Monitor()
atexit.register(monitor._stop)
os.register_at_fork(after_in_child=monitor._restart_in_child)
