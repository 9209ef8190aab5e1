"""Loads and launches `.cubin` and `.hsaco` files. The vendors differ by the tables below."""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import partial
from typing import Any, NamedTuple

import torch

from devstreams._core.device import DeviceGuard
from devstreams._core.errors import DriverError
from devstreams._core.stream import Stream
from devstreams.backends.base import driver as _driver
from devstreams.backends.base.driver import Api, Constant
from devstreams.backends.base.elf import check_whole
from devstreams.backends.base.kernels import (
    Binary,
    Frame,
    FramedFunction,
    Function,
    Grid,
    KernelLoader,
)
from devstreams.backends.gpu.backend import GpuBackend

# Triton appends pointers to global and to profiling scratch memory. Both stay null.
_HIDDEN = "PP"
_SIZES = ("gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ")


class _Config(ctypes.Structure):
    _fields_ = (
        *((name, c_uint) for name in (*_SIZES, "sharedMemBytes")),
        ("hStream", c_void_p),
        ("attrs", c_void_p),
        ("numAttrs", c_uint),
    )


_LOAD = (POINTER(c_void_p), c_char_p)
_FIND = (POINTER(c_void_p), c_void_p, c_char_p)
_ASK_FUNCTION = (POINTER(c_int), c_int, c_void_p)
_ASK_DEVICE = (POINTER(c_int), c_int, c_int)
_PARAMETERS = (POINTER(c_void_p), POINTER(c_void_p))

CUDA = Api(
    "cuda",
    functions={
        "load": _driver.Function("cuModuleLoadData", _LOAD),
        "find": _driver.Function("cuModuleGetFunction", _FIND),
        "ask_function": _driver.Function("cuFuncGetAttribute", _ASK_FUNCTION),
        "ask_device": _driver.Function("cuDeviceGetAttribute", _ASK_DEVICE),
        "configure": _driver.Function("cuFuncSetAttribute", (c_void_p, c_int, c_int)),
        "prefer": _driver.Function("cuFuncSetCacheConfig", (c_void_p, c_int)),
        "parameter": _driver.Function(
            "cuFuncGetParamInfo", (c_void_p, c_size_t, POINTER(c_size_t), POINTER(c_size_t))
        ),
        "launch": _driver.Function("cuLaunchKernelEx", (POINTER(_Config), c_void_p, *_PARAMETERS)),
    },
    constants={
        "max_threads": Constant("CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK", 0),
        "static_shared": Constant("CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES", 1),
        "dynamic_shared": Constant("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", 8),
        "max_shared": Constant("CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", 97),
        "prefer_shared": Constant("CU_FUNC_CACHE_PREFER_SHARED", 1),
        "buffer": Constant("CU_LAUNCH_PARAM_BUFFER_POINTER", 1),
        "buffer_size": Constant("CU_LAUNCH_PARAM_BUFFER_SIZE", 2),
        "end": Constant("CU_LAUNCH_PARAM_END", 0),
    },
    structs={"CUlaunchConfig": _Config},
)

ROCM = Api(
    "rocm",
    functions={
        "load": _driver.Function("hipModuleLoadData", _LOAD),
        "find": _driver.Function("hipModuleGetFunction", _FIND),
        "ask_function": _driver.Function("hipFuncGetAttribute", _ASK_FUNCTION),
        "ask_device": _driver.Function("hipDeviceGetAttribute", _ASK_DEVICE),
        "launch": _driver.Function(
            "hipModuleLaunchKernel", (c_void_p, *[c_uint] * 7, c_void_p, *_PARAMETERS)
        ),
    },
    constants={
        "max_threads": Constant("HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK", 0),
        "static_shared": Constant("HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES", 1),
        "max_shared": Constant("hipDeviceAttributeMaxSharedMemoryPerBlock", 74),
        "buffer": Constant("HIP_LAUNCH_PARAM_BUFFER_POINTER", 1),
        "buffer_size": Constant("HIP_LAUNCH_PARAM_BUFFER_SIZE", 2),
        "end": Constant("HIP_LAUNCH_PARAM_END", 3),
    },
)


def _cuda_architectures(properties: Any) -> list[str]:
    # From 9.0 on, Triton compiles for `sm_90a` and the like, which run on nothing else.
    oldest = properties.minor if properties.major >= 9 else 0
    return [f"{properties.major}{minor}" for minor in range(properties.minor, oldest - 1, -1)]


def _wavefront_size(code: bytes) -> int:
    """From the MessagePack note of a code object, in which a small integer is one byte."""
    found = re.search(rb"\xaf\.wavefront_size([\x20\x40])", code)
    if found is None:
        raise ValueError("the binary does not state its wavefront size")
    return found[1][0]


def _by_value(function: Any, config: _Config) -> tuple[Any, ...]:
    """The function, then views of the fields of `config` up to the stream."""
    fields = [(getattr(_Config, field[0]).offset, field[1]) for field in _Config._fields_[:8]]
    return function, *(kind.from_buffer(config, offset) for offset, kind in fields)


class _Vendor(NamedTuple):
    api: Api
    suffix: str
    architectures: Callable[[Any], list[str]]
    warp_size: Callable[[bytes], int]
    #: For a block of this many threads.
    max_grid: Callable[[int], Grid]
    #: What the launch call takes ahead of the parameters.
    arguments: Callable[[Any, _Config], tuple[Any, ...]]
    #: More dynamic shared memory than this needs a function attribute.
    plain_shared: float
    assumed_storage: int | None = None


_VENDORS = {
    "cuda": _Vendor(
        CUDA,
        suffix=".cubin",
        architectures=_cuda_architectures,
        warp_size=lambda code: 32,
        max_grid=lambda threads: (2**31 - 1, 65535, 65535),
        arguments=lambda function, config: (byref(config), function),
        plain_shared=48 << 10,
    ),
    "rocm": _Vendor(
        ROCM,
        suffix=".hsaco",
        architectures=lambda properties: [properties.gcnArchName.partition(":")[0]],
        warp_size=_wavefront_size,
        # HIP counts the threads of each axis in 32 bits.
        max_grid=lambda threads: (min(2**31 - 1, (2**32 - 1) // threads), 65535, 65535),
        arguments=_by_value,
        plain_shared=float("inf"),
        # For storages up to this size, the JIT compiles buffer instructions with 32-bit offsets.
        assumed_storage=2**31 - 1,
    ),
}


class Loader(KernelLoader):
    def __init__(self, backend: GpuBackend) -> None:
        self.backend = backend
        self.vendor = _VENDORS[backend.api.vendor]
        self.suffix = self.vendor.suffix
        self.assumed_storage = self.vendor.assumed_storage
        if backend.device_count() == 1:
            self.current_queue = backend.get_raw_stream
        # A captured graph may use a function at any later time, so none is unloaded. Loading the
        # same binary again finds it here.
        self._functions: dict[tuple[int, bytes, str, int], int] = {}

    def architectures(self, device: torch.device) -> Sequence[str]:
        return self.vendor.architectures(torch.cuda.get_device_properties(device))

    def load(self, binary: Binary, device: torch.device) -> Function:
        check_whole(binary.code, binary.entry)
        threads = binary.num_warps * (binary.warp_size or self.vendor.warp_size(binary.code))
        index = self.backend.index_of(device)
        key = index, binary.code, binary.entry, binary.shared
        # In relaxed mode, loading cannot break a graph capture.
        with self.backend.polling():
            if key not in self._functions:
                self._functions[key] = self._load(binary, index)
            handle = self._functions[key]
            most = self._ask("ask_function", "max_threads", handle)
            if not 0 < threads <= most:
                raise ValueError(f"{binary.entry} has {threads} threads; the limit is {most}")
            hidden = self._hidden(binary, handle)
        return _GpuFunction(self, index, handle, binary, threads, hidden)

    def _load(self, binary: Binary, index: int) -> int:
        self.backend.activate()
        module, function = c_void_p(), c_void_p()
        try:
            self._call("load", byref(module), binary.code)
            self._call("find", byref(function), module, binary.entry.encode())
        except DriverError as error:
            raise ValueError(f"{binary.entry} does not load on device {index}: {error}") from error
        room = self._ask("ask_device", "max_shared", index)
        room -= self._ask("ask_function", "static_shared", function)
        if binary.shared > room:
            raise ValueError(
                f"{binary.entry} needs {binary.shared} bytes of shared memory, but the device "
                f"has {room}: export it with smaller blocks or fewer num_stages"
            )
        if binary.shared > self.vendor.plain_shared:
            constants = self.vendor.api.constants
            self._call("prefer", function, constants["prefer_shared"].value)
            self._call("configure", function, constants["dynamic_shared"].value, room)
        return function.value or 0

    def _hidden(self, binary: Binary, handle: int) -> str:
        """The hidden parameters. All are checked against the driver's list, if it has one."""
        query = self.vendor.api.functions.get("parameter")
        if query is None or not self.backend.driver.has(query):
            return _HIDDEN
        call, offset, size = self.backend.driver.typed(query), c_size_t(), c_size_t()
        sizes: list[int] = []
        while not call(handle, len(sizes), byref(offset), byref(size)):
            sizes.append(size.value)
        packed = [struct.calcsize(code) for code in binary.codes + _HIDDEN]
        # Older releases of Triton append fewer hidden pointers.
        if len(sizes) < len(binary.codes) or sizes != packed[: len(sizes)]:
            raise ValueError(
                f"{binary.entry} takes parameters of {sizes} bytes, but its signature and "
                f"Triton's hidden pointers give {packed}"
            )
        return _HIDDEN[: len(sizes) - len(binary.codes)]

    def _call(self, name: str, *arguments: object) -> None:
        self.backend.driver.checked(self.vendor.api.functions[name])(*arguments)

    def _ask(self, name: str, attribute: str, subject: object) -> int:
        answer = c_int()
        self._call(name, byref(answer), self.vendor.api.constants[attribute].value, subject)
        return answer.value


class _GpuFunction(FramedFunction):
    """A frame's memory is a `_Config`, then the parameters as a C struct would hold them."""

    def __init__(
        self, loader: Loader, index: int, handle: int, binary: Binary, threads: int, hidden: str
    ) -> None:
        self.max_grid = loader.vendor.max_grid(threads)
        self.max_programs = 2**64
        self.block = struct.pack("=4I", threads, 1, 1, binary.shared)
        # "L" and "l" are 64 bits wide here, and pack faster than the others of that width.
        codes = binary.codes.translate(str.maketrans("PQq", "LLl"))
        self.pack = struct.Struct(f"3I16sL16x{codes}").pack_into
        self.idle_frames = []
        self._size = c_size_t(struct.calcsize(binary.codes + hidden))
        self._backend, self._vendor = loader.backend, loader.vendor
        self._index, self._handle = index, handle

    def launch(self, stream: Stream, grid: Grid, values: Sequence[float]) -> None:
        # The null handle means the default stream of whichever device is current.
        if self._backend.get_device() != self._index:
            with DeviceGuard(self._backend, self._index):
                return self.launch(stream, grid, values)
        try:
            frame = self.idle_frames.pop()
        except IndexError:
            frame = self._new_frame()
        memory, call = frame
        self.pack(memory, 0, *grid, self.block, stream._native, *values)
        if call():
            self.recover(frame)
        self.idle_frames.append(frame)

    def recover(self, frame: Frame) -> None:
        self._backend.activate()  # A new thread has no context yet.
        if status := frame[1]():
            raise self._backend.driver.error(self._vendor.api.functions["launch"], status)

    def _new_frame(self) -> Frame:
        api = self._vendor.api
        memory = bytearray(ctypes.sizeof(_Config) + self._size.value)
        config = _Config.from_buffer(memory)
        # One buffer, in `extra`, costs the driver less than a pointer to each parameter.
        extra = (c_void_p * 5)(
            api.constants["buffer"].value,
            ctypes.addressof(config) + ctypes.sizeof(config),
            api.constants["buffer_size"].value,
            ctypes.addressof(self._size),
            api.constants["end"].value,
        )
        call = self._backend.driver.bare(api.functions["launch"])
        leading = self._vendor.arguments(c_void_p.from_param(self._handle), config)
        return memory, partial(call, *leading, None, byref(extra))
