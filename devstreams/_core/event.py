"""`Event`: the one completion handle, and a `torch.Event`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import torch
from typing_extensions import Self

from devstreams._core import registry
from devstreams._core.arguments import describe, flag
from devstreams._core.eager import eager, refuse_tracing
from devstreams._core.errors import DevStreamsError
from devstreams._core.holds import Hold, serials
from devstreams._core.monitor import Notice
from devstreams._core.notifying import Notifying
from devstreams._core.observer import observers
from devstreams._core.profiler import in_row, is_profiling
from devstreams._core.stream import NEVER_RECORDED, Stream, StreamLike, as_stream
from devstreams._core.waiting import check_host_wait, refuse_in_capture, timed_out
from devstreams.backends.base import Backend, DeviceLike


class Event(Notifying):
    """`Event(device=None, enable_timing=False, *, ...)` marks a point in a stream's work.

    It is a `torch.Event`, so every kind of stream can wait for it. The host waits with
    `synchronize` or `await`. Copies return one, and so does `Stream.record_event`. Without a
    device index, the first `record` chooses the device. `enable_timing` allows `elapsed_time`.

    With `blocking`, a thread that waits sleeps and does not spin. With `interprocess`, other
    processes can open it by its `ipc_handle`. With `external`, a graph that captures a record or a
    wait does that at each replay, so it can be ordered with work outside it. Those two kinds belong
    to the current device unless one is named, and may be waited for before any record. A backend
    that lacks one raises `DevStreamsError`.
    """

    # Every event sets these. The rest are in a dictionary, which most events never need.
    __slots__ = (
        "__dict__", "_backend", "_captured", "_duties", "_finished", "_index", "_native",
        "_serial", "_stream",
    )  # fmt: skip

    _backend: Backend[Stream]
    _index: int | None
    # Where and in which order it was last recorded, and whether that went into a graph. The serial
    # of an open event is always 0.
    _stream: Stream | None
    _serial: int
    _captured: bool
    # The serial of the last record that the host saw done. The driver is not asked about it again.
    _finished: int
    # What depends on that record.
    _duties: list[Hold | Notice]
    _timed = _external = False
    _ipc_handle: bytes | None = None
    # For a copy between devices: the index of the one that its stream is not on.
    _peer: int | None = None
    # Raises what the device found wrong with the work's input. The first host wait calls it.
    _verdict: Callable[[], None] | None = None
    _allocate = staticmethod(torch.Event.__new__)

    @eager
    def __new__(
        cls,
        device: DeviceLike = None,
        enable_timing: bool = False,
        *,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Self:
        backend, index = registry.resolve(device)
        self = cls._unrecorded(backend, index)
        if not registry.names_an_index(device):
            self._index = None
        if not (enable_timing is blocking is interprocess is external is False):
            options = {
                "enable_timing": enable_timing, "blocking": blocking,
                "interprocess": interprocess, "external": external,
            }  # fmt: skip
            self._configure(index, {name: flag(name, value) for name, value in options.items()})
        return self

    def _configure(self, index: int, options: dict[str, bool]) -> None:
        if options["enable_timing"] and options["interprocess"]:
            raise ValueError("an interprocess event cannot keep the time")
        self._twin = self._backend.new_event(index, **options)
        self._timed, self._blocking = options["enable_timing"], options["blocking"]
        self._external = options["external"]
        if options["interprocess"] or options["external"]:
            self._open(index, self._twin.ipc_handle() if options["interprocess"] else None)

    def _open(self, index: int, handle: bytes | None) -> None:
        """Others may record it, so it has no place among the records of a stream."""
        self._is_open, self._index, self._serial, self._ipc_handle = True, index, 0, handle
        self._stream = self._backend.default(index)
        ForkingPickler.register(type(self), _reduce)

    @classmethod
    @eager
    def from_ipc_handle(cls, device: DeviceLike, handle: bytes) -> Self:
        """The event whose `ipc_handle()` another process, which must still live, has sent.

        Either process may record it, and the other's waits are then for that record. A handle that
        cannot be opened raises `ValueError`.
        """
        if not isinstance(handle, bytes | bytearray | memoryview):
            raise TypeError(f"handle must be bytes, not {describe(handle)}")
        backend, index = registry.resolve(device)
        self = cls._unrecorded(backend, index)
        self._twin = backend.open_event(index, bytes(handle))
        self._open(index, bytes(handle))
        return self

    def ipc_handle(self) -> bytes:
        """What `from_ipc_handle` takes. `torch.multiprocessing` sends an event this way."""
        if self._ipc_handle is None:
            raise DevStreamsError("only an event made with interprocess=True can leave its process")
        return self._ipc_handle

    @classmethod
    def _unrecorded(cls, backend: Backend, index: int) -> Self:
        self: Self = _class_for(cast("Any", cls), backend.event_class)._blank(backend, index)
        self._stream, self._serial, self._captured = None, -1, False
        return self

    @classmethod
    def _blank(cls, backend: Backend, index: int) -> Self:
        """An event that lacks only what `_record_on` sets."""
        self = cls._allocate(cls, backend.devices[index])
        self._backend, self._index, self._finished, self._duties = backend, index, -1, []
        self._native = None
        return self

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """Its device, which has no index until one was given or the event was recorded."""
        if self._index is not None:
            return self._backend.devices[self._index]
        return torch.device(self._backend.device_type)

    @property
    def native_handle(self) -> int:
        """The driver's event, with all the options, or 0 while there is none.

        Other libraries may wait for it. Let them record only an external one.
        """
        return self._backend.event_handle(self if self._twin is None else self._twin)

    event_id = native_handle

    def __eq__(self, other: object) -> bool:
        if other is not self:
            return NotImplemented
        refuse_tracing(self)
        return True

    def __hash__(self) -> int:
        return id(self) >> 4

    def __repr__(self) -> str:
        place = "not recorded" if self._stream is None else f"on {self._stream!r}"
        if self._is_open:
            place = "external" if self._external else "interprocess"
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
        if self._verdict:
            self._verdict = None
        if self._twin is not None:
            self._record_twin(target)
        if self._is_open:
            captured = target._capturing()
            if not captured:
                target._record(self)  # For `torch.Stream.wait_event`, which cannot see the twin.
            self._stream, self._captured = target._shared, captured and not self._external
        else:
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

        With no `stream`, the current stream of the event's own device waits too, and for a copy
        between devices that of both. An ordinary event that was never recorded raises
        `DevStreamsError`.
        """
        target, source = self._target(stream, -1), self._recorded_on()
        target._wait_for(self)
        if stream is None and target.device_index != source.device_index:
            # Operators on that device's tensors run on its own current stream.
            self.wait(self._backend.current(source.device_index))
        if stream is None and self._peer is not None and self._peer != target.device_index:
            self.wait(self._backend.current(self._peer))

    @eager
    def query(self) -> bool:
        """Whether the work is done. As in torch, an event that was never recorded is done."""
        serial = self._serial
        if (
            serial == self._finished and not observers and not self._verdict
        ) or self._stream is None:
            return True
        if self._captured:
            refuse_in_capture(self._stream, captured=True)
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
        limit = check_host_wait(self._recorded_on(), timeout, self._captured)
        if is_profiling():
            in_row("synchronize", self._finish, limit)
        else:
            self._finish(limit)

    @eager
    def elapsed_time(self, end: torch.Event) -> float:
        """Milliseconds from this event to `end`, after waiting for both.

        Both must have been made with `enable_timing=True`, and recorded on one device. `end` may be
        one of the vendor's events.
        """
        if not isinstance(end, torch.Event):
            raise TypeError(f"end must be an Event, ours or the vendor's, not {describe(end)}")
        if not isinstance(end, Event) and self._timed and type(end) is not type(self._twin):
            kind = type(self._twin)
            raise TypeError(f"end must be ours or a {kind.__module__}.Event, not {describe(end)}")
        if not self._timed or (isinstance(end, Event) and not end._timed):
            raise ValueError("both events must be made with enable_timing=True")
        if isinstance(end, Event):
            end._recorded_on()
        elif end.device is None or end.device.index is None:
            raise DevStreamsError(NEVER_RECORDED)
        if self._recorded_on().device != end.device:
            raise ValueError(f"the events are on two devices, {self.device} and {end.device}")
        for event in (self, end):
            if not event.query():
                event.synchronize()
        return self._between(self._twin, end._twin if isinstance(end, Event) else end)

    def _recorded_on(self) -> Stream:
        if self._stream is None:
            raise DevStreamsError(NEVER_RECORDED)
        return self._stream

    def _block(self, timeout: float = math.inf) -> None:
        """The host waits. No observer is told."""
        if not self._as_now()._done_within(timeout):
            raise timed_out(self if self._is_open else self._stream, timeout)

    def _finish(self, timeout: float = math.inf) -> None:
        """`synchronize`, unseen by torch's tools."""
        serial = self._serial
        self._block(timeout)
        self._reached(serial)

    def _as_now(self) -> Event:
        """An event for the present record. A replay gives an external one the next, unannounced.

        That is not done for an interprocess event, since a dead peer would stop a stream for good.
        """
        if not self._external:
            return self
        stream = Stream(self.device)
        self._wait_for_twin(stream)
        point = stream._mark()
        point._blocking = self._blocking
        return point

    def _reached(self, serial: int) -> None:
        self._raise_failure()
        self._ended(serial)
        if verdict := self._verdict:
            self._verdict = None
            verdict()

    def _ended(self, serial: int) -> None:
        self._finished = serial or -1
        self._recorded_on()._release_finished(serial)
        for observer in observers:
            observer.reached(self)


@functools.cache
def _class_for(asked: Any, backends: Any) -> Any:
    """A class that is both the one that was called, which may be a user's, and the backend's."""
    if issubclass(asked, backends) or issubclass(backends, asked):
        return asked if issubclass(asked, backends) else backends
    for base in asked.__mro__:
        if issubclass(base, Event) and base.__module__.startswith("devstreams.backends."):
            raise TypeError(f"a {base.__name__} cannot be a {backends.__name__}")
    return type(asked.__name__, (asked, backends), {"__module__": asked.__module__})


def _reduce(event: Event) -> tuple[Any, ...]:
    return Event.from_ipc_handle, (event.device, event.ipc_handle())
