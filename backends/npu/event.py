"""Events on an Ascend NPU."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from typing_extensions import Self

from devstreams import Event
from devstreams.backends.base import EventPrimitives, eager

if TYPE_CHECKING:
    from devstreams.backends.npu.backend import NpuBackend
    from devstreams.backends.npu.stream import NpuStream

# How often an event that someone waits for checks that its record has not been dropped.
_PATIENCE_SECONDS = 1.0


class NpuEvent(Event):
    """An event that reports a failure of torch_npu's task queue, however the host waits for it."""

    __module__ = "devstreams.backends.npu"

    _backend: NpuBackend  # type: ignore[assignment]
    _stream: NpuStream

    #: When the task queue is next checked. Never unless someone waits, since a check may take the
    #: error that the program would have been given.
    _check_at = math.inf
    #: The serial of the last record that is known to have reached the runtime.
    _proven = -1

    @eager
    def __del__(self) -> None:
        # torch_npu opens the thread's device to destroy an event.
        if hasattr(self, "_backend") and not self._backend.has_opened_device():
            self._backend.orphans.append(self)

    @eager
    def query(self) -> bool:
        """Whether the work is done. As in torch, an event that was never recorded is done."""
        self._watch()
        return super().query()

    def _notify(self, action: Callable[[], object]) -> None:
        self._watch()
        super()._notify(action)

    def _watch(self) -> None:
        if math.isinf(self._check_at):
            self._check_at = time.perf_counter() + _PATIENCE_SECONDS

    def _done(self) -> bool:
        if super()._done():
            return True
        queue = self._stream._queue
        if due := time.perf_counter() > self._check_at:
            self._check_at = time.perf_counter() + _PATIENCE_SECONDS
        if (due or queue.failure is not None) and queue.is_holding(self):
            queue.check()
        return False

    def _done_within(self, timeout: float) -> bool:
        if math.isinf(timeout):  # A check waits for the queue, and could outlast a timeout.
            self._watch()
        else:
            self._check_at = math.inf
        if not super()._done_within(timeout):
            return False
        self._raise_failure()
        return True

    def _raise_failure(self) -> None:
        self._check_at = math.inf
        if (serial := self._serial) != self._proven:
            self._stream._queue.check()
            self._proven = serial

    def _until(self, end: EventPrimitives) -> float:
        return self._backend.on_device(self._stream._index, super()._until, end)

    def _report(self, fn: Callable[[Self], object]) -> None:
        if not self._backend.has_opened_device():  # The thread is ours, and starts on device 0.
            self._backend.exchange_device(self._stream.device_index)
        super()._report(fn)
