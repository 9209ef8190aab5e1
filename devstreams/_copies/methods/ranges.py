"""Moves many flat ranges of bytes together: the small ones in one launch, the large by DMA."""

from __future__ import annotations

import collections
import ctypes
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from devstreams._copies.blocks.tables import Table
from devstreams._copies.methods import dma, kernel, staging
from devstreams._copies.methods.runner import URGENT_BYTES
from devstreams._copies.planner import SLOT_BYTES
from devstreams._core.errors import DriverError
from devstreams._core.stream import Stream
from devstreams._core.strides import WIDEST_WORD
from devstreams.backends.base import H2D, Integers

#: From here on, the link needs longer for a range than the host does to queue its DMA.
DMA_BYTES = 256 << 10
# One program moves a whole range, which for this size takes half a millisecond.
_URGENT_RANGE_BYTES = 2 << 20
# A launch takes the host as long as this many calls for DMA.
_FEW = 8
# Up to this many entries, a kernel reads its table over the link sooner than that is uploaded.
_NEAR_ENTRIES = 128
# The host packs this much while the link moves the piece before.
_PIECE_BYTES = 2 << 20


class Ranges(NamedTuple):
    """Addresses and sizes, none of them 0, for one direction."""

    kind: int
    dsts: Integers
    srcs: Integers
    sizes: Integers

    def part(self, chosen: Any) -> Ranges:
        return Ranges(self.kind, self.dsts[chosen], self.srcs[chosen], self.sizes[chosen])


def send(stream: Stream, ranges: Ranges) -> None:
    """For memory that the device reaches at the host's addresses."""
    engine, kind = stream._backend.copy_engine, ranges.kind
    urgent = stream._is_urgent() and ranges.sizes.sum() <= URGENT_BYTES
    if kind in engine.limits.kernel and (len(ranges.sizes) > _FEW or urgent):
        small = ranges.sizes < (_URGENT_RANGE_BYTES if urgent else DMA_BYTES)
        if small.any() and _launch(stream, ranges if small.all() else ranges.part(small)):
            ranges = ranges.part(~small)
    batched = kind in engine.limits.batch and len(ranges.sizes) > _FEW
    if batched and dma.send_batch(engine, stream, *ranges):
        return
    for row in zip(*(column.tolist() for column in ranges[1:]), strict=True):
        if not engine.linear(stream, kind, *row):
            raise DriverError(f"the {stream._backend.name} backend refused a copy on {stream!r}")


def _launch(stream: Stream, ranges: Ranges) -> bool:
    launch = kernel.ranges_kernel(stream, ranges.kind)
    if launch is None:
        return False
    count = len(ranges.sizes)
    table = Table.take(stream, *np.concatenate(ranges[1:]).view(np.int32).reshape(2, -1))
    try:
        launch(table.address(stream, far=count > _NEAR_ENTRIES), count)
    except torch.OutOfMemoryError:
        return False
    finally:
        table.give_back(stream)
    return True


def send_packed(stream: Stream, ranges: Ranges) -> bool:
    """For pageable ranges under `DMA_BYTES`, side by side in pinned buffers.

    False, with nothing done, if other threads have all of those.
    """
    upload = ranges.kind == H2D

    def steps(slot: staging.Slot, piece: tuple[Ranges, Integers]) -> staging.Steps:
        (kind, dsts, srcs, sizes), offsets = piece
        packed = offsets + slot.view(torch.uint8, (SLOT_BYTES,), (1,)).data_ptr()
        inward, outward = Ranges(kind, packed, srcs, sizes), Ranges(kind, dsts, packed, sizes)
        on_host, crossing = (inward, outward) if upload else (outward, inward)
        return functools.partial(_move, on_host), functools.partial(send, stream, crossing)

    return staging.pipeline(stream, _pieces(ranges), steps, upload=upload)


def _pieces(ranges: Ranges) -> Iterator[tuple[Ranges, Integers]]:
    """Parts of `ranges`, each with where its ranges lie in a buffer."""
    padded = -(-ranges.sizes // WIDEST_WORD) * WIDEST_WORD
    offsets, start = np.cumsum(padded) - padded, 0
    while start < len(offsets):
        stop = int(np.searchsorted(offsets, offsets[start] + _PIECE_BYTES))
        yield ranges.part(slice(start, stop)), offsets[start:stop] - offsets[start]
        start = stop


def _move(ranges: Ranges) -> None:
    collections.deque(map(ctypes.memmove, *(column.tolist() for column in ranges[1:])), 0)
