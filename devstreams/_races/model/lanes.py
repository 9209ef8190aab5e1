"""The streams that a check has met, and the waits between them."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple, cast

import torch

from devstreams._core import registry
from devstreams._core.errors import BackendUnavailableError
from devstreams._core.stream import Stream
from devstreams._races.capture.calls import CallWatch
from devstreams._races.model.order import Clock, Lane, reach
from devstreams._races.model.sites import Sites
from devstreams.backends.base.backend import Backend, Key
from devstreams.backends.base.tracing import Tracer


class Place(NamedTuple):
    """A device that has a backend."""

    device: torch.device
    backend: Backend
    number: int
    tracer: Tracer
    is_cpu: bool


class ThreadState(threading.local):
    #: How many of our own copies and launches this thread is inside.
    hidden = 0
    #: How many `check_races` blocks it is inside.
    blocks = 0
    #: Whether its operators are being checked.
    checked = False
    #: Whether that ends with its blocks. A thread that starts under a check is checked throughout.
    for_blocks = False
    #: Its profile function, where that stands in for `sys.monitoring`.
    profile: Any = None


class Lanes:
    """Tracers call the methods that take `lock`, from any thread."""

    def __init__(self, calls: CallWatch) -> None:
        # Re-entrant, because a garbage collection can join a branch at any point.
        self.lock = threading.RLock()
        self.thread = ThreadState()
        self.calls = calls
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
                self._tracers[backend] = _tracer_of(backend)
                self._tracers[backend].start(self)
            tracer, is_cpu = self._tracers[backend], device.type == "cpu"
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

    def key(self, point: object) -> int:
        """The number for an event or a branch."""
        device = point.device if isinstance(point, torch.Event) else None
        place = None if device is None else self.places.get(device)
        return id(point) if place is None else place.tracer.event_key(point)

    def record(self, key: int, lane: Lane) -> None:
        with self.lock:
            self._points[key] = lane.now()

    def wait(self, key: int, lane: Lane) -> None:
        with self.lock:
            lane.follow(self._points.get(key, {}))

    def forget(self, key: int) -> None:
        self._points.pop(key, None)

    def event_done(self, key: int) -> None:
        self._reach(self._points.get(key, {}))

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


def _tracer_of(backend: Backend) -> Tracer:
    try:
        return cast("Tracer", backend._part("tracing", "Tracer"))
    except ModuleNotFoundError as error:
        if error.name != f"{backend.package}.tracing":
            raise
        return Tracer(backend)
