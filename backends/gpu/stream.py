"""Streams on a GPU that torch calls `cuda`.

Waits call the driver directly, on events that are used again. Whenever the driver refuses, as on
a new thread that has no context yet, torch's own route is taken, which also raises real errors.
"""

from __future__ import annotations

import weakref
from ctypes import byref, c_int, c_void_p
from typing import TYPE_CHECKING, Any, cast

import torch

from devstreams import Stream

if TYPE_CHECKING:
    from devstreams.backends.gpu.backend import GpuBackend

# An address in the form that ctypes passes fastest.
_pointer = c_void_p.from_param

_weakly_referenced: list[GpuStream] = []


class GpuStream(Stream, torch.cuda.Stream):  # type: ignore[misc, override]
    """What `CudaStream` and `RocmStream` share."""

    _backend: GpuBackend  # type: ignore[assignment]

    def __del__(self, count: Any = weakref.getweakrefcount) -> None:
        # Torch 2.11 does not clear weak references to a stream, and `torch.compile` takes them.
        if count(self):
            self._lease = None
            _weakly_referenced[:] = [*filter(count, _weakly_referenced), self]

    def _prepare(self) -> None:
        self._handle = _pointer(self._native)
        # The null handle means the default stream of whichever device is current.
        self._ambiguous = not self._native and len(self._backend.devices) > 1
        self._status = c_int()
        self._status_out = byref(self._status)

    def _elsewhere(self) -> bool:
        return self._backend.get_device() != self.device_index

    def _read_handle(self) -> int:
        return self.cuda_stream

    def _priority(self) -> int:
        return int(cast("Any", torch.cuda.Stream).priority.__get__(self))

    def _idle(self) -> bool:
        if not (self._ambiguous and self._elsewhere()):
            status = self._backend.query_stream(self._handle)
            if not status:
                return True
            if status == self._backend.not_ready:
                return False
        return super()._idle()

    def _capturing(self) -> bool:
        # The default stream cannot be captured.
        if not self._native or self._backend.is_capturing(self._handle, self._status_out):
            return False
        return self._status.value != 0

    def _follow(self, other: GpuStream) -> None:
        backend, spares = self._backend, other._spare_events
        try:
            event, handle = spare = spares.pop()
        except IndexError:
            other._record(event := torch.Event(other.device))
            event, handle = spare = event, _pointer(event.event_id)
        if (other._ambiguous and other._elsewhere()) or backend.record_event(handle, other._handle):
            other._record(event)
        if (self._ambiguous and self._elsewhere()) or backend.wait_event(self._handle, handle, 0):
            self._wait(event)
        spares.append(spare)

    def _stall(self, seconds: float) -> None:
        backend = self._backend
        with backend.selected(self._key):
            backend.private.stall.spin(int(seconds * backend.spin_rate(self.device_index)))
