"""The methods that are made of torch's operators, which run on whichever stream is current."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch

from devstreams._copies import gradients
from devstreams._copies.checks import is_tiled
from devstreams._copies.geometry import of_layout
from devstreams._copies.methods import staging
from devstreams._copies.methods.views import as_words, pieces
from devstreams._copies.packing import link_layout, packing
from devstreams._copies.planner import Content, Plan
from devstreams._core import private
from devstreams._core.stream import Stream
from devstreams._core.strides import addresses
from devstreams.backends.base import D2D, H2D, H2H, Backend

#: `copy_part(stream, dst, src)` plans and runs a copy between a buffer and one side.
CopyPart = Callable[..., None]

# The most device memory that a bounce takes.
_BOUNCE_BYTES = 64 << 20

_ALREADY = contextlib.nullcontext()


def selected(stream: Stream) -> contextlib.AbstractContextManager[object]:
    """A scope in which torch's operators run on `stream`. The host's run on no stream."""
    backend = stream._backend
    return _ALREADY if backend.is_host or backend.get_stream(-1) == stream._key else stream


def with_copy(
    backend: Backend, plan: Plan, dst: torch.Tensor, src: torch.Tensor, queued: bool
) -> bool:
    """`queued` is whether `copy_` is asked not to wait for the end."""
    if plan.content is not Content.BYTES and plan.kind != H2H:
        # One vendor's `copy_` ignores these lazy flags in several combinations.
        if dst.is_conj():
            dst, src = dst.conj(), src.conj()
        if dst.is_neg():
            dst, src = private.negated_views.of(dst), private.negated_views.of(src)
        src = src.resolve_conj().resolve_neg()
    if plan.kind == D2D and not backend.copy_engine.limits.peers and dst.device != src.device:
        # Only a flat range may cross. For anything else one vendor's `copy_` runs operators that
        # convert before the source is ready, or that give `dst` new memory and fill that.
        src = src.to(dst.dtype).contiguous()
        flat = dst.shape == src.shape and dst.is_contiguous()
        if gradients.is_recorded(src) or not flat or any(is_tiled(backend, x) for x in (dst, src)):
            src = gradients.sent(backend, src, dst.device, queued)
    dst.copy_(src, non_blocking=queued)
    return True


def by_rows(plan: Plan, dst: torch.Tensor, src: torch.Tensor) -> bool:
    """One `copy_` for each row, for a backend that has no call of the driver's."""
    width, axes = plan.layout
    written, read = as_words(plan.layout, 1, dst, src)
    for to, source in addresses(axes, int(written.storage_offset()), int(read.storage_offset())):
        row = written.as_strided((width,), (1,), to)
        row.copy_(read.as_strided((width,), (1,), source), non_blocking=True)
    return True


def _sides(dst: torch.Tensor, src: torch.Tensor, upload: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The host's tensor and the device's, in one shape."""
    if src.shape != dst.shape:
        src = src.expand_as(dst)
    return (src, dst) if upload else (dst, src)


def bounced(
    plan: Plan, copy_part: CopyPart, stream: Stream, dst: torch.Tensor, src: torch.Tensor
) -> bool:
    """Crosses the link in the host's order, and rearranges or converts on the device."""
    upload = plan.kind == H2D
    host, device = _sides(dst, src, upload)
    size = host.itemsize
    cover = max(1, plan.cover // size)
    for there, here in pieces(host, device, _BOUNCE_BYTES // size, cover):
        packed = packing(there.shape, there.stride(), cover)
        # Made on the stream, so that it can be freed while the work is queued.
        buffer = torch.empty(packed.size, dtype=host.dtype, device=device.device)
        view = buffer.as_strided(there.shape, packed.strides)
        view = view.conj() if host.is_conj() else view
        layout = link_layout(packed, size, upload=upload)
        if upload:
            copy_part(stream, buffer, there, of_layout, layout)
            here.copy_(view)
        else:
            view.copy_(here)
            copy_part(stream, there, buffer, of_layout, layout)
    return True


def staged(
    plan: Plan, copy_part: CopyPart, stream: Stream, dst: torch.Tensor, src: torch.Tensor
) -> bool:
    """The buffers have the device's dtype, so the host converts, as it does in `copy_`."""
    upload = plan.kind == H2D
    host, device = _sides(dst, src, upload)

    def steps(slot: staging.Slot, piece: tuple[torch.Tensor, torch.Tensor]) -> staging.Steps:
        there, here = piece
        shape, strides = tuple(there.shape), there.stride()
        if 0 in strides:  # A broadcast element is staged once.
            shape = tuple(n if step else 1 for n, step in zip(shape, strides, strict=True))
            there = there.as_strided(shape, strides)
        if not there.is_contiguous():
            strides = packing(shape, strides).strides
        pinned = slot.view(device.dtype, shape, strides)
        if upload:
            return lambda: pinned.copy_(there), lambda: copy_part(stream, here, pinned)
        return lambda: there.copy_(pinned), lambda: copy_part(stream, pinned, here)

    most = staging.piece_bytes(device.nbytes) // device.itemsize
    cut = ((host, device),) if device.numel() <= most else pieces(host, device, most)
    return staging.pipeline(stream, cut, steps, upload=upload)
