"""The CPU's device, memory and current stream."""

from __future__ import annotations

import itertools
import platform
import threading
import weakref
from typing import Any

import torch

from devstreams.backends.base import Backend, Key, PackedStream, PerThread, TraceLog, Tracer
from devstreams.backends.cpu.copies import CpuCopyEngine
from devstreams.backends.cpu.kernels import CpuKernelLoader
from devstreams.backends.cpu.stream import CpuEvent, CpuStream

_DEFAULT = PackedStream(stream_id=0, device_index=-1, device_type=0)


class _Selected:
    """One thread's current stream. It dies with the thread."""

    key: Key = _DEFAULT


class _ThreadSelected(threading.local):
    __slots__ = ("everyone",)  # A slot is the same on every thread.

    everyone: set[weakref.ref[_Selected]]

    @PerThread
    def selected(self) -> _Selected:
        selected = _Selected()
        self.everyone.add(weakref.ref(selected, self.everyone.discard))
        return selected


class CpuTracer(Tracer):
    """Torch has no streams of its own on the CPU, so there are none to follow."""

    def start(self, log: TraceLog) -> None:
        # Pinned and raw memory come from `torch.empty`, but are not a stream's allocations.
        log.mute(__file__)


class CpuBackend(Backend[CpuStream]):
    """The backend that is always there. Each of its streams has a worker thread."""

    __module__ = "devstreams.backends.cpu"

    name = device_type = "cpu"
    stream_class = CpuStream
    event_class = CpuEvent
    is_host = True
    max_streams = None

    def __init__(self) -> None:
        super().__init__()
        self.copy_engine = CpuCopyEngine()
        self.kernel_loader = CpuKernelLoader()
        self.tracer = CpuTracer()
        self._ids = itertools.count(1)
        self._local = _ThreadSelected()
        self._local.everyone = set()
        self._raw_streams: dict[int, CpuStream] = {}
        self._pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.default(-1)

    def find_devices(self) -> range:
        return range(-1, 0)

    def device_name(self, index: int) -> str:
        return platform.machine()

    def get_device(self) -> int:
        return -1

    def exchange_device(self, index: int) -> int:
        return -1

    restore_device = exchange_device

    def new_event(self, index: int, **options: bool) -> CpuEvent:
        super().new_event(index, **options)
        return CpuEvent(self.devices[index])

    def synchronize_device(self, index: int) -> None:
        """Every CPU stream is ours, so `synchronize` has waited for them all."""

    def get_stream(self, index: int) -> Key:
        return self._local.selected.key

    def select_stream(self, *key: Any) -> None:
        self._local.selected.key = key
        self.streams[key]._worker.drain()

    def is_current(self, stream: CpuStream) -> bool:
        """Whether any thread's operators may be on `stream`. Every thread starts on the default."""
        key = stream._key
        return key == _DEFAULT or any(
            getattr(selected(), "key", None) == key for selected in list(self._local.everyone)
        )

    def default_key(self, index: int) -> Key:
        return _DEFAULT

    def pool_keys(self, index: int, priority: int, **options: Any) -> list[Key]:
        return []

    def create_stream(self, index: int, priority: int, **options: Any) -> Key:
        return _DEFAULT._replace(stream_id=next(self._ids))

    def import_stream(self, handle: int, index: int) -> Key:
        raise ValueError(f"{handle} is not the handle of a stream of the {self.name} backend")

    def allocate(self, nbytes: int, handle: int) -> int:
        memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        self._raw[memory.data_ptr()] = memory
        self._raw_streams[memory.data_ptr()] = self.streams[handle, -1, 0]
        return memory.data_ptr()

    def free(self, address: int) -> None:
        memory, worker = self._raw.pop(address), self._raw_streams.pop(address)._worker
        if not worker.idle():
            worker.submit(lambda: memory)

    def empty_pinned(self, size: tuple[int, ...], dtype: torch.dtype | None) -> torch.Tensor:
        """Ordinary memory, remembered as playing the host's part."""
        tensor = torch.empty(size, dtype=dtype, device="cpu")
        self.note_pinned(tensor.untyped_storage())
        return tensor

    def note_pinned(self, storage: torch.UntypedStorage) -> None:
        self._pinned.add(storage)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._pinned
