"""Checks and queues a copy of blocks between one pair of caches."""

from __future__ import annotations

import torch

from devstreams._copies import checks
from devstreams._copies.blocks import indices
from devstreams._copies.blocks.caches import Caches, check_apart, of_caches
from devstreams._copies.blocks.routes import BlockRoute, block_route
from devstreams._copies.routes import queue, recall, route_for
from devstreams._core.arguments import integer
from devstreams._core.event import Event
from devstreams._core.observer import Indexed, Views
from devstreams._core.stream import Stream, StreamLike
from devstreams.backends.base import Integers


def checked_route(
    dst: torch.Tensor,
    src: torch.Tensor,
    dst_index: object,
    src_index: object,
    dim: int,
    stream: StreamLike | None,
) -> tuple[Stream, BlockRoute, Integers, Integers]:
    caches = recall(of_caches, dst, src, integer("dim", dim))
    target = checks.stream_for(caches, dst, src, stream)
    if target._backend.is_host:
        dst_index, src_index = indices.without_skipped(dst_index, src_index)
    to, source = indices.checked(dst_index, src_index, *caches.lengths)
    return target, route_of(caches, target, dst, src, to, source), to, source


def route_of(
    caches: Caches,
    stream: Stream,
    dst: torch.Tensor,
    src: torch.Tensor,
    to: Integers,
    source: Integers,
) -> BlockRoute:
    """For indices that have been checked against the lengths of these caches."""
    content = checks.content_of(caches, stream._backend, dst, src)
    single = route_for(caches, stream._backend, dst, src, content)
    if len(to):
        check_apart(caches, dst, src, to, source)
    return block_route(single, caches, len(to)).on(stream, len(to))


def queue_blocks(
    route: BlockRoute,
    target: Stream,
    dst: torch.Tensor,
    src: torch.Tensor,
    to: Integers,
    source: Integers,
    ordered: bool,
) -> Event:
    if route.blocking or target._backend.is_host:
        # They are then read later, or bit by bit, and they could even lie within `dst`.
        to, source = to.copy(), source.copy()

    def touched() -> tuple[Views, Views]:
        axis = route.caches.dim
        return [Indexed(src, axis, source.copy())], [Indexed(dst, axis, to.copy())]

    return queue("copy_blocks", route, target, dst, src, ordered, (to, source), touched)
