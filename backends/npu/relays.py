"""Waits for an event of another device.

CANN takes such a wait for an ordinary event, but may skip it: always on older chips, and on newer
ones if the two streams have the same number on their devices. torch_npu's own copies use an
interprocess event where there is one, and otherwise make the host wait. So do we.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from devstreams import DevStreamsError

if TYPE_CHECKING:
    from devstreams.backends.npu.backend import NpuBackend
    from devstreams.backends.npu.stream import NpuStream

# Their interprocess events do not order the devices of one process.
_CHIPS_WITHOUT_RELAYS = ("Ascend950",)


class Relay:
    """A stream that waits for the events of its device, and records interprocess ones for them."""

    def __init__(self, backend: NpuBackend, index: int) -> None:
        self._backend, self._index = backend, index
        self._events: list[Any] = []
        self.stream: NpuStream | None = None
        if not backend.device_name(index).startswith(_CHIPS_WITHOUT_RELAYS):
            try:
                self._events.append(self._new_event())
                self.stream = backend.stream_class(index, -1)
            except DevStreamsError:  # There are no such events, or no free stream.
                return

    def _new_event(self) -> Any:
        return self._backend.new_event(self._index, interprocess=True)

    def pass_on(self, waiter: NpuStream, wait: Callable[[NpuStream], None]) -> bool:
        """Makes `waiter` follow what `wait` makes a stream of this device follow, if it can."""
        if (stream := self.stream) is None:
            return False
        wait(stream)
        return self.connect(waiter, stream)

    def connect(self, waiter: NpuStream, stream: NpuStream) -> bool:
        """Makes `waiter` follow the work on a stream of this device, if it can."""
        if self.stream is None:
            return False
        try:
            event = self._events.pop()
        except IndexError:
            event = self._new_event()
        stream._record_foreign(event)
        stream._queue.check()  # torch_npu would wait for ever for a record that it has dropped.
        self._backend.on_device(waiter._index, event.wait, waiter)
        waiter._queue.flush()  # Before the event is recorded again.
        self._events.append(event)
        return True
