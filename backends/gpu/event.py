"""Events on a GPU that torch calls `cuda`."""

from __future__ import annotations

from ctypes import c_void_p
from typing import Any

from devstreams import Event


class GpuEvent(Event):
    """A `devstreams.Event` of a GPU, with the attributes of a `torch.cuda.Event`."""

    @property
    def cuda_event(self) -> int:
        """`native_handle`, under torch's name."""
        return self.native_handle

    @property
    def _as_parameter_(self) -> c_void_p:
        return c_void_p(self.native_handle)

    # Torch treats an event as external only if the current stream captures, whichever it is given.

    def _record_twin(self, stream: Any) -> None:
        if not self._external:
            return super()._record_twin(stream)
        with self._backend.selected(stream._key):
            return super()._record_twin(stream)

    def _wait_for_twin(self, stream: Any) -> None:
        with self._backend.selected(stream._key):
            super()._wait_for_twin(stream)
