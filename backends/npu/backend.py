"""Devices, memory and torch_npu's fixed pools of streams."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from ctypes import byref, c_int
from typing import Any

import torch

from devstreams import BackendUnavailableError, DeviceGuard
from devstreams.backends.base import Backend, Driver, Key, PackedStream
from devstreams.backends.npu import vendor
from devstreams.backends.npu.api import API, LIBRARY, explain
from devstreams.backends.npu.captures import Captures
from devstreams.backends.npu.copies import NpuCopyEngine
from devstreams.backends.npu.event import NpuEvent
from devstreams.backends.npu.kernels import NpuKernelLoader
from devstreams.backends.npu.segments import Segments
from devstreams.backends.npu.stream import NpuStream
from devstreams.backends.npu.tracing import NpuTracer


class NpuBackend(Backend[NpuStream]):
    """Ascend NPUs, through torch_npu and the CANN runtime that it has loaded."""

    __module__ = "devstreams.backends.npu"

    name = device_type = "npu"
    device_code = 20
    graph_trees = "torch_npu.npu._graph_tree"
    stream_class = NpuStream
    event_class = NpuEvent

    def __init__(self) -> None:
        super().__init__()
        self.driver = Driver(LIBRARY, explain)
        native = vendor.native
        vars(self).update(vendor.quicker, allocate=native.allocate, free=native.free)
        self.captures = Captures(self)
        self.copy_engine = NpuCopyEngine(self)
        self.kernel_loader = NpuKernelLoader(self)
        self.tracer = NpuTracer(self)
        self._exchange_mode = self.driver.checked(API.functions["exchange_capture_mode"])
        self._segments = [Segments(index) for index in self.devices]

    def find_devices(self) -> range:
        if vendor.failure is not None:
            raise BackendUnavailableError(vendor.failure)
        if not vendor.npu.is_available():
            raise BackendUnavailableError("torch_npu finds no NPU, or no driver for one")
        vendor.native.require()
        vendor.npu.init()
        return range(vendor.npu.device_count())

    def get_device(self) -> int:
        index: int = vendor.native.chosen_device()
        return index if index > 0 else 0  # A thread that has chosen no device is on the first.

    def is_on(self, index: int) -> bool:
        """Whether this thread has chosen the device, as a direct call into the runtime needs."""
        return bool(vendor.native.chosen_device() == index)

    def exchange_device(self, index: int) -> int:
        previous = self.get_device()
        vendor.native.set_device(index)
        return previous

    def synchronize_device(self, index: int) -> None:
        vendor.npu.synchronize(index)

    def flush(self, index: int) -> None:
        """Waits until a device's task queue has given all its calls to the runtime.

        torch_npu queues operators, copies and event calls on the host, and a thread hands them
        on, so a direct call would overtake them. Raises if one of them has failed.
        """
        # Reading a handle is the only way to do this, and it acts on the current device.
        if self.is_on(index):
            vendor.native.flush_and_get_handle(index)
            return
        with DeviceGuard(self, index):
            vendor.native.flush_and_get_handle(index)

    @contextlib.contextmanager
    def polling(self) -> Iterator[None]:
        mode = byref(c_int(API.constants["relaxed_capture"].value))
        self._exchange_mode(mode)
        try:
            yield
        finally:
            self._exchange_mode(mode)

    # Streams

    def default_key(self, index: int) -> Key:
        return 0, index, self.device_code

    def creation_priority(self, index: int, requested: int) -> int:
        return -1 if requested < 0 else 0

    def draw_stream(self, index: int, priority: int, **options: Any) -> torch.Stream:
        """The first use of a pool creates all its streams. The layout of their ids varies."""
        with DeviceGuard(self, index):
            stream: torch.Stream = vendor.native.StreamBase(priority=priority, **options)
        return stream

    def sync_launch_keys(self, index: int) -> list[Key]:
        """The streams whose work skips the task queue."""
        return self.pool_keys(index, 0, is_sync_launch=1)

    def own_keys(self, index: int) -> Iterator[Key]:
        yield self.default_key(index)  # First, since looking into a pool creates its streams.
        yield from self.sync_launch_keys(index)
        yield from super().own_keys(index)

    def is_torch_stream(self, key: PackedStream) -> bool:
        return True  # `stream_for` refuses the others, and says why.

    def stream_for(self, key: Key) -> NpuStream:
        if (stream := self.streams.get(key)) is not None:
            return stream
        key = named = PackedStream(*key)
        with DeviceGuard(self, named.device_index):
            self.get_stream(-1)  # A device has no default stream until this is asked on it.
        if not self.is_pool_stream(named):
            # An `ExternalStream`, which may stand for one of torch_npu's own. torch_npu can
            # neither wait for any other, nor guard memory on it.
            try:
                handle = NpuStream._allocate(named).npu_stream
            except RuntimeError:
                raise ValueError(
                    f"stream_id {named.stream_id} is not a stream of npu:{named.device_index}"
                ) from None
            key = self.import_stream(handle, named.device_index)
        return super().stream_for(key)

    # Memory

    def owns(self, storage: torch.UntypedStorage) -> bool:
        # Here even an imported storage says that it can be resized.
        return bool(vendor.native.has_standard_deleter(vendor.native.storage_pointer(storage)))

    def record_stream(self, tensor: torch.Tensor, stream: NpuStream) -> None:
        segments = self._segments[stream.device_index]
        if segments.stream_of(tensor.untyped_storage()) != stream._native:
            tensor.record_stream(stream)
