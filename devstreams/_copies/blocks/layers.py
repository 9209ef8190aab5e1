"""`copy_blocks` for a cache that is a list of layers."""

from __future__ import annotations

import functools

import numpy as np

from devstreams._copies import checks
from devstreams._copies.blocks import device_indices, indices
from devstreams._copies.blocks.caches import of_caches
from devstreams._copies.blocks.calls import queue_blocks, route_of
from devstreams._copies.blocks.routes import BlockRoute
from devstreams._copies.methods import dma, ranges
from devstreams._copies.nests import clashes, flat
from devstreams._copies.nests.pairs import Pairs
from devstreams._copies.planner import Content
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


def copy(
    pairs: Pairs, dst_index: object, src_index: object, dim: int, stream: StreamLike | None
) -> Event:
    if not pairs.dsts or pairs.wrappers:
        raise ValueError("dst and src must hold at least one cache each, and no wrapper subclass")
    pairs.check_writable()
    on_device = device_indices.are_given(dst_index, src_index)
    lists = ((), ()) if on_device else (dst_index, src_index)
    target, routes, to, source = _checked(pairs, *lists, integer("dim", dim), stream)
    spans = [(route.caches.dst_span, route.caches.src_span) for route in routes]
    starts = flat.integers(
        each.data_ptr() if has_own_memory(each) and each.numel() else 0
        for each in pairs.dsts + pairs.srcs
    )
    if len(routes) > 1:
        clashes.check_apart(pairs, starts, starts + np.array(spans).T.ravel())
    if on_device:
        return device_indices.queue(
            target,
            [*zip(routes, pairs.dsts, pairs.srcs, strict=True)],
            device_indices.checked(dst_index, src_index, target),
            stream is not None,
            lambda to, source: copy(pairs, to, source, dim, stream),
        )
    if _go_together(target, pairs, routes, len(to)):
        return _queue_together(target, pairs, routes[0], starts, to, source, stream is not None)
    if any(route.blocking for route in routes):
        check_host_wait(target, None, target._capturing())
    to, source = to.copy(), source.copy()  # They could lie within the first layer.
    events = [
        queue_blocks(route, target, dst, src, to, source, stream is not None)
        for route, dst, src in zip(routes, pairs.dsts, pairs.srcs, strict=True)
    ]
    return events[-1]


def _checked(
    pairs: Pairs, dst_index: object, src_index: object, dim: int, stream: StreamLike | None
) -> tuple[Stream, list[BlockRoute], Integers, Integers]:
    routes: list[BlockRoute] = []
    try:
        for dst, src in zip(pairs.dsts, pairs.srcs, strict=True):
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


def _go_together(stream: Stream, pairs: Pairs, routes: list[BlockRoute], count: int) -> bool:
    """Whether one launch can move all rows of all layers."""
    plan, limits = routes[0].single.plan, stream._backend.copy_engine.limits
    if not (
        all(route.caches is routes[0].caches and not route.blocking for route in routes)
        and all(route.plan.content is Content.BYTES for route in routes)
        and plan.kind in limits.kernel & limits.linear
        and plan.layout.width >= _LEAST_WIDTH
        and 0 < count * plan.layout.rows <= _MOST_ROWS
    ):
        return False
    hosts = {H2D: pairs.srcs, D2H: pairs.dsts}.get(plan.kind, ())
    return all(flat.is_mapped(stream, tensor) for tensor in hosts)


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
