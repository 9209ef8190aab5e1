"""HIP's copy calls."""

from __future__ import annotations

from ctypes import POINTER, addressof, byref, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from devstreams.backends.base import D2D, D2H, H2D, Api, Constant, Integers, Prototype
from devstreams.backends.gpu.backend import GpuBackend
from devstreams.backends.gpu.copies import BATCH_PARAMETERS, GpuCopyEngine

API = Api(
    "rocm",
    functions={
        "linear": Prototype("hipMemcpyAsync", (c_void_p, c_void_p, c_size_t, c_int, c_void_p)),
        "pitched": Prototype(
            "hipMemcpy2DAsync",
            (c_void_p, c_size_t, c_void_p, c_size_t, c_size_t, c_size_t, c_int, c_void_p),
        ),
        "batch": Prototype("hipMemcpyBatchAsync", (*BATCH_PARAMETERS, c_void_p, c_void_p)),
        "ask_pointer": Prototype(
            "hipDrvPointerGetAttributes", (c_uint, c_void_p, c_void_p, c_void_p)
        ),
        "ask_range": Prototype(
            "hipMemGetAddressRange", (POINTER(c_void_p), POINTER(c_size_t), c_void_p)
        ),
        "mapped": Prototype("hipHostGetDevicePointer", (POINTER(c_void_p), c_void_p, c_uint)),
    },
    constants={
        "h2d": Constant("hipMemcpyHostToDevice", H2D),
        "d2h": Constant("hipMemcpyDeviceToHost", D2H),
        "d2d": Constant("hipMemcpyDeviceToDevice", D2D),
        "range_start": Constant("HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR", 11),
        "invalid": Constant("hipErrorInvalidValue", 1),
        "invalid_pitch": Constant("hipErrorInvalidPitchValue", 12),
        "unsupported": Constant("hipErrorNotSupported", 801),
    },
)


class RocmCopyEngine(GpuCopyEngine):
    api = API

    def __init__(self, backend: GpuBackend) -> None:
        # Some builds fault on a longer batch.
        super().__init__(backend, max_batch=8192, fast_pitch=4)

    def pinned_range(self, address: int) -> range | None:
        # The attribute for the size has 32 bits, and the other call's base is not the host's.
        start, size, name = c_size_t(), c_size_t(), c_int(API.constants["range_start"].value)
        if self._calls["ask_range"](byref(c_void_p()), byref(size), address):
            return None
        self._calls["ask_pointer"](1, byref(name), byref(c_void_p(addressof(start))), address)
        return range(start.value, start.value + size.value) if start else None

    def linear(self, stream: Any, kind: int, dst: int, src: int, nbytes: int) -> bool:
        return self._call("linear", stream, dst, src, nbytes, kind, stream._native)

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
