"""Finds our stream for one of torch's, for another library's, for a key or for a native handle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch

from devstreams._core import registry
from devstreams._core.arguments import byte_count, describe, integer
from devstreams._core.errors import DevStreamsError
from devstreams.backends.base import Backend, DeviceLike, PackedStream

_MOST_LENDERS = 4096
_lenders: list[object] = []


class SupportsCudaStream(Protocol):
    """Another library's stream, such as CuPy's, that gives its handle by CUDA's protocol."""

    def __cuda_stream__(self) -> tuple[int, int]: ...


def convert(obj: Any, device: DeviceLike) -> Any:
    """`as_stream`, for anything but one of our streams."""
    if isinstance(obj, torch.Stream):
        backend = registry.named(obj.device.type)
        key = PackedStream(obj.stream_id, obj.device_index, obj.device_type)
        return with_key(backend, key, backend.is_torch_stream)
    if isinstance(obj, torch.cpu.Stream):
        return registry.named("cpu").default(-1)
    if hasattr(obj, "__cuda_stream__"):
        return _from_protocol(obj, device)
    if hasattr(obj, "__index__") and not isinstance(obj, bool | torch.Tensor):
        return with_handle(*registry.resolve(device), obj, anywhere=device is None)
    raise TypeError(
        "a stream is a devstreams.Stream, a torch.Stream, an object with __cuda_stream__ or an "
        f"integer handle, not {describe(obj)}"
    )


def with_key(backend: Backend, key: PackedStream, is_valid: Callable[[PackedStream], bool]) -> Any:
    if key not in backend.streams:
        if key.device_index not in backend.devices:
            raise ValueError(
                f"device_index is {key.device_index}, but the {backend.name} backend has "
                f"{', '.join(map(str, backend.devices))}"
            )
        if key != backend.default_key(key.device_index) and not is_valid(key):
            raise ValueError(
                f"stream_id {key.stream_id} is not a default, pool or already seen stream of "
                f"{backend.devices[key.device_index]} on the {backend.name} backend"
            )
    return backend.stream_for(key)


def with_handle(backend: Backend, index: int, handle: int, *, anywhere: bool) -> Any:
    """`anywhere` says that the user named no device, so one of our own on another will do."""
    handle = integer("handle", handle)
    if not 0 <= handle < 1 << 63:
        raise ValueError(f"a {backend.name} stream handle is 0 to 2**63 - 1, not {handle}")
    for stream in (backend.default(index), *list(backend.streams.values())):
        if stream._native != handle:
            continue
        if stream.device_index == index or (anywhere and stream._lender is None):
            return stream
        if handle and stream._lender is None:
            wanted = backend.devices[index]
            raise ValueError(f"handle {handle:#x} is on {stream.device}, not on {wanted}")
    stream = backend.stream_for(backend.import_stream(handle, index))
    stream._lender = handle
    return stream


def _from_protocol(obj: SupportsCudaStream, device: DeviceLike) -> Any:
    answer: object = obj.__cuda_stream__()
    if not (isinstance(answer, tuple) and len(answer) == 2 and answer[0] == 0):
        raise ValueError(f"__cuda_stream__() must return (0, handle), not {describe(answer)}")
    # The protocol's name is torch's for this kind of device, on NVIDIA's GPUs and AMD's.
    backend: Backend = registry.named("cuda")
    handle = byte_count("the stream's handle", answer[1])
    stream = backend.stream_class.from_handle(
        handle, backend.locate(handle) if device is None else device
    )
    if isinstance(stream._lender, int):
        if len(_lenders) >= _MOST_LENDERS:
            raise DevStreamsError(
                f"{_MOST_LENDERS} streams of other libraries have been borrowed, and each is kept "
                "until the process ends: borrow a few and reuse them"
            )
        # Torch's allocators use the handle whenever a tensor that was on the stream is freed,
        # which may be long after its owner is dropped. So the owner is kept.
        stream._lender = obj
        _lenders.append(obj)
    return stream
