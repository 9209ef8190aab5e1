"""The primitives under an `Event`, which a backend's event class may override."""

from __future__ import annotations

from typing import Any

import torch

from devstreams._core.waiting import poll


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
    #: Torch's `elapsed_time` refuses subclasses, so a second event beside this one keeps the time.
    _clock: Any = None

    def _done(self) -> bool:
        """Whether the work before the record is done. It is asked inside `Backend.polling`."""
        return torch.Event.query(self)

    def _done_within(self, timeout: float) -> bool:
        """Waits for at most `timeout` seconds, which may be infinite. Ctrl-C must end it."""
        with self._backend.polling():
            return poll(self._done, timeout)

    def _raise_failure(self) -> None:
        """Raises the failure of finished work, if `_done` does not."""

    def _new_clock(self, device: torch.device) -> torch.Event:
        """An event that notes the time when it is recorded."""
        return torch.Event(device, enable_timing=True)

    def _until(self, end: EventPrimitives) -> float:
        """Milliseconds from this event's clock to that of `end`. Both are done."""
        return float(self._clock.elapsed_time(end._clock))
