"""`Batch`: the copies between two nests, all checked before any is queued."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch

from devstreams._copies import checks
from devstreams._copies.geometry import of_views
from devstreams._copies.methods import ranges
from devstreams._copies.methods.runner import Route
from devstreams._copies.nests import flat
from devstreams._copies.nests.clashes import check_apart, view_of
from devstreams._copies.nests.columns import integers, shape_of
from devstreams._copies.nests.flat import FlatGroup
from devstreams._copies.nests.pairs import Pairs
from devstreams._copies.planner import Content
from devstreams._copies.routes import queue, recall, route_between
from devstreams._core import private
from devstreams._core.containers import has_own_memory
from devstreams._core.event import Event
from devstreams._core.selection import current_stream, order_after_current
from devstreams._core.sentries import sentry_of
from devstreams._core.standing import Standing
from devstreams._core.stream import Stream, StreamLike, as_stream
from devstreams._core.strides import Footprint
from devstreams._core.submit import submit
from devstreams._core.waiting import check_host_wait
from devstreams.backends.base import D2H, H2D

#: Queues a part of a batch, given whether to order it after the current stream.
_Step: TypeAlias = Callable[[bool], Event]

# Up to this many pairs are copied singly sooner than they are sorted into groups.
_FEW = 4


def stream_for(pairs: Pairs, stream: StreamLike | None) -> Stream:
    """The one stream for all pairs: that of the first which is not between two host tensors."""
    if not pairs.dsts:
        return current_stream() if stream is None else as_stream(stream)
    both = enumerate(zip(pairs.dsts, pairs.srcs, strict=True))
    first = next((at for at, (dst, src) in both if not (dst.is_cpu and src.is_cpu)), 0)
    dst, src = pairs.dsts[first], pairs.srcs[first]
    with pairs.naming(first):
        return checks.stream_for(recall(of_views, dst, src), dst, src, stream)


def _check_shapes(pairs: Pairs) -> None:
    with contextlib.suppress(RuntimeError):  # A nested tensor has none.
        if all(map(operator.eq, map(shape_of, pairs.dsts), map(shape_of, pairs.srcs))):
            return
    for position, (dst, src) in enumerate(zip(pairs.dsts, pairs.srcs, strict=True)):
        with pairs.naming(position):
            checks.check_dense(dst, src)
            if dst.shape != src.shape:
                raise ValueError(f"dst has shape {tuple(dst.shape)}, but src {tuple(src.shape)}")


class Batch:
    """Flat pairs go together in `groups`, and each of the others as a single copy would.

    With `fresh`, the destinations are new. On a device they are the stream's own, and on the host
    the caller keeps them until the work is done. One that is `reused` can afford any planning.
    """

    def __init__(
        self, pairs: Pairs, stream: Stream, *, fresh: bool = False, reused: bool = False
    ) -> None:
        self.pairs, self._fresh, count = pairs, fresh, len(pairs.dsts)
        if not fresh:
            _check_shapes(pairs)
            pairs.check_writable()
        together = count > (0 if reused else _FEW)
        self.groups = [*flat.groups(pairs.dsts, pairs.srcs, stream, fresh)] if together else []
        self._others: Sequence[int] = range(count)
        if self.groups:
            grouped = np.concatenate([group.positions for group in self.groups])
            self._others = np.delete(np.arange(count), grouped).tolist()
        self.singles = [self._single(position, stream) for position in self._others]
        self._their_views = self._other_views() if reused else None
        if not fresh and (self.groups or count > 1):
            self._check_apart()

    def _check_apart(self) -> None:
        pairs = self.pairs
        starts, ends = spans = np.zeros((2, 2, len(pairs.dsts)), np.int64)
        for (_, *addresses, sizes), _, positions, *_ in self.groups:
            starts[:, positions], ends[:, positions] = addresses, addresses + sizes
        for position, (side, tensors) in itertools.product(
            self._others, enumerate((pairs.dsts, pairs.srcs))
        ):
            if has_own_memory(tensor := tensors[position]) and tensor.numel():
                spans[:, side, position] = Footprint.in_memory(tensor)[:2]
        check_apart(pairs, starts.ravel(), ends.ravel())

    def _single(self, position: int, stream: Stream) -> tuple[Route, torch.Tensor, torch.Tensor]:
        dst, src = self.pairs.dsts[position], self.pairs.srcs[position]
        with self.pairs.naming(position):
            return route_between(dst, src, stream)[1], dst, src

    def _other_views(self) -> list[object]:
        return [view_of(each) for _, *both in self.singles for each in both if has_own_memory(each)]

    def others_are_unchanged(self, stream: Stream) -> bool:
        """Whether the single pairs lie where they did, and would take the same routes."""
        if not self.singles:
            return True
        self.pairs.check_writable()
        routes = [self._single(position, stream)[0] for position in self._others]
        same = all(now is then for now, (then, _, _) in zip(routes, self.singles, strict=True))
        return same and self._other_views() == self._their_views

    def queue(self, stream: Stream, ordered: bool, standing: list[Standing] | None = None) -> Event:
        """`standing` has one entry for each group."""
        packed = any(group.packed for group in self.groups)
        if packed or any(route.blocking for route, _, _ in self.singles):
            check_host_wait(stream, None, stream._capturing())
        private.increment_version(self.pairs.wrappers)
        steps = [
            (self._fresh and group.packed, self._step(stream, group, kept))
            for group, kept in zip(self.groups, standing or itertools.repeat(None), strict=False)
        ]
        steps += [
            (
                self._fresh and _is_pageable(route, src),
                functools.partial(queue, "copy", route, stream, dst, src),
            )
            for route, dst, src in self.singles
        ]
        # No queued work writes pageable memory or a new tensor, so these wait for nothing.
        events = [step(False) for free, step in steps if free]
        events += [step(ordered) for free, step in steps if not free]
        if not events:
            if ordered and not self._fresh:
                order_after_current(stream)
            return stream.record_event()
        events[-1]._peer = next((each._peer for each in events if each._peer is not None), None)
        return events[-1]

    def _step(self, stream: Stream, group: FlatGroup, standing: Standing | None) -> _Step:
        def step(ordered: bool) -> Event:
            if group.ranges.kind == D2H and not standing:
                for storage in group.written:
                    sentry_of(storage).written = True
            move = _following(group) if stream._backend.is_host else _move
            work = functools.partial(move, stream._shared, group)
            done = submit(
                stream, "copy", work, group.srcs, group.dsts,
                ordered=ordered, with_event=True, memory=group.memory, standing=standing,
            )  # fmt: skip
            assert done is not None
            return done

        return step


def _is_pageable(route: Route, src: torch.Tensor) -> bool:
    """Whether the source is, or is empty. A copy of pinned memory can block too."""
    plain = route.plan.kind == H2D and route.plan.content is Content.BYTES
    return not src.numel() or (plain and route.blocking and not route.backend.is_pinned(src))


def _following(group: FlatGroup) -> Callable[[Stream, FlatGroup], None]:
    """The host's work runs later, and by then a storage may have been given other memory."""
    storages = [*map(torch.Tensor.untyped_storage, group.dsts + group.srcs)]
    bases = integers(map(torch.UntypedStorage.data_ptr, storages))

    def move(stream: Stream, group: FlatGroup) -> None:
        to, source = (integers(map(torch.UntypedStorage.data_ptr, storages)) - bases).reshape(2, -1)
        kind, dsts, srcs, sizes = group.ranges
        ranges.send(stream, ranges.Ranges(kind, dsts + to, srcs + source, sizes))

    return move


def _move(stream: Stream, group: FlatGroup) -> None:
    if not group.packed:
        return ranges.send(stream, group.ranges)
    stream._drain()
    if not ranges.send_packed(stream, group.ranges):
        for dst, src in zip(group.dsts, group.srcs, strict=True):
            route_between(dst, src, stream)[1].run(stream, dst, src)
    return None
