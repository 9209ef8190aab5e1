"""Devices and streams of a CUDA build of torch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p

import torch

from devstreams import BackendUnavailableError
from devstreams.backends.base import Driver
from devstreams.backends.cuda.api import API, LIBRARY, explain
from devstreams.backends.cuda.copies import CudaCopyEngine
from devstreams.backends.cuda.kernels import DIALECT
from devstreams.backends.gpu.backend import GpuBackend
from devstreams.backends.gpu.kernels import GpuKernelLoader
from devstreams.backends.gpu.stream import GpuStream


class CudaStream(GpuStream):
    """A `devstreams.Stream` of an NVIDIA GPU, and a `torch.cuda.Stream`."""

    __module__ = "devstreams.backends.cuda"

    backend_name = "cuda"


class CudaBackend(GpuBackend):
    """NVIDIA GPUs, through torch and the CUDA driver."""

    __module__ = "devstreams.backends.cuda"

    name = "cuda"
    stream_class = CudaStream
    api = API
    toolkit = "cuda"

    def __init__(self) -> None:
        if torch.version.cuda is None:
            raise BackendUnavailableError(f"torch {torch.__version__} was built without CUDA")
        self.require_device()
        super().__init__(Driver(LIBRARY, explain))
        green = API.functions["green_context"]  # CUDA has it from 12.4.
        self._green_context = (
            self.driver.bare(green, keep_gil=True) if self.driver.has(green) else None
        )
        self.copy_engine = CudaCopyEngine(self)
        self.kernel_loader = GpuKernelLoader(self, DIALECT)

    def whole_device(self) -> contextlib.AbstractContextManager[object]:
        # What is made in a green context is confined to its multiprocessors, and ends with it.
        green = c_void_p()
        if self._green_context is not None:
            self._green_context(None, byref(green))
        return self._primary_context() if green else super().whole_device()

    @contextlib.contextmanager
    def _primary_context(self) -> Iterator[None]:
        def call(name: str, *arguments: object) -> None:
            self.driver.checked(API.functions[name])(*arguments)

        device, context = c_int(), c_void_p()
        call("context_device", byref(device))
        with contextlib.ExitStack() as undo:
            call("retain_primary", byref(context), device)
            undo.callback(call, "release_primary", device)
            call("push_context", context)
            undo.callback(call, "pop_context", byref(context))
            yield
