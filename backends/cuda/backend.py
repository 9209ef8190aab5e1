"""Devices and streams of a CUDA build of torch."""

from __future__ import annotations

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

    def __init__(self) -> None:
        if torch.version.cuda is None:
            raise BackendUnavailableError(f"torch {torch.__version__} was built without CUDA")
        self.require_device()
        super().__init__(Driver(LIBRARY, explain))
        self.copy_engine = CudaCopyEngine(self)
        self.kernel_loader = GpuKernelLoader(self, DIALECT)
