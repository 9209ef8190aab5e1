"""Which streams are in a graph capture. On an NPU, torch's `Stream.is_capturing` always says no."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from ctypes import byref, c_int
from typing import TYPE_CHECKING, Any

from devstreams import DeviceGuard
from devstreams.backends.base import Key, Prototype
from devstreams.backends.npu import vendor
from devstreams.backends.npu.api import API

if TYPE_CHECKING:
    from devstreams.backends.npu.backend import NpuBackend
    from devstreams.backends.npu.stream import NpuStream

_ASK, _EXCHANGE = API.functions["capture_info"], API.functions["exchange_capture_mode"]


class Captures:
    """A stream joins a capture through a wait, which may still be in torch_npu's task queue.

    Flushing that queue for every answer would make each record and each timed wait block on it.
    So it is flushed only while some stream is seen to be capturing.
    """

    def __init__(self, backend: NpuBackend) -> None:
        self._backend, driver = backend, backend.driver
        # Chips such as the 910A and the 310B have no graphs, which the first call finds out.
        self._possible = driver.has(_ASK) and driver.has(_EXCHANGE)
        if self._possible:
            self._ask = driver.bare(_ASK, keep_gil=True)
            self._exchange = driver.bare(_EXCHANGE, keep_gil=True)
        self._last_seen: NpuStream | None = None

    def includes(self, stream: NpuStream) -> bool:
        if not stream.stream_id:
            return False
        if self.has_joined(stream):
            return True
        if not self.any_under_way(stream._index):
            return False
        stream._queue.flush()
        return self.has_joined(stream)

    def has_joined(self, stream: NpuStream) -> bool:
        """The runtime's answer, which knows nothing of the task queue."""
        if not (stream.stream_id and self._possible):
            return False  # torch_npu does not capture a default stream.
        index, handle, answer = stream._index, stream._handle, stream._status_out
        if vendor.native.chosen_device() != index or self._ask(handle, answer, None):
            self._call(index, _ASK, self._ask, handle, answer, None)
        if not stream._status.value:
            return False
        self._last_seen = stream
        return True

    def any_under_way(self, index: int) -> bool:
        """Whether a capture is under way, as far as the likely streams of a device show."""
        if (last := self._last_seen) is not None:
            if self.has_joined(last):
                return True
            self._last_seen = None
        backend = self._backend
        key = backend.on_device(index, backend.get_stream, index)
        current = (backend.streams.get(key) or self._adopt(key)) if key[0] else None
        if current and self.has_joined(current):
            return True
        # Where `torch.npu.graph` captures unless it is given a stream.
        origin = vendor.npu.graph.default_capture_stream
        return origin is not None and self.has_joined(
            backend.stream_for((origin.stream_id, origin.device_index, origin.device_type))
        )

    def _adopt(self, key: Key) -> NpuStream | None:
        try:
            return self._backend.stream_for(key)
        except ValueError:  # An external stream, which this torch_npu cannot capture on.
            return None

    @contextlib.contextmanager
    def relaxed(self) -> Iterator[None]:
        """A context in which no capture restricts this thread's calls."""
        mode = byref(c_int(API.constants["relaxed_capture"].value))
        self._exchange_mode(mode)
        try:
            yield
        finally:
            self._exchange_mode(mode)

    def _exchange_mode(self, mode: object) -> None:
        opened = self._backend.opened
        if not (self._possible and opened):
            return
        # The mode is the thread's, but the call needs a context, and would make one on device 0.
        if vendor.native.chosen_device() not in opened or self._exchange(mode):
            self._call(min(opened), _EXCHANGE, self._exchange, mode)

    def _call(self, index: int, function: Prototype, call: Any, *arguments: object) -> None:
        with DeviceGuard(self._backend, index):
            status = call(*arguments)
        if status == API.constants["not_supported"].value:
            self._possible = False
        elif status:
            raise self._backend.driver.error(function, status)
