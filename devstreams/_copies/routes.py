"""From two tensors to a `Route`: a plan that is ready to run on one backend.

This holds the copies' one cache. A small copy is all set-up, so what two tensors' descriptions
decide is kept in a `Geometry`, and each of its routes is kept there too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from devstreams._copies import checks, gradients, peers, planner
from devstreams._copies.geometry import Geometry, Side, of_layout, of_views
from devstreams._copies.methods.runner import Route
from devstreams._copies.planner import Content, Reach
from devstreams._core import private
from devstreams._core.containers import has_own_memory
from devstreams._core.event import Event
from devstreams._core.observer import Views
from devstreams._core.sentries import sentry_of
from devstreams._core.stream import Stream, StreamLike
from devstreams._core.strides import WIDEST_WORD, Footprint
from devstreams._core.submit import submit
from devstreams._core.waiting import check_host_wait
from devstreams.backends.base import D2D, D2H, H2D, Backend

G = TypeVar("G", bound=Geometry)

_BYTES, _OPAQUE, _TRACKED = Content.BYTES, Content.OPAQUE, Content.TRACKED
_DIRECT = Reach.DIRECT
_MOST_KNOWN = 4096

_known: dict[tuple[object, ...], Any] = {}


def recall(make: Callable[..., G], dst: torch.Tensor, src: torch.Tensor, *details: object) -> G:
    """`make` of the two tensors' `Side`s and the `details`, worked out once for each."""
    try:  # The strides come first, since that use gives a `Pending` tensor its own type back.
        written = dst.stride(), type(dst), dst.shape, dst.dtype, dst.device
        read = src.stride(), type(src), src.shape, src.dtype, src.device
    except (AttributeError, RuntimeError):
        checks.check_dense(dst, src)
        raise
    found: G | None = _known.get(key := (make, written, read, details))
    if found is None:
        checks.check_dense(dst, src)
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        found = _known[key] = make(Side(*written), Side(*read), *details)
    return found


def route_for(
    geometry: Geometry,
    backend: Backend,
    dst: torch.Tensor,
    src: torch.Tensor,
    content: Content,
    method: str | None = None,
) -> Route:
    """Refuses a side that reaches outside its storage, and a `method` that cannot do the copy."""
    offsets = -1
    if content is not _TRACKED or (has_own_memory(dst) and has_own_memory(src)):
        offsets = WIDEST_WORD | geometry.offsets
        offsets |= checks.check_range("dst", dst, geometry.dst_size, geometry.dst_span)
        offsets |= checks.check_range("src", src, geometry.src_size, geometry.src_span)
    if offsets < 0:
        checks.check_dense(dst, src)  # A sparse tensor can have the description of a dense one.
        content = _TRACKED
    kind, alignment = geometry.kind, offsets & -offsets
    if kind == D2D:
        direct = geometry.one_device or backend.copy_engine.limits.peers
        reach = _DIRECT if direct else Reach.PAGEABLE
    elif content >= _OPAQUE and not (
        content is _TRACKED and offsets > 0 and _is_flat(geometry, dst, src)
    ):
        reach = Reach.PAGEABLE
    elif kind == H2D:
        reach = checks.reach_of(backend, src, geometry.src_span)
    else:
        reach = checks.reach_of(backend, dst, geometry.dst_span)
        if kind != D2H:
            reach = max(reach, checks.reach_of(backend, src, geometry.src_span))
    threads = 0 if reach is _DIRECT else torch.get_num_threads()
    route: Route | None = geometry.routes.get(
        facts := (backend, content, reach, alignment, threads)
    )
    if route is None:
        reach = reach if geometry.layout.width or kind == D2D or content is _TRACKED else _DIRECT
        limits = backend.copy_engine.limits
        plan = planner.plan(geometry.layout, kind, alignment, content, limits, reach, threads)
        itemsize = None if geometry.anchors and content is _BYTES else geometry.dst_size
        route = geometry.routes[facts] = Route(backend, plan, itemsize, _copy_part)
    return route if method is None else route.insisting_on(method)


def route_between(
    dst: torch.Tensor, src: torch.Tensor, stream: StreamLike | None, method: str | None = None
) -> tuple[Stream, Route]:
    """Checks `dst.copy_(src)`, and finds its stream and its route."""
    geometry = recall(of_views, dst, src)
    target = checks.stream_for(geometry, dst, src, stream)
    content = checks.content_of(geometry, target._backend, dst, src)
    route = route_for(geometry, target._backend, dst, src, content, method)
    if geometry.one_device and checks.spans_meet(geometry, dst, src):
        same = dst.data_ptr() == src.data_ptr() and all(
            axis.dst == axis.src for axis in geometry.layout.axes
        )
        if same and route.plan.content is Content.BYTES:  # `x.copy_(x)` does nothing.
            route = route.emptied()
        elif not (same and dst.dtype == src.dtype) and _meet(dst, src):
            raise ValueError("dst and src overlap: copy from a clone of src")
    return target, route.on(target)


def _meet(dst: torch.Tensor, src: torch.Tensor) -> bool:
    return Footprint.in_memory(dst).meets(Footprint.in_memory(src))


def _is_flat(geometry: Geometry, dst: torch.Tensor, src: torch.Tensor) -> bool:
    """Whether `copy_` would queue one transfer, and leave the host nothing to do."""
    lazy = any(side.is_conj() or side.is_neg() or side.is_quantized for side in (dst, src))
    return not (lazy or geometry.layout.axes) and dst.dtype is src.dtype


def _copy_part(
    stream: Stream,
    dst: torch.Tensor,
    src: torch.Tensor,
    make: Callable[..., Geometry] = of_views,
    *details: object,
) -> None:
    """One step of a method that goes through a buffer."""
    geometry, backend = recall(make, dst, src, *details), stream._backend
    content = _BYTES if make is of_layout else checks.content_of(geometry, backend, dst, src)
    route = route_for(geometry, backend, dst, src, content).on(stream)
    (route.unbounced if make is of_layout else route).run(stream, dst, src)


def queue(
    name: str,
    route: Route,
    stream: Stream,
    dst: torch.Tensor,
    src: torch.Tensor,
    ordered: bool,
    indices: tuple[object, ...] = (),
    touched: Callable[[], tuple[Views, Views]] | None = None,
) -> Event:
    """Submits a copy that has been checked. `ordered` is whether `stream=` was given."""
    if route.blocking:  # Before the ordering, which would draw the stream into a capture.
        check_host_wait(stream, None, stream._capturing())
    if route.plan.kind == D2H and not route.blocking:
        sentry_of(dst.untyped_storage()).written = True
    elif route.tracked and route.plan.kind == H2D and not route.blocking:
        _await_downloads(src)
    if stream._backend.is_host and not route.tracked:
        # It may run later. These keep today's shapes and storages, and have their own counters.
        work = functools.partial(_run_later, route, stream._shared, dst.data, src.data, *indices)
    else:
        work = functools.partial(route.run, stream, dst, src, *indices)
    hand_in: Callable[..., Event | None] = submit
    if ordered and route.plan.kind == D2D and dst.device != src.device:
        hand_in = peers.submit_with_partner
    done = hand_in(
        stream, name, work, (src,), (dst,),
        ordered=ordered, with_event=True, inline=route.tracked, touched=touched,
    )  # fmt: skip
    assert done is not None
    if ordered and route.tracked:
        gradients.refuse_if_unordered(stream, dst)
    return done


def _await_downloads(host: torch.Tensor) -> None:
    """A subclass may read the host's side at once, which an earlier copy may still be filling."""
    sentry = sentry_of(host.untyped_storage())
    if sentry.written:
        sentry.wait_for_work()


def _run_later(route: Route, *arguments: Any) -> None:
    with private.inference_mode(True):  # The only mode in which every tensor can be written.
        route.run(*arguments)
