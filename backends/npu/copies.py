"""CANN's copy calls."""

from __future__ import annotations

from ctypes import POINTER, c_size_t, c_void_p
from typing import TYPE_CHECKING

import torch

from devstreams import DeviceGuard, Stream
from devstreams.backends.base import D2D, D2H, H2D, CopyEngine, Integers, Limits
from devstreams.backends.npu import vendor
from devstreams.backends.npu.api import API, BatchAttributes, Location

if TYPE_CHECKING:
    from devstreams.backends.npu.backend import NpuBackend

_OVER_THE_LINK = frozenset({H2D, D2H})
_KINDS = {
    kind: API.constants[name].value for kind, name in ((H2D, "h2d"), (D2H, "d2h"), (D2D, "d2d"))
}
# The formats in which a tensor's bytes lie as its strides say. The others are tiled.
_STRIDED_FORMATS = {"ND", "NCHW", "NHWC", "NCDHW", "NDHWC"}


class NpuCopyEngine(CopyEngine):
    has_formats = True

    def __init__(self, backend: NpuBackend) -> None:
        self.backend = backend
        self._calls = {
            name: backend.driver.typed(API.functions[name])
            for name in ("copy", "copy_2d", "copy_batch")
            if backend.driver.has(API.functions[name])
        }
        self.limits = Limits(
            linear=_OVER_THE_LINK | {D2D},
            # Where a release has 2D copies within a device, it queues one task for each row.
            pitched=_OVER_THE_LINK,
            batch=_OVER_THE_LINK if "copy_batch" in self._calls else frozenset(),
            max_width=5_000_000,
            max_height=5 << 20,
            max_batch=2048,
        )

    def is_tiled(self, tensor: torch.Tensor) -> bool:
        return vendor.format_of(tensor).name not in _STRIDED_FORMATS

    def _queue(self, stream: Stream, name: str, *arguments: object, optional: bool) -> bool:
        with DeviceGuard(self.backend, stream.device_index):
            status = self._calls[name](*arguments, stream.native_handle)
        if status and not (optional and status == API.constants["not_supported"].value):
            raise self.backend.driver.error(API.functions[name], status)
        return not status

    def linear(self, stream: Stream, kind: int, dst: int, src: int, nbytes: int) -> bool:
        return self._queue(stream, "copy", dst, nbytes, src, nbytes, _KINDS[kind], optional=False)

    def pitched(
        self,
        stream: Stream,
        kind: int,
        dst: int,
        src: int,
        dpitch: int,
        spitch: int,
        width: int,
        height: int,
    ) -> bool:
        arguments = dst, dpitch, src, spitch, width, height, _KINDS[kind]
        return self._queue(stream, "copy_2d", *arguments, optional=True)

    def batch(
        self, stream: Stream, kind: int, dsts: Integers, srcs: Integers, sizes: Integers
    ) -> bool:
        if stream._capturing():  # Not every release can put a batch in a graph.
            return False
        host = Location(0, API.constants["on_host"].value)
        device = Location(stream.device_index, API.constants["on_device"].value)
        places = BatchAttributes(device, host) if kind == H2D else BatchAttributes(host, device)
        to, source = (array.ctypes.data_as(POINTER(c_void_p)) for array in (dsts, srcs))
        lengths = sizes.ctypes.data_as(POINTER(c_size_t))
        first_entry, failed_entry = c_size_t(0), c_size_t()
        arguments = to, lengths, source, lengths, len(sizes), places, first_entry, 1, failed_entry
        return self._queue(stream, "copy_batch", *arguments, optional=True)
