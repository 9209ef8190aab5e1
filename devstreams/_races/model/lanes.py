"""The streams that a check has met, and the waits between them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

from devstreams._core import registry
from devstreams._core.errors import BackendUnavailableError
from devstreams._core.stream import Stream
from devstreams._races.model.order import Clock, Lane, reach
from devstreams._races.model.sites import Sites
from devstreams.backends.base import Backend, Key, Tracer


class Place(NamedTuple):
    """A device that has a backend."""

    device: torch.device
    backend: Backend
    number: int
    tracer: Tracer
    is_cpu: bool


class ThreadChecks(threading.local):
    #: How many of our own copies and launches this thread is inside.
    hidden = 0
    #: How many `check_races` statements it is inside.
    checks = 0
    #: Whether its operators are being checked.
    checked = False
    #: Whether that ends with those. A thread that starts under a check is checked throughout.
    for_checks = False
    #: Its profile function, where that stands in for `sys.monitoring`.
    profile: Any = None


class Lanes:
    """Tracers call the methods that take `lock`, from any thread."""

    def __init__(self, hook_function: Callable[..., None]) -> None:
        # Re-entrant, because a garbage collection can join a branch at any point.
        self.lock = threading.RLock()
        self.thread = ThreadChecks()
        self._hook_function = hook_function
        self.sites = Sites()
        self.places: dict[torch.device, Place | None] = {}
        self._tracers: dict[Backend, Tracer] = {}
        self._by_key: dict[Key, Lane] = {}
        self._by_handle: dict[tuple[torch.device, int], Lane] = {}
        # The keys are addresses, so a dead event's entry is soon overwritten.
        self._points: dict[int, Clock] = {}
        self.place(torch.device("cpu"))

    def place(self, device: torch.device) -> Place | None:
        """No accelerator is touched before the program uses it, so the check starts none."""
        if device not in self.places:
            try:
                backend, index = registry.resolve(device)
            except (ValueError, BackendUnavailableError):
                self.places[device] = None
                return None
            if backend not in self._tracers:
                self._tracers[backend] = backend.tracer
                self._tracers[backend].start(self)
            tracer, is_cpu = self._tracers[backend], backend.is_host
            self.places[device] = Place(backend.devices[index], backend, index, tracer, is_cpu)
        return self.places[device]

    def close(self) -> None:
        for tracer in self._tracers.values():
            tracer.stop()

    def at(self, device: torch.device, handle: int) -> Lane:
        lane = self._by_handle.get((device, handle))
        return lane or self._by_handle.setdefault((device, handle), Lane(device))

    def of(self, stream: Stream) -> Lane:
        lane = self._by_key.get(stream._key)
        if lane is None:
            self.place(stream.device)
            lane = self._by_key[stream._key] = self.at(stream.device, stream._native)
            lane.stream = lane.stream or stream._shared
        return lane

    def current(self, place: Place) -> Lane:
        key = place.backend.get_stream(place.number)
        return self._by_key.get(key) or self.of(place.backend.stream_for(key))

    def key(self, event: torch.Event) -> int:
        place = self.places.get(event.device)
        return id(event) if place is None else place.tracer.event_key(event)

    def record(self, key: int, lane: Lane) -> None:
        with self.lock:
            self._points[key] = lane.now()

    def wait(self, key: int, lane: Lane) -> None:
        with self.lock:
            lane.follow(self._points.get(key, {}))

    # A `TraceLog`

    def recorded(self, event: int, device: torch.device, handle: int) -> None:
        self.record(event, self.at(device, handle))

    def waited(self, event: int, device: torch.device, handle: int) -> None:
        self.wait(event, self.at(device, handle))

    def stream_done(self, device: torch.device, handle: int) -> None:
        self.lane_done(self.at(device, handle))

    def after_each_call(self, function: Any, hook: Callable[[FrameType], None]) -> None:
        self._hook_function(function, end=hook)

    def mute(self, file: str) -> None:
        self.sites.mute(file)

    def skip(self, folder: str) -> None:
        self.sites.skip(folder)

    def forget(self, event: int) -> None:
        self._points.pop(event, None)

    def event_done(self, event: int) -> None:
        self._reach(self._points.get(event, {}))

    def lane_done(self, lane: Lane) -> None:
        self._reach(lane.now())

    def device_done(self, device: torch.device) -> None:
        for lane in list(self._by_handle.values()):
            if lane.device == device:
                self.lane_done(lane)

    def _reach(self, clock: Clock) -> None:
        # A copy that blocks the host today does not promise to.
        if not self.thread.hidden:
            with self.lock:
                reach(clock)
