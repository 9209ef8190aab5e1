"""`copy_blocks`: moves scattered blocks of a paged cache."""

from __future__ import annotations

import functools

import torch

from devstreams._copies import planner
from devstreams._copies.blocks import indices
from devstreams._copies.blocks.block_methods import BlockRoute, block_route
from devstreams._copies.blocks.caches import Caches, check_apart, of_caches
from devstreams._copies.blocks.indices import IndexLike
from devstreams._copies.checks import content_of, stream_for
from devstreams._copies.copy import CopyPlan, described
from devstreams._copies.geometry import check_dense, recall
from devstreams._copies.methods.runner import Work
from devstreams._copies.routes import Route, may_overlap, route_for
from devstreams._copies.shortcut import shortcut
from devstreams._core.arguments import integer
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.observer import Selection
from devstreams._core.stream import Stream, StreamLike
from devstreams._core.submit import queue
from devstreams.backends.base.copies import Integers


@eager
def copy_blocks(
    dst: torch.Tensor,
    src: torch.Tensor,
    dst_index: IndexLike,
    src_index: IndexLike,
    *,
    dim: int = 0,
    stream: StreamLike | None = None,
    method: str | None = None,
) -> Event:
    """Queues a copy of block `src_index[i]` along `dim` to block `dst_index[i]`, for every `i`.

    The indices are lists or host tensors, and are read before the call returns. `method` insists
    on one of the methods that `plan_copy_blocks` lists.
    """

    def refine(caches: Caches, single: Route) -> tuple[Route, Work]:
        to, source = indices.checked(dst_index, src_index, *caches.lengths)
        route = block_route(single, caches, len(to))
        return route, functools.partial(route.run, to, source)

    caches = recall(of_caches, dst, src, integer("dim", dim))
    if method is None and (done := shortcut(caches, dst, src, stream, refine)) is not None:
        return done
    target, route, to, source = _prepare(caches, dst, src, dst_index, src_index, stream, method)
    if route.deferred:
        to, source = to.copy(), source.copy()

    def touched() -> tuple[list[Selection], list[Selection]]:
        return [Selection(src, caches.dim, source.copy())], [Selection(dst, caches.dim, to.copy())]

    work = functools.partial(route.run, to, source)
    return queue("copy_blocks", route, work, target, dst, src, stream is not None, touched)


@eager
def plan_copy_blocks(
    dst: torch.Tensor,
    src: torch.Tensor,
    dst_index: IndexLike,
    src_index: IndexLike,
    *,
    dim: int = 0,
    stream: StreamLike | None = None,
) -> CopyPlan:
    """Which method `copy_blocks` would take, and whether it would block."""
    caches = recall(of_caches, dst, src, integer("dim", dim))
    return described(_prepare(caches, dst, src, dst_index, src_index, stream, None)[1].plan)


def _prepare(
    caches: Caches,
    dst: torch.Tensor,
    src: torch.Tensor,
    dst_index: object,
    src_index: object,
    stream: StreamLike | None,
    method: str | None,
) -> tuple[Stream, BlockRoute, Integers, Integers]:
    check_dense(dst, src)
    target = stream_for(caches, dst, src, stream)
    to, source = indices.checked(dst_index, src_index, *caches.lengths)
    single = route_for(caches, target._backend, dst, src, content_of(caches, dst, src))
    if may_overlap(caches, single, dst, src) and len(to):
        check_apart(dst, src, to, source, caches.dim)
    route = block_route(single, caches, len(to))
    if method is not None:
        plan = planner.forced(route.plan, method, target._backend.name)
        route = BlockRoute(single, caches, plan, len(to))
    return target, route, to, source
