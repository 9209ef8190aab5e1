"""`Event`: the one completion handle, and a `torch.Event`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Callable, Generator
from typing import Any

import torch
from typing_extensions import Self

from devstreams._core import registry, scopes
from devstreams._core.arguments import describe, flag
from devstreams._core.eager import eager, refuse_tracing
from devstreams._core.errors import DevStreamsError
from devstreams._core.holds import Hold, serials
from devstreams._core.monitor import Notice, monitor
from devstreams._core.observer import observers
from devstreams._core.stream import NEVER_RECORDED, Stream, StreamLike, as_stream
from devstreams._core.waiting import check_host_wait, timed_out
from devstreams.backends.base import Backend, DeviceLike, EventPrimitives

_log = logging.getLogger("devstreams")
_allocate = torch.Event.__new__


class Event(EventPrimitives):
    """`Event(device=None, enable_timing=False)` marks a point in a stream's work.

    It is a `torch.Event`, so every kind of stream can wait for it. The host waits with
    `synchronize` or `await`. Copies return one, and so does `Stream.record_event`. Without a
    device index, the first `record` chooses the device. `enable_timing` allows `elapsed_time`.
    """

    # Every event sets these. The rest are in a dictionary, which most events never need.
    __slots__ = (
        "__dict__", "_backend", "_captured", "_duties", "_finished", "_index", "_native",
        "_serial", "_stream",
    )  # fmt: skip

    _backend: Backend[Stream]
    _index: int | None
    # Where and in which order it was last recorded, and whether that went into a graph.
    _stream: Stream | None
    _serial: int
    _captured: bool
    # The serial of the last record that the host saw done. The driver is not asked about it again.
    _finished: int
    # What depends on that record.
    _duties: list[Hold | Notice]

    @eager
    def __new__(cls, device: DeviceLike = None, enable_timing: bool = False) -> Self:
        backend, index = registry.resolve(device)
        kind = cls if issubclass(cls, backend.event_class) else backend.event_class
        if not issubclass(kind, cls):
            raise TypeError(f"{cls.__name__} must derive from {kind.__name__}, its backend's class")
        self = kind._blank(backend, index)
        self._stream, self._serial, self._captured = None, -1, False
        if not registry.names_an_index(device):
            self._index = None
        if flag("enable_timing", enable_timing):
            self._clock = self._new_clock(backend.devices[index])
        return self

    @classmethod
    def _blank(cls, backend: Backend, index: int) -> Self:
        """An event that lacks only what `_record_on` sets."""
        self = _allocate(cls, backend.devices[index])
        self._backend, self._index, self._finished, self._duties = backend, index, -1, []
        self._native = None
        return self

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """Its device, which has no index until one was given or the event was recorded."""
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
        """Marks the end of the work now on `stream`, by default its device's current stream.

        It may be recorded again, on the same device. Later waits are then for the new point.
        """
        index = self._index
        target = self._target(stream, -1 if index is None else index)
        if index is None:
            self._index = target.device_index
        elif index != target.device_index:
            raise ValueError(f"the event is for {self.device}, but the stream is {target!r}")
        if self._clock is not None:
            target._record(self._clock)
        self._record_on(target)
        for observer in observers:
            observer.recorded(target, self)

    def _record_on(self, stream: Stream) -> None:
        if self._duties:
            self._hand_over()
        serial = next(serials)
        stream._record(self)
        self._stream, self._serial, self._captured = stream._shared, serial, stream._capturing()

    def _hand_over(self) -> None:
        """Moves what depends on the last record to a stand-in, before the next."""
        duties = [duty for duty in self._duties if duty.event is self]
        if duties:
            stream = self._recorded_on()
            if stream._capturing():  # A stand-in could never be polled.
                self._block(math.inf)
                stream = stream._backend.default(stream.device_index)
            stand_in = stream._mark()
            for duty in duties:
                if duty.event is self:
                    duty.event = stand_in
        self._duties = []

    @eager
    def wait(self, stream: StreamLike | None = None) -> None:
        """Makes later work on `stream`, by default the current one, wait. The host goes on.

        With no `stream`, the current stream of the event's own device waits too. An event that
        was never recorded raises `DevStreamsError`.
        """
        target, source = self._target(stream, -1), self._recorded_on()
        target._wait_for(self)
        if stream is None and target.device_index != source.device_index:
            # Operators on that device's tensors run on its own current stream.
            self.wait(self._backend.current(source.device_index))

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
        """Waits for the work, or raises `TimeoutError` after `timeout` seconds.

        Other threads run meanwhile, and Ctrl-C ends the wait. A timeout does not stop the work.
        It raises `DevStreamsError` in a graph capture, and if the event was never recorded.
        """
        serial = self._serial
        self._block(check_host_wait(self._recorded_on(), timeout, self._captured))
        self._reached(serial)

    @eager
    def elapsed_time(self, end: torch.Event) -> float:
        """Milliseconds from this event to `end`, after waiting for both.

        Both must have been made with `enable_timing=True`, and recorded on one device.
        """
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

        Callbacks run one at a time, and may use streams. An exception that `fn` raises is logged
        to the `devstreams` logger.
        """
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {describe(fn)}")
        check_host_wait(self._recorded_on(), None, self._captured)
        self._notify(functools.partial(monitor.call, functools.partial(self._report, fn)))

    def _notify(self, action: Callable[[], object]) -> None:
        notice = Notice(self, action)
        self._duties.append(notice)
        monitor.notify(notice)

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
        scopes.refuse_await()
        if not self.query():
            yield from self._future()
            self.query()  # It raises if the work failed.

    def _future(self) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[None] = loop.create_future()

        def resolve() -> None:
            if not future.cancelled():
                future.set_result(None)

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(resolve)

        self._notify(wake)
        return future

    def _recorded_on(self) -> Stream:
        if self._stream is None:
            raise DevStreamsError(NEVER_RECORDED)
        return self._stream

    def _block(self, timeout: float = math.inf) -> None:
        """The host waits. No observer is told."""
        if not self._done_within(timeout):
            raise timed_out(self._stream, timeout)

    def _reached(self, serial: int) -> None:
        self._raise_failure()
        self._finished = serial
        self._recorded_on()._release_finished(serial)
        for observer in observers:
            observer.reached(self)
