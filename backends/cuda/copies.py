"""The CUDA driver's copy calls."""

from __future__ import annotations

import ctypes
import struct
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from devstreams.backends.base import Api, Constant, Integers, Prototype
from devstreams.backends.gpu.backend import GpuBackend
from devstreams.backends.gpu.copies import BATCH_PARAMETERS, GpuCopyEngine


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


class MemoryLocation(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class MemcpyAttributes(ctypes.Structure):
    _fields_ = (
        ("srcAccessOrder", c_int),
        ("srcLocHint", MemoryLocation),
        ("dstLocHint", MemoryLocation),
        ("flags", c_uint),
    )


API = Api(
    "cuda",
    functions={
        "linear": Prototype("cuMemcpyAsync", (c_uint64, c_uint64, c_size_t, c_void_p)),
        "pitched": Prototype("cuMemcpy2DAsync_v2", (c_void_p, c_void_p)),
        "batch": Prototype("cuMemcpyBatchAsync_v2", (*BATCH_PARAMETERS, c_void_p)),
        "ask_pointer": Prototype("cuPointerGetAttributes", (c_uint, c_void_p, c_void_p, c_uint64)),
        "mapped": Prototype("cuMemHostGetDevicePointer_v2", (POINTER(c_uint64), c_void_p, c_uint)),
    },
    constants={
        "range_start": Constant("CU_POINTER_ATTRIBUTE_RANGE_START_ADDR", 11),
        "range_size": Constant("CU_POINTER_ATTRIBUTE_RANGE_SIZE", 12),
        "unified": Constant("CU_MEMORYTYPE_UNIFIED", 4),
        "in_stream_order": Constant("CU_MEMCPY_SRC_ACCESS_ORDER_STREAM", 1),
        "invalid": Constant("CUDA_ERROR_INVALID_VALUE", 1),
        "unsupported": Constant("CUDA_ERROR_NOT_SUPPORTED", 801),
    },
    structs={
        "CUDA_MEMCPY2D": Memcpy2D,
        "CUmemLocation": MemoryLocation,
        "CUmemcpyAttributes": MemcpyAttributes,
    },
)

# `Memcpy2D`, which is several times quicker to fill this way.
_pack_2d = struct.Struct("16xi12xQ8xQ16xi12xQ8xQQQ").pack


class CudaCopyEngine(GpuCopyEngine):
    api = API
    fence = "fence.acq_rel.gpu; mov.u32 $0, 0;"

    def __init__(self, backend: GpuBackend) -> None:
        # The link rests until the driver has read a whole batch, at a microsecond an entry.
        super().__init__(backend, first_batch=16, max_batch=64)
        self._unified = API.constants["unified"].value
        attributes = MemcpyAttributes(API.constants["in_stream_order"].value)
        self._attributes = byref(attributes), byref(c_size_t(0)), 1

    def linear(self, stream: Any, kind: int, dst: int, src: int, nbytes: int) -> bool:
        return self._call("linear", stream, dst, src, nbytes, stream._native)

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
        return self._call("pitched", stream, rows, stream._native)

    def batch(
        self, stream: Any, kind: int, dsts: Integers, srcs: Integers, sizes: Integers
    ) -> bool:
        # The driver refuses the default stream.
        return bool(stream._native) and self._batch(stream, (dsts, srcs, sizes), *self._attributes)
