"""Devices of a ROCm build of torch."""

from __future__ import annotations

import os
from ctypes import byref, c_int

import torch

from devstreams import BackendUnavailableError
from devstreams.backends.base import PrivateNames
from devstreams.backends.gpu.backend import GpuBackend
from devstreams.backends.gpu.kernels import GpuKernelLoader
from devstreams.backends.rocm.api import API, HipDriver, linked_library
from devstreams.backends.rocm.copies import RocmCopyEngine
from devstreams.backends.rocm.kernels import DIALECT
from devstreams.backends.rocm.stream import RocmStream

_TORCH = PrivateNames("the rocm backend", extension="torch._C:__file__")


class RocmBackend(GpuBackend):
    """AMD GPUs, through a ROCm build of torch and its HIP library.

    `library` replaces that with another that accepts torch's streams.
    """

    __module__ = "devstreams.backends.rocm"

    name = "rocm"
    stream_class = RocmStream
    api = API

    def __init__(self, library: str | os.PathLike[str] | None = None) -> None:
        if library is None:
            if torch.version.hip is None:
                raise BackendUnavailableError(f"torch {torch.__version__} was built without ROCm")
            library = linked_library(_TORCH.extension)
        self.require_device()
        super().__init__(HipDriver(os.fspath(library)))
        self.copy_engine = RocmCopyEngine(self)
        self.kernel_loader = GpuKernelLoader(self, DIALECT)

    def spin_rate(self, index: int) -> float:
        # Not every ROCm build of torch has `clock_rate` among a device's properties.
        kilohertz = c_int()
        attribute = API.constants["clock_rate"].value
        self.driver.checked(API.functions["device_attribute"])(byref(kilohertz), attribute, index)
        return kilohertz.value * 1e3
