"""`copy_blocks` for a cache that is a list of layers."""

from __future__ import annotations

import functools

import numpy as np
import torch

from devstreams._copies import checks
from devstreams._copies.blocks import device_indices, indices
from devstreams._copies.blocks.caches import check_apart, of_caches
from devstreams._copies.blocks.calls import queue_blocks, route_of
from devstreams._copies.blocks.routes import BlockRoute
from devstreams._copies.methods import dma, ranges
from devstreams._copies.nests import clashes, columns
from devstreams._copies.nests.pairs import Pairs
from devstreams._copies.planner import Content, Reach
from devstreams._copies.routes import recall
from devstreams._core.arguments import integer
from devstreams._core.containers import has_own_memory
from devstreams._core.event import Event
from devstreams._core.observer import Indexed, Views
from devstreams._core.sentries import sentry_of
from devstreams._core.stream import Stream, StreamLike
from devstreams._core.submit import submit
from devstreams._core.waiting import check_host_wait
from devstreams.backends.base import D2H, H2D, Integers

# Narrower rows, or more of them in a layer, move sooner by that layer's own route.
_LEAST_WIDTH, _MOST_ROWS = 512, 512
_DESCRIPTION = columns.shape_of, torch.Tensor.stride, columns.dtype_of, columns.device_of


def copy(
    pairs: Pairs, dst_index: object, src_index: object, dim: int, stream: StreamLike | None
) -> Event:
    if not pairs.dsts or pairs.wrappers:
        raise ValueError("dst and src must hold at least one cache each, and no wrapper subclass")
    pairs.check_writable()
    dim, ordered = integer("dim", dim), stream is not None
    on_device = device_indices.are_given(dst_index, src_index)
    lists = ((), ()) if on_device else (dst_index, src_index)
    if not on_device and _are_alike(pairs):
        target, (route,), to, source = _checked(pairs, 1, *lists, dim, stream)
        if (starts := _starts_if_together(target, pairs, route, to, source)) is not None:
            return _queue_together(target, pairs, route, starts, to, source, ordered)
    target, routes, to, source = _checked(pairs, len(pairs.dsts), *lists, dim, stream)
    spans = [(route.caches.dst_span, route.caches.src_span) for route in routes]
    starts = columns.integers(
        each.data_ptr() if has_own_memory(each) and each.numel() else 0
        for each in pairs.dsts + pairs.srcs
    )
    clashes.check_apart(pairs, starts, starts + np.array(spans).T.ravel(), paged=True)
    if on_device:
        return device_indices.queue(
            target,
            [*zip(routes, pairs.dsts, pairs.srcs, strict=True)],
            device_indices.checked(dst_index, src_index, target),
            ordered,
            lambda to, source: copy(pairs, to, source, dim, stream),
        )
    if any(route.blocking for route in routes):
        check_host_wait(target, None, target._capturing())
    to, source = to.copy(), source.copy()  # They could lie within the first layer.
    events = [
        queue_blocks(route, target, dst, src, to, source, ordered)
        for route, dst, src in zip(routes, pairs.dsts, pairs.srcs, strict=True)
    ]
    return events[-1]


def _checked(
    pairs: Pairs,
    layers: int,
    dst_index: object,
    src_index: object,
    dim: int,
    stream: StreamLike | None,
) -> tuple[Stream, list[BlockRoute], Integers, Integers]:
    """Checks the first `layers`, and gives their routes."""
    routes: list[BlockRoute] = []
    try:
        for dst, src in zip(pairs.dsts[:layers], pairs.srcs, strict=False):
            caches = recall(of_caches, dst, src, dim)
            if not routes or caches is not routes[-1].caches:
                stream = target = checks.stream_for(caches, dst, src, stream)
                if target._backend.is_host:
                    dst_index, src_index = indices.without_skipped(dst_index, src_index)
                to, source = indices.checked(dst_index, src_index, *caches.lengths)
            routes.append(route_of(caches, target, dst, src, to, source))
    except (TypeError, ValueError, IndexError) as error:
        raise pairs.located(error, len(routes)) from None
    return target, routes, to, source


def _are_alike(pairs: Pairs) -> bool:
    """Whether the layers differ only in their memory."""
    for side in (pairs.dsts, pairs.srcs):
        if not columns.are_dense(side).all() or any(each.is_nested for each in side):
            return False
        if any(len({*map(ask, side)}) > 1 for ask in _DESCRIPTION):
            return False
        if not columns.are_just_bytes(side, {side[0].dtype}).all():
            return False
    return True


def _starts_if_together(
    stream: Stream, pairs: Pairs, route: BlockRoute, to: Integers, source: Integers
) -> Integers | None:
    """Each destination's address and then each source's, if one launch can move all their rows."""
    plan, caches, limits = route.single.plan, route.caches, stream._backend.copy_engine.limits
    if not (
        plan.content is Content.BYTES
        and plan.kind in limits.kernel & limits.linear
        and plan.layout.width >= _LEAST_WIDTH
        and 0 < len(to) * plan.layout.rows <= _MOST_ROWS
    ):
        return None
    dst = columns.Column(pairs.dsts, caches.dst_span, stream)
    src = columns.Column(pairs.srcs, caches.src_span, stream)
    usable, host = (
        dst.are_addressable() & src.are_addressable(),
        {H2D: src, D2H: dst}.get(plan.kind),
    )
    if not usable.all() or (host and (host.reach(usable) != Reach.DIRECT).any()):
        return None
    # Layers whose two sides lie equally far apart overlap in the same way.
    distances = (src.addresses - dst.addresses).tolist() if caches.one_device else []
    for position in {distance: at for at, distance in enumerate(distances)}.values():
        with pairs.naming(position):
            check_apart(caches, pairs.dsts[position], pairs.srcs[position], to, source)
    starts = np.concatenate((dst.addresses, src.addresses))
    ends = np.concatenate((dst.addresses + caches.dst_span, src.addresses + caches.src_span))
    clashes.check_apart(pairs, starts, ends, paged=True)
    return starts


def _queue_together(
    stream: Stream,
    pairs: Pairs,
    route: BlockRoute,
    starts: Integers,
    to: Integers,
    source: Integers,
    ordered: bool,
) -> Event:
    (width, axes), kind, dim = route.plan.layout, route.plan.kind, route.caches.dim
    firsts = (
        np.add.outer(layers, index * step).ravel()
        for layers, index, step in zip(
            starts.reshape(2, -1), (to, source), route.caches.steps, strict=True
        )
    )
    dsts, srcs = dma.spread(axes, *firsts)
    work = functools.partial(
        ranges.send, stream, ranges.Ranges(kind, dsts, srcs, np.full(len(dsts), width))
    )
    for dst in pairs.dsts if kind == D2H else ():
        sentry_of(dst.untyped_storage()).written = True

    def touched() -> tuple[Views, Views]:
        reads = [Indexed(src, dim, source.copy()) for src in pairs.srcs]
        return reads, [Indexed(dst, dim, to.copy()) for dst in pairs.dsts]

    done = submit(
        stream, "copy_blocks", work, (*pairs.srcs,), (*pairs.dsts,),
        ordered=ordered, with_event=True, touched=touched,
    )  # fmt: skip
    assert done is not None
    return done
