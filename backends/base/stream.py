"""The state and the primitives under a `Stream`, which a backend's stream class overrides."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from typing_extensions import Self

if TYPE_CHECKING:
    from devstreams._core.pool import Shelf
    from devstreams._core.stream import Stream
    from devstreams.backends.base.backend import Backend, Key

#: A backend's stream class puts these in its `__slots__`. `Stream` cannot, because its layout
#: would then conflict with that of the vendor's class.
STREAM_SLOTS = (
    "_backend",
    "_get",
    "_hash",
    "_key",
    "_lender",
    "_marks",
    "_native",
    "_select",
    "_shared",
    "_shelf",
)


class Queue(torch.Stream):
    """The primitives check nothing and tell no observer. By default they are torch's own."""

    __slots__ = ()

    _backend: Backend
    _key: Key
    _native: int
    _hash: int
    _get: Callable[[int], Key]
    _select: Callable[[int, int, int], None]
    # Spare events for `_mark`.
    _marks: list[Any]
    # The object for this queue that is in `Backend.streams`, and that owns nothing.
    _shared: Self
    # Where the queue goes when this object is dropped. Only the result of `Stream()` has one.
    _shelf: Shelf | None
    # For a borrowed handle: the object that owns it, or the handle itself.
    _lender: object

    @classmethod
    def _allocate(cls, key: Key) -> Self:
        """An instance with torch's fields set, made by the vendor's constructor."""
        return super().__new__(cls, stream_id=key[0], device_index=key[1], device_type=key[2])

    def _prepare(self) -> None:
        """Fills in the subclass's own slots."""

    def _read_handle(self) -> int:
        return int(cast("Any", torch.Stream).native_handle.__get__(self))

    def _priority(self) -> int:
        return 0

    def _reset(self) -> None:
        """Forgets the last owner, before the queue is given to a new one."""

    def _idle(self) -> bool:
        return torch.Stream.query(self)

    def _capturing(self) -> bool:
        return False

    def _drain(self, timeout: float) -> None:
        # An event, because a stream that another thread keeps filling is never idle.
        self._backend.event_class._after(cast("Stream", self))._block(timeout)

    def _record(self, event: torch.Event) -> None:
        torch.Event.record(event, self)

    def _wait(self, event: torch.Event) -> None:
        torch.Event.wait(event, self)

    def _record_foreign(self, event: torch.Event) -> None:
        event.record(self)  # A vendor's event keeps its own state, which only its methods reach.

    def _wait_foreign(self, event: torch.Event) -> None:
        event.wait(self)

    def _mark(self) -> Any:
        """Notes the end of the queue, for one `_wait_mark`. Cheaper than an `Event`."""
        try:
            event = self._marks.pop()
        except IndexError:
            event = torch.Event(self.device)
        self._record(event)
        return event

    def _wait_mark(self, mark: Any, source: Stream) -> None:
        self._wait(mark)
        source._marks.append(mark)

    def _stall(self, seconds: float) -> None:
        """Queues work that takes at least this long."""
        raise NotImplementedError(f"the {self._backend.name} backend cannot stall a stream")
