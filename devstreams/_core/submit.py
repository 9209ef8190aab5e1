"""The steps around every copy: ordering, the observers, the version counter and lifetime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch._C import _increment_version, _InferenceMode

from devstreams._copies.checks import has_own_memory
from devstreams._copies.methods.runner import Work
from devstreams._copies.routes import Route
from devstreams._core.containers import unnest
from devstreams._core.event import Event
from devstreams._core.lifetime import hold, protect
from devstreams._core.monitor import monitor
from devstreams._core.observer import Selection, observers
from devstreams._core.selection import order_after_current
from devstreams._core.stream import Stream
from devstreams._core.waiting import check_host_wait
from devstreams.backends.base.copies import D2D, H2D, H2H

Views: TypeAlias = Sequence[torch.Tensor | Selection]
#: Gives the views that a copy reads, and those that it writes. Only observers need them.
Touched: TypeAlias = Callable[[], tuple[Views, Views]]


def queue(
    name: str,
    route: Route,
    work: Work,
    stream: Stream,
    dst: torch.Tensor,
    src: torch.Tensor,
    ordered: bool,
    touched: Touched | None = None,
) -> Event:
    """Runs `work` for a copy that has been checked. `ordered` is whether `stream=` was given."""
    if ordered:
        if route.blocks:  # Before the ordering, which would draw the stream into a capture.
            check_host_wait(stream, None, stream._capturing())
        order_after_current(stream)
    if observers:
        reads, writes = ((src,), (dst,)) if touched is None else touched()
        for observer in observers:
            observer.began(stream, name, reads, writes)
    try:
        try:
            if route.plan.layout.width or route.tracked:
                if route.deferred:
                    _defer(route, work, stream, dst, src)
                else:
                    work(stream, dst, src)
        finally:
            if not route.tracked:
                _increment_version((dst,))
            if observers:
                for observer in observers:
                    observer.ended(stream)
        done, kind = stream._backend.event_class._after(stream), route.kind
        if route.tracked or kind == H2H:
            if not route.deferred:
                _keep(stream, dst, src, done)
        elif kind == D2D:
            protect(stream, (dst, src), done)
        else:
            host, device = (src, dst) if kind == H2D else (dst, src)
            protect(stream, (device,), done)
            if route.holds_host and not done._captured:
                monitor.hold(done, host.untyped_storage(), route.sweeps)
    except BaseException:
        _keep(stream, dst, src)  # Ctrl-C can come when some of the work has been queued.
        raise
    if observers:
        for observer in observers:
            observer.recorded(stream, done)
    return done


def _keep(stream: Stream, dst: torch.Tensor, src: torch.Tensor, done: Event | None = None) -> None:
    parts = unnest((dst, src))[0]
    protect(stream, [part for part in parts if has_own_memory(part)], done)
    if wrappers := [part for part in parts if not has_own_memory(part)]:
        hold(stream, wrappers, done)


def _defer(route: Route, work: Work, stream: Stream, dst: torch.Tensor, src: torch.Tensor) -> None:
    # These keep today's shapes and storages, and do not share the version counter.
    to, source = dst.data, src.data
    stream = stream._shared  # A task that held the owner would keep the queue from being recycled.

    def task() -> None:
        with _InferenceMode(True):  # The only mode in which every tensor can be written.
            work(stream, to, source)

    assert route.engine.defer is not None
    route.engine.defer(stream, task, (to, source))
