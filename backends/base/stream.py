"""The primitives under a `Stream`, which a backend's stream class may override."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from typing_extensions import Self


class PackedStream(NamedTuple):
    """A stream's identity, as torch's three integers. `Stream.pack()` gives it.

    It names a queue within one process, and does not own it. `Stream.unpack(*packed)` goes back.
    """

    stream_id: int
    device_index: int
    #: Torch's number for the kind of device: 0 for the CPU, 1 for CUDA and ROCm.
    device_type: int


#: A `PackedStream`, or the bare tuple that torch gives for one, which is equal to it.
Key: TypeAlias = tuple[int, int, int]


class StreamPrimitives(torch.Stream):
    """What a backend does with one queue. `devstreams.Stream` derives from it.

    The methods are for a backend's stream class to override, and by default are torch's generic
    calls. They start with an underscore because users must not call them: they check nothing,
    and tell no observer.
    """

    __slots__ = ()

    _backend: Any
    _key: PackedStream
    #: The driver's handle.
    _native: int
    #: The object for this queue in `Backend.streams`, which is never freed.
    _shared: Self
    _spare_events: list[Any]
    #: For a borrowed handle: the object that owns it, or the handle itself.
    _lender: object = None

    @classmethod
    def _view(cls, backend: Any, key: Key, shared: Self | None = None) -> Self:
        """A new object for an existing queue."""
        self = cls._allocate(PackedStream(*key))
        self._backend, self._key, self._shared = backend, PackedStream(*key), shared or self
        self._native = shared._native if shared else self._read_handle()
        self._spare_events = shared._spare_events if shared else []
        self._prepare()
        return self

    @classmethod
    def _allocate(cls, key: PackedStream) -> Self:
        """An instance with torch's fields set, made by the vendor's constructor."""
        return super().__new__(cls, **key._asdict())

    def _prepare(self) -> None:
        """Sets the subclass's own attributes on a new object."""

    def _read_handle(self) -> int:
        """The driver's handle of the queue."""
        return int(cast("Any", torch.Stream).native_handle.__get__(self))

    def _priority(self) -> int:
        """The priority that the queue really has."""
        return 0

    def _reset(self) -> None:
        """Forgets the last owner, before the queue is given to a new one."""

    def _idle(self) -> bool:
        """Whether all queued work is done."""
        return torch.Stream.query(self)

    def _idle_within(self, timeout: float) -> bool:
        """`_idle`, at the start of a wait. It may say False if asking could outlast `timeout`."""
        return self._idle()

    def _raise_failure(self) -> None:
        """Raises the failure of an idle queue's work, if `_idle` does not."""

    def _capturing(self) -> bool:
        """Whether work queued now goes into a graph."""
        backend = self._backend
        ask = getattr(backend.module, "is_current_stream_capturing", None)
        if ask is None:
            return False
        with backend.selected(self._key):
            return bool(ask())

    def _run(self, work: Callable[[], object], storages: Collection[torch.UntypedStorage]) -> None:
        """Calls `work`, which queues something here that uses `storages`.

        Where host threads do the work themselves, this arranges for it to be called in its turn.
        """
        work()

    def _record(self, event: torch.Event) -> None:
        """Records one of our events, or a generic one of torch's."""
        torch.Event.record(event, self)

    def _wait(self, event: torch.Event) -> None:
        """Makes later work wait for an event that `_record` recorded."""
        torch.Event.wait(event, self)

    def _record_foreign(self, event: torch.Event) -> None:
        """Records an event of torch's. A vendor's has its own state, which its methods reach."""
        event.record(self)

    def _wait_foreign(self, event: torch.Event) -> None:
        """Makes later work wait for a recorded event of torch's."""
        event.wait(self)

    def _follow(self, other: Any) -> None:
        """Makes later work wait for the work now on `other`, a stream of this backend."""
        other._lead(self._wait)

    def _lead(self, wait: Callable[[torch.Event], None]) -> None:
        """Records a spare event, and lends it to `wait`."""
        try:
            event = self._spare_events.pop()
        except IndexError:
            event = torch.Event(self.device)
        self._record(event)
        wait(event)
        self._spare_events.append(event)

    def _loses_gradients(self, other: Any) -> str | None:
        """Why autograd's own waits between this stream and `other` do not hold, if they do not."""
        return None

    def _stall(self, seconds: float) -> None:
        """Queues work that takes at least this long, for `testing.stall`."""
        raise NotImplementedError(f"the {self._backend.name} backend cannot stall a stream")
