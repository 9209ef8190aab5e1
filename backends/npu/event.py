"""Events on an Ascend NPU."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from ctypes import c_void_p
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from devstreams import DevStreamsError, Event
from devstreams.backends.base import eager
from devstreams.backends.npu import vendor

if TYPE_CHECKING:
    from devstreams.backends.npu.backend import NpuBackend
    from devstreams.backends.npu.stream import NpuStream

# How often an event that someone waits for checks that its record has not been dropped.
_PATIENCE_SECONDS = 1.0


class NpuEvent(Event):
    """A `devstreams.Event` of an Ascend NPU, with the attributes of a `torch_npu.npu.Event`.

    However the host waits for it, it reports a failure of torch_npu's task queue.
    """

    __module__ = "devstreams.backends.npu"

    _backend: NpuBackend  # type: ignore[assignment]
    _stream: NpuStream

    #: When the task queue is next checked. Never unless someone waits, since a check may take the
    #: error that the program would have been given.
    _check_at = math.inf
    #: The serial of the last record that is known to have reached the runtime.
    _proven = 0

    @eager
    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting() and hasattr(self, "_backend") and not self._backend.may_destroy_events():
            self._backend.orphans.append(self)

    @property
    def native_handle(self) -> int:
        """The runtime's event, or 0 while there is none. Read it again after each record.

        Reading it flushes torch_npu's task queue, so that a direct wait is for the latest record.
        """
        if self._stream is not None:
            self._stream._queue.flush()
        return super().native_handle

    @property
    def npu_event(self) -> int:
        """`native_handle`, under torch_npu's name."""
        return self.native_handle

    @property
    def _as_parameter_(self) -> c_void_p:
        return c_void_p(self.native_handle)

    @eager
    def recorded_time(self) -> int:
        """The device's timestamp of the record, after waiting for it. It needs `enable_timing`."""
        if not self._timed:
            raise ValueError("the event must be made with enable_timing=True")
        self.synchronize()
        return int(self._backend.on_device(self._stream._index, self._twin.recorded_time))

    def _between(self, start: Any, end: Any) -> float:
        if not isinstance(end, vendor.npu.Event):  # torch_npu would read past the object.
            raise TypeError("end must be a devstreams.Event or a torch.npu.Event")
        return self._backend.on_device(self._stream._index, super()._between, start, end)

    # Another process knows nothing of our task queue, so an open event's calls do not stay there.

    def _record_twin(self, stream: NpuStream) -> None:
        self._refuse_capture(stream)
        stream._follow_last_record(self)
        super()._record_twin(stream)
        if self._is_open:
            stream._queue.check()

    def _wait_for_twin(self, stream: NpuStream) -> None:
        self._refuse_capture(stream)
        stream._wait_here(self._twin, vendor.npu.Event.wait)  # On any device.
        stream._queue.flush()

    def _refuse_capture(self, stream: NpuStream) -> None:
        if self._is_open and stream._capturing():  # CANN's refusal would stop the task queue.
            raise DevStreamsError("an interprocess event cannot be used in a graph capture")

    # Waits of the host

    @eager
    def query(self) -> bool:
        """Whether the work is done. As in torch, an event that was never recorded is done."""
        self._watch()
        return super().query()

    @eager
    def done(self) -> bool:
        """`query`, but true where that would raise because the work has failed."""
        self._watch()
        return super().done()

    def _notify(self, action: Callable[[], object], fn: object = None) -> Any:
        self._watch()
        return super()._notify(action, fn)

    def _watch(self) -> None:
        if math.isinf(self._check_at):
            self._check_at = time.perf_counter() + _PATIENCE_SECONDS

    def _done(self) -> bool:
        if (done := super()._done()) or self._is_open:
            return done
        queue = self._stream._queue
        if due := time.perf_counter() > self._check_at:
            self._check_at = time.perf_counter() + _PATIENCE_SECONDS
        if (due or queue.failure is not None) and queue.is_holding(self):
            queue.check()
        return False

    def _done_within(self, timeout: float) -> bool:
        if math.isinf(timeout):  # A check waits for the queue, and could outlast a timeout.
            self._watch()
        if not super()._done_within(timeout):
            return False
        self._raise_failure()
        return True

    def _raise_failure(self) -> None:
        if (serial := self._serial) != self._proven:
            self._stream._queue.check()
            self._proven, self._check_at = serial, math.inf

    def _report(self, fn: Callable[[Self], object]) -> None:
        backend = self._backend
        index = backend.get_device() if backend.has_opened_device() else self._stream._index
        backend.on_device(index, super()._report, fn)
