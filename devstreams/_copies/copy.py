"""`copy`: what `Tensor.copy_` gives, by the fastest method, ordered and safe from reuse."""

from __future__ import annotations

from typing import NamedTuple

import torch

from devstreams._copies.methods.runner import Route
from devstreams._copies.nests.batch import Batch, stream_for
from devstreams._copies.nests.pairs import Nest, Pairs
from devstreams._copies.routes import queue, route_between
from devstreams._copies.wrappers import Pair, inner_pairs
from devstreams._core import private
from devstreams._core.containers import PLAIN
from devstreams._core.eager import eager
from devstreams._core.event import Event
from devstreams._core.stream import StreamLike


class CopyPlan(NamedTuple):
    """How a copy would be done. `plan_copy` and `plan_copy_blocks` return one.

    `method` is the one that would run. `blocks` is whether the call would wait for the stream, and
    so could not be captured in a graph. `alternatives` are the other methods, best first.
    """

    method: str
    blocks: bool
    alternatives: tuple[str, ...]


def described(route: Route) -> CopyPlan:
    best, *others = route.plan.methods
    return CopyPlan(best, route.blocking, tuple(others))


@eager
def copy(
    dst: Nest,
    src: Nest,
    *,
    stream: StreamLike | None = None,
    method: str | None = None,
) -> Event:
    """Queues `dst.copy_(src)` by the fastest method, and returns the event that marks its end.

    With `stream`, it runs there after the work on the current stream. Without, it runs on the
    current stream of the tensors' device. Either tensor may be dropped at once, but wait for the
    event before you read `dst` or write `src`. With pinned memory the host does not wait, and with
    pageable memory it does. `method` insists on one of those that `plan_copy` lists.

    A `dst` that overlaps itself or `src` raises `ValueError`, and nothing is written.

    `dst` and `src` may also be two nests: containers of one structure, whose tensors have the same
    shapes. Mappings are paired by key. If any pair is bad, nothing moves, and the error says where.
    """
    if type(dst) not in PLAIN:
        if not isinstance(dst, torch.Tensor):
            return _copy_nests(dst, src, stream, method)
        if pairs := inner_pairs(dst, src):
            return _copy_inside(dst, pairs, stream, method)
    target, route = route_between(dst, src, stream, method)
    return queue("copy", route, target, dst, src, stream is not None)


@eager
def plan_copy(
    dst: torch.Tensor, src: torch.Tensor, *, stream: StreamLike | None = None
) -> CopyPlan:
    """Which method `copy` would take, and whether it would block. It raises what `copy` would."""
    routes = [route_between(*pair, stream, None) for pair in inner_pairs(dst, src) or [(dst, src)]]
    return described(max((route for _, route in routes), key=lambda route: route.blocking))


def _copy_nests(dst: Nest, src: Nest, stream: StreamLike | None, method: str | None) -> Event:
    pairs = Pairs(dst, src)
    if method is not None:
        raise ValueError("method is for one pair of tensors, and not for nests")
    target = stream_for(pairs, stream)
    return Batch(pairs, target).queue(target, stream is not None)


def _copy_inside(
    wrapper: torch.Tensor, pairs: list[Pair], stream: StreamLike | None, method: str | None
) -> Event:
    prepared = [(*route_between(*pair, stream, method), *pair) for pair in pairs]
    private.increment_version((wrapper,))
    events = [
        queue("copy", route, target, dst, src, stream is not None)
        for target, route, dst, src in prepared
    ]
    for event in events[:-1]:  # The tensors of one wrapper can be on the host and on a device.
        if event.device != events[-1].device:
            event.synchronize()
    return events[-1]
