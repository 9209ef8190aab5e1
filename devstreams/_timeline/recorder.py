"""Puts a pair of timing events around each piece of work that the observer hook reports."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from devstreams._core.event import Event
from devstreams._core.finalizers import PerThread
from devstreams._core.observer import Observer
from devstreams._core.stream import Stream

# With this many spans pending, the finished ones are read, which frees their events.
_BACKLOG = 256


class Span(NamedTuple):
    """A stretch of work in `Timeline.spans`: its `stream`, `name`, `start` and `end`.

    The times are in milliseconds from the start of the first span.
    """

    stream: Stream
    name: str
    start: float
    end: float


class _Open:
    """A scope or a call that has begun. `since` is None while it is not being timed."""

    def __init__(self, stream: Stream, name: str) -> None:
        self.stream = stream._shared  # The caller's object would keep the queue from being reused.
        self.name = name
        self.since: Event | None = None


class _ThreadSpans(threading.local):
    #: How many copies and launches this thread is inside.
    calls = 0

    @PerThread
    def open(self) -> list[_Open]:
        return []


class Recorder(Observer[Stream]):
    """A scope is timed only while its stream is not waiting and its thread is not in another's."""

    def __init__(self) -> None:
        self._thread = _ThreadSpans()
        self._pending: collections.deque[tuple[_Open, Event, Event]] = collections.deque()
        self._spans: list[Span] = []
        self._reading = threading.Lock()
        # Two devices share no clock, so each one's first event is placed by the host's.
        self._origins: dict[torch.device, tuple[Event, float]] = {}
        self._created = time.perf_counter()

    def entered(self, stream: Stream, label: str) -> None:
        if not self._thread.calls:
            self._thread.open.append(_Open(stream, label))
            self._time(stream)

    def left(self, stream: Stream) -> None:
        scopes = self._thread.open
        mine = [scope for scope in scopes if scope.stream._key == stream._key]
        if self._thread.calls or not mine:  # The scope may be older than the timeline.
            return
        self._stop(mine[-1:])
        scopes.remove(mine[-1])
        self._resume()

    def began(
        self, stream: Stream, name: str, reads: Sequence[object], writes: Sequence[object]
    ) -> None:
        self.entered(stream, name)
        self._thread.calls += 1

    def ended(self, stream: Stream) -> None:
        if self._thread.calls:
            self._thread.calls -= 1
            self.left(stream)

    def stalling(self, stream: Stream) -> None:
        self._stop([scope for scope in self._thread.open if scope.stream._key == stream._key])

    def waited(self, stream: Stream, event: torch.Event) -> None:
        self._resume()

    def followed(self, stream: Stream, other: Stream) -> None:
        self._resume()

    def close(self) -> None:
        """Ends the spans of the scopes that this thread is still in."""
        self._stop(self._thread.open)
        self._thread = (
            _ThreadSpans()
        )  # No thread will report the end of a scope that is still open.

    def spans(self) -> list[Span]:
        """Waits for the work of the spans that have ended."""
        with self._reading:
            self._read(wait=True)
            return list(self._spans)

    def _resume(self) -> None:
        if self._thread.open:
            self._time(self._thread.open[-1].stream)

    def _time(self, stream: Stream) -> None:
        """Times this thread's scopes on `stream`, and no others."""
        scopes = self._thread.open
        self._stop([scope for scope in scopes if scope.stream._key != stream._key])
        idle = [scope for scope in scopes if scope.since is None]
        if starting := [scope for scope in idle if scope.stream._key == stream._key]:
            now = self._mark(stream)
            for scope in starting:
                scope.since = now

    def _stop(self, scopes: Sequence[_Open]) -> None:
        ends: dict[Stream, Event | None] = {}
        for scope in scopes:
            since, scope.since = scope.since, None
            if since is None:
                continue
            if scope.stream not in ends:
                ends[scope.stream] = self._mark(scope.stream)
            if (end := ends[scope.stream]) is not None:
                self._pending.append((scope, since, end))
        if len(self._pending) >= _BACKLOG and self._reading.acquire(blocking=False):
            try:
                self._read(wait=False)
            finally:
                self._reading.release()

    def _mark(self, stream: Stream) -> Event | None:
        """Nothing runs in a graph capture, so there is no time to take."""
        if stream._capturing():
            return None
        event: Event = stream._backend.event_class(stream.device, enable_timing=True)
        event.record(stream)
        if stream.device not in self._origins:
            self._origins[stream.device] = event, (time.perf_counter() - self._created) * 1e3
        return event

    def _read(self, *, wait: bool) -> None:
        # Through the primitives, so that `check_races` does not take these for the program's waits.
        while self._pending:
            scope, since, end = self._pending[0]
            origin, offset = self._origins[scope.stream.device]
            if wait:
                origin._block()
                end._block()
            with scope.stream._backend.polling():
                if not (origin._done() and end._done()):
                    return
                start = offset + _between(origin, since)
                self._spans.append(
                    Span(scope.stream, scope.name, start, start + _between(since, end))
                )
            self._pending.popleft()


def _between(start: Event, end: Event) -> float:
    return start._between(start._twin, end._twin)
