"""The checks on a copy's tensors and stream that vary from call to call."""

from __future__ import annotations

import torch
from torch.autograd import forward_ad
from torch.utils._mode_utils import no_dispatch

from devstreams._copies.geometry import Geometry
from devstreams._copies.planner import Content
from devstreams._core import registry
from devstreams._core.stream import Stream, StreamLike, as_stream
from devstreams.backends.base.copies import H2H, CopyEngine

_has_storage, _in_transform = torch._C._has_storage, torch._C._are_functorch_transforms_active
_BYTES, _CONVERTED, _OPAQUE, _TRACKED = Content


def has_own_memory(tensor: torch.Tensor) -> bool:
    """False for a wrapper or autograd's lazy zeros, whose storage is missing or a stand-in."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and _has_storage(tensor)
        and not (tensor._is_zerotensor() or torch._is_functional_tensor(tensor))
    )


def is_plain(engine: CopyEngine, tensor: torch.Tensor) -> bool:
    """False for a tensor in a vendor's own format."""
    if tensor.is_cpu or engine.is_plain is None:
        return True
    with no_dispatch():  # The vendor's query is an operator, which a checker takes for a read.
        return engine.is_plain(tensor)


def content_of(geometry: Geometry, dst: torch.Tensor, src: torch.Tensor) -> Content:
    if (
        geometry.content is _TRACKED
        or ((dst.requires_grad or src.requires_grad) and torch.is_grad_enabled())
        or (dst.is_inference() and not torch.is_inference_mode_enabled())
        or forward_ad._current_level >= 0
        or _in_transform()
        or not (has_own_memory(dst) and has_own_memory(src))
    ):
        return _TRACKED
    if dst.is_neg() or src.is_neg():
        return max(geometry.content, _OPAQUE)
    if geometry.is_complex and (dst.is_conj() or src.is_conj()):
        return max(geometry.content, _CONVERTED)
    return geometry.content


def check_range(name: str, tensor: torch.Tensor, nbytes: int) -> int:
    """Refuses bytes outside the storage, and returns the offset of the first."""
    start: int = tensor.storage_offset() * tensor.itemsize  # type: ignore[assignment]
    size = tensor.untyped_storage().nbytes()
    if start + nbytes > size and nbytes:
        end = start + nbytes
        raise ValueError(f"{name} needs bytes {start} to {end}, but its storage has {size}")
    return start


def stream_for(
    geometry: Geometry, dst: torch.Tensor, src: torch.Tensor, stream: StreamLike | None
) -> Stream:
    """The stream that does the copy. Any stream can copy between host tensors."""
    if stream is None:
        return registry.named(geometry.device_type).current(geometry.device_index)
    if geometry.kind == H2H:
        return as_stream(stream)
    if not isinstance(stream, Stream):
        device = src.device if dst.is_cpu else dst.device
        stream = as_stream(stream, device if isinstance(stream, int) else None)
    own = geometry.device_type, geometry.device_index
    if (stream._backend.device_type, stream._key[1]) != own and (
        src.is_cpu or stream.device != src.device
    ):
        raise ValueError(
            f"dst is on {dst.device} and src is on {src.device}, but the stream is {stream!r}"
        )
    return stream
