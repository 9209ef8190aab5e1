"""Picks out the pairs that are just two ranges of bytes.

It refuses nothing. A pair that is special in any way is left to the checks of a single copy.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from devstreams._copies.methods.ranges import DMA_BYTES, Ranges
from devstreams._copies.nests import columns
from devstreams._copies.nests.columns import Column, Mask, Tensors
from devstreams._copies.planner import Reach
from devstreams._core import private
from devstreams._core.containers import Memory
from devstreams._core.stream import Stream
from devstreams.backends.base import D2H, H2D, H2H, Integers


class FlatGroup(NamedTuple):
    """Flat pairs that move in one way."""

    ranges: Ranges
    #: Whether the host's side is pageable.
    packed: bool
    positions: Integers
    dsts: tuple[torch.Tensor, ...]
    srcs: tuple[torch.Tensor, ...]
    #: The storages that the work may use after the call: those that it writes, and all.
    written: Memory
    memory: Memory


def _kept(mask: Mask, positions: Integers, *sides: Tensors) -> tuple[Integers, list[Tensors]]:
    if mask.all():
        return positions, [*sides]
    return positions[mask], [[*itertools.compress(side, mask.tolist())] for side in sides]


def _flat_pairs(dsts: Tensors, srcs: Tensors, fresh: bool) -> tuple[Integers, list[Tensors]]:
    """A new destination is like its source."""
    dense = columns.are_dense(srcs) & (fresh or columns.are_dense(dsts))
    positions, (dsts, srcs) = _kept(dense, np.arange(len(dsts)), dsts, srcs)
    dtypes = [*map(columns.dtype_of, srcs)]
    flat = np.ones(len(dsts), np.bool_)
    if not fresh:
        flat &= columns.where(bool, [*map(operator.is_, dtypes, map(columns.dtype_of, dsts))])
    for side in (srcs,) if fresh else (dsts, srcs):
        flat &= columns.where(torch.Tensor.is_contiguous, side)
        flat &= columns.are_just_bytes(side, {*dtypes})
    return _kept(flat, positions, dsts, srcs)


def groups(dsts: Tensors, srcs: Tensors, stream: Stream, fresh: bool) -> Iterator[FlatGroup]:
    """Each pair has one shape. With `fresh`, the destinations are new, and pinned if the host's."""
    if private.dual_level() >= 0 or private.in_transform():
        return
    backend = stream._backend
    positions, (dsts, srcs) = _flat_pairs(dsts, srcs, fresh)
    sizes = columns.integers(map(columns.nbytes_of, srcs))
    dst, src = Column(dsts, sizes, stream), Column(srcs, sizes, stream)
    to, source = dst.sides(), src.sides()
    usable = (to >= 0) & (source >= 0) & (sizes > 0) & (dst.addresses != src.addresses)
    usable &= src.are_addressable()
    if not fresh or backend.copy_engine.has_formats:
        usable &= dst.are_addressable()
    kinds = np.where(usable, to * H2D + source * D2H, -1)
    for kind in backend.copy_engine.limits.linear.intersection(np.unique(kinds).tolist()):
        reach = np.where(kinds == kind, Reach.DIRECT, Reach.IN_PIECES)
        if kind == H2D or (kind == D2H and not fresh):
            reach = (src if kind == H2D else dst).reach(kinds == kind)
        small = (reach == Reach.PAGEABLE) & (sizes < DMA_BYTES)
        # Where the host is the device, only torch's operator has all its threads.
        direct = (reach == Reach.DIRECT) & ((sizes < DMA_BYTES) | (kind != H2H))
        for packed, mask in ((True, small), (False, direct)):
            if not mask.any():
                continue
            # The host is done with pageable memory on return, and new tensors have their keeper.
            unheld = (fresh and not backend.is_host) or (packed and kind == D2H)
            chosen = mask.tolist()
            written = {} if unheld else dst.memory(chosen)
            read = {} if packed and kind == H2D else src.memory(chosen)
            ranges = Ranges(kind, dst.addresses, src.addresses, sizes).part(mask)
            tensors = dst.picked(chosen), src.picked(chosen)
            yield FlatGroup(ranges, packed, positions[mask], *tensors, written, written | read)
