"""`copy_blocks` with indices that are on the device, where the host cannot check them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch

from devstreams._copies.blocks import indices
from devstreams._copies.blocks.caches import shift_between
from devstreams._copies.blocks.routes import BlockRoute, block_route
from devstreams._copies.copy import copy
from devstreams._copies.methods.kernel import can_launch
from devstreams._copies.methods.operators import selected
from devstreams._core import private
from devstreams._core.event import Event
from devstreams._core.observer import Indexed, Views
from devstreams._core.sentries import sentry_of
from devstreams._core.stream import Stream
from devstreams._core.submit import submit
from devstreams.backends.base import D2H, Integers

#: The route that a pair of caches takes for no blocks, its destination and its source.
Layer = tuple[BlockRoute, torch.Tensor, torch.Tensor]

NO_BLOCKS = np.empty(0, np.int64)


def are_given(dst_index: object, src_index: object) -> bool:
    return any(
        isinstance(each, torch.Tensor) and not each.is_cpu for each in (dst_index, src_index)
    )


def checked(dst_index: object, src_index: object, stream: Stream) -> tuple[torch.Tensor, ...]:
    lists = []
    for name, index in (("dst_index", dst_index), ("src_index", src_index)):
        place = index.device if isinstance(index, torch.Tensor) else "the host"
        if not isinstance(index, torch.Tensor) or place != stream.device:
            raise ValueError(
                f"{name} is on {place}, but both lists must be on the host, or both on the "
                f"device that copies, {stream.device}"
            )
        indices.check_tensor(name, index)
        lists.append(index)
    indices.check_lengths(*lists)
    return (*lists,)


def _sieve(
    to: torch.Tensor, source: torch.Tensor, layers: list[Layer]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Both lists, with -1 in each entry that must not move, and the first bad entry's position.

    That is their length if there is none. Nothing here waits for the device.
    """
    written, read = (min(route.caches.lengths[side] for route, _, _ in layers) for side in (0, 1))
    to, source = both = torch.stack([to.long(), source.long()])
    inside = (both >= 0).all(0) & (to < written) & (source < read)
    slots, ones = to.where(inside, written), torch.ones_like(to)
    uses = to.new_zeros(written + 1).index_add_(0, slots, ones)
    for shift in {shift_between(route.caches, dst, src) for route, dst, src in layers}:
        if shift is not None:
            met = inside & (source >= -shift) & (source < written - shift)
            uses.index_add_(0, (source + shift).where(met, written), ones)
    good = inside & (uses.index_select(0, slots) == 1)
    positions = torch.arange(len(to), device=to.device)
    return both.where(good, -1), positions.masked_fill(good | (both == -1).any(0), len(to)).min()


def _verdict(first_bad: torch.Tensor, count: int) -> None:
    if (position := int(first_bad.numpy())) < count:
        raise IndexError(
            f"entry {position} of dst_index and src_index was not copied: an index is out of "
            "range, or the block that it writes is written twice, or is also read"
        )


def takes_the_kernel(stream: Stream, route: BlockRoute, *caches: torch.Tensor) -> bool:
    return "kernel" in route.plan.methods and can_launch(stream, route.plan, *caches)


def queue(
    stream: Stream,
    layers: list[Layer],
    lists: tuple[torch.Tensor, ...],
    ordered: bool,
    from_the_host: Callable[[Integers, Integers], Event],
) -> Event:
    """`from_the_host` makes the same call with other indices."""
    count = len(lists[0])
    for route, dst, src in layers:  # It refuses caches that overlap in other ways.
        shift_between(route.caches, dst, src)
    if not count:
        return from_the_host(NO_BLOCKS, NO_BLOCKS)
    routes = [block_route(route.single, route.caches, count) for route, _, _ in layers]
    if all(
        takes_the_kernel(stream, route, dst, src)
        for route, (_, dst, src) in zip(routes, layers, strict=True)
    ):
        return _launch(stream, routes, layers, lists, ordered)
    # No other method can skip an entry, so the host waits and reads them.
    read = [torch.empty(count, dtype=index.dtype, device="cpu") for index in lists]
    for host, index in zip(read, lists, strict=True):
        copy(host, index, stream=stream if ordered else None)
    table, first_bad = _sieve(read[0], read[1], layers)
    done = from_the_host(*np.from_dlpack(table[:, table[0] >= 0]))
    done._verdict = functools.partial(_verdict, first_bad, count)
    return done


class _Sieved:
    """The kernel's table. The race checker may ask for it before the copy does, or long after."""

    def __init__(
        self,
        stream: Stream,
        lists: tuple[torch.Tensor, ...],
        layers: list[Layer],
        reports: list[torch.Tensor],
    ) -> None:
        self._stream, self._inputs = stream._shared, [(lists, layers, reports)]

    def get(self) -> torch.Tensor:
        if self._inputs:
            (to, source), layers, reports = self._inputs.pop()
            with selected(self._stream):
                both, first_bad = _sieve(to, source, layers)
                self._table = both.int()
                for report in reports:
                    report.copy_(first_bad, non_blocking=True)
        return self._table

    def positions(self, side: int) -> list[int]:
        with selected(self._stream):
            return [index for index in self.get()[side].tolist() if index >= 0]


def _launch(
    stream: Stream,
    routes: list[BlockRoute],
    layers: list[Layer],
    lists: tuple[torch.Tensor, ...],
    ordered: bool,
) -> Event:
    count, backend, reports = len(lists[0]), stream._backend, []
    if not stream._capturing():  # Nobody can wait for a captured event.
        with private.no_dispatch(), backend.polling():
            reports.append(backend.empty_pinned((), torch.int64))

    table = _Sieved(stream, lists, layers, reports)

    def work() -> None:
        address = table.get().data_ptr()
        for route, (_, dst, src) in zip(routes, layers, strict=True):
            route.launch(stream, dst.data_ptr(), src.data_ptr(), address, count)

    def touched() -> tuple[Views, Views]:
        written, read = (
            [Indexed(both[side], route.caches.dim, later) for route, *both in layers]
            for side, later in enumerate(
                functools.partial(table.positions, side) for side in (0, 1)
            )
        )
        return [*read, *lists], written

    dsts, srcs = [dst for _, dst, _ in layers], [src for _, _, src in layers]
    for route, dst, _ in layers:
        if route.plan.kind == D2H:
            sentry_of(dst.untyped_storage()).written = True
    done = submit(
        stream, "copy_blocks", work, (*srcs, *lists), (*dsts,),
        ordered=ordered, with_event=True, touched=touched,
    )  # fmt: skip
    assert done is not None
    for report in reports:
        done._verdict = functools.partial(_verdict, report, count)
    return done
