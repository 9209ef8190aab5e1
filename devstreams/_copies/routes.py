"""From two tensors to a `Route`: a plan that is ready to run on one engine."""

from __future__ import annotations

from collections.abc import Callable

import torch

from devstreams._copies import checks, planner
from devstreams._copies.geometry import Geometry
from devstreams._copies.layout import WIDEST_WORD
from devstreams._copies.methods import runner as methods
from devstreams._copies.methods.dma import Send
from devstreams._copies.planner import Content, Plan
from devstreams._core.lifetime import SWEEP_BYTES
from devstreams.backends.base.backend import Backend
from devstreams.backends.base.copies import D2D, D2H, H2D, CopyEngine

_BYTES, _OPAQUE, _TRACKED = Content.BYTES, Content.OPAQUE, Content.TRACKED


class Route:
    """What does not vary from call to call is worked out here, since a small copy is all set-up."""

    def __init__(
        self,
        engine: CopyEngine,
        plan: Plan,
        run: Callable[..., None],
        nbytes: int,
        send: Send | None = None,
    ) -> None:
        self.engine, self.plan, self.run = engine, plan, run
        self.kind, self.blocks, first = plan.kind, plan.blocks, plan.methods[0]
        #: Whether the device may use the host's side after the call. A driver does not promise to
        #: be done with pageable memory, and is not where only part of a storage is pinned. A
        #: download that has waited for the stream waits for its own end too.
        self.holds_host = plan.reachable or (
            self.kind == H2D
            and first != "staged"
            and (first != "torch" or methods.is_queued(engine, plan))
        )
        #: What `run` tries first, if that needs no tensors and no wait, and is seldom refused.
        self.send = None if plan.blocks or first == "batched" else send
        self.tracked = plan.content is _TRACKED
        #: Whether the stream's worker runs it, and not the calling thread.
        self.deferred = engine.defer is not None and not self.tracked
        #: `protect` would go by the size of the storage, and sweep for each small slice of it.
        self.sweeps = nbytes >= SWEEP_BYTES


def route_of(engine: CopyEngine, plan: Plan, geometry: Geometry) -> Route:
    run = methods.bind(engine, plan, None if geometry.anchors else geometry.dst_size)
    return Route(engine, plan, run, plan.layout.nbytes, methods.sender(engine, plan))


def flat_route(geometry: Geometry, backend: Backend) -> Route | None:
    """What the planner would choose for a flat copy of memory that the device can reach."""
    engine = backend.copy_engine()
    if geometry.kind not in engine.limits.linear:
        return None
    plan = Plan(("contiguous",), frozenset(), geometry.layout, geometry.kind, 1, _BYTES)
    return route_of(engine, plan, geometry)


def route_for(
    geometry: Geometry, backend: Backend, dst: torch.Tensor, src: torch.Tensor, content: Content
) -> Route:
    """Refuses a side that reaches outside its storage."""
    offsets = 1
    if content is not _TRACKED or (checks.has_own_memory(dst) and checks.has_own_memory(src)):
        dst_start = checks.check_range("dst", dst, geometry.dst_span)
        src_start = checks.check_range("src", src, geometry.src_span)
        offsets = dst.data_ptr() | src.data_ptr() | dst_start | src_start | geometry.offsets
        offsets |= WIDEST_WORD
    engine = backend.copy_engine()
    if engine.is_plain is not None and content < _OPAQUE:
        plain = checks.is_plain(engine, dst) and checks.is_plain(engine, src)
        content = content if plain else _OPAQUE
    kind = geometry.kind
    if kind == D2D:
        reachable = geometry.one_device or engine.limits.peers
    elif content >= _OPAQUE:
        reachable = False
    else:
        if content is not _BYTES:  # Of a conjugate view, torch would make a pageable copy and ask.
            dst, src = (side.conj() if side.is_conj() else side for side in (dst, src))
        reachable = (kind == H2D or backend.is_pinned(dst)) and (
            kind == D2H or backend.is_pinned(src)
        )
    key = engine, content, reachable, offsets & -offsets
    route = geometry.routes.get(key)
    if route is None:
        layout = geometry.layout
        reachable = reachable or (kind != D2D and not layout.width)
        plan = planner.plan(layout, kind, key[-1], content, engine.limits, reachable=reachable)
        route = geometry.routes[key] = route_of(engine, plan, geometry)
        if geometry.allows_shortcut(content):
            geometry.shortcuts[backend, reachable, key[-1]] = route
    return route


def may_overlap(geometry: Geometry, route: Route, dst: torch.Tensor, src: torch.Tensor) -> bool:
    """Whether the two sides' spans meet, which is quick to tell."""
    if not geometry.one_device:
        return False
    if route.tracked and not (checks.has_own_memory(dst) and checks.has_own_memory(src)):
        return False
    return -geometry.src_span < src.data_ptr() - dst.data_ptr() < geometry.dst_span
