"""Runs a plan: tries its methods in order until the driver takes one."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import torch

from devstreams._copies import planner
from devstreams._copies.geometry import geometry
from devstreams._copies.layout import WIDEST_WORD, link_layout, packing
from devstreams._copies.methods import dma, staging
from devstreams._copies.methods.kernel import kernel
from devstreams._copies.methods.views import as_words, pieces
from devstreams._copies.planner import Content, Plan, raw_plan
from devstreams._core.errors import DevStreamsError
from devstreams._core.stream import Stream
from devstreams._core.waiting import check_host_wait
from devstreams.backends.base.copies import D2D, D2H, H2D, H2H, CopyEngine

#: Does a copy on a stream, given the destination and the source.
Work: TypeAlias = Callable[[Stream, torch.Tensor, torch.Tensor], None]

_RAW = {
    "contiguous": dma.contiguous,
    "pitched": dma.pitched,
    "batched": dma.batched,
    "kernel": kernel,
}

# The most device memory that a bounce takes.
_BOUNCE_BYTES = 64 << 20
# From here on, wider elements save torch's operators more time than the views take to make.
WIDEN_BYTES = 4 << 20

_ALREADY = contextlib.nullcontext()


def selected(stream: Stream) -> contextlib.AbstractContextManager[object]:
    """A block in which torch's operators run on `stream`. The host's run on no stream."""
    return _ALREADY if stream._key[1] < 0 or stream._get(-1) == stream._key else stream


def wait_for(stream: Stream) -> None:
    """Waits before the host touches memory. Observers are not told, since it is no promise."""
    captured = stream._capturing()
    if captured or stream._get(-1) != stream._key:
        check_host_wait(stream, None, captured)
    stream._drain(math.inf)


def refused(stream: Stream, methods: tuple[str, ...]) -> DevStreamsError:
    names = " or ".join(map(repr, methods))
    return DevStreamsError(f"the {stream._backend.name} backend refused {names} on {stream!r}")


def is_queued(engine: CopyEngine, plan: Plan) -> bool:
    """Whether `copy_` is asked not to wait for the end."""
    direct = plan.kind == H2D and plan.content is Content.BYTES and engine.limits.pageable
    return direct or plan.kind == D2D


@functools.lru_cache(maxsize=1024)
def sender(engine: CopyEngine, plan: Plan) -> dma.Send | None:
    """The plan's first method, if that needs only addresses."""
    raw = _RAW.get(plan.methods[0])
    return raw(engine, plan) if raw and plan.layout.width else None


@functools.lru_cache(maxsize=1024)
def bind(engine: CopyEngine, plan: Plan, itemsize: int | None) -> Work:
    """Without an `itemsize`, the tensors will only say where the plan's layout starts."""
    name, waits, send = plan.methods[0], plan.blocks, sender(engine, plan)
    word = _word(engine, plan, itemsize)
    queued, arrives = is_queued(engine, plan), waits and plan.kind == D2H
    as_it_is = name == "torch" and plan.content is Content.BYTES and not word

    def work(stream: Stream, dst: torch.Tensor, src: torch.Tensor) -> None:
        if waits:
            wait_for(stream)
        if send is not None:
            if send(stream, dst.data_ptr(), src.data_ptr()):
                return wait_for(stream) if arrives else None
        elif as_it_is and stream._get(-1) == stream._key:
            dst.copy_(src, queued)
            return
        else:
            to, source = as_words(plan.layout, word, dst, src) if word else (dst, src)
            with selected(stream):
                if name == "torch":
                    return _torch(plan, to, source, queued)
                if (_staged if name == "staged" else _bounced)(engine, stream, plan, to, source):
                    return
        if len(plan.methods) == 1:
            raise refused(stream, plan.methods)
        bind(engine, plan._replace(methods=plan.methods[1:]), itemsize)(stream, dst, src)
        if waits:
            wait_for(stream)  # Only the first method's memory is held.

    return work


def _word(engine: CopyEngine, plan: Plan, itemsize: int | None) -> int | None:
    """The size of the integers in which torch's operators move the bytes, if not as they are."""
    if itemsize is None:
        return plan.word if engine.limits.operators else 1
    if not engine.limits.operators or plan.content is not Content.BYTES or plan.word <= itemsize:
        return None
    # The host's operators are quick on wide rows already, and share out work by the element.
    helps = itemsize < 4 if plan.kind == D2D else plan.layout.width <= 4 * WIDEST_WORD
    return plan.word if helps and plan.layout.nbytes >= WIDEN_BYTES else None


def _torch(plan: Plan, dst: torch.Tensor, src: torch.Tensor, queued: bool) -> None:
    if plan.content is not Content.BYTES and plan.kind != H2H:
        # One vendor's `copy_` ignores these lazy flags in several combinations.
        if dst.is_conj():
            dst, src = dst.conj(), src.conj()
        if dst.is_neg():
            dst, src = torch._neg_view(dst), torch._neg_view(src)
        src = src.resolve_conj().resolve_neg()
    if plan.kind == D2D and dst.dtype != src.dtype and dst.device != src.device:
        src = src.to(dst.dtype)  # One vendor's `copy_` would convert before the source is ready.
    dst.copy_(src, non_blocking=queued)


def _sides(dst: torch.Tensor, src: torch.Tensor, upload: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The host's tensor and the device's, in one shape."""
    if src.shape != dst.shape:
        src = src.expand_as(dst)
    return (src, dst) if upload else (dst, src)


def _bounced(
    engine: CopyEngine, stream: Stream, plan: Plan, dst: torch.Tensor, src: torch.Tensor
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
        ends = there.data_ptr(), buffer.data_ptr()
        alignment = math.gcd(WIDEST_WORD, *ends)
        layout = link_layout(packed, size, upload=upload)
        cross = bind(engine, raw_plan(layout, plan.kind, alignment, engine.limits), None)
        if upload:
            cross(stream, buffer, there)
            here.copy_(view)
        else:
            view.copy_(here)
            cross(stream, there, buffer)
    return True


@functools.lru_cache(maxsize=256)
def _staging(
    engine: CopyEngine,
    upload: bool,
    shape: tuple[int, ...],
    host_strides: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    conjugate: bool,
    alignment: int,
) -> tuple[tuple[int, ...], tuple[int, ...], Work]:
    """A piece's shape and strides in its buffer, and the copy between that and the device."""
    # A broadcast element is staged once.
    once = tuple(length if step else 1 for length, step in zip(shape, host_strides, strict=True))
    packed = packing(once, host_strides).strides
    here, there = (shape, strides, dtype, device), (once, packed, dtype, torch.device("cpu"))
    link = geometry(*here, *there) if upload else geometry(*there, *here)
    content = Content.CONVERTED if conjugate else Content.BYTES
    plan = planner.plan(link.layout, link.kind, alignment, content, engine.limits, reachable=True)
    if plan.blocks:
        plan = plan._replace(methods=("torch",))
    return once, packed, bind(engine, plan, dtype.itemsize)


def _staged(
    engine: CopyEngine, stream: Stream, plan: Plan, dst: torch.Tensor, src: torch.Tensor
) -> bool:
    """The buffers have the device's dtype, so the host converts, as it does in `copy_`."""
    upload = plan.kind == H2D
    host, device = _sides(dst, src, upload)
    dtype, conjugate = device.dtype, device.is_conj()

    def steps(slot: staging.Slot, piece: tuple[torch.Tensor, torch.Tensor]) -> staging.Steps:
        there, here = piece
        strides = there.stride()
        offsets = here.data_ptr() | int(here.storage_offset()) * dtype.itemsize | WIDEST_WORD
        shape, packed, cross = _staging(
            engine, upload, here.shape, strides, here.stride(), dtype, here.device, conjugate,
            offsets & -offsets,
        )  # fmt: skip
        if 0 in strides:
            there = there.as_strided(shape, strides)
        pinned = slot.view(dtype, shape, packed)
        if upload:
            return lambda: pinned.copy_(there), lambda: cross(stream, here, pinned)
        return lambda: there.copy_(pinned), lambda: cross(stream, pinned, here)

    most = staging.piece_bytes(device.nbytes) // dtype.itemsize
    cut = ((host, device),) if device.numel() <= most else pieces(host, device, most)
    return staging.pipeline(stream, cut, steps, upload=upload)
