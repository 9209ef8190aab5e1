"""Streams on a GPU that torch calls `cuda`.

Waits call the driver directly, on events that are used again. Whenever the driver refuses, as on
a new thread that has no context yet, torch's own route is taken, which also raises real errors.
"""

from __future__ import annotations

import weakref
from ctypes import byref, c_int, c_void_p
from typing import TYPE_CHECKING, Any, cast

import torch

from devstreams._core.eager import eager
from devstreams._core.observer import observers
from devstreams._core.stream import Stream, StreamLike
from devstreams.backends.base.stream import STREAM_SLOTS

if TYPE_CHECKING:
    from devstreams.backends.gpu.backend import GpuBackend

# An event, and its native handle.
Mark = tuple[torch.Event, Any]

_weakly_referenced: list[GpuStream] = []


def _pointer(address: int) -> Any:
    """An address in the form that ctypes passes fastest."""
    return c_void_p.from_param(address)


class GpuStream(Stream, torch.cuda.Stream):  # type: ignore[misc, override]
    """What `CudaStream` and `RocmStream` share."""

    __slots__ = (*STREAM_SLOTS, "_ambiguous", "_handle", "_status", "_status_out")

    _backend: GpuBackend

    def __del__(self) -> None:
        super().__del__()
        # Torch 2.11 does not clear weak references to a stream, and `torch.compile` takes them.
        if weakref.getweakrefcount(self):
            _weakly_referenced[:] = [*filter(weakref.getweakrefcount, _weakly_referenced), self]

    @eager
    def wait_stream(self, stream: StreamLike) -> None:
        # The general method, with its three calls inlined: they are a third of its time.
        other: Any = stream
        if type(other) is type(self) and not (observers or self._ambiguous or other._ambiguous):
            backend, marks = self._backend, other._marks
            try:
                mark = marks.pop()
            except IndexError:
                pass
            else:
                failed = backend.record_event(mark[1], other._handle) or backend.wait_event(
                    self._handle, mark[1], 0
                )
                marks.append(mark)
                if not failed:
                    return
        super().wait_stream(stream)

    def _prepare(self) -> None:
        self._handle = _pointer(self._native)
        # The null handle means the default stream of whichever device is current.
        self._ambiguous = not self._native and len(self._backend.devices) > 1
        self._status = c_int()
        self._status_out = byref(self._status)

    def _elsewhere(self) -> bool:
        return bool(self._backend.get_device() != self._key[1])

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

    def _drain(self, timeout: float) -> None:
        # `polling`, inlined: every copy of pageable memory starts here.
        exchange, mode = self._backend.exchange_mode, byref(c_int(self._backend.relaxed))
        exchange(mode)
        try:
            if self._idle():
                return
        finally:
            exchange(mode)
        super()._drain(timeout)

    def _mark(self) -> Mark:
        try:
            mark: Mark = self._marks.pop()
        except IndexError:
            event = torch.Event(self.device)
            self._record(event)
            return event, _pointer(event.event_id)
        if (self._ambiguous and self._elsewhere()) or self._backend.record_event(
            mark[1], self._handle
        ):
            self._record(mark[0])
        return mark

    def _wait_mark(self, mark: Mark, source: Stream) -> None:
        if (self._ambiguous and self._elsewhere()) or self._backend.wait_event(
            self._handle, mark[1], 0
        ):
            self._wait(mark[0])
        source._marks.append(mark)

    def _stall(self, seconds: float) -> None:
        with self._shared:
            self._backend.spin(int(seconds * self._backend.spin_rate(self._key[1])))


class CudaStream(GpuStream):
    """A stream of an NVIDIA GPU, and a `torch.cuda.Stream`."""

    __slots__ = ()

    backend_name = "cuda"
