"""`copy`: what `Tensor.copy_` gives, by the fastest method, ordered and safe from reuse."""

from __future__ import annotations

from typing import NamedTuple

import torch

from devstreams._copies import planner
from devstreams._copies.checks import content_of, stream_for
from devstreams._copies.geometry import Geometry, check_dense, of_views, recall
from devstreams._copies.layout import Layout
from devstreams._copies.planner import Content, Plan
from devstreams._copies.routes import Route, may_overlap, route_for, route_of
from devstreams._copies.shortcut import shortcut
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.stream import Stream, StreamLike
from devstreams._core.strides import Footprint
from devstreams._core.submit import queue


class CopyPlan(NamedTuple):
    """How a copy would be done."""

    method: str
    #: Whether the call would wait for the stream, and so could not be captured in a graph.
    blocks: bool
    #: The other methods that can do it, best first.
    alternatives: tuple[str, ...]


def described(plan: Plan) -> CopyPlan:
    return CopyPlan(plan.methods[0], plan.blocks, plan.methods[1:])


@eager
def copy(
    dst: torch.Tensor,
    src: torch.Tensor,
    *,
    stream: StreamLike | None = None,
    method: str | None = None,
) -> Event:
    """Queues `dst.copy_(src)` on `stream`, and returns the event that marks its end.

    It runs after the work on the current stream, and either tensor may be dropped at once.
    `method` insists on one of the methods that `plan_copy` lists.
    """
    geometry = recall(of_views, dst, src)
    if method is None and (done := shortcut(geometry, dst, src, stream)) is not None:
        return done
    target, route = _prepare(geometry, dst, src, stream, method)
    return queue("copy", route, route.run, target, dst, src, stream is not None)


@eager
def plan_copy(
    dst: torch.Tensor, src: torch.Tensor, *, stream: StreamLike | None = None
) -> CopyPlan:
    """Which method `copy` would take, and whether it would block. It raises what `copy` would."""
    return described(_prepare(recall(of_views, dst, src), dst, src, stream, None)[1].plan)


def _prepare(
    geometry: Geometry,
    dst: torch.Tensor,
    src: torch.Tensor,
    stream: StreamLike | None,
    method: str | None,
) -> tuple[Stream, Route]:
    check_dense(dst, src)
    target = stream_for(geometry, dst, src, stream)
    route = route_for(geometry, target._backend, dst, src, content_of(geometry, dst, src))
    if method is not None:
        route = route_of(
            route.engine, planner.forced(route.plan, method, target._backend.name), geometry
        )
    if may_overlap(geometry, route, dst, src):
        written, read = Footprint.of(dst), Footprint.of(src)
        if written == read and route.plan.content is Content.BYTES:  # `x.copy_(x)` does nothing.
            route = route_of(route.engine, route.plan._replace(layout=Layout(0)), geometry)
        elif (written != read or dst.dtype != src.dtype) and written.meets(read):
            raise ValueError("dst and src overlap: copy from a clone of src")
    return target, route
