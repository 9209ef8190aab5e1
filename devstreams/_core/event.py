"""`Event`: the one completion handle, and a `torch.Event`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, cast

import torch
from typing_extensions import Self

from devstreams._core import registry
from devstreams._core.arguments import describe
from devstreams._core.eager import eager, refuse_tracing
from devstreams._core.errors import DevStreamsError
from devstreams._core.monitor import monitor
from devstreams._core.observer import observers
from devstreams._core.stream import Stream, StreamLike, as_stream
from devstreams._core.waiting import check_host_wait, poll, timed_out
from devstreams.backends.base.backend import Backend, DeviceLike, names_an_index

if TYPE_CHECKING:
    from devstreams._core.monitor import Watch

_log = logging.getLogger("devstreams")
_allocate = torch.Event.__new__
_serials = itertools.count()
_TURNS_SECONDS = 1e-3
_NEVER_RECORDED = "the event has never been recorded, so waiting for it would order nothing"


class Event(torch.Event):
    """A point in a stream's work. Without a device index, the first `record` chooses the device."""

    # Every event sets these. The rest are in a dictionary, which most events never need.
    __slots__ = (
        "__dict__", "_backend", "_captured", "_finished", "_held", "_index", "_serial", "_stream",
    )  # fmt: skip

    _backend: Backend
    # Where and in which order it was last recorded, and whether that went into a graph.
    _stream: Stream | None
    _serial: int
    _captured: bool
    # The serial of the last record that the host saw done. The driver is not asked about it again.
    _finished: int
    _index: int | None
    # What is kept alive until it is done.
    _held: object
    # Torch's `elapsed_time` refuses subclasses, so a plain event beside this one keeps the time.
    _clock: Any = None
    _watches: set[Watch] | None = None
    # Whether `_past` made it.
    _lazy = False

    @eager
    def __new__(cls, device: DeviceLike = None, enable_timing: bool = False) -> Self:
        backend, index = registry.resolve(device)
        if not isinstance(enable_timing, bool):
            raise TypeError(f"enable_timing must be True or False, not {describe(enable_timing)}")
        kind: Any = cls if issubclass(cls, backend.event_class) else backend.event_class
        if not issubclass(kind, cls):
            raise TypeError(f"{cls.__name__} must derive from {kind.__name__}, its backend's class")
        self: Self = _allocate(kind, backend.devices[index])
        self._backend, self._stream, self._held = backend, None, None
        self._captured, self._serial, self._finished = False, -1, -1
        self._index = index if names_an_index(device) else None
        if enable_timing:
            self._clock = self._new_clock(backend.devices[index])
        return self

    @classmethod
    def _after(cls, stream: Stream, spare: Self | None = None) -> Self:
        """An event, recorded on `stream`, of which no observer is told.

        It is new, unless the caller has a finished one to `spare` that fits the device.
        """
        backend, index = stream._backend, stream._key[1]
        if spare is None or spare._index != index:
            self = _allocate(cls, backend.devices[index])
        else:
            self = spare
        stream._record(self)
        self._backend, self._stream, self._index = backend, stream._shared, index
        self._held = None
        self._serial = next(_serials)
        self._captured = stream._capturing()
        self._finished = -1
        return self

    @classmethod
    def _past(cls, stream: Stream) -> Self:
        """An event for work on `stream` that the host has seen end, which needs no driver."""
        backend, index = stream._backend, stream._key[1]
        self = _allocate(cls, backend.devices[index])
        self._backend, self._stream, self._index = backend, stream._shared, index
        self._held, self._captured, self._lazy = None, False, True
        self._serial = self._finished = next(_serials)
        return self

    @property
    def event_id(self) -> int:  # type: ignore[override]
        """The native handle, as in torch."""
        if self._lazy and not super().event_id and not (stream := self._recorded_on())._capturing():
            stream._record(self)
        return super().event_id

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        if self._index is not None:
            return self._backend.devices[self._index]
        return torch.device(self._backend.device_type)

    def __eq__(self, other: object) -> bool:
        if other is not self:
            return NotImplemented
        refuse_tracing(self)
        return True

    def __hash__(self) -> int:
        return id(self) >> 4

    def __repr__(self) -> str:
        place = "not recorded" if self._stream is None else f"on {self._stream!r}"
        return f"<Event for {self.device}, {place}>"

    def _target(self, stream: StreamLike | None, index: int) -> Stream:
        if stream is None:
            return self._backend.current(index)
        target = stream if isinstance(stream, Stream) else as_stream(stream)
        if target._backend is not self._backend:
            target._check_event(self)
        return target

    @eager
    def record(self, stream: StreamLike | None = None) -> None:
        """Marks the end of the work now on `stream`, by default the device's current stream."""
        index = self._index
        target = self._target(stream, -1 if index is None else index)
        if index is None:
            self._index = target._key[1]
        elif index != target._key[1]:
            raise ValueError(f"the event is for {self.device}, but the stream is {target!r}")
        if self._watches or self._held is not None:
            monitor.hand_over(self)
        if self._clock is not None:
            target._record(self._clock)
        target._record(self)
        self._stream = target._shared
        self._serial = next(_serials)
        self._captured = target._capturing()
        for observer in observers:
            observer.recorded(target, self)

    @eager
    def wait(self, stream: StreamLike | None = None) -> None:
        """Makes later work on `stream`, by default the current one, wait for this event."""
        target = self._target(stream, -1)
        source = self._recorded_on()
        for observer in observers:
            observer.stalling(target)
        target._wait(self)
        for observer in observers:
            observer.waited(target, self)
        if stream is None and target._key[1] != source._key[1]:
            # Operators on that device's tensors run on its own current stream.
            self.wait(self._backend.current(source._key[1]))

    @staticmethod
    def _wait_for_foreign(event: torch.Event, stream: Stream) -> None:
        # Until it is recorded, a vendor's event has no device and a generic one has no index.
        if event.device is None or event.device.index is None:
            raise DevStreamsError(_NEVER_RECORDED)
        stream._wait_foreign(event)

    @eager
    def query(self) -> bool:
        """Whether the work is done. As in torch, an event that was never recorded is done."""
        serial = self._serial
        if (serial == self._finished and not observers) or self._stream is None:
            return True
        if self._captured:
            check_host_wait(self._stream, None, captured=True)
        with self._backend.polling():
            if not self._done():
                return False
        self._reached(serial)
        return True

    @eager
    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for the work, or raises `TimeoutError` after `timeout` seconds."""
        serial = self._serial
        self._block(check_host_wait(self._recorded_on(), timeout, self._captured))
        self._reached(serial)

    @eager
    def elapsed_time(self, end: torch.Event) -> float:
        """Milliseconds from this event to `end`, after waiting for both."""
        if not isinstance(end, Event):
            raise TypeError(f"end must be a devstreams.Event, not {describe(end)}")
        if self._clock is None or end._clock is None:
            raise ValueError("both events must be made with enable_timing=True")
        if self._recorded_on().device != end._recorded_on().device:
            raise ValueError(f"the events are on two devices, {self.device} and {end.device}")
        self.synchronize()
        end.synchronize()
        return self._until(end)

    @eager
    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Calls `fn(event)` on our callback thread once the work is done, or has failed.

        An exception that `fn` raises is logged to the `devstreams` logger.
        """
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {describe(fn)}")
        check_host_wait(self._recorded_on(), None, self._captured)
        monitor.notify(self, functools.partial(monitor.call, functools.partial(self._report, fn)))

    def _report(self, fn: Callable[[Self], object]) -> None:
        for observer in observers:
            observer.reached(self)
        try:
            fn(self)
        except BaseException:  # Even SystemExit must not end the thread that others share.
            _log.exception("the callback %r of %r failed", fn, self)

    def __await__(self) -> Generator[Any, None, None]:
        """Waits without blocking the asyncio loop. Cancelling stops the wait, not the work."""
        check_host_wait(self._recorded_on(), None, self._captured)
        # Waking another thread and being woken by it takes longer than a short copy does.
        deadline = time.perf_counter() + _TURNS_SECONDS
        while not self.query():
            if time.perf_counter() < deadline:
                yield  # The loop's other tasks take a turn.
            else:
                yield from self._future()
                self.query()  # It raises if the work failed.
                return

    def _future(self) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()

        def resolve() -> None:
            if not future.cancelled():
                future.set_result(None)

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(resolve)

        monitor.notify(self, wake)
        return future

    def _recorded_on(self) -> Stream:
        if self._stream is None:
            raise DevStreamsError(_NEVER_RECORDED)
        return self._stream

    def _reached(self, serial: int) -> None:
        self._raise_failure()
        self._finished = serial
        for observer in observers:
            observer.reached(self)

    # The primitives that a backend's class may override.

    def _done(self) -> bool:
        return torch.Event.query(self)

    def _raise_failure(self) -> None:
        """Raises the failure of finished work, if `_done` does not."""

    def _block(self, timeout: float) -> None:
        with self._backend.polling():
            if not poll(self._done, timeout):
                raise timed_out(self._recorded_on(), timeout)

    def _new_clock(self, device: torch.device) -> torch.Event:
        return torch.Event(device, enable_timing=True)

    def _until(self, end: Event) -> float:
        return cast("float", self._clock.elapsed_time(end._clock))
