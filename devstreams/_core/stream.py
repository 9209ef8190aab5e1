"""`Stream`: a queue of work on a device, and a `torch.Stream`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    NamedTuple,
    Protocol,
    TypeAlias,
    TypeVar,
    cast,
    overload,
)

import torch
from typing_extensions import Self

from devstreams._core import registry
from devstreams._core.arguments import byte_count, describe, integer
from devstreams._core.eager import eager, refuse_tracing
from devstreams._core.observer import observers
from devstreams._core.scopes import Block, in_turn, leave_out_of_order, local
from devstreams._core.waiting import check_host_wait
from devstreams.backends.base.backend import Backend, DeviceLike, Key
from devstreams.backends.base.stream import Queue

if TYPE_CHECKING:
    from devstreams._core.event import Event


class SupportsCudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


E = TypeVar("E", bound=torch.Event)
StreamLike: TypeAlias = torch.Stream | SupportsCudaStream | int


class PackedStream(NamedTuple):
    stream_id: int
    device_index: int
    device_type: int


class _PriorityRange:
    """`priority_range()`, which on a class answers for its backend's current device."""

    def __get__(self, stream: Stream | None, cls: type[Stream]) -> Callable[..., tuple[int, int]]:
        if stream is not None:
            return functools.partial(stream._backend.device_priorities, stream.device_index)
        return lambda device=None: cls._resolve(device)[0].priority_range(device)


class Stream(Queue):
    """A queue of work on `device`. No other live `Stream()` has the same queue.

    The result is an instance of the backend's subclass. A lower `priority` is more urgent, and is
    clamped to `priority_range()`. The three keywords name an existing queue, as in `unpack`.
    """

    __slots__ = ()

    #: The backend that a subclass belongs to.
    backend_name: ClassVar[str | None] = None

    @eager
    def __new__(
        cls,
        device: DeviceLike = None,
        priority: int = 0,
        *,
        stream_id: int | None = None,
        device_index: int | None = None,
        device_type: int | None = None,
    ) -> Self:
        fields: Any = stream_id, device_index, device_type
        if fields == (None, None, None):
            return cls._lease(device, priority)
        if None in fields or device is not None:
            raise TypeError("give a device, or all of stream_id, device_index and device_type")
        return cls.unpack(*fields)

    @classmethod
    def _resolve(cls, device: DeviceLike) -> tuple[Backend, int]:
        if cls.backend_name is None:
            return registry.resolve(device)
        backend = registry.default
        if backend is None or not issubclass(backend.stream_class, cls):
            backend = registry.named(cls.backend_name)
        return backend, backend.index_of(device)

    @classmethod
    def _lease(cls, device: DeviceLike, priority: int, **options: Any) -> Self:
        backend, index = cls._resolve(device)
        kind: Any = cls if issubclass(cls, backend.stream_class) else backend.stream_class
        if not issubclass(kind, cls):
            raise TypeError(f"{cls.__name__} must derive from {kind.__name__}, its backend's class")
        priority = backend.creation_priority(index, integer("priority", priority))
        shared, shelf = backend.pool.take(index, priority, options)
        self: Self = kind._view(backend, shared._key, shared)
        self._shelf = shelf
        return self

    @classmethod
    def _view(cls, backend: Backend, key: Key, shared: Self | None = None) -> Self:
        """A new object for an existing queue."""
        self = cls._allocate(key)
        self._shelf = self._lender = None
        self._backend, self._key = backend, key
        self._get, self._select = backend.get_stream, backend.select_stream
        self._shared = shared or self
        self._native = shared._native if shared else self._read_handle()
        self._marks = shared._marks if shared else []
        self._hash = hash((self._native, self.device))  # As the vendors' classes hash.
        self._prepare()
        return self

    def __del__(self) -> None:
        shelf = getattr(self, "_shelf", None)
        if shelf is not None:
            self._backend.pool.give_back(self._shared, shelf)

    # Identity

    @property
    def backend(self) -> Backend:
        return self._backend

    @property
    def native_handle(self) -> int:
        """The driver's handle, for other libraries."""
        return self._native

    @property
    def priority(self) -> int:
        return self._priority()

    priority_range = _PriorityRange()

    def pack(self) -> PackedStream:
        return PackedStream(*self._key)

    @classmethod
    def unpack(cls, stream_id: int, device_index: int, device_type: int) -> Self:
        """The stream that `pack` described: a default, pool or already seen stream."""
        code = integer("device_type", device_type)
        key = integer("stream_id", stream_id), integer("device_index", device_index), code
        backend = registry.with_code(code)
        if not issubclass(backend.stream_class, cls):
            raise ValueError(f"device_type {code} is the {backend.name} backend's, not {cls}'s")
        return cast("Self", _existing(backend, key, backend.is_pool_stream))

    @classmethod
    def from_handle(cls, handle: int, device: DeviceLike = None) -> Self:
        """Borrows another library's stream, which must outlive the tensors used on it."""
        backend, index = cls._resolve(device)
        handle = integer("handle", handle)
        if not 0 <= handle < 1 << 63:
            raise ValueError(f"a {backend.name} stream handle is 0 to 2**63 - 1, not {handle}")
        for stream in (backend.default(index), *list(backend.streams.values())):
            if stream._native != handle:
                continue
            if stream.device_index == index or (device is None and stream._lender is None):
                return cast("Self", stream)
            if handle and stream._lender is None:
                raise ValueError(f"handle {handle:#x} is on {stream.device}, not on {device}")
        stream = backend.stream_for(backend.import_stream(handle, index))
        stream._lender = handle
        return cast("Self", stream)

    def __eq__(self, other: object) -> bool:
        if other is self:
            refuse_tracing(self)
        if not isinstance(other, Stream):
            if not isinstance(other, torch.Stream):
                return NotImplemented
            if other.device_type != self._key[2]:
                return False
            try:
                other = as_stream(other)
            except ValueError:
                return False
        return self._native == other._native and self._key[1:] == other._key[1:]

    def __ne__(self, other: object) -> bool:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        name = f"{self.stream_id:#x}" if self.stream_id else "default"
        return f"<{type(self).__name__} {name} on {self.device}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    # Selection

    @eager
    def __enter__(self) -> Self:
        key, select = self._key, self._select
        previous = self._get(-1)
        block: Block = self, select, previous
        if previous[1] != key[1]:
            block = self, in_turn, ((select, self._get(key[1])), (select, previous))
        try:
            local.blocks.append(block)
            select(*key)
        except BaseException:
            local.blocks.pop()
            block[1](*block[2])
            raise
        if observers:
            for observer in observers:
                observer.entered(self, "with")
        return self

    @eager
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            owner, undo, arguments = block = local.blocks.pop()
        except IndexError:
            return leave_out_of_order(self, None, error)
        if owner is not self:
            return leave_out_of_order(self, block, error)
        if observers:
            for observer in observers:
                observer.left(self)
        undo(*arguments)

    # Waits

    @eager
    def is_capturing(self) -> bool:
        """Whether work queued now goes into a graph."""
        return self._capturing()

    @eager
    def query(self) -> bool:
        """Whether all queued work is done."""
        idle = self._idle()
        if observers and idle:
            for observer in observers:
                observer.reached(self)
        return idle

    @eager
    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for the work queued so far, or raises `TimeoutError` after `timeout` seconds."""
        limit = check_host_wait(self, timeout, self._capturing())
        self._drain(limit)
        for observer in observers:
            observer.reached(self)

    @eager
    def wait_stream(self, stream: StreamLike) -> None:
        """Makes later work wait for everything queued on `stream` so far."""
        other = self._sibling(stream)
        for observer in observers:
            observer.stalling(self)
        self._wait_mark(other._mark(), other)
        for observer in observers:
            observer.followed(self, other)

    @eager
    def wait_event(self, event: torch.Event) -> None:
        """Makes later work wait for `event`, which must have been recorded."""
        if isinstance(event, self._backend.event_class):
            event.wait(self)
            return
        self._check_event(event)
        for observer in observers:
            observer.stalling(self)
        self._backend.event_class._wait_for_foreign(event, self)
        for observer in observers:
            observer.waited(self, event)

    @overload  # type: ignore[override]
    def record_event(self, event: None = None) -> Event: ...
    @overload
    def record_event(self, event: E) -> E: ...
    @eager
    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        """Records `event`, or a new `Event`, after the work queued so far."""
        if event is None:
            event = self._backend.event_class._after(self)
        elif isinstance(event, self._backend.event_class):
            event.record(self)
            return event
        else:
            self._check_event(event)
            self._record_foreign(event)
        for observer in observers:
            observer.recorded(self, event)
        return event

    def _sibling(self, stream: StreamLike) -> Stream:
        """`stream` as one of ours, which must be on this backend."""
        if not isinstance(stream, Stream):
            stream = as_stream(stream, self.device if isinstance(stream, int) else None)
        if stream._key[2] != self._key[2]:
            raise ValueError(f"{self!r} cannot wait for {stream!r}, which is of another backend")
        return stream

    def _check_event(self, event: object) -> None:
        if not isinstance(event, torch.Event):
            raise TypeError(f"event must be an Event, ours or torch's, not {describe(event)}")
        # A vendor's event has no device until it is recorded.
        if event.device is not None and event.device.type != self._backend.device_type:
            raise ValueError(f"the event is for {event.device}, but the stream is {self!r}")


def _existing(backend: Backend, key: Key, is_valid: Callable[[Key], bool]) -> Stream:
    if key not in backend.streams:
        if key[1] not in backend.devices:
            raise ValueError(
                f"device_index is {key[1]}, but the {backend.name} backend has "
                f"{', '.join(map(str, backend.devices))}"
            )
        if key[0] and not is_valid(key):
            raise ValueError(
                f"stream_id {key[0]} is not a default, pool or already seen stream of "
                f"{backend.devices[key[1]]} on the {backend.name} backend"
            )
    return backend.stream_for(key)


@eager
def as_stream(obj: StreamLike, device: DeviceLike = None) -> Stream:
    """Our stream for one of ours, one of torch's, a `__cuda_stream__` object or a handle.

    `device` says where a handle lives. For a stream that knows its device, it is checked.
    """
    if isinstance(obj, Stream):
        stream = obj
    elif isinstance(obj, torch.Stream):
        backend = registry.named(obj.device.type)
        key = obj.stream_id, obj.device_index, obj.device_type
        stream = _existing(backend, key, backend.is_torch_stream)
    elif isinstance(obj, torch.cpu.Stream):
        stream = registry.named("cpu").default(-1)
    elif hasattr(obj, "__cuda_stream__"):
        stream = _from_protocol(cast("SupportsCudaStream", obj), device)
    elif hasattr(obj, "__index__") and not isinstance(obj, bool | torch.Tensor):
        return Stream.from_handle(obj, device)
    else:
        raise TypeError(
            "a stream is a devstreams.Stream, a torch.Stream, an object with __cuda_stream__ or "
            f"an integer handle, not {describe(obj)}"
        )
    if device is not None:
        backend, index = registry.resolve(device)
        if stream._key[1:] != (index, backend.device_code):
            raise ValueError(f"the stream is on {stream.device}, but the device is {device}")
    return stream


def _from_protocol(obj: SupportsCudaStream, device: DeviceLike) -> Stream:
    answer: object = obj.__cuda_stream__()
    if not (isinstance(answer, tuple) and len(answer) == 2 and answer[0] == 0):
        raise ValueError(f"__cuda_stream__() must return (0, handle), not {describe(answer)}")
    # The protocol's name is torch's for this kind of device, on NVIDIA's GPUs and AMD's.
    backend, handle = registry.named("cuda"), byte_count("the stream's handle", answer[1])
    stream = backend.stream_class.from_handle(
        handle, backend.locate(handle) if device is None else device
    )
    if stream._lender is not None:
        # Torch's allocators use the handle whenever a tensor that was on the stream is freed,
        # which may be long after its owner is dropped. So the owner is kept.
        stream._lender = obj if isinstance(stream._lender, int) else stream._lender
    return stream
