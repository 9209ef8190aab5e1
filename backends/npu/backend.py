"""Devices, memory and torch_npu's fixed pools of streams."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from ctypes import byref, c_int
from typing import Any

import torch

from devstreams._core.device import DeviceGuard
from devstreams._core.errors import BackendUnavailableError, DevStreamsError
from devstreams._core.lifetime import hold
from devstreams._core.stream import Stream
from devstreams.backends.base.backend import Backend, Key, record_on_stream
from devstreams.backends.base.driver import Driver
from devstreams.backends.npu import vendor
from devstreams.backends.npu.api import API, LIBRARY, explain
from devstreams.backends.npu.captures import Captures
from devstreams.backends.npu.event import NpuEvent
from devstreams.backends.npu.segments import Segments
from devstreams.backends.npu.stream import NpuStream

# The arguments that draw a stream from each pool. The first use of a pool creates all its streams.
_POOLS: dict[str, dict[str, int]] = {
    "sync-launch": {"is_sync_launch": 1},
    "normal": {"priority": 0},
    "high-priority": {"priority": -1},
}
# A multiple of every pool's size, so this many draws see all of it and end where they began.
_FULL_TURNS = 256


class NpuBackend(Backend):
    name = device_type = "npu"
    device_code = 20
    stream_class = NpuStream
    event_class = NpuEvent
    package = "devstreams.backends.npu"

    def __init__(self) -> None:
        if vendor.failure is not None:
            raise BackendUnavailableError(vendor.failure)
        if not vendor.npu.is_available():
            raise BackendUnavailableError("torch_npu finds no NPU, or no driver for one")
        vendor.npu.init()
        super().__init__(range(vendor.npu.device_count()))
        self.driver = Driver(LIBRARY, explain)

        native = vendor.native
        self.get_stream = native._npu_getCurrentStream
        self.select_stream = native._npu_setStream
        self.get_device = native._npu_getDeviceWithoutSet
        self.restore_device = native._npu_maybeExchangeDevice
        self.allocate = native._npu_npuCachingAllocator_raw_alloc
        self.free = native._npu_npuCachingAllocator_raw_delete
        self.record_stream = self._guard_memory
        # Here even an imported storage says that it can be resized.
        self.owns = lambda storage: native._has_Standard_Deleter(storage._cdata)

        self.captures = Captures(self)
        self._exchange_mode = self.driver.checked(API.functions["exchange_capture_mode"])
        self._segments = [Segments(index) for index in self.devices]
        self._pools: dict[tuple[int, str], list[Key]] = {}
        self._unused: dict[tuple[int, str], list[Key]] = {}

    def exchange_device(self, index: int) -> int:
        previous: int = self.get_device()
        vendor.native._npu_setDevice(index)
        return max(previous, 0)  # A thread that has chosen no device is on the first.

    @contextlib.contextmanager
    def selected(self, key: Key) -> Iterator[None]:
        """Makes a stream current for a call into torch_npu. No observer is told."""
        with DeviceGuard(self, key[1]):
            previous = self.get_stream(key[1])
            try:
                self.select_stream(*key)
                yield
            finally:
                self.select_stream(*previous)

    def synchronize_device(self, index: int) -> None:
        vendor.npu.synchronize(index)

    def _guard_memory(self, tensor: torch.Tensor, stream: Stream) -> None:
        storage, index = tensor.untyped_storage(), stream._key[1]
        if tensor.get_device() != index:
            # On freeing it, the allocator would record one device's event on the other's stream.
            hold(stream, storage)
        elif self._segments[index].stream_of(storage) != stream._native:
            record_on_stream(tensor, stream)

    # The task queue

    def flush(self, index: int) -> None:
        """Waits until a device's task queue has given all its calls to the runtime.

        torch_npu queues operators, copies and event calls on the host, and a thread hands them
        on, so a direct call would overtake them. Raises if one of them has failed.
        """
        # Reading a handle is the only way to do this, and it acts on the current device.
        if self.get_device() == index:
            vendor.native._npu_getCurrentRawStream(index)
            return
        with DeviceGuard(self, index):
            vendor.native._npu_getCurrentRawStream(index)

    # Streams

    def pool_keys(self, index: int, pool: str) -> list[Key]:
        """The streams of a pool, found by drawing them, because the layout of an id varies."""
        if (index, pool) not in self._pools:
            draw = functools.partial(vendor.native._NPUStreamBase, **_POOLS[pool])
            with DeviceGuard(self, index):
                ids = {draw().stream_id for _ in range(_FULL_TURNS)}
            self._pools[index, pool] = [(id_, index, self.device_code) for id_ in sorted(ids)]
        return self._pools[index, pool]

    def _own_keys(self, index: int) -> Iterator[Key]:
        yield 0, index, self.device_code
        for pool in _POOLS:
            yield from self.pool_keys(index, pool)

    @functools.cached_property
    def max_streams(self) -> int:  # type: ignore[override]
        return len(self.pool_keys(self.index_of(None), "normal"))

    def creation_priority(self, index: int, requested: int) -> int:
        return -1 if requested < 0 else 0

    def create_stream(self, index: int, priority: int, **options: Any) -> Key:
        pool = "sync-launch" if options else "high-priority" if priority else "normal"
        keys = self.pool_keys(index, pool)
        try:
            # From the end, because torch_npu gives its other users, such as HCCL, the first.
            key = self._unused.setdefault((index, pool), keys.copy()).pop()
        except IndexError:
            raise DevStreamsError(
                f"the npu backend has at most {len(keys)} {pool} streams per device, and all those "
                f"of {self.devices[index]} are alive, busy or current: drop or reuse one"
            ) from None
        self.stream_for(key)._reset()
        return key

    def is_pool_stream(self, key: Key) -> bool:
        return key in self._own_keys(key[1])

    def is_torch_stream(self, key: Key) -> bool:
        return True  # `stream_for` refuses the others, and says why.

    def stream_for(self, key: Key) -> Stream:
        if (stream := self.streams.get(key)) is not None:
            return stream
        with DeviceGuard(self, key[1]):
            self.get_stream(-1)  # A device has no default stream until this is asked on it.
        if not self.is_pool_stream(key):
            # An `ExternalStream`, which may stand for one of torch_npu's own.
            try:
                handle = NpuStream._allocate(key).npu_stream
            except RuntimeError:
                raise ValueError(f"stream_id {key[0]} is not a stream of npu:{key[1]}") from None
            key = self.import_stream(handle, key[1])
        return super().stream_for(key)

    def import_stream(self, handle: int, index: int) -> Key:
        for key in self._own_keys(index):
            if self.stream_for(key)._native == handle:
                return key
        raise ValueError(
            f"handle {handle:#x} is not one of torch_npu's own streams on {self.devices[index]}. "
            "The npu backend cannot borrow any other, because torch_npu can neither wait for an "
            "external stream nor guard memory on it: give the other library a native_handle instead"
        )

    @contextlib.contextmanager
    def polling(self) -> Iterator[None]:
        mode = byref(c_int(API.constants["relaxed_capture"].value))
        self._exchange_mode(mode)
        try:
            yield
        finally:
            self._exchange_mode(mode)
