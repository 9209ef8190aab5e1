"""Devices, memory and new streams on a GPU that torch calls `cuda`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_void_p
from typing import Any, ClassVar, cast

import torch

from devstreams import BackendUnavailableError, DeviceGuard
from devstreams.backends.base import (
    Api,
    Backend,
    Driver,
    Key,
    PackedStream,
    generic_event_id,
    private_or,
)
from devstreams.backends.gpu import nccl, sanitizer
from devstreams.backends.gpu.event import GpuEvent
from devstreams.backends.gpu.private import GpuPrivate
from devstreams.backends.gpu.stream import GpuStream
from devstreams.backends.gpu.tracing import GpuTracer

# A pool stream's id is odd, and packs 4 bits of priority and 5 of position above that bit.
_POOL_IDS = range(1, 1 << 10, 2)
# CU_IPC_HANDLE_SIZE, and HIP_IPC_HANDLE_SIZE.
_IPC_HANDLE_BYTES = 64
_POISONS = "available_backends starts the driver, so a forked child has no GPU"


class _CaptureMode:
    """Swaps this thread's capture mode on entry, and swaps it back on exit."""

    __slots__ = ("_exchange", "_mode")

    def __init__(self, exchange: Any, mode: int) -> None:
        self._exchange = exchange
        self._mode = byref(c_int(mode))

    def __enter__(self) -> None:
        self._exchange(self._mode)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._exchange(self._mode)


class GpuBackend(Backend[GpuStream]):
    """What CUDA and ROCm share. They differ in `api` and in the driver that they are given."""

    device_type = "cuda"
    device_code = 1
    event_class = GpuEvent
    max_streams = None
    calls_can_block = can_register = True
    graph_trees = "torch._inductor.cudagraph_trees"
    api: ClassVar[Api]
    #: The attribute of `torch.version` that a build for this vendor sets.
    toolkit: ClassVar[str]

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self.driver = driver
        self.private = GpuPrivate(self)
        self.tracer = GpuTracer(self, self.private.trace)
        self._idle_streams: dict[int, GpuStream] = {}
        self._priorities: dict[int, tuple[int, int]] = {}

        functions = self.api.functions
        # These block while a launch queue is full, so other threads must be able to run.
        self.record_event = driver.bare(functions["record_event"])
        self.wait_event = driver.bare(functions["wait_event"])
        self.query_stream = driver.bare(functions["query_stream"])
        self._create_event = driver.bare(functions["create_event"])
        self._destroy_event = driver.bare(functions["destroy_event"])
        # These always return within a microsecond, so releasing the GIL would cost more.
        self.is_capturing = driver.bare(functions["is_capturing"], keep_gil=True)
        self.exchange_mode = driver.bare(functions["exchange_capture_mode"], keep_gil=True)
        self.not_ready = self.api.constants["not_ready"].value
        self.relaxed = self.api.constants["relaxed_capture"].value
        sanitizer.inform_once_imported(self.tracer)

    @classmethod
    def is_present(cls) -> bool:
        # Until torch has started the driver, it counts devices without it.
        lost = private_or("torch.cuda:_is_in_bad_fork", lambda: True, _POISONS)
        built = getattr(torch.version, cls.toolkit) is not None
        return built and not lost() and torch.cuda.device_count() > 0

    @staticmethod
    def require_device() -> None:
        if not torch.cuda.is_available():
            raise BackendUnavailableError("torch finds no GPU, or no driver for one")

    def find_devices(self) -> range:
        torch.cuda.init()  # type: ignore[no-untyped-call]
        return range(torch.cuda.device_count())

    def default_key(self, index: int) -> Key:
        return 0, index, self.device_code

    def has_opened_device(self, index: int | None = None) -> bool:
        return bool(self.private.has_context(self.get_device() if index is None else index))

    def activate(self) -> None:
        """Gives this thread the current device's context, which a new thread lacks."""
        # Any call into the runtime does it. This one is allowed in a graph capture, and releases
        # the GIL.
        torch.cuda.Event().record()  # type: ignore[no-untyped-call]

    def handle_of(self, event: torch.Event, index: int) -> Any:
        """The driver's event behind one of torch's, in the form that ctypes passes fastest.

        Torch makes it at the first record, and keeps the GIL meanwhile. Making one blocks while any
        thread is stuck in a launch, and recording blocks on a full stream. So a trial without the
        GIL comes first, and the record goes to a stream that is always idle.
        """
        if not generic_event_id(event):
            idle, trial = self._idle_stream(index), c_void_p()
            with self.whole_device():
                if self._create_event(byref(trial), self.api.constants["no_timing"].value):
                    self.activate()  # This thread had no context. That makes an event too.
                else:
                    self._destroy_event(trial)
                torch.Event.record(event, idle)
        return c_void_p.from_param(generic_event_id(event))

    def _idle_stream(self, index: int) -> GpuStream:
        if index not in self._idle_streams:
            self._idle_streams[index] = self.stream_for(self.create_stream(index, 0))
        return self._idle_streams[index]

    def new_event(self, index: int, **options: bool) -> torch.cuda.Event:
        event = torch.cuda.Event(**options)  # type: ignore[no-untyped-call]
        if options["interprocess"] or options["external"]:
            # Torch makes the driver's event at the first record, and skips any wait before that.
            with self.selected(self._idle_stream(index)._key), self.polling():
                event.record()
                event.synchronize()
        return event

    def open_event(self, index: int, handle: bytes) -> Any:
        if len(handle) != _IPC_HANDLE_BYTES:
            raise ValueError(f"a handle has {_IPC_HANDLE_BYTES} bytes, not {len(handle)}")
        try:
            return cast("Any", torch.cuda.Event).from_ipc_handle(self.devices[index], handle)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(
                f"the handle is not that of an event of another live process ({reason})"
            ) from None

    def event_handle(self, event: Any) -> int:
        return event.cuda_event if type(event) is torch.cuda.Event else generic_event_id(event)

    def whole_device(self) -> contextlib.AbstractContextManager[object]:
        """A context for making streams and events, which are recycled to any part of a program."""
        return contextlib.nullcontext()

    def _call(self, index: int, name: str, *arguments: object) -> None:
        with DeviceGuard(self, index):
            self.activate()
            with self.whole_device():
                self.driver.checked(self.api.functions[name])(*arguments)

    def device_priorities(self, index: int) -> tuple[int, int]:
        if index not in self._priorities:
            least, greatest = c_int(), c_int()
            self._call(index, "priority_range", byref(least), byref(greatest))
            self._priorities[index] = least.value, greatest.value
        return self._priorities[index]

    def create_stream(self, index: int, priority: int, **options: Any) -> Key:
        # Torch's pool wraps around after 32 streams, and lacks the most urgent priorities.
        handle, flags = c_void_p(), self.api.constants["non_blocking"].value
        self._call(index, "create_stream", byref(handle), flags, priority)
        return self.import_stream(handle.value or 0, index)

    def import_stream(self, handle: int, index: int) -> Key:
        constants = self.api.constants
        if handle == constants["legacy_stream"].value:
            return self.default_key(index)
        if handle == constants["per_thread_stream"].value:
            raise ValueError(f"handle {handle} names another {self.name} stream on each thread")
        if handle % 2:
            raise ValueError(f"{handle:#x} is odd, so it is not a {self.name} stream's address")
        return handle, index, self.device_code  # Torch's id for an outside stream is its address.

    def locate(self, handle: int) -> int | None:
        function, answer = self.api.functions["stream_device"], c_int()
        # CUDA has the call from 12.8. It may not be made on a stream in a capture.
        if handle <= self.api.constants["per_thread_stream"].value or not self.driver.has(function):
            return None
        if handle % 2 or self.is_capturing(c_void_p(handle), byref(answer)) or answer.value:
            return None
        return None if self.driver.typed(function)(handle, byref(answer)) else answer.value

    def is_pool_stream(self, key: PackedStream) -> bool:
        if key.stream_id not in _POOL_IDS:
            return False
        try:
            # The handle is 0 until torch has filled the device's pool.
            return bool(self.stream_class._allocate(key)._read_handle())
        except RuntimeError:
            return False

    def is_torch_stream(self, key: PackedStream) -> bool:
        return (key.stream_id > 0 and key.stream_id % 2 == 0) or self.is_pool_stream(key)

    def synchronize_device(self, index: int) -> None:
        torch.cuda.synchronize(index)

    def polling(self) -> contextlib.AbstractContextManager[object]:
        return _CaptureMode(self.exchange_mode, self.relaxed)

    def register(self, address: int, nbytes: int) -> bool:
        flags = self.api.constants["portable"].value | self.api.constants["mapped"].value
        self._call(self.get_device(), "register", address, nbytes, flags)
        return True

    def unregister(self, address: int) -> None:
        self._call(self.get_device(), "unregister", address)

    def collective(
        self, op: str, tensors: Sequence[torch.Tensor], streams: Sequence[Any]
    ) -> Callable[[], object] | None:
        return nccl.collective(op, tensors, streams) if self.private.has_nccl else None

    def spin_rate(self, index: int) -> float:
        """The most ticks of torch's sleeping kernel that fit in a second."""
        return float(torch.cuda.get_device_properties(index).clock_rate) * 1e3
