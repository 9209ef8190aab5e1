"""The primitives under an `Event`, which a backend's event class may override."""

from __future__ import annotations

from typing import Any

import torch

from devstreams._core.waiting import poll


def generic_event_id(event: torch.Event) -> int:
    """The handle in the state that every `torch.Event` has. A subclass may hide it with another."""
    return int(vars(torch.Event)["event_id"].__get__(event))


class EventPrimitives(torch.Event):
    """What a backend does with one recorded event. `devstreams.Event` derives from it.

    As with `StreamPrimitives`, the methods default to torch's generic calls, and users must not
    call them. A stream's `_record` and `_wait` do the rest.
    """

    __slots__ = ()

    _backend: Any
    #: Where it was last recorded.
    _stream: Any
    #: None until the backend's stream class, if it wants to, notes the driver's handle here.
    _native: Any
    #: Torch's generic event cannot have the options, so one from `Backend.new_event` is recorded
    #: beside an event that was given any.
    _twin: Any = None
    #: Whether another process or a graph may record it. Then only the twin knows its state.
    _is_open = False
    #: Whether a thread that waits for it must sleep.
    _blocking = False

    def _done(self) -> bool:
        """Whether the work before the record is done. It is asked inside `Backend.polling`."""
        return bool(self._twin.query()) if self._is_open else torch.Event.query(self)

    def _done_within(self, timeout: float) -> bool:
        """Waits for at most `timeout` seconds, which may be infinite. Ctrl-C must end it."""
        with self._backend.polling():
            return poll(self._done, timeout, spin=not self._blocking)

    def _raise_failure(self) -> None:
        """Raises the failure of finished work, if `_done` does not."""

    def _record_twin(self, stream: Any) -> None:
        """Records the twin, just before the event itself."""
        stream._record_foreign(self._twin)

    def _wait_for_twin(self, stream: Any) -> None:
        """Makes later work on `stream` wait for the twin of an open event."""
        stream._wait_foreign(self._twin)

    def _between(self, start: Any, end: Any) -> float:
        """Milliseconds between two finished events, each a timed twin or one of torch's."""
        return float(start.elapsed_time(end))
