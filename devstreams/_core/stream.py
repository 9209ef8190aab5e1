"""`Stream`: a queue of work on a device, and a `torch.Stream`."""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast, overload

import torch
from typing_extensions import Self

from devstreams._core import foreign, pool, registry, scopes
from devstreams._core.arguments import describe, integer
from devstreams._core.eager import eager
from devstreams._core.errors import DevStreamsError
from devstreams._core.foreign import SupportsCudaStream
from devstreams._core.holds import Holds, serials
from devstreams._core.identity import Identified
from devstreams._core.observer import observers
from devstreams._core.profiler import in_row, is_profiling
from devstreams._core.recycling import recent_events, take_unused
from devstreams._core.scopes import Scope, local, running_loop
from devstreams._core.waiting import aside, check_host_wait, timed_out
from devstreams.backends.base import Backend, DeviceLike, Key

if TYPE_CHECKING:
    from devstreams._core.event import Event

NEVER_RECORDED = "the event has never been recorded, so waiting for it would order nothing"

E = TypeVar("E", bound=torch.Event)
#: One of our streams, one of torch's, another library's, or a native handle.
StreamLike: TypeAlias = torch.Stream | SupportsCudaStream | int


class Stream(Identified):
    """`Stream(device=None, priority=0)` is a queue of work that no other live `Stream()` has.

    It is a `torch.Stream`, and an instance of its backend's subclass, which on an accelerator is
    also the vendor's class. `with stream:` selects it and its device on this thread, and adds no
    ordering. A task must not `await` inside it. Dropping it gives the queue back, and does not
    stop the work there.

    A lower `priority` is more urgent, and is clamped to `priority_range()`. The three keywords
    name an existing queue instead, as in `unpack`. Any others go to the backend's class.
    """

    __slots__ = ()

    _backend: Backend[Stream]
    #: All that `__enter__` needs, which is quicker to read as one attribute.
    _selection: tuple[Callable[[int], Key], Callable[..., None], Key, int]
    #: What is kept alive until its work is done, and what only until another stream has waited.
    _until_done: Holds
    _until_waited: Holds
    _recent_events: collections.deque[Event]
    _urgent: bool | None = None
    #: Only the result of `Stream()` has a lease. Every object for the queue can find it.
    _lease: pool.Lease | None
    _find_lease: Callable[[], pool.Lease | None]

    @eager
    def __new__(
        cls,
        device: DeviceLike = None,
        priority: int = 0,
        *,
        stream_id: int | None = None,
        device_index: int | None = None,
        device_type: int | None = None,
        **options: Any,
    ) -> Self:
        fields: Any = stream_id, device_index, device_type
        if options:
            return cls._with_options(device, priority, options)
        if fields == (None, None, None):
            return cls._create(device, priority)
        if None in fields or device is not None:
            raise TypeError("give a device, or all of stream_id, device_index and device_type")
        return cls.unpack(*fields)

    @classmethod
    def _with_options(cls, device: DeviceLike, priority: int, options: dict[str, Any]) -> Self:
        backend, _ = cls._resolve(device)
        kind = backend.stream_class
        if issubclass(cls, kind) or not issubclass(kind, cls):
            raise TypeError(f"a stream of the {backend.name} backend takes no {', '.join(options)}")
        return kind(device, priority, **options)

    @classmethod
    def _create(cls, device: DeviceLike, priority: int, **options: Any) -> Self:
        """A new stream. `options` go to `Backend.create_stream`."""
        backend, index = cls._resolve(device)
        kind: Any = cls if issubclass(cls, backend.stream_class) else backend.stream_class
        if not issubclass(kind, cls):
            raise TypeError(f"{cls.__name__} must derive from {kind.__name__}, its backend's class")
        priority = backend.creation_priority(index, integer("priority", priority))
        lease = pool.lease(backend, index, priority, options)
        shared = cast("Stream", lease.stream)
        shared._find_lease = weakref.ref(lease)
        self: Self = kind._view(backend, shared._key, shared)
        self._lease = lease
        return self

    @classmethod
    def _view(cls, backend: Any, key: Key, shared: Self | None = None) -> Self:
        self = super()._view(backend, key, shared)
        self._selection = backend.get_stream, backend.select_stream, (*key,), self.device_index
        self._lease = None
        self._until_done = shared._until_done if shared else Holds(self)
        self._until_waited = shared._until_waited if shared else Holds(self)
        self._recent_events = recent_events(backend, self.device_index)
        self._find_lease = shared._find_lease if shared else type(None)
        return self

    # Scopes

    @eager
    def __enter__(self, label: str = "with") -> Self:
        get, select, key, device_index = self._selection
        _, index, _ = previous = get(-1)
        scope: Scope = self, select, previous, self._lease or self._find_lease()
        if index != device_index:
            both = (select, get(device_index)), (select, previous)
            scope = self, scopes.in_turn, both, self._find_lease()
        if running_loop() is not None and previous != key:
            scope = scopes.in_task(scope)
        try:
            local.scopes.append(scope)
            select(*key)
        except BaseException:
            _, undo, arguments, _ = local.scopes.pop()
            undo(*arguments)
            raise
        if observers:
            for observer in observers:
                observer.entered(self, label)
        return self

    __exit__ = scopes.leave

    # Waits

    @eager
    def is_capturing(self) -> bool:
        """Whether work queued now goes into a graph, and does not run until that is replayed."""
        return self._capturing()

    @eager
    def query(self) -> bool:
        """Whether all queued work is done. It does not wait."""
        serial = next(serials)
        if not self._idle():
            return False
        self._reached(serial)
        return True

    @eager
    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for the work queued so far, or raises `TimeoutError` after `timeout` seconds.

        Other threads run meanwhile, and Ctrl-C ends the wait. A timeout does not stop the work.
        In a graph capture it raises `DevStreamsError`.
        """
        limit = check_host_wait(self, timeout, self._capturing())
        if is_profiling():
            in_row("synchronize", self._finish, limit)
        else:
            self._finish(limit)

    @eager
    def wait_stream(self, stream: StreamLike) -> None:
        """Makes later work here wait for everything queued on `stream` so far. The host goes on."""
        other: Any = stream if type(stream) is type(self) else self._sibling(stream)
        if observers:
            for observer in observers:
                observer.stalling(self)
        serial = next(serials) if other._until_waited else 0
        if other._shared is self._shared:  # In a capture, HIP would recurse for ever.
            serial = 0
        else:
            self._follow(other)
        if observers:
            for observer in observers:
                observer.followed(self, other)
        if serial:
            other._until_waited.release(serial, self)

    @eager
    def wait_event(self, event: torch.Event) -> None:
        """Makes later work here wait for `event`, ours or torch's. It must have been recorded."""
        if isinstance(event, self._backend.event_class):
            event.wait(self)
            return
        self._check_event(event)
        # Until it is recorded, a vendor's event has no device and a generic one has no index.
        if event.device is None or event.device.index is None:
            raise DevStreamsError(NEVER_RECORDED)
        self._wait_for(event, ours=False)

    @overload  # type: ignore[override]
    def record_event(self, event: None = None) -> Event: ...
    @overload
    def record_event(self, event: E) -> E: ...
    @eager
    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        """Records `event`, or a new `Event`, after the work queued so far, and returns it."""
        if event is None:
            event = self._mark()
        elif isinstance(event, self._backend.event_class):
            event.record(self)
            return cast("torch.Event", event)
        else:
            self._check_event(event)
            self._record_foreign(event)
        for observer in observers:
            observer.recorded(self, event)
        return event

    def _mark(self) -> Event:
        """An event after the work queued so far, of which no observer is told."""
        event: Event | None = take_unused(self._recent_events)
        if event is None:
            backend = self._backend
            event = cast("type[Event]", backend.event_class)._blank(backend, self.device_index)
        else:
            event._duties.clear()
            event.__dict__.clear()
        event._record_on(self)
        self._recent_events.append(event)
        return event

    def _wait_for(self, event: Any, ours: bool = True) -> None:
        """Later work waits for a recorded event, and takes over what was held for that wait."""
        serial = event._serial if ours else 0
        for observer in observers:
            observer.stalling(self)
        if not ours:
            self._wait_foreign(event)
        elif not serial:
            event._wait_for_twin(self)
        elif event._stream is not self._shared:
            self._wait(event)
        for observer in observers:
            observer.waited(self, event)
        if serial and event._stream._until_waited and event._stream is not self._shared:
            event._stream._until_waited.release(serial, self)

    def _drain(self, timeout: float = math.inf) -> None:
        """The host waits for the work queued so far. No observer is told."""
        if timeout < math.inf and self._backend.calls_can_block:
            event, left = aside(self._mark_unless_idle, self, timeout)
        else:
            event, left = self._mark_unless_idle(timeout), timeout
        # An event, because a stream that another thread keeps filling is never idle.
        if event is not None:
            if not event._done_within(left):
                raise timed_out(self, timeout)
            event._raise_failure()

    def _finish(self, timeout: float = math.inf) -> None:
        """`synchronize`, unseen by torch's tools."""
        serial = next(serials)
        self._drain(timeout)
        self._reached(serial)

    def _mark_unless_idle(self, timeout: float) -> Event | None:
        with self._backend.polling():
            return None if self._idle_within(timeout) else self._mark()

    def _reached(self, serial: int) -> None:
        self._raise_failure()
        self._release_finished(serial)
        for observer in observers:
            observer.reached(self)

    def _release_finished(self, serial: int) -> None:
        """The host has seen the work up to `serial` end, so a dropped tensor is free at once."""
        if self._until_done:
            self._until_done.release_finished(serial)
        if self._until_waited:
            self._until_waited.release_finished(serial)

    def _is_urgent(self) -> bool:
        shared = self._shared
        if shared._urgent is None and not self._capturing():  # A capture forbids the question.
            shared._urgent = self._priority() < 0
        return bool(shared._urgent)

    def _sibling(self, stream: StreamLike) -> Stream:
        """`stream` as one of ours, which must be on this backend."""
        other = as_stream(stream, self.device if isinstance(stream, int) else None)
        if other.device_type != self.device_type:
            raise ValueError(f"{self!r} cannot wait for {other!r}, which is of another backend")
        return other

    def _check_event(self, event: object) -> None:
        if not isinstance(event, torch.Event):
            raise TypeError(f"event must be an Event, ours or torch's, not {describe(event)}")
        # A vendor's event has no device until it is recorded.
        if event.device is not None and event.device.type != self._backend.device_type:
            raise ValueError(f"the event is for {event.device}, but the stream is {self!r}")


@eager
def as_stream(obj: StreamLike, device: DeviceLike = None) -> Stream:
    """Our stream for one of ours, one of torch's, a `__cuda_stream__` object or a native handle.

    The result names the same queue, and owns it only if `obj` was ours and did. `device` says
    where a handle lives. For a stream that knows its device, it is checked.
    """
    stream: Stream = obj if isinstance(obj, Stream) else foreign.convert(obj, device)
    if device is not None:
        backend, index = registry.resolve(device)
        if (stream.device_index, stream.device_type) != (index, backend.device_code):
            raise ValueError(f"the stream is on {stream.device}, but the device is {device}")
    return stream
