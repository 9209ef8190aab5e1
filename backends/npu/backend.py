"""Devices, memory and torch_npu's fixed pools of streams."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from ctypes import c_int
from typing import Any, TypeVar

import torch

from devstreams import BackendUnavailableError, DeviceGuard, DevStreamsError
from devstreams.backends.base import LINUX, Backend, Driver, Key, PackedStream
from devstreams.backends.npu import task_queue, vendor
from devstreams.backends.npu.api import API, LIBRARY, explain
from devstreams.backends.npu.captures import Captures
from devstreams.backends.npu.copies import NpuCopyEngine
from devstreams.backends.npu.event import NpuEvent
from devstreams.backends.npu.kernels import NpuKernelLoader
from devstreams.backends.npu.relays import Relay
from devstreams.backends.npu.segments import Segments
from devstreams.backends.npu.stream import NpuStream
from devstreams.backends.npu.tracing import NpuTracer

T = TypeVar("T")

_IPC_HANDLE_BYTES = API.constants["ipc_handle_bytes"].value
_PAGE_BYTES = 4096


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
        # CANN's manual allows only its own memory to be registered up to Linux 5.10.
        self.can_register = self.driver.has(API.functions["register"]) and LINUX > (5, 10)
        self.has_queue_per_stream = task_queue.is_per_stream()
        #: The devices that we have a stream on.
        self.opened: set[int] = set()
        #: Events that were dropped on a thread whose device is not open, until one that is.
        self.orphans: list[NpuEvent] = []
        self.captures = Captures(self)
        self.relay = functools.cache(functools.partial(Relay, self))
        self.copy_engine = NpuCopyEngine(self)
        self.kernel_loader = NpuKernelLoader(self)
        self.tracer = NpuTracer(self)
        self._segments = [Segments(index) for index in self.devices]

    @classmethod
    def is_present(cls) -> bool:
        return vendor.failure is None and not vendor.is_lost() and vendor.npu.device_count() > 0

    def find_devices(self) -> range:
        if vendor.failure is not None:
            raise BackendUnavailableError(vendor.failure)
        if vendor.is_lost():
            raise BackendUnavailableError(
                "this process was forked from one that had used the NPU: use the 'spawn' method"
            )
        if not vendor.npu.is_available():
            raise BackendUnavailableError("torch_npu finds no NPU, or no driver for one")
        vendor.native.require()
        vendor.npu.init()
        return range(vendor.npu.device_count())

    def get_device(self) -> int:
        index: int = vendor.native.chosen_device()
        return index if index > 0 else 0  # A thread that has chosen no device is on the first.

    def has_opened_device(self, index: int | None = None) -> bool:
        """Whether the process has used a device, by default this thread's.

        Almost every call of torch_npu's opens that, and a new thread is on device 0. So in a
        process that keeps to another device, such calls are made with their own device current.
        """
        index = self.get_device() if index is None else index
        if index in self.opened or not self.driver.has(function := API.functions["device_state"]):
            return True
        active = c_int()
        return bool(self.driver.typed(function)(index, None, active) or active.value)

    def on_device(self, index: int, call: Callable[..., T], *arguments: object) -> T:
        """`call(*arguments)`, with a device current."""
        if vendor.native.chosen_device() == index and not self.orphans:
            return call(*arguments)
        with DeviceGuard(self, index):
            self._destroy_orphans()
            return call(*arguments)

    def may_destroy_events(self) -> bool:
        """Whether this thread may destroy one now. Otherwise it joins the `orphans`.

        torch_npu opens the thread's device for that. And if the current stream is a sync-launch
        one, the destruction overtakes the event's records and waits in the task queue.
        """
        return self.has_opened_device() and not self.is_sync_launch(self.get_stream(-1))

    def _destroy_orphans(self) -> None:
        orphans, self.orphans = self.orphans, []
        if orphans and not self.may_destroy_events():
            for queue in {event._stream._queue for event in orphans if event._stream is not None}:
                queue.flush()

    def current(self, index: int) -> NpuStream:
        return super().current(-1) if index < 0 else self.on_device(index, super().current, index)

    def exchange_device(self, index: int) -> int:
        previous = self.get_device()
        vendor.native.set_device(index)
        return previous

    def synchronize_device(self, index: int) -> None:
        vendor.npu.synchronize(index)

    def polling(self) -> contextlib.AbstractContextManager[object]:
        return self.captures.relaxed()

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

    def is_sync_launch(self, key: Key) -> bool:
        """Whether the stream's work skips the task queue."""
        stream_id, index, _ = key
        return bool(stream_id) and key in self.sync_launch_keys(index)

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
                # An `ExternalStream`, which may stand for one of torch_npu's own.
                key = self.import_stream(self._external_handle(named), named.device_index)
            return super().stream_for(key)

    def _external_handle(self, key: PackedStream) -> int:
        try:
            NpuStream._allocate(key)
            return self.handle_of(key)
        except RuntimeError:
            raise ValueError(
                f"stream_id {key.stream_id} is not a stream of npu:{key.device_index}"
            ) from None

    def handle_of(self, key: PackedStream) -> int:
        """The runtime's handle of a stream. `npu_stream` would wait for the task queue."""
        with self.selected(key):
            return int(vendor.native.get_handle(key.device_index))

    def import_stream(self, handle: int, index: int) -> Key:
        with DeviceGuard(self, index):
            try:
                return super().import_stream(handle, index)
            except ValueError:
                if not handle or not self._can_borrow:
                    raise
            stream = vendor.npu.ExternalStream(handle, index)
        return stream.stream_id, index, self.device_code

    @functools.cached_property
    def _can_borrow(self) -> bool:
        """Before 2.15, torch_npu can neither wait for an external stream nor guard memory on it."""
        if self.has_queue_per_stream or not hasattr(vendor.npu, "ExternalStream"):
            return False
        trial = vendor.npu.ExternalStream(self.default(self.get_device())._native)
        try:
            with self.polling():
                trial.query()
        except RuntimeError as error:
            if "external" not in str(error).lower():
                raise
            return False
        return True

    # Events

    def new_event(self, index: int, *, external: bool = False, **options: bool) -> Any:
        if external:
            raise DevStreamsError(
                "the npu backend has no external events. A torch.npu.ExternalEvent, which our "
                "streams take, serves one wait for each record and cannot be queried"
            )
        if not options["interprocess"]:
            return vendor.npu.Event(**options)
        with DeviceGuard(self, index):
            event = self._interprocess_event()
            event.ipc_handle()  # It makes the runtime's event, on the current device.
        return event

    def _interprocess_event(self) -> Any:
        try:
            return vendor.npu.Event(interprocess=True)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise DevStreamsError(
                f"the npu backend has no interprocess events with this driver and CANN: {reason}"
            ) from None

    def open_event(self, index: int, handle: bytes) -> Any:
        with DeviceGuard(self, index):
            self._interprocess_event()
            if len(handle) != _IPC_HANDLE_BYTES:
                raise ValueError(f"a handle has {_IPC_HANDLE_BYTES} bytes, not {len(handle)}")
            try:
                return vendor.npu.Event.from_ipc_handle(self.devices[index], handle)
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
                raise ValueError(
                    f"the handle is not that of an event of a live process ({reason})"
                ) from None

    def event_handle(self, event: Any) -> int:
        return event.npu_event if type(event) is vendor.npu.Event else super().event_handle(event)

    # Memory

    def owns(self, storage: torch.UntypedStorage) -> bool:
        # Here even an imported storage says that it can be resized.
        return bool(vendor.native.has_standard_deleter(vendor.native.storage_pointer(storage)))

    def register(self, address: int, nbytes: int) -> bool:
        # Its whole first page would make the storages before it look pinned.
        if address % _PAGE_BYTES:
            return False
        function, constants = API.functions["register"], API.constants
        flags = constants["mapped"].value | constants["pinned"].value
        status = self.driver.typed(function)(address, nbytes, flags)
        if status == constants["not_supported"].value:
            self.can_register = False
        elif status:
            raise self.driver.error(function, status)
        return not status

    def unregister(self, address: int) -> None:
        self.driver.checked(API.functions["unregister"])(address)

    def record_stream(self, tensor: torch.Tensor, stream: NpuStream) -> None:
        segments = self._segments[stream.device_index]
        if segments.stream_of(tensor.untyped_storage()) != stream._native:
            tensor.record_stream(stream)
