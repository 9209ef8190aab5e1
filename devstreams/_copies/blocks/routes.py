"""Runs a plan for scattered blocks, whose layout is that of one block."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from devstreams._copies.blocks.caches import Caches, of_caches
from devstreams._copies.blocks.indices import runs
from devstreams._copies.blocks.tables import Table
from devstreams._copies.costs import are_columns
from devstreams._copies.methods import dma, staging
from devstreams._copies.methods.kernel import indexed_kernel
from devstreams._copies.methods.operators import selected
from devstreams._copies.methods.runner import WIDEN_BYTES, Method, Route
from devstreams._copies.methods.views import WORDS, as_words
from devstreams._copies.planner import SLOT_BYTES, Content, Plan, plan_blocks
from devstreams._copies.routes import recall, route_for
from devstreams._core.stream import Stream
from devstreams._core.strides import Axis, Layout
from devstreams.backends.base import D2D, H2D, H2H, Integers, PagedCache

# A gather this large stays in the host's cache until it is scattered.
_HOST_GATHER_BYTES = 1 << 19
_GATHER_BYTES = 64 << 20
# Up to this many bytes, a kernel reads its indices over the link sooner than they are uploaded.
_NEAR_TABLE_BYTES = 4 << 20
# From here on `index_select` shares out each block, and not the list, which leaves threads idle.
_WIDE_ELEMENTS = 1 << 15

# The stream, the two caches, and the destination's indices and the source's.
_Job: TypeAlias = tuple[Stream, torch.Tensor, torch.Tensor, Integers, Integers]


class BlockRoute(Route):
    """For many blocks, given the route for a `single` one. Its methods also take the indices."""

    def __init__(self, single: Route, caches: Caches, plan: Plan) -> None:
        super().__init__(single.backend, plan, caches.dst_size, single.copy_part)
        self.single, self.caches, self.block_bytes = single, caches, plan.layout.nbytes

    def bind(self, name: str) -> Method:
        method = _METHODS[name]
        return lambda *job: method(self, job)

    @functools.cached_property
    def send_one(self) -> dma.Send | None:
        return self.single.sender(self.single.plan.methods[0])

    @functools.cached_property
    def launch(self) -> Callable[[Stream, int, int, int, int], bool]:
        return indexed_kernel(self.backend, self.plan, self.caches.steps)


def block_route(single: Route, caches: Caches, count: int) -> BlockRoute:
    """A server's counts vary from call to call, so those within a quarter share a route."""
    dropped, threads = max(0, count.bit_length() - 3), torch.get_num_threads()
    count = count >> dropped << dropped
    route: BlockRoute | None = caches.routes.get(facts := (single, count, threads))
    if route is None:
        limits = single.backend.copy_engine.limits
        plan = plan_blocks(single.plan, count, max(caches.lengths), limits, threads)
        route = caches.routes[facts] = BlockRoute(single, caches, plan)
    return route


def _kernel(route: BlockRoute, job: _Job) -> bool:
    """In one launch, because a second could find the device full of other work."""
    stream, dst, src, to, source = job
    count = len(to)
    table = Table.take(stream, to, source)
    try:
        address = table.address(stream, far=count * route.block_bytes > _NEAR_TABLE_BYTES)
        return route.launch(stream, dst.data_ptr(), src.data_ptr(), address, count)
    finally:
        table.give_back(stream)


def _batched(route: BlockRoute, job: _Job) -> bool:
    stream, dst, src, to, source = job
    engine, layout, caches = route.backend.copy_engine, route.plan.layout, route.caches
    dst_start, src_start = dst.data_ptr(), src.data_ptr()
    (width, axes), (dst_step, src_step) = layout, caches.steps
    if route.backend.is_host:
        dst_length, src_length = caches.lengths
        written = PagedCache(dst_start, dst_length, dst_step)
        if engine.indexed(layout, written, PagedCache(src_start, src_length, src_step), to, source):
            return True
    # Each entry costs the host a microsecond, so neighbours are joined.
    if dst_step == src_step == width:
        to, source, lengths = runs(to, source)
        sizes = np.repeat(lengths * width, layout.rows) if axes else lengths * width
    else:
        sizes = np.full(len(to) * layout.rows, width)
    firsts = to * dst_step + dst_start, source * src_step + src_start
    return dma.send_batch(engine, stream, route.plan.kind, *dma.spread(axes, *firsts), sizes)


def _looped(route: BlockRoute, job: _Job) -> bool:
    stream, dst, src, to, source = job
    pairs = list(zip(to.tolist(), source.tolist(), strict=True))
    single, dim, (dst_step, src_step) = route.single, route.caches.dim, route.caches.steps
    if route.send_one is not None:
        dst_start, src_start = dst.data_ptr(), src.data_ptr()
        for i, j in pairs:
            if not route.send_one(stream, dst_start + i * dst_step, src_start + j * src_step):
                break
        else:
            return True
    plan = single.plan
    if plan.methods[0] == "torch" and plan.content is Content.BYTES and not single.blocking:
        with selected(stream):
            for i, j in pairs:
                dst.select(dim, i).copy_(src.select(dim, j))
    else:
        for i, j in pairs:
            single.run(stream, dst.select(dim, i), src.select(dim, j))
    return True


def _as_integers(route: BlockRoute, job: _Job) -> tuple[torch.Tensor, torch.Tensor]:
    """The caches with their blocks first, in a dtype that every indexing operator has."""
    _, dst, src, to, _ = job
    plan, caches, operators = route.plan, route.caches, route.backend.copy_engine.limits.operators
    if operators and len(to) * route.block_bytes < WIDEN_BYTES:
        dst, src = dst.view(WORDS[dst.itemsize]), src.view(WORDS[src.itemsize])
        return (
            (dst.movedim(caches.dim, 0), src.movedim(caches.dim, 0)) if caches.dim else (dst, src)
        )
    layout = Layout(plan.layout.width, (Axis(1, *caches.steps), *plan.layout.axes))
    views = as_words(layout, plan.word if operators else 1, dst, src)
    written, read = (
        view.as_strided((length, *view.shape[1:]), view.stride())
        for view, length in zip(views, caches.lengths, strict=True)
    )
    return written, read


def _torch(route: BlockRoute, job: _Job) -> bool:
    """Gathers and scatters, a bounded amount at a time."""
    stream, dst, src, to, source = job
    count, kind = len(to), route.plan.kind
    dim, most = 0, _GATHER_BYTES
    if kind == H2H and are_columns(route.plan.layout):
        dim = route.caches.dim
        dst, src = dst.view(WORDS[dst.itemsize]), src.view(WORDS[src.itemsize])
    else:
        dst, src = _as_integers(route, job)
        if kind == H2H:
            most = _HOST_GATHER_BYTES * torch.get_num_threads()
    with selected(stream):
        if kind == D2D:
            table = Table.take(stream, to, source)
            try:
                written, read = table.upload(stream)[: 2 * count].long().view(2, count)
            finally:
                table.give_back(stream)
        else:
            written = torch.from_numpy(to).to(dst.device, non_blocking=True)
            read = torch.from_numpy(source).to(src.device, non_blocking=True)
        step = max(1, most // route.block_bytes)
        for start in range(0, count, step):
            into, out_of = (
                (written[start : start + step], read[start : start + step])
                if step < count
                else (written, read)
            )
            gathered = src.index_select(dim, out_of).to(dst.device, non_blocking=kind == H2D)
            dst.index_copy_(dim, into, gathered)
    return True


def _staged(route: BlockRoute, job: _Job) -> bool:
    """The host gathers into pinned buffers or scatters from them. The device does the rest."""
    stream, _, _, to, source = job
    upload, size = route.plan.kind == H2D, route.block_bytes
    order = 1 if upload else -1
    device, host = _as_integers(route, job)[::order]
    here, there = (to, source)[::order]
    count = max(1, staging.piece_bytes(size * len(here)) // size)
    # All of a slot, so that its route does not depend on the count.
    shape = SLOT_BYTES // size, *host.shape[1:]
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    def steps(slot: staging.Slot, start: int) -> staging.Steps:
        index = torch.from_numpy(there[start : start + count])
        buffer = slot.view(host.dtype, shape, strides)
        pinned, (dst, src) = buffer[: len(index)], (device, buffer)[::order]
        lists: Any = (here[start : start + count], np.arange(len(index)))[::order]

        def on_host() -> None:
            if upload and host.itemsize > 1 and size >= _WIDE_ELEMENTS * host.itemsize:
                torch.ops.aten.index.Tensor_out(host, [index], out=pinned)
            elif upload:
                torch.index_select(host, 0, index, out=pinned)
            else:
                host.index_copy_(0, index, pinned)

        return on_host, functools.partial(_copy_bytes, stream, dst, src, *lists)

    with selected(stream):
        return staging.pipeline(stream, range(0, len(here), count), steps, upload=upload)


def _bounced(route: BlockRoute, job: _Job) -> bool:
    """Gathers the blocks on the device, converts them there, and scatters them."""
    stream, dst, src, to, source = job
    dim = route.caches.dim
    if dst.is_conj() or src.is_conj():
        return _looped(route, job)
    block = math.prod(src.shape) // src.shape[dim] * max(dst.itemsize, src.itemsize)
    # A power of two, so that few shapes have to be planned.
    step = 1 << (max(1, min(len(to), _GATHER_BYTES // 4 // block)) - 1).bit_length()
    shape = *src.shape[:dim], step, *src.shape[dim + 1 :]
    with selected(stream):
        gathered, converted = (
            torch.empty(shape, dtype=side.dtype, device=stream.device) for side in (src, dst)
        )
        for start in range(0, len(to), step):
            written, read = to[start : start + step], source[start : start + step]
            places = np.arange(len(read))
            _copy_bytes(stream, gathered, src, places, read, dim)
            converted.narrow(dim, 0, len(read)).copy_(gathered.narrow(dim, 0, len(read)))
            _copy_bytes(stream, dst, converted, written, places, dim)
    return True


def _copy_bytes(
    stream: Stream,
    dst: torch.Tensor,
    src: torch.Tensor,
    to: Integers,
    source: Integers,
    dim: int = 0,
) -> None:
    """One step of a method that goes through a buffer."""
    caches = recall(of_caches, dst, src, dim)
    single = route_for(caches, stream._backend, dst, src, Content.BYTES)
    block_route(single, caches, len(to)).run(stream, dst, src, to, source)


_METHODS = {
    "bounced": _bounced,
    "kernel": _kernel,
    "batched": _batched,
    "looped": _looped,
    "staged": _staged,
    "torch": _torch,
}
