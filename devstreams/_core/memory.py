"""Raw device bytes and pinned host tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from devstreams._core import containers, private, registry
from devstreams._core.arguments import byte_count, describe, integer
from devstreams._core.device import DeviceGuard
from devstreams._core.eager import eager
from devstreams._core.observer import observers
from devstreams._core.pins import pins
from devstreams._core.selection import current_stream
from devstreams._core.stream import StreamLike, as_stream
from devstreams.backends.base import Backend, DeviceLike

T = TypeVar("T")

# Torch rounds pinned memory up to a power of two and keeps it, which below this is worth the waste.
_EXACT_BYTES = 128 << 20

# The allocators cannot tell our pointers from a live tensor's, and would free either.
_live: dict[int, Backend] = {}


@eager
def raw_alloc(nbytes: int, stream: StreamLike | None = None) -> int:
    """The address of `nbytes` from torch's caching allocator. A size of 0 gives 0.

    The memory belongs to `stream`, by default the current one, and is on its device. It stays
    yours until `raw_delete`.
    """
    if type(nbytes) is not int or not 0 <= nbytes < 1 << 63:
        nbytes = byte_count("nbytes", nbytes)
    target = current_stream() if stream is None else as_stream(stream)
    if not nbytes:
        return 0
    backend = target._backend
    if stream is None or backend.get_device() == target.device_index:
        pointer = backend.allocate(nbytes, target._native)
    else:
        with DeviceGuard(backend, target.device_index):
            pointer = backend.allocate(nbytes, target._native)
    _live[pointer] = backend
    return pointer


@eager
def raw_delete(ptr: int) -> None:
    """Frees what `raw_alloc` returned. 0 does nothing, and any other pointer raises `ValueError`.

    Work already queued on the memory's own stream may still use it. Work on others may not.
    """
    if type(ptr) is not int:
        ptr = integer("ptr", ptr)
    backend = _live.pop(ptr, None)
    if backend is not None:
        backend.free(ptr)
    elif ptr:
        raise ValueError(f"{ptr:#x} did not come from raw_alloc, or has been deleted already")


@eager
def empty_pinned(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, device: DeviceLike = None
) -> torch.Tensor:
    """An uninitialised host tensor that `device` can transfer without blocking the host.

    `size` and `dtype` are as in `torch.empty`. It also works with no accelerator, where the race
    checker takes the result for the host's memory, and all other memory for the device's.

    From 128 MiB on, it takes exactly its size and cannot be resized. That memory goes back to the
    system once it is dropped and the device is done with it.
    """
    lengths: Any = size[0] if len(size) == 1 and isinstance(size[0], tuple | list) else size
    shape = tuple(byte_count(f"size[{axis}]", length) for axis, length in enumerate(lengths))
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {describe(dtype)}")
    backend, index = registry.resolve(device)
    nbytes = math.prod(shape) * (dtype or torch.get_default_dtype()).itemsize
    if nbytes >= _EXACT_BYTES and backend.can_register:
        with private.no_dispatch():
            storage = pins.buffer(backend, index, nbytes)
            if storage is not None:
                # Not a view, which could not be detached in place.
                return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)
    with DeviceGuard(backend, index):
        return backend.empty_pinned(shape, dtype)


@eager
def pin(value: T, device: DeviceLike = None) -> T:
    """Pins the host memory of the tensors in `value` where it lies, and returns `value`.

    `value` is a tensor, a module or any containers. Each whole storage stays pinned until it is
    freed, and cannot be resized. Device tensors and memory that is already pinned are left alone.
    If the driver refuses any of it, `DriverError` is raised and none of it has been pinned.
    """
    backend, index = registry.resolve(device)
    found = containers.memory_in(value)
    is_nest = isinstance(value, torch.Tensor | torch.nn.Module) or containers.opened(value)
    if not (found or is_nest):
        raise TypeError(f"value must be a tensor or a container, not {describe(value)}")
    pageable = []
    with DeviceGuard(backend, index), private.no_dispatch(), private.no_subclasses():
        for storage, tensor in found.items():
            if not (tensor.is_cpu and storage.nbytes()):
                continue
            view = tensor.conj() if tensor.is_conj() else tensor
            if pins.span_at(storage.data_ptr()) or not backend.is_pinned(view):
                pageable.append(storage)
        if backend.can_register:
            pins.pin(backend, index, pageable)
    for storage in pageable:
        backend.note_pinned(storage)
        for observer in observers:
            observer.pinned(storage)
    return value
