"""What the copy engines of CUDA and ROCm share."""

from __future__ import annotations

import importlib.util
from ctypes import addressof, byref, c_int, c_size_t, c_void_p, sizeof
from typing import Any

from devstreams import DeviceGuard
from devstreams.backends.base import D2D, D2H, H2D, H2H, Api, CopyEngine, Integers, Limits
from devstreams.backends.gpu.backend import GpuBackend

# Destinations, sources, sizes and their count; attributes, where each starts to apply, their count.
BATCH_PARAMETERS = (c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p, c_size_t)

# Between host buffers the drivers copy on the calling thread.
_DMA = frozenset({H2D, D2H, D2D})


class GpuCopyEngine(CopyEngine):
    api: Api

    def __init__(self, backend: GpuBackend, **limits: int) -> None:
        self.backend = backend
        driver = backend.driver
        # They release the GIL, since a call waits when the driver's queue is full.
        self._calls = {
            name: driver.typed(function)
            for name, function in self.api.functions.items()
            if driver.has(function)
        }
        self._refusals = {
            constant.value
            for name, constant in self.api.constants.items()
            if name in ("invalid", "invalid_pitch", "unsupported")
        }
        self._pointer = self.api.functions["mapped"].argtypes[0]._type_
        self._one_device = len(backend.devices) == 1
        self.limits = Limits(
            linear=_DMA,
            pitched=_DMA,
            batch=_DMA if "batch" in self._calls else frozenset(),
            kernel=_DMA | {H2H} if importlib.util.find_spec("triton") else frozenset(),
            max_pitch=(1 << 31) - 1,
            operators=True,
            peers=True,
            pageable=True,
        )._replace(**limits)  # type: ignore[arg-type]

    def _call(self, name: str, stream: Any, *arguments: object) -> bool:
        """False if the driver does not take these arguments."""
        call = self._calls[name]
        if (self._one_device or not stream._elsewhere()) and not call(*arguments):
            return True
        # The null stream is that of the current device, and a new thread has no context yet.
        with DeviceGuard(self.backend, stream.device_index):
            self.backend.activate()
            status = call(*arguments)
        if status and status not in self._refusals:
            raise self.backend.driver.error(self.api.functions[name], status)
        return not status

    def pinned_range(self, address: int) -> range | None:
        constants, found = self.api.constants, (c_size_t * 2)()
        names = (c_int * 2)(constants["range_start"].value, constants["range_size"].value)
        places = (c_void_p * 2)(addressof(found), addressof(found) + sizeof(c_size_t))
        failed = self._calls["ask_pointer"](2, names, places, address)
        start, size = found
        return range(start, start + size) if size and not failed else None

    def mapped(self, stream: Any, address: int) -> int | None:
        found = self._pointer()
        return found.value if self._call("mapped", stream, byref(found), address, 0) else None

    def _batch(self, stream: Any, arrays: tuple[Integers, ...], *rest: object) -> bool:
        if stream._capturing():  # A graph has no node for it.
            return False
        pointers = [array.ctypes.data for array in arrays]
        return self._call("batch", stream, *pointers, len(arrays[0]), *rest, stream._native)
