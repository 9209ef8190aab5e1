"""Streams on an AMD GPU."""

from ctypes import byref, c_int

from devstreams.backends.gpu.stream import GpuStream
from devstreams.backends.rocm.api import API


class RocmStream(GpuStream):
    """A `devstreams.Stream` of an AMD GPU, and a `torch.cuda.Stream`."""

    __module__ = "devstreams.backends.rocm"

    backend_name = "rocm"

    def _priority(self) -> int:
        # The default stream's is always 0, and its null handle does not say which device is meant.
        priority = c_int()
        if self._native:
            query = self._backend.driver.checked(API.functions["stream_priority"])
            query(self._native, byref(priority))
        return priority.value
