"""`copy_blocks`: moves scattered blocks of a paged cache."""

from __future__ import annotations

import torch

from devstreams._copies.blocks import device_indices, layers
from devstreams._copies.blocks.calls import checked_route, queue_blocks
from devstreams._copies.blocks.indices import IndexLike
from devstreams._copies.blocks.routes import block_route
from devstreams._copies.copy import CopyPlan, described
from devstreams._copies.nests.pairs import Nest, Pairs
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.stream import StreamLike


@eager
def copy_blocks(
    dst: Nest,
    src: Nest,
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

    `dst` and `src` may also be two lists of layers, or any nests. Each pair gets the same indices.

    Both indices may also be on the device. They are then read in stream order, and so anew at each
    replay of a graph. There -1 skips an entry. Any other bad entry moves nothing, and raises
    `IndexError` when the host next waits for the event.
    """
    if not isinstance(dst, torch.Tensor) or device_indices.are_given(dst_index, src_index):
        if method is not None:
            raise ValueError("method is for one pair of tensors and host indices")
        return layers.copy(Pairs(dst, src), dst_index, src_index, dim, stream)
    target, route, to, source = checked_route(dst, src, dst_index, src_index, dim, stream)
    if method is not None:
        route = route.insisting_on(method)
    return queue_blocks(route, target, dst, src, to, source, stream is not None)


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
    if device_indices.are_given(dst_index, src_index):
        target, route, _, _ = checked_route(dst, src, (), (), dim, stream)
        count = len(device_indices.checked(dst_index, src_index, target)[0])
        route = block_route(route.single, route.caches, count)
        if device_indices.takes_the_kernel(target, route, dst, src):
            return CopyPlan("kernel", False, ())
        return CopyPlan(route.plan.methods[0], count > 0, ())
    _, route, _, _ = checked_route(dst, src, dst_index, src_index, dim, stream)
    return described(route)
