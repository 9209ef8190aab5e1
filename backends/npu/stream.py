"""Streams on an Ascend NPU."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch
from typing_extensions import Self

from devstreams import DeviceGuard, DeviceLike, Stream
from devstreams.backends import base
from devstreams.backends.base import PackedStream, eager, integer
from devstreams.backends.npu import vendor
from devstreams.backends.npu.api import API

if TYPE_CHECKING:
    from devstreams.backends.npu.backend import NpuBackend

# `usleep` counts microseconds in 32 bits.
_LONGEST_SLEEP = 1 << 31
# An event may take this long to pass through the task queue, even to an idle stream.
_ROUND_TRIP_SECONDS = 0.01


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
        self._backend.flush(self.device_index)
        return self._native

    @property
    def is_data_preprocess_stream(self) -> bool:
        """What `set_data_preprocess_stream` last set."""
        return self._shared._preprocess

    @eager
    def set_data_preprocess_stream(self, flag: bool) -> None:
        """Sets whether torch_npu keeps this stream's legacy operators off the AI Core."""
        base.flag("flag", flag)
        # torch_npu flags the current stream, whichever one it is called on.
        with self._backend.selected(self._key):
            vendor.VendorStream.set_data_preprocess_stream(self, flag)
        self._shared._preprocess = flag

    @classmethod
    def _allocate(cls, key: PackedStream) -> Self:
        return cast("Self", vendor.native.StreamBase.__new__(cls, **key._asdict()))

    def _read_handle(self) -> int:
        # `npu_stream` would wait for the task queue.
        with self._backend.selected(self._key):
            return int(vendor.native.get_handle(self.device_index))

    def _prepare(self) -> None:
        self._handle = ctypes.c_void_p(self._native)
        self._status = ctypes.c_int()
        self._status_out = ctypes.byref(self._status)
        self._preprocess = False
        self._sync_launch = bool(self.stream_id) and self._key in self._backend.sync_launch_keys(
            self.device_index
        )

    def _reset(self) -> None:
        self.set_data_preprocess_stream(False)

    def _idle(self) -> bool:
        return bool(vendor.VendorStream.query(self))

    def _capturing(self) -> bool:
        return self._backend.captures.includes(self._shared)

    def _idle_within(self, timeout: float) -> bool:
        # Asking waits for the task queue, which has no timeout.
        return timeout < _ROUND_TRIP_SECONDS and self._idle()

    def _stall(self, seconds: float) -> None:
        # The C library's function, because one in Python would need the GIL.
        sleep = ctypes.CDLL(None).usleep
        launch = self._backend.driver.checked(API.functions["launch_host_function"])
        with DeviceGuard(self._backend, self.device_index):
            for left in range(math.ceil(seconds * 1e6), 0, -_LONGEST_SLEEP):
                launch(self.native_handle, sleep, min(left, _LONGEST_SLEEP))

    # Records and waits are in order only within one device's task queue. Each call that leaves
    # that order, by skipping the queue or by involving another device's, flushes first.

    def _record(self, event: torch.Event) -> None:
        self._flush_if_sync_launch()
        super()._record(event)

    def _record_foreign(self, event: torch.Event) -> None:
        self._flush_if_sync_launch()
        super()._record_foreign(event)

    def _flush_if_sync_launch(self) -> None:
        """An earlier record of the same event, or a wait for it, may still be queued."""
        if self._sync_launch:
            self._backend.flush(self.device_index)

    def _wait(self, event: torch.Event) -> None:
        self._wait_in_order(super()._wait, event)

    def _wait_foreign(self, event: torch.Event) -> None:
        self._wait_in_order(super()._wait_foreign, event)

    def _wait_in_order(self, wait: Callable[[torch.Event], None], event: torch.Event) -> None:
        source, target = event.device.index, self.device_index
        if self._sync_launch or source != target:
            self._backend.flush(source)  # A wait that arrives before its record waits for nothing.
        wait(event)
        if source != target:
            self._backend.flush(target)  # The other queue may record the event again, or free it.

    def _follow(self, other: NpuStream) -> None:
        self._backend.captures.has_joined(other._shared)  # Notes a capture that this will join.
        super()._follow(other)
