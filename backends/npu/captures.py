"""Which streams are in a graph capture. On an NPU, torch's `Stream.is_capturing` always says no."""

from __future__ import annotations

from typing import TYPE_CHECKING

from devstreams import DeviceGuard
from devstreams.backends.npu import vendor
from devstreams.backends.npu.api import API

if TYPE_CHECKING:
    from devstreams.backends.npu.backend import NpuBackend
    from devstreams.backends.npu.stream import NpuStream


class Captures:
    """A stream joins a capture through a wait, which may still be in torch_npu's task queue.

    Flushing that queue for every answer would make each record and each timed wait block on it.
    So it is flushed only while some stream is seen to be capturing.
    """

    def __init__(self, backend: NpuBackend) -> None:
        self._backend = backend
        self._ask = backend.driver.bare(API.functions["capture_info"], keep_gil=True)
        self._last_seen: NpuStream | None = None

    def includes(self, stream: NpuStream) -> bool:
        if not stream.stream_id:
            return False
        if self.has_joined(stream):
            return True
        if not self._any_under_way():
            return False
        self._backend.flush(stream.device_index)
        return self.has_joined(stream)

    def has_joined(self, stream: NpuStream) -> bool:
        """The runtime's answer, which knows nothing of the task queue."""
        backend, index = self._backend, stream.device_index
        if not stream.stream_id:
            return False  # torch_npu does not capture a default stream.
        if not backend.is_on(index) or self._ask(stream._handle, stream._status_out, None):
            with DeviceGuard(backend, index):
                if status := self._ask(stream._handle, stream._status_out, None):
                    raise backend.driver.error(API.functions["capture_info"], status)
        if stream._status.value:
            self._last_seen = stream
        return bool(stream._status.value)

    def _any_under_way(self) -> bool:
        if (last := self._last_seen) is not None:
            if self.has_joined(last):
                return True
            self._last_seen = None
        backend = self._backend
        current = backend.streams.get(backend.get_stream(-1))
        if current is not None and self.has_joined(current):
            return True
        # Where `torch.npu.graph` captures unless it is given a stream.
        origin = vendor.npu.graph.default_capture_stream
        return origin is not None and self.has_joined(
            backend.stream_for((origin.stream_id, origin.device_index, origin.device_type))
        )
