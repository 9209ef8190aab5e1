"""Copies on a GPU that torch calls `cuda`: NVIDIA's driver calls, and AMD's."""

from __future__ import annotations

import ctypes
import importlib.util
import struct
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

import torch

from devstreams._core.device import DeviceGuard
from devstreams.backends.base.copies import D2D, D2H, H2D, H2H, CopyEngine, Integers, Limits
from devstreams.backends.base.driver import Api, Constant, Function

if TYPE_CHECKING:
    from devstreams.backends.gpu.backend import GpuBackend


class Memcpy2D(ctypes.Structure):
    _fields_ = (
        ("srcXInBytes", c_size_t),
        ("srcY", c_size_t),
        ("srcMemoryType", c_int),
        ("srcHost", c_void_p),
        ("srcDevice", c_uint64),
        ("srcArray", c_void_p),
        ("srcPitch", c_size_t),
        ("dstXInBytes", c_size_t),
        ("dstY", c_size_t),
        ("dstMemoryType", c_int),
        ("dstHost", c_void_p),
        ("dstDevice", c_uint64),
        ("dstArray", c_void_p),
        ("dstPitch", c_size_t),
        ("WidthInBytes", c_size_t),
        ("Height", c_size_t),
    )


class Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class MemcpyAttributes(ctypes.Structure):
    _fields_ = (
        ("srcAccessOrder", c_int),
        ("srcLocHint", Location),
        ("dstLocHint", Location),
        ("flags", c_uint),
    )


# Destinations, sources, sizes and their count; attributes, where each starts to apply, their count.
_BATCH = (c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p, c_size_t)

CUDA = Api(
    "cuda",
    functions={
        "linear": Function("cuMemcpyAsync", (c_uint64, c_uint64, c_size_t, c_void_p)),
        "pitched": Function("cuMemcpy2DAsync_v2", (c_void_p, c_void_p)),
        "batch": Function("cuMemcpyBatchAsync_v2", (*_BATCH, c_void_p)),
        "mapped": Function("cuMemHostGetDevicePointer_v2", (POINTER(c_uint64), c_void_p, c_uint)),
    },
    constants={
        "unified": Constant("CU_MEMORYTYPE_UNIFIED", 4),
        "in_stream_order": Constant("CU_MEMCPY_SRC_ACCESS_ORDER_STREAM", 1),
        "invalid": Constant("CUDA_ERROR_INVALID_VALUE", 1),
        "unsupported": Constant("CUDA_ERROR_NOT_SUPPORTED", 801),
    },
    structs={
        "CUDA_MEMCPY2D": Memcpy2D,
        "CUmemLocation": Location,
        "CUmemcpyAttributes": MemcpyAttributes,
    },
)

ROCM = Api(
    "rocm",
    functions={
        "linear": Function("hipMemcpyAsync", (c_void_p, c_void_p, c_size_t, c_int, c_void_p)),
        "pitched": Function(
            "hipMemcpy2DAsync",
            (c_void_p, c_size_t, c_void_p, c_size_t, c_size_t, c_size_t, c_int, c_void_p),
        ),
        "batch": Function("hipMemcpyBatchAsync", (*_BATCH, c_void_p, c_void_p)),
        "mapped": Function("hipHostGetDevicePointer", (POINTER(c_void_p), c_void_p, c_uint)),
    },
    constants={
        "h2d": Constant("hipMemcpyHostToDevice", H2D),
        "d2h": Constant("hipMemcpyDeviceToHost", D2H),
        "d2d": Constant("hipMemcpyDeviceToDevice", D2D),
        "invalid": Constant("hipErrorInvalidValue", 1),
        "invalid_pitch": Constant("hipErrorInvalidPitchValue", 12),
        "unsupported": Constant("hipErrorNotSupported", 801),
    },
)

# Between host buffers the drivers copy on the calling thread.
_DMA = frozenset({H2D, D2H, D2D})
# `Memcpy2D`, which is several times quicker to fill this way.
_pack_2d = struct.Struct("16xi12xQ8xQ16xi12xQ8xQQQ").pack


class _GpuEngine(CopyEngine):
    api: Api
    backend: GpuBackend

    def __init__(self, backend: GpuBackend, **limits: int) -> None:
        super().__init__(backend)
        self.record_stream = torch.Tensor.record_stream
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
        self._mapped = driver.bare(self.api.functions["mapped"], keep_gil=True)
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
        with DeviceGuard(self.backend, stream._key[1]):
            self.backend.activate()
            status = call(*arguments)
        if status and (name == "linear" or status not in self._refusals):
            raise self.backend.driver.error(self.api.functions[name], status)
        return not status

    def mapped(self, stream: Any, address: int) -> int | None:
        found = self._pointer()
        # Directly first, since `_call` takes twice as long.
        known = self._one_device and not self._mapped(byref(found), c_void_p(address), 0)
        known = known or self._call("mapped", stream, byref(found), address, 0)
        return found.value if known else None

    def _batch(self, stream: Any, arrays: tuple[Integers, ...], *rest: object) -> bool:
        if stream._capturing():  # A graph has no node for it.
            return False
        pointers = [array.ctypes.data for array in arrays]
        return self._call("batch", stream, *pointers, len(arrays[0]), *rest, stream._native)


class _CudaEngine(_GpuEngine):
    api = CUDA
    fence = "fence.acq_rel.gpu; mov.u32 $0, 0;"

    def __init__(self, backend: GpuBackend) -> None:
        # The link rests until the driver has read a whole batch, at a microsecond an entry.
        super().__init__(backend, first_batch=16, max_batch=64)
        # These two are tried directly first, since `_call` adds a twentieth to a small copy.
        self._linear, self._pitched = self._calls["linear"], self._calls["pitched"]
        self._unified = CUDA.constants["unified"].value
        attributes = MemcpyAttributes(CUDA.constants["in_stream_order"].value)
        self._attributes = byref(attributes), byref(c_size_t(0)), 1

    def linear(self, stream: Any, kind: int, dst: int, src: int, nbytes: int) -> None:
        if not self._one_device or self._linear(dst, src, nbytes, stream._native):
            self._call("linear", stream, dst, src, nbytes, stream._native)

    def pitched(
        self,
        stream: Any,
        kind: int,
        dst: int,
        src: int,
        dpitch: int,
        spitch: int,
        width: int,
        height: int,
    ) -> bool:
        rows = _pack_2d(self._unified, src, spitch, self._unified, dst, dpitch, width, height)
        if self._one_device and not self._pitched(rows, stream._native):
            return True
        return self._call("pitched", stream, rows, stream._native)

    def batch(
        self, stream: Any, kind: int, dsts: Integers, srcs: Integers, sizes: Integers
    ) -> bool:
        # The driver refuses the default stream.
        return bool(stream._native) and self._batch(stream, (dsts, srcs, sizes), *self._attributes)


class _RocmEngine(_GpuEngine):
    api = ROCM

    def __init__(self, backend: GpuBackend) -> None:
        # Some builds fault on a longer batch.
        super().__init__(backend, max_batch=8192, fast_pitch=4)

    def linear(self, stream: Any, kind: int, dst: int, src: int, nbytes: int) -> None:
        self._call("linear", stream, dst, src, nbytes, kind, stream._native)

    def pitched(
        self,
        stream: Any,
        kind: int,
        dst: int,
        src: int,
        dpitch: int,
        spitch: int,
        width: int,
        height: int,
    ) -> bool:
        rows = dst, dpitch, src, spitch, width, height
        return self._call("pitched", stream, *rows, kind, stream._native)

    def batch(
        self, stream: Any, kind: int, dsts: Integers, srcs: Integers, sizes: Integers
    ) -> bool:
        # HIP 7.2 refuses attributes.
        return self._batch(stream, (dsts, srcs, sizes), None, None, 0, byref(c_size_t()))


def Engine(backend: GpuBackend) -> CopyEngine:
    return (_CudaEngine if backend.api.vendor == "cuda" else _RocmEngine)(backend)
