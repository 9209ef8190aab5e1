"""Devices of a ROCm build of torch."""

from __future__ import annotations

import os
from ctypes import byref, c_int

import torch

from devstreams._core.errors import BackendUnavailableError
from devstreams.backends.gpu.backend import GpuBackend
from devstreams.backends.rocm.api import API, HipDriver, linked_library
from devstreams.backends.rocm.stream import RocmStream


class RocmBackend(GpuBackend):
    """`library` replaces torch's HIP library with another that accepts torch's streams."""

    name = "rocm"
    stream_class = RocmStream
    api = API

    def __init__(self, library: str | os.PathLike[str] | None = None) -> None:
        if library is None:
            if torch.version.hip is None:
                raise BackendUnavailableError(f"torch {torch.__version__} was built without ROCm")
            library = linked_library(torch._C.__file__)
        self.require_device()
        super().__init__(HipDriver(os.fspath(library)))

    def spin_rate(self, index: int) -> float:
        # Not every ROCm build of torch has `clock_rate` among a device's properties.
        kilohertz = c_int()
        attribute = API.constants["clock_rate"].value
        self.driver.checked(API.functions["device_attribute"])(byref(kilohertz), attribute, index)
        return kilohertz.value * 1e3
