"""The quick way for a copy of plain bytes with a device, if it is flat or like an earlier one.

A small copy is all set-up. This takes the steps of `route_for` and `queue` in one function, in two
thirds of their time. Whatever is unusual or wrong, it leaves to them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
from torch._C import _are_functorch_transforms_active, _increment_version
from torch.autograd import forward_ad

from devstreams._copies.checks import is_plain
from devstreams._copies.geometry import Geometry
from devstreams._copies.layout import WIDEST_WORD
from devstreams._copies.methods.runner import Work
from devstreams._copies.routes import Route, flat_route
from devstreams._core import registry
from devstreams._core.event import Event
from devstreams._core.lifetime import protect
from devstreams._core.monitor import monitor
from devstreams._core.observer import observers
from devstreams._core.selection import order_after_current
from devstreams._core.stream import Stream
from devstreams.backends.base.copies import D2D, D2H, H2D

G = TypeVar("G", bound=Geometry)


def shortcut(
    known: G,
    dst: torch.Tensor,
    src: torch.Tensor,
    stream: object,
    refine: Callable[[G, Route], tuple[Route, Work]] | None = None,
) -> Event | None:
    """None if nothing was done. `refine` may raise, or gives the route and the work to run."""
    if (
        not (known.shortcuts or known.flat)
        or observers
        or ((dst.requires_grad or src.requires_grad) and torch.is_grad_enabled())
        or (dst.is_inference() and not torch.is_inference_mode_enabled())
        or dst.is_neg()
        or src.is_neg()
        or forward_ad._current_level >= 0
        or _are_functorch_transforms_active()
    ):
        return None
    try:
        to, source = dst.data_ptr(), src.data_ptr()
    except RuntimeError:
        return None
    kind, written, read = known.kind, dst.untyped_storage(), src.untyped_storage()
    dst_start: int = dst.storage_offset() * known.dst_size  # type: ignore[assignment]
    src_start: int = src.storage_offset() * known.src_size  # type: ignore[assignment]
    if (
        dst_start + known.dst_span > written.nbytes()
        or src_start + known.src_span > read.nbytes()
        or to == dst_start  # A storage at address 0 is a stand-in.
        or source == src_start
        or (kind == D2D and -known.src_span < source - to < known.dst_span)
    ):
        return None
    backend = registry.default
    if backend is None or backend.device_type != known.device_type:
        backend = registry.named(known.device_type)
    reachable = kind == D2D or backend.is_pinned(src if kind == H2D else dst)
    offsets = (to | source | dst_start | src_start | known.offsets) % WIDEST_WORD
    facts = backend, reachable, offsets & -offsets or WIDEST_WORD
    route = known.shortcuts.get(facts)
    if route is None:
        if not (known.flat and reachable) or (route := flat_route(known, backend)) is None:
            return None
        known.shortcuts[facts] = route
    engine = route.engine
    if engine.is_plain is not None and not (is_plain(engine, dst) and is_plain(engine, src)):
        return None

    if stream is None:
        key = backend.get_stream(known.device_index)
        target = backend.streams.get(key) or backend.stream_for(key)
    elif (
        not route.blocks
        and isinstance(stream, Stream)
        and stream._backend is backend
        and stream._key[1] == known.device_index
    ):
        target = stream
    else:
        return None
    send, work = route.send, route.run
    if refine is not None:
        send, (route, work) = None, refine(known, route)
    if stream is not None:
        order_after_current(target)
    try:
        if send is None or not send(target, to, source):
            work(target, dst, src)
        _increment_version((dst,))
        if kind == D2H and route.blocks:
            return backend.event_class._past(target)  # It has arrived.
        done = backend.event_class._after(target)
        # The host's side, and an imported storage, are unknown to the allocator.
        if kind != D2H and backend.owns(written):
            engine.record_stream(dst, target)
        elif not done._captured:
            monitor.hold(done, written, route.sweeps)
        if kind != H2D and backend.owns(read):
            engine.record_stream(src, target)
        elif (route.holds_host or kind != H2D) and not done._captured:
            monitor.hold(done, read, route.sweeps)
    except BaseException:
        _increment_version((dst,))
        protect(target, (dst, src))  # Ctrl-C can come when some of the work has been queued.
        raise
    return done
