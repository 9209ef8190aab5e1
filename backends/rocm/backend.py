"""Devices of a ROCm build of torch."""

from __future__ import annotations

import functools
import os
from ctypes import byref, c_int
from typing import Any, cast

import torch

from devstreams import BackendUnavailableError, DevStreamsError
from devstreams.backends.base import PrivateNames
from devstreams.backends.gpu.backend import GpuBackend
from devstreams.backends.gpu.kernels import GpuKernelLoader
from devstreams.backends.rocm.api import API, HipDriver, linked_library
from devstreams.backends.rocm.copies import RocmCopyEngine
from devstreams.backends.rocm.event import RocmEvent, shared_name
from devstreams.backends.rocm.kernels import DIALECT
from devstreams.backends.rocm.stream import RocmStream

_TORCH = PrivateNames("the rocm backend", extension="torch._C:__file__")
# The first trial also loads the kernel, and any may be held up by other work.
_TRIALS, _TRIAL_SECONDS = 4, 5e-4


class RocmBackend(GpuBackend):
    """AMD GPUs, through a ROCm build of torch and its HIP library.

    `library` replaces that with another that accepts torch's streams.
    """

    __module__ = "devstreams.backends.rocm"

    name = "rocm"
    stream_class = RocmStream
    event_class = RocmEvent
    api = API
    toolkit = "hip"

    def __init__(self, library: str | os.PathLike[str] | None = None) -> None:
        if library is None:
            if torch.version.hip is None:
                raise BackendUnavailableError(f"torch {torch.__version__} was built without ROCm")
            library = linked_library(_TORCH.extension)
        self.require_device()
        super().__init__(HipDriver(os.fspath(library)))
        self.elapsed = self.driver.bare(API.functions["elapsed"], keep_gil=True)
        self._spin_rates: dict[int, float] = {}
        self.copy_engine = RocmCopyEngine(self)
        self.kernel_loader = GpuKernelLoader(self, DIALECT)

    def new_event(self, index: int, **options: bool) -> torch.cuda.Event:
        if not options["external"]:
            return super().new_event(index, **options)
        timing = {"enable_timing": not options["interprocess"]}  # For `RocmEvent._done`.
        try:
            return super().new_event(index, **options | timing)
        except RuntimeError as error:
            if "External" not in str(error):
                raise
            raise DevStreamsError(
                f"torch {torch.__version__} has no external events on ROCm {torch.version.hip}"
            ) from None

    def open_event(self, index: int, handle: bytes) -> Any:
        # Given any other name, HIP would create that memory, and the event would always be done.
        name = shared_name(handle)
        exists = os.path.exists(f"/dev/shm/{name}") if name else not self._shares_by_name
        if not exists:
            raise ValueError("the handle is not that of an event of another live process")
        return super().open_event(index, handle)

    @functools.cached_property
    def _shares_by_name(self) -> bool:
        probe = self.new_event(self.get_device(), interprocess=True, external=False)
        return shared_name(cast("Any", probe).ipc_handle()) is not None

    def spin_rate(self, index: int) -> float:
        # Torch's kernel counts the shader clock or, on gfx11, a far slower one. The first varies
        # with the load, so the measurement only tells which it is.
        if index not in self._spin_rates:
            shader, wall = self._hertz(index, "clock_rate"), self._hertz(index, "wall_clock_rate")
            measured = self._measure_spin(index, int(shader * _TRIAL_SECONDS))
            self._spin_rates[index] = wall if measured < 1.05 * wall else max(shader, measured)
        return self._spin_rates[index]

    def _hertz(self, index: int, clock: str) -> float:
        # Not every ROCm build of torch has `clock_rate` among a device's properties.
        kilohertz = c_int()
        attribute = API.constants[clock].value
        self.driver.checked(API.functions["device_attribute"])(byref(kilohertz), attribute, index)
        return kilohertz.value * 1e3

    def _measure_spin(self, index: int, ticks: int) -> float:
        """Ticks in a second, on a stream that has no work and is in no capture."""
        start, end = (self.module.Event(enable_timing=True) for _ in range(2))
        milliseconds = []
        with self.polling(), self.selected(self.create_stream(index, 0)):
            for _ in range(_TRIALS):
                start.record()
                self.private.stall.spin(ticks)
                end.record()
                end.synchronize()
                milliseconds.append(start.elapsed_time(end))
        return float(ticks * 1e3 / min(milliseconds))
