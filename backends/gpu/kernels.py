"""Loads and launches the binaries of CUDA and ROCm."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from devstreams import DeviceGuard, DriverError
from devstreams.backends.base import Api, Binary, Grid, KernelLoader, LoadedBinary, check_whole
from devstreams.backends.gpu.backend import GpuBackend

#: Memory that describes a launch, and the driver's call on that memory, which returns its status.
_Frame: TypeAlias = tuple[bytearray, Callable[[], int]]

# Triton appends pointers to global and to profiling scratch memory. Both stay null.
_HIDDEN = "PP"
_SIZES = ("gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ")


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        *((name, c_uint) for name in (*_SIZES, "sharedMemBytes")),
        ("hStream", c_void_p),
        ("attrs", c_void_p),
        ("numAttrs", c_uint),
    )


LOAD_PARAMETERS = (POINTER(c_void_p), c_char_p)
FIND_PARAMETERS = (POINTER(c_void_p), c_void_p, c_char_p)
ASK_FUNCTION_PARAMETERS = (POINTER(c_int), c_int, c_void_p)
ASK_DEVICE_PARAMETERS = (POINTER(c_int), c_int, c_int)
KERNEL_PARAMETERS = (POINTER(c_void_p), POINTER(c_void_p))


class Dialect(NamedTuple):
    """Where one vendor's kernels differ from the other's."""

    api: Api
    suffix: str
    architectures: Callable[[Any], list[str]]
    warp_size: Callable[[bytes], int]
    #: For programs of this many threads.
    max_grid: Callable[[int], Grid]
    #: What the launch call takes ahead of the parameters.
    arguments: Callable[[Any, LaunchConfig], tuple[Any, ...]]
    #: More dynamic shared memory than this needs a function attribute.
    usual_shared: float
    assumed_storage: int | None = None


class GpuKernelLoader(KernelLoader):
    def __init__(self, backend: GpuBackend, dialect: Dialect) -> None:
        self.backend, self.dialect = backend, dialect
        self.suffix = self.dialect.suffix
        self.assumed_storage = self.dialect.assumed_storage

    def architectures(self, device: torch.device) -> Sequence[str]:
        return self.dialect.architectures(torch.cuda.get_device_properties(device))

    def load(self, binary: Binary, device: torch.device) -> LoadedBinary:
        check_whole(binary.code, binary.entry)
        threads = binary.num_warps * (binary.warp_size or self.dialect.warp_size(binary.code))
        index = self.backend.index_of(device)
        # In relaxed mode, loading cannot break a graph capture.
        with self.backend.polling():
            handle = self._load(binary, index)
            most = self._ask("ask_function", "max_threads", handle)
            if not 0 < threads <= most:
                raise ValueError(f"{binary.entry} has {threads} threads; the limit is {most}")
            hidden = self._hidden(binary, handle)
        return GpuBinary(self, index, handle, binary, threads, hidden)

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
                f"has {room}: export it with smaller tiles or fewer num_stages"
            )
        if binary.shared > self.dialect.usual_shared:
            constants = self.dialect.api.constants
            self._call("prefer", function, constants["prefer_shared"].value)
            self._call("configure", function, constants["dynamic_shared"].value, room)
        return function.value or 0

    def _hidden(self, binary: Binary, handle: int) -> str:
        """The hidden parameters. All are checked against the driver's list, if it has one."""
        query = self.dialect.api.functions.get("parameter")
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
        self.backend.driver.checked(self.dialect.api.functions[name])(*arguments)

    def _ask(self, name: str, attribute: str, subject: object) -> int:
        answer = c_int()
        self._call(name, byref(answer), self.dialect.api.constants[attribute].value, subject)
        return answer.value


class GpuBinary(LoadedBinary):
    """A frame's memory is a `LaunchConfig`, then the parameters as a C struct would hold them.

    The driver's call releases the GIL, so each launch in progress has a frame of its own.
    """

    def __init__(
        self,
        loader: GpuKernelLoader,
        index: int,
        handle: int,
        binary: Binary,
        threads: int,
        hidden: str,
    ) -> None:
        self.max_grid = loader.dialect.max_grid(threads)
        self.max_programs = 2**64
        self._program = struct.pack("=4I", threads, 1, 1, binary.shared)
        # "L" and "l" are 64 bits wide here, and pack faster than the others of that width.
        codes = binary.codes.translate(str.maketrans("PQq", "LLl"))
        self._pack = struct.Struct(f"3I16sL16x{codes}").pack_into
        self._idle_frames: list[_Frame] = []
        self._size = c_size_t(struct.calcsize(binary.codes + hidden))
        self._backend, self._dialect = loader.backend, loader.dialect
        self._index, self._handle = index, handle

    def launch(self, stream: Any, grid: Grid, values: Sequence[float]) -> None:
        # The null handle means the default stream of whichever device is current.
        if self._backend.get_device() != self._index:
            with DeviceGuard(self._backend, self._index):
                return self.launch(stream, grid, values)
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = self._new_frame()
        memory, call = frame
        self._pack(memory, 0, *grid, self._program, stream._native, *values)
        if call():
            self._backend.activate()  # A new thread has no context yet.
            if status := call():
                raise self._backend.driver.error(self._dialect.api.functions["launch"], status)
        self._idle_frames.append(frame)

    def _new_frame(self) -> _Frame:
        api = self._dialect.api
        memory = bytearray(ctypes.sizeof(LaunchConfig) + self._size.value)
        config = LaunchConfig.from_buffer(memory)
        # One buffer, in `extra`, costs the driver less than a pointer to each parameter.
        extra = (c_void_p * 5)(
            api.constants["buffer"].value,
            ctypes.addressof(config) + ctypes.sizeof(config),
            api.constants["buffer_size"].value,
            ctypes.addressof(self._size),
            api.constants["end"].value,
        )
        call = self._backend.driver.bare(api.functions["launch"])
        leading = self._dialect.arguments(c_void_p.from_param(self._handle), config)
        return memory, partial(call, *leading, None, byref(extra))
