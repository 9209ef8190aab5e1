"""`copy_blocks`: moves scattered blocks of a paged cache."""

from __future__ import annotations

import torch

from devstreams._copies import checks
from devstreams._copies.blocks import indices
from devstreams._copies.blocks.caches import check_apart, of_caches
from devstreams._copies.blocks.indices import IndexLike
from devstreams._copies.blocks.routes import BlockRoute, block_route
from devstreams._copies.copy import CopyPlan, described
from devstreams._copies.routes import queue, recall, route_for
from devstreams._core.arguments import integer
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.observer import Indexed, Views
from devstreams._core.stream import Stream, StreamLike
from devstreams.backends.base import Integers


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

    The indices are lists, arrays or host tensors, and are read before the call returns. One that
    is out of range raises `IndexError`. A block that is written twice, or both read and written,
    raises `ValueError`. Order, lifetimes and the event that is returned are those of `copy`.
    `method` insists on one of the methods that `plan_copy_blocks` lists.
    """
    target, route, to, source = _prepare(dst, src, dst_index, src_index, dim, stream)
    if method is not None:
        route = route.insisting_on(method)
    if route.blocking or target._backend.is_host:
        # They are then read later, or bit by bit, and they could even lie within `dst`.
        to, source = to.copy(), source.copy()

    def touched() -> tuple[Views, Views]:
        axis = route.caches.dim
        return [Indexed(src, axis, source.copy())], [Indexed(dst, axis, to.copy())]

    return queue("copy_blocks", route, target, dst, src, stream is not None, (to, source), touched)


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
    """Which method `copy_blocks` would take, and whether it would block. It raises as that does."""
    _, route, _, _ = _prepare(dst, src, dst_index, src_index, dim, stream)
    return described(route)


def _prepare(
    dst: torch.Tensor,
    src: torch.Tensor,
    dst_index: object,
    src_index: object,
    dim: int,
    stream: StreamLike | None,
) -> tuple[Stream, BlockRoute, Integers, Integers]:
    caches = recall(of_caches, dst, src, integer("dim", dim))
    target = checks.stream_for(caches, dst, src, stream)
    content = checks.content_of(caches, target._backend, dst, src)
    to, source = indices.checked(dst_index, src_index, *caches.lengths)
    single = route_for(caches, target._backend, dst, src, content)
    if len(to) and checks.spans_meet(caches, dst, src):
        check_apart(caches, dst, src, to, source)
    return target, block_route(single, caches, len(to)), to, source
