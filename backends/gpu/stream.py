"""Streams on a GPU that torch calls `cuda`.

Records, waits and queries call the driver directly, because torch's generic calls keep the GIL
while a full launch queue blocks them. If the driver refuses twice, torch's call is made, to raise.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from ctypes import byref, c_int, c_void_p
from typing import TYPE_CHECKING, Any, cast

import torch

from devstreams import DeviceGuard, Event, Stream

if TYPE_CHECKING:
    from devstreams.backends.gpu.backend import GpuBackend

_weakly_referenced: list[GpuStream] = []


def _fail(*arguments: object) -> int:
    return 1


class GpuStream(Stream, torch.cuda.Stream):  # type: ignore[misc, override]
    """What `CudaStream` and `RocmStream` share."""

    _backend: GpuBackend  # type: ignore[assignment]

    def __del__(self, count: Any = weakref.getweakrefcount) -> None:
        # Torch 2.11 does not clear weak references to a stream, and `torch.compile` takes them.
        if count(self):
            self._lease = None
            _weakly_referenced[:] = [*filter(count, _weakly_referenced), self]

    def _prepare(self) -> None:
        self._handle = c_void_p.from_param(self._native)  # The form that ctypes passes fastest.
        # The null handle means the default stream of whichever device is current.
        self._ambiguous = not self._native and len(self._backend.devices) > 1
        self._marker = Event._blank(self._backend, self.device_index)
        # The two calls of `_follow`, ready to make. They fail where the general way is needed.
        self._record_marker: Callable[[], int] = _fail
        self._wait_for_handle: Callable[..., int] = (
            _fail if self._ambiguous else functools.partial(self._backend.wait_event, self._handle)
        )
        self._status = c_int()
        self._status_out = byref(self._status)

    def _elsewhere(self) -> bool:
        return self._backend.get_device() != self.device_index

    def _read_handle(self) -> int:
        return self.cuda_stream

    def _priority(self) -> int:
        return int(cast("Any", torch.cuda.Stream).priority.__get__(self))

    def _call(self, function: Callable[..., int], *arguments: object) -> int:
        """Makes a call on this stream with its device current, and with a context."""
        with DeviceGuard(self._backend, self.device_index):
            status = function(*arguments)
            if status and status != self._backend.not_ready:
                self._backend.activate()
                status = function(*arguments)
        return status

    def _idle(self) -> bool:
        query, not_ready = self._backend.query_stream, self._backend.not_ready
        status = -1 if self._ambiguous and self._elsewhere() else query(self._handle)
        if status and status != not_ready:
            status = self._call(query, self._handle)
        return not status or (status != not_ready and super()._idle())

    def _capturing(self) -> bool:
        # The default stream cannot be captured.
        if not self._native or self._backend.is_capturing(self._handle, self._status_out):
            return False
        return self._status.value != 0

    def _record(self, event: Any) -> None:
        record, handle = self._backend.record_event, getattr(event, "_native", None)
        if handle is None:
            handle = self._backend.handle_of(event, self.device_index)
            if isinstance(event, Event):
                event._native = handle
        failed = (self._ambiguous and self._elsewhere()) or record(handle, self._handle)
        if failed and self._call(record, handle, self._handle):
            super()._record(event)

    def _wait(self, event: Any) -> None:
        wait, handle = self._backend.wait_event, event._native
        failed = (self._ambiguous and self._elsewhere()) or wait(self._handle, handle, 0)
        if failed and self._call(wait, self._handle, handle, 0):
            super()._wait(event)

    def _follow(self, other: GpuStream) -> None:
        # Each object for a queue has one event. If another thread records it again before the wait
        # is queued, that only makes the wait later.
        if other._record_marker() or self._wait_for_handle(other._marker._native, 0):
            other._record(marker := other._marker)
            self._wait(marker)
            if not other._ambiguous:
                record = self._backend.record_event
                other._record_marker = functools.partial(record, marker._native, other._handle)

    def _stall(self, seconds: float) -> None:
        backend = self._backend
        with backend.selected(self._key):
            backend.private.stall.spin(int(seconds * backend.spin_rate(self.device_index)))
