"""The methods that a copy engine runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from devstreams._copies.planner import Plan, pitched_axis
from devstreams._core.stream import Stream
from devstreams._core.strides import Axis, addresses
from devstreams.backends.base import Backend, CopyEngine, Integers

#: Queues a plan's layout at two addresses, the destination's first. False if the driver refuses.
Send: TypeAlias = Callable[[Stream, int, int], bool]


def contiguous(backend: Backend, plan: Plan) -> Send:
    engine = backend.copy_engine
    (width, axes), kind, linear = plan.layout, plan.kind, engine.linear

    def send(stream: Stream, dst: int, src: int) -> bool:
        if not axes:
            return linear(stream, kind, dst, src, width)
        return all(linear(stream, kind, *row, width) for row in addresses(axes, dst, src))

    return send


def pitched(backend: Backend, plan: Plan) -> Send:
    engine = backend.copy_engine
    (width, axes), kind, limits, call = plan.layout, plan.kind, engine.limits, engine.pitched
    axis = pitched_axis(plan.layout, limits)
    assert axis is not None
    height, dpitch, spitch = axis
    others = [other for other in axes if other is not axis]
    if not others and width <= limits.max_width and height <= limits.max_height:
        return lambda stream, dst, src: call(stream, kind, dst, src, dpitch, spitch, width, height)
    return lambda stream, dst, src: all(
        call(
            stream,
            kind,
            to + top * dpitch + left,
            source + top * spitch + left,
            dpitch,
            spitch,
            min(limits.max_width, width - left),
            min(limits.max_height, height - top),
        )
        for to, source in addresses(others, dst, src)
        for top in range(0, height, limits.max_height)
        for left in range(0, width, limits.max_width)
    )


def batched(backend: Backend, plan: Plan) -> Send:
    engine = backend.copy_engine
    width, axes = plan.layout

    def send(stream: Stream, dst: int, src: int) -> bool:
        dsts, srcs = spread(axes, np.array([dst]), np.array([src]))
        return send_batch(engine, stream, plan.kind, dsts, srcs, np.full(len(dsts), width))

    return send


def spread(axes: Sequence[Axis], dsts: Integers, srcs: Integers) -> tuple[Integers, Integers]:
    """The addresses of all rows, from those of the first row of each block."""
    for length, dst_stride, src_stride in axes:
        steps = np.arange(length)
        dsts = np.add.outer(dsts, steps * dst_stride).ravel()
        srcs = np.add.outer(srcs, steps * src_stride).ravel()
    return dsts, srcs


def send_batch(
    engine: CopyEngine, stream: Stream, kind: int, dsts: Integers, srcs: Integers, sizes: Integers
) -> bool:
    start, length = 0, engine.limits.first_batch
    while start < len(dsts):
        length = min(length, engine.limits.max_batch)
        part = slice(start, start + length)
        if not engine.batch(stream, kind, dsts[part], srcs[part], sizes[part]):
            return False
        start, length = start + length, 2 * length
    return True
