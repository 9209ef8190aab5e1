"""The checks on a copy's tensors and stream that vary from call to call."""

from __future__ import annotations

import torch

from devstreams._copies.geometry import Geometry
from devstreams._copies.planner import Content, Reach
from devstreams._core import private, registry
from devstreams._core.arguments import describe
from devstreams._core.containers import has_own_memory
from devstreams._core.pins import pins
from devstreams._core.sentries import sentry_of
from devstreams._core.stream import Stream, StreamLike, as_stream
from devstreams.backends.base import H2H, Backend

_BYTES, _CONVERTED, _OPAQUE, _TRACKED = Content


def check_dense(dst: torch.Tensor, src: torch.Tensor) -> None:
    for name, tensor in (("dst", dst), ("src", src)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {describe(tensor)}") from None
        if tensor.layout is not torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else tensor.layout
            raise ValueError(f"{name} must be a dense tensor, not a {kind} one") from None


def is_tiled(backend: Backend, tensor: torch.Tensor) -> bool:
    """Whether a tensor is in a vendor's own format."""
    if not backend.copy_engine.has_formats or tensor.is_cpu:
        return False
    with private.no_dispatch():  # The vendor's query is an operator, which looks like a read.
        return backend.copy_engine.is_tiled(tensor)


def content_of(
    geometry: Geometry, backend: Backend, dst: torch.Tensor, src: torch.Tensor
) -> Content:
    if (
        geometry.content is _TRACKED
        or ((dst.requires_grad or src.requires_grad) and torch.is_grad_enabled())
        or (dst.is_inference() and not torch.is_inference_mode_enabled())
        or private.dual_level() >= 0
        or private.in_transform()
    ):
        return _TRACKED
    if dst.is_neg() or src.is_neg():
        return _OPAQUE
    if backend.copy_engine.has_formats and (is_tiled(backend, dst) or is_tiled(backend, src)):
        return _OPAQUE
    if geometry.is_complex and (dst.is_conj() or src.is_conj()):
        return max(geometry.content, _CONVERTED)
    return geometry.content


def check_range(name: str, tensor: torch.Tensor, itemsize: int, nbytes: int) -> int:
    """Refuses bytes outside the storage, and gives the first one's address ORed with its offset.

    That is -1 for a tensor with no memory of its own, such as autograd's lazy zeros.
    """
    try:
        address, size = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except RuntimeError:
        return -1
    start: int = tensor.storage_offset() * itemsize  # type: ignore[assignment]
    if start + nbytes > size and nbytes:
        end = start + nbytes
        raise ValueError(f"{name} needs bytes {start} to {end}, but its storage has {size}")
    return -1 if address == start and nbytes else address | start


def reach_of(backend: Backend, tensor: torch.Tensor, nbytes: int) -> Reach:
    """How the device gets at the `nbytes` that start with a host tensor's first element."""
    storage = tensor.untyped_storage()
    sentry = sentry_of(storage)
    if sentry.pinned:
        return Reach.DIRECT
    pins.keep_for(storage)
    # Of a conjugate view, torch would make a pageable copy and ask about that.
    if not backend.is_pinned(tensor.conj() if tensor.is_conj() else tensor):
        return Reach.PAGEABLE
    engine, start = backend.copy_engine, storage.data_ptr()
    piece = pins.span_at(start) or engine.pinned_range(start)
    if piece is None or start + storage.nbytes() <= piece.stop:
        sentry.pinned = not backend.is_host
        return Reach.DIRECT
    piece = pins.span_at(tensor.data_ptr()) or engine.pinned_range(tensor.data_ptr())
    return Reach.DIRECT if piece and tensor.data_ptr() + nbytes <= piece.stop else Reach.IN_PIECES


def spans_meet(geometry: Geometry, dst: torch.Tensor, src: torch.Tensor) -> bool:
    """Whether the two sides could share a byte, which is quick to tell."""
    if not (geometry.one_device and has_own_memory(dst) and has_own_memory(src)):
        return False
    return -geometry.src_span < src.data_ptr() - dst.data_ptr() < geometry.dst_span


def stream_for(
    geometry: Geometry, dst: torch.Tensor, src: torch.Tensor, stream: StreamLike | None
) -> Stream:
    """The stream that does the copy. Any stream can copy between host tensors."""
    if stream is None:
        backend: Backend[Stream] | None = registry.default
        if backend is None or backend.device_type != geometry.device_type:
            backend = registry.named(geometry.device_type)
        return backend.current(geometry.device_index)
    if geometry.kind == H2H:
        return as_stream(stream)
    if not isinstance(stream, Stream):
        device = src.device if dst.is_cpu else dst.device
        stream = as_stream(stream, device if isinstance(stream, int) else None)
    own = geometry.device_type, geometry.device_index
    if (stream._backend.device_type, stream.device_index) != own and (
        src.is_cpu or stream.device != src.device
    ):
        raise ValueError(
            f"dst is on {dst.device} and src is on {src.device}, but the stream is {stream!r}"
        )
    return stream
