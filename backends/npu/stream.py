"""Streams on an Ascend NPU."""

from __future__ import annotations

import collections
import ctypes
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import torch
from typing_extensions import Self

from devstreams import DeviceGuard, DeviceLike, DevStreamsError, Stream
from devstreams.backends import base
from devstreams.backends.base import Key, PackedStream, eager, integer
from devstreams.backends.npu import vendor
from devstreams.backends.npu.api import API
from devstreams.backends.npu.task_queue import TaskQueue

if TYPE_CHECKING:
    from devstreams.backends.npu.backend import NpuBackend

Call: TypeAlias = Callable[[Any, Any], None]

# `usleep` counts microseconds in 32 bits.
_LONGEST_SLEEP = 1 << 31
# An event may take this long to pass through the task queue, even to an idle stream.
_ROUND_TRIP_SECONDS = 0.01
# CANN's own refusal would stop torch_npu's task queue for good.
_ACROSS_CAPTURE = "{!r} cannot wait across the edge of a graph capture, which keeps to one device"


class NpuStream(Stream, vendor.VendorStream):  # type: ignore[misc]
    """A `devstreams.Stream` of an Ascend NPU, and a `torch_npu.npu.Stream`.

    Work on an `is_sync_launch` stream goes straight to the runtime, past torch_npu's task queue.
    Such a stream has no priority.
    """

    __module__ = "devstreams.backends.npu"

    backend_name = "npu"

    _backend: NpuBackend  # type: ignore[assignment]

    @eager
    def __new__(
        cls,
        device: DeviceLike = None,
        priority: int = 0,
        *,
        is_sync_launch: bool = False,
        **fields: int,
    ) -> Self:
        if type(is_sync_launch) is int and is_sync_launch in (0, 1):  # As torch_npu writes it.
            is_sync_launch = bool(is_sync_launch)
        if not base.flag("is_sync_launch", is_sync_launch):
            return super().__new__(cls, device, priority, **fields)
        if fields:
            raise TypeError(f"is_sync_launch makes a new stream, so it cannot go with {[*fields]}")
        integer("priority", priority)
        return cls._create(device, 0, is_sync_launch=1)

    @property
    def is_sync_launch(self) -> bool:
        """Whether its work skips torch_npu's task queue."""
        return self._sync_launch

    @property
    def native_handle(self) -> int:
        """The runtime's handle. Read it again before each direct call.

        Reading it flushes torch_npu's task queue, which the call would otherwise overtake.
        """
        self._queue.flush()
        return self._native

    @property
    def is_data_preprocess_stream(self) -> bool:
        """What `set_data_preprocess_stream` last set."""
        return self._shared._preprocess

    @eager
    def set_data_preprocess_stream(
        self, flag: bool = False, *, is_data_preprocess_stream: bool = False
    ) -> None:
        """Sets whether torch_npu keeps this stream's legacy operators off the AI Core.

        The keyword is torch_npu's name for `flag`.
        """
        flag = base.flag("flag", flag) | base.flag("flag", is_data_preprocess_stream)
        # torch_npu flags the current stream, whichever one it is called on.
        with self._backend.selected(self._key):
            vendor.VendorStream.set_data_preprocess_stream(self, flag)
        self._shared._preprocess = flag

    @eager
    def wait_event(self, event: torch.Event) -> None:
        """Makes later work here wait for `event`, ours or torch's.

        It must have been recorded, unless it is a `torch.npu.ExternalEvent`.
        """
        if isinstance(event, vendor.npu.ExternalEvent):
            self._wait_for(event, ours=False)
        else:
            super().wait_event(event)

    @classmethod
    def _view(cls, backend: Any, key: Key, shared: Self | None = None) -> Self:
        self = super()._view(backend, key, shared)
        # Each stream reuses only its own events. A wait that is still in another task queue would
        # otherwise be for another stream's record, and the runtime keeps an event in its capture
        # until that ends, wherever it is recorded next.
        most = self._recent_events.maxlen
        self._recent_events = shared._recent_events if shared else collections.deque(maxlen=most)
        return self

    @classmethod
    def _allocate(cls, key: PackedStream) -> Self:
        return cast("Self", vendor.native.StreamBase.__new__(cls, **key._asdict()))

    def _read_handle(self) -> int:
        return self._backend.handle_of(self._key)

    def _prepare(self) -> None:
        self._handle = ctypes.c_void_p(self._native)
        self._status = ctypes.c_int()
        self._status_out = ctypes.byref(self._status)
        self._preprocess = False
        backend, index = self._backend, self.device_index
        backend.opened.add(index)
        self._index: int = index
        self._sync_launch = backend.is_sync_launch(self._key)
        # Whether its calls are out of order with those of the device's other streams.
        self._is_apart = self._sync_launch or backend.has_queue_per_stream
        self._queue: TaskQueue
        if self._shared is not self:
            self._queue = self._shared._queue
        elif self.stream_id and (self._sync_launch or not backend.has_queue_per_stream):
            self._queue = backend.default(index)._queue
        else:
            self._queue = TaskQueue(self)

    def _reset(self) -> None:
        self.set_data_preprocess_stream(False)

    def _idle(self) -> bool:
        try:
            return bool(vendor.native.StreamBase.query(self))
        except RuntimeError as error:
            self._queue.failure = str(error)
            raise

    def _raise_failure(self) -> None:
        if self._queue.failure is not None:
            self._queue.check()

    def _capturing(self) -> bool:
        return self._backend.captures.includes(self._shared)

    def _idle_within(self, timeout: float) -> bool:
        # Asking waits for the task queue, which has no timeout.
        return timeout < _ROUND_TRIP_SECONDS and self._idle()

    def _loses_gradients(self, other: NpuStream) -> str | None:
        if self._sync_launch == other._sync_launch or not vendor.has_task_queue():
            return None
        return (
            f"gradients cannot pass between {self!r} and {other!r}, since only one of them is a "
            "sync-launch stream and autograd's waits would overtake torch_npu's task queue: "
            "use an ordinary stream"
        )

    def _stall(self, seconds: float) -> None:
        # The C library's function, because one in Python would need the GIL.
        sleep = ctypes.CDLL(None).usleep
        launch = self._backend.driver.checked(API.functions["launch_host_function"])
        with DeviceGuard(self._backend, self.device_index):
            for left in range(math.ceil(seconds * 1e6), 0, -_LONGEST_SLEEP):
                launch(self.native_handle, sleep, min(left, _LONGEST_SLEEP))

    # Records and waits are in order only within one task queue. Each call that leaves that order,
    # by skipping the queue or by involving another, flushes first.

    def _record(self, event: torch.Event, record: Call = torch.Event.record) -> None:
        if self._is_apart:
            self._follow_last_record(event)
        self._backend.on_device(self._index, record, event, self)

    def _follow_last_record(self, event: torch.Event) -> None:
        """An earlier record of the same event, or a wait for it, may still be queued."""
        last = getattr(event, "_stream", None) or self
        if self._sync_launch or last._queue is not self._queue:
            last._queue.flush()

    def _record_foreign(self, event: torch.Event) -> None:
        self._record(event, type(event).record)
        self._backend.captures.has_joined(self._shared)  # Notes a capture that a wait will join.

    def _wait(self, event: Any) -> None:
        if event._index == self._index:
            self._wait_here(event, torch.Event.wait, event._captured)
        elif not self._wait_across(event._index, lambda relay: relay._wait(event), event._captured):
            event._block()

    def _wait_foreign(self, event: torch.Event) -> None:
        source = self._index if event.device is None else event.device.index
        if source == self._index or isinstance(event, vendor.npu.ExternalEvent):
            self._wait_here(event, type(event).wait)
        elif not self._wait_across(source, lambda relay: relay._wait_foreign(event), False):
            event.synchronize()

    def _follow(self, other: NpuStream) -> None:
        if other._index != self._index:
            self._refuse_capture(other._capturing())
            if not self._backend.relay(other._index).connect(self, other):
                other._drain()
            return
        captures = self._backend.captures
        beside_capture = captures.has_joined(other._shared) or captures.any_under_way(self._index)
        if beside_capture and not other._capturing():
            self._refuse_capture()
        other._lead(lambda event: self._queue_wait(event, torch.Event.wait, beside_capture))

    def _wait_here(self, event: torch.Event, wait: Call, captured: bool | None = None) -> None:
        """Queues a wait. `captured` is whether the record went into a graph, if that is known."""
        beside_capture = captured or self._backend.captures.any_under_way(self._index)
        if beside_capture and captured is False:
            self._refuse_capture()
        self._queue_wait(event, wait, beside_capture)

    def _refuse_capture(self, captured: bool = False) -> None:
        """`captured` is whether what it would wait for is in a capture."""
        if captured or self._capturing():
            raise DevStreamsError(_ACROSS_CAPTURE.format(self))

    def _queue_wait(self, event: torch.Event, wait: Call, beside_capture: bool) -> None:
        if self._sync_launch:
            # A wait that arrives before its record waits for nothing. Between the queues of single
            # streams, torch_npu sees to that.
            self._queue.flush()
        self._backend.on_device(self._index, wait, event, self)
        # Another queue may record the event again, or free it. And the allocator gives a stream
        # the graph's memory only once the runtime has seen it join the capture.
        if self._is_apart or beside_capture:
            self._queue.flush()

    def _wait_across(self, source: int, wait: Callable[[NpuStream], None], captured: bool) -> bool:
        """Waits for an event of another device, or says that the host must."""
        self._refuse_capture(captured)
        return self._backend.relay(source).pass_on(self, wait)
