"""The CPU's device, memory and current stream."""

from __future__ import annotations

import itertools
import platform
import threading
import weakref
from typing import Any, cast

import torch

from devstreams._core.lifetime import hold
from devstreams._core.per_thread import PerThread
from devstreams.backends.base.backend import Backend, Key
from devstreams.backends.cpu.stream import CpuEvent, CpuStream

_DEFAULT = (0, -1, 0)


class _Selection:
    """One thread's current stream. It dies with the thread."""

    key: Key = _DEFAULT


class _Local(threading.local):
    __slots__ = ("everyone",)  # A slot is the same on every thread.

    everyone: set[weakref.ref[_Selection]]

    @PerThread
    def selection(self) -> _Selection:
        selection = _Selection()
        self.everyone.add(weakref.ref(selection, self.everyone.discard))
        return selection


class CpuBackend(Backend):
    name = "cpu"
    device_type = "cpu"
    device_code = 0
    stream_class = CpuStream
    event_class = CpuEvent
    package = "devstreams.backends.cpu"

    def __init__(self) -> None:
        super().__init__(range(-1, 0))
        self._ids = itertools.count(1)
        self._local = _Local()
        self._local.everyone = set()
        self._raw: dict[int, tuple[torch.UntypedStorage, int]] = {}
        self._pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.get_stream = lambda index: self._local.selection.key
        self.select_stream = self._select
        self.exchange_device = self.restore_device = lambda index: -1
        self.allocate, self.free = self._allocate, self._free
        # An accelerator's tensor is used on its own device's stream, never on one of these.
        self.record_stream = lambda tensor, stream: None
        self.is_pinned = lambda tensor: tensor.untyped_storage() in self._pinned
        self.default(-1)

    def _select(self, stream_id: int, device_index: int, device_type: int) -> None:
        self._local.selection.key = key = stream_id, device_index, device_type
        cast("CpuStream", self.streams[key])._worker.drain()

    def is_current(self, stream: CpuStream) -> bool:
        """Whether any thread's operators may be on `stream`. Every thread starts on the default."""
        key = stream._key
        return key == _DEFAULT or any(
            getattr(selection(), "key", None) == key for selection in list(self._local.everyone)
        )

    def create_stream(self, index: int, priority: int, **options: Any) -> Key:
        return next(self._ids), -1, 0

    def import_stream(self, handle: int, index: int) -> Key:
        raise ValueError(f"{handle} is not the handle of a stream of the {self.name} backend")

    def synchronize_device(self, index: int) -> None:
        """Every CPU stream is ours, so `synchronize` has waited for them all."""

    def _allocate(self, nbytes: int, handle: int) -> int:
        storage = torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
        self._raw[storage.data_ptr()] = storage, handle
        return storage.data_ptr()

    def _free(self, pointer: int) -> None:
        storage, handle = self._raw.pop(pointer)
        hold(self.streams[handle, -1, 0], storage)

    def empty_pinned(self, size: tuple[int, ...], dtype: torch.dtype | None) -> torch.Tensor:
        """Ordinary memory, remembered as playing the host's part."""
        tensor = torch.empty(size, dtype=dtype, device="cpu")
        self._pinned.add(tensor.untyped_storage())
        return tensor

    def device_name(self, index: int) -> str:
        return platform.machine()
