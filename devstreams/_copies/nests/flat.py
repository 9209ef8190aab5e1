"""Picks out the pairs that are just two ranges of bytes, at about a microsecond each.

It refuses nothing. A pair that is special in any way is left to the checks of a single copy.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from devstreams._copies import checks
from devstreams._copies.methods.ranges import DMA_BYTES, Ranges
from devstreams._copies.planner import Reach
from devstreams._core import private
from devstreams._core.containers import PLAIN, Memory
from devstreams._core.sentries import sentry_of
from devstreams._core.stream import Stream
from devstreams.backends.base import D2H, H2D, H2H, Integers

_Tensor, _Storage, _STRIDED = torch.Tensor, torch.UntypedStorage, torch.strided
nbytes_of = operator.attrgetter("nbytes")


class FlatGroup(NamedTuple):
    """Flat pairs that move in one way."""

    ranges: Ranges
    #: Whether the host's side is pageable.
    packed: bool
    positions: Integers
    dsts: tuple[torch.Tensor, ...]
    srcs: tuple[torch.Tensor, ...]
    written: Memory
    read: Memory
    both: Memory


def integers(values: Iterable[int]) -> Integers:
    return np.array([*values], np.int64)


class _Column:
    """One side of the candidates."""

    def __init__(self, tensors: list[torch.Tensor], sizes: Integers, stream: Stream) -> None:
        self.tensors, self.storages = tensors, [*map(_Tensor.untyped_storage, tensors)]
        self.addresses = integers(map(_Tensor.data_ptr, tensors))
        bases = integers(map(_Storage.data_ptr, self.storages))
        ends = bases + integers(map(_Storage.nbytes, self.storages))
        backend, device = stream._backend, stream.device
        sides = {torch.device("cpu"): 0} if backend.is_host else {torch.device("cpu"): 0, device: 1}
        #: 0 on the host, 1 on the stream's device.
        self.side = integers([sides.get(tensor.device, -1) for tensor in tensors])
        self.usable = (self.side >= 0) & (bases != 0) & (self.addresses + sizes <= ends)
        for position in np.flatnonzero(self.usable) if backend.copy_engine.has_formats else ():
            self.usable[position] = not checks.is_tiled(backend, tensors[position])

    def reach(self, stream: Stream, positions: Integers) -> list[Reach]:
        """How a kernel gets at these host tensors."""
        sentries = [sentry_of(self.storages[position]) for position in positions.tolist()]
        return [
            Reach.DIRECT if sentry.mapped else _first_reach(stream, self.tensors[position])
            for position, sentry in zip(positions.tolist(), sentries, strict=True)
        ]

    def picked(self, mask: Any) -> tuple[tuple[torch.Tensor, ...], Memory]:
        tensors = (*itertools.compress(self.tensors, mask),)
        return tensors, dict(zip(itertools.compress(self.storages, mask), tensors, strict=True))


def is_mapped(stream: Stream, tensor: torch.Tensor) -> bool:
    """Whether a kernel finds all of a host tensor's storage at its own address."""
    sentry = sentry_of(tensor.untyped_storage())
    return sentry.mapped or (_first_reach(stream, tensor) is Reach.DIRECT and sentry.mapped)


def _first_reach(stream: Stream, tensor: torch.Tensor) -> Reach:
    backend, address = stream._backend, tensor.data_ptr()
    reach, engine = checks.reach_of(backend, tensor, tensor.nbytes), backend.copy_engine
    if reach is not Reach.DIRECT:
        return reach
    if engine.limits.kernel and engine.mapped(stream, address) != address:
        return Reach.IN_PIECES
    sentry = sentry_of(tensor.untyped_storage())
    sentry.mapped = sentry.pinned
    return reach


def _are_flat(tensors: list[torch.Tensor]) -> list[bool]:
    tracked = torch.is_grad_enabled()
    return [
        type(each) in PLAIN
        and each.layout is _STRIDED
        and each.is_contiguous()
        and not (each.is_neg() or each.is_conj() or each.is_quantized)
        and not (tracked and each.requires_grad)
        for each in tensors
    ]


def groups(
    dsts: list[torch.Tensor], srcs: list[torch.Tensor], stream: Stream, fresh: bool
) -> Iterator[FlatGroup]:
    """Each pair has one shape. With `fresh`, any destination on the host is new and pinned."""
    if private.dual_level() >= 0 or private.in_transform():
        return
    alike = [dst.dtype is src.dtype for dst, src in zip(dsts, srcs, strict=True)]
    flat: Any = np.array([alike, _are_flat(dsts), _are_flat(srcs)], np.bool_).all(0)
    positions = np.flatnonzero(flat)
    dsts, srcs = ([*itertools.compress(side, flat.tolist())] for side in (dsts, srcs))
    sizes = integers(map(nbytes_of, dsts))
    dst, src = _Column(dsts, sizes, stream), _Column(srcs, sizes, stream)
    usable = dst.usable & src.usable & (sizes > 0) & (dst.addresses != src.addresses)
    kinds = np.where(usable, dst.side * H2D + src.side * D2H, -1)
    for kind in stream._backend.copy_engine.limits.linear.intersection(np.unique(kinds).tolist()):
        reach = np.where(kinds == kind, Reach.DIRECT, Reach.IN_PIECES)
        if kind == H2D or (kind == D2H and not fresh):
            mine = np.flatnonzero(kinds == kind)
            reach[mine] = (src if kind == H2D else dst).reach(stream, mine)
        small = (reach == Reach.PAGEABLE) & (sizes < DMA_BYTES)
        # Where the host is the device, only torch's operator has all its threads.
        direct = (reach == Reach.DIRECT) & ((sizes < DMA_BYTES) | (kind != H2H))
        for packed, mask in ((True, small), (False, direct)):
            if mask.any():
                ranges = Ranges(kind, dst.addresses, src.addresses, sizes).part(mask)
                (to, written), (source, read) = dst.picked(mask.tolist()), src.picked(mask.tolist())
                memory = written, read, written | read
                yield FlatGroup(ranges, packed, positions[mask], to, source, *memory)
