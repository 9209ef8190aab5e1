"""Events on an AMD GPU.

Before ROCm 7.2.1, `hipEventQuery` voids the capture that the event's stream is in, however old the
event and whatever the capture mode. Looking at the stream first would race with the thread that
begins a capture. So our events keep the time, and are asked how far they are from themselves: that
call says as much, and looks at no capture.
"""

from __future__ import annotations

import math
import re
from ctypes import byref, c_float, c_void_p
from typing import Any, NamedTuple

import torch
from typing_extensions import Self

from devstreams import DevStreamsError
from devstreams.backends.gpu.event import GpuEvent

_UNREAD = byref(c_float())


class Frontier(NamedTuple):
    """A place in a graph that is being captured: after these nodes."""

    capture: int
    nodes: list[int]


def shared_name(handle: bytes) -> str | None:
    """The shared memory that an interprocess handle names, as it does up to ROCm 7.2."""
    found = re.match(rb"/(hip_\w+)\0", handle)
    return found[1].decode() if found else None


class RocmEvent(GpuEvent):
    """A `devstreams.Event` of an AMD GPU."""

    _backend: Any
    _stream: Any
    #: Where it was last recorded, if that was in a capture.
    _point: Frontier | None = None

    @classmethod
    def _blank(cls, backend: Any, index: int) -> Self:
        self = torch.Event.__new__(cls, backend.devices[index], enable_timing=True)
        self._backend, self._index, self._finished, self._duties = backend, index, -1, []
        self._native = None
        return self

    def _done(self) -> bool:
        if self._ipc_handle is not None:  # It cannot keep the time.
            return not self._stream._capturing() and super()._done()
        handle = c_void_p(self.native_handle) if self._is_open else self._native
        status = self._backend.elapsed(_UNREAD, handle, handle)
        return not status or (status != self._backend.not_ready and super()._done())

    def _between(self, start: Any, end: Any) -> float:
        # Torch's own call queries both first. It is left to say what is wrong with them.
        handles = (c_void_p(self._backend.event_handle(event)) for event in (start, end))
        milliseconds = c_float()
        failed = self._backend.elapsed(byref(milliseconds), *handles)
        return super()._between(start, end) if failed else milliseconds.value

    def _host_waits_instead(self) -> bool:
        """HIP lets no stream wait for an earlier event of a stream that now captures."""
        source = self._stream
        # A borrowed stream may have been destroyed, once its work was done.
        if source._lender is not None and self._done_within(0):
            return True
        if not source._capturing():
            return False
        if self._ipc_handle is not None:
            raise DevStreamsError(
                f"HIP cannot wait for an interprocess event of {source!r}, which now captures"
            )
        self._done_within(math.inf)
        return True

    def _wait_for_twin(self, stream: Any) -> None:
        if self._captured or (self._external and stream._capturing()):
            super()._wait_for_twin(stream)
        elif self._host_waits_instead():
            return
        elif shared_name(self._ipc_handle or b""):
            # From the 33rd record on, the stream would watch the wrong address.
            self._done_within(math.inf)
        else:
            super()._wait_for_twin(stream)
