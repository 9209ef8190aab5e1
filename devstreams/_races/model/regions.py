"""The bytes of a storage that an access covers: a whole view, or some entries of one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import torch

from devstreams._core.strides import Footprint

# Views that are still undecided after this are taken to overlap.
_MOST_WORK = 1_000_000


class Picks:
    """Some positions along one axis. They are read only if a verdict depends on them."""

    def __init__(self, length: int, pitch: int, read: Callable[[], Iterable[int]]) -> None:
        self.length = length
        self.pitch = pitch
        self._read = read

    @functools.cached_property
    def positions(self) -> frozenset[int]:
        return frozenset(position % self.length for position in self._read())


class Picked(NamedTuple):
    """The footprint of a view's `first` entry, moved to each of the `picks`."""

    first: Footprint
    picks: Picks
    #: The end of the whole view.
    end: int


Region: TypeAlias = Footprint | Picked

of_bytes = functools.lru_cache(maxsize=256)(Footprint.spread)
_of_view = functools.lru_cache(maxsize=256)(Footprint.of_view)


def of_view(tensor: torch.Tensor) -> Footprint:
    """The footprint of a strided tensor that is not empty. A nested one covers its storage."""
    if tensor.is_nested:
        return of_bytes(0, tensor.untyped_storage().nbytes())
    start = tensor.storage_offset() * tensor.itemsize
    if tensor.is_contiguous():
        return of_bytes(start, tensor.nbytes)
    return _of_view(start, tensor.shape, tensor.stride(), tensor.itemsize)


def of_entries(tensor: torch.Tensor, dim: int, read: Callable[[], Iterable[int]]) -> Region:
    """The entries along `dim` whose positions `read` will return."""
    whole, shape = of_view(tensor), list(tensor.shape)
    pitch = tensor.stride(dim) * tensor.itemsize
    if not pitch:
        return whole
    picks, shape[dim] = Picks(shape[dim], pitch, read), 1
    first = Footprint.of_view(whole.start, shape, tensor.stride(), tensor.itemsize)
    return Picked(first, picks, whole.end)


def overlap(a: Region, b: Region) -> bool:
    if isinstance(a, Footprint):
        return a.meets(b, _MOST_WORK) if isinstance(b, Footprint) else overlap(b, a)
    start = b.start if isinstance(b, Footprint) else b.first.start
    if a.end <= start or b.end <= a.first.start:
        return False
    if isinstance(b, Picked) and (a.first, a.picks.pitch) == (b.first, b.picks.pitch):
        return not a.picks.positions.isdisjoint(b.picks.positions)
    return any(overlap(b, entry) for entry in _entries(a, start, b.end))


def _entries(picked: Picked, start: int, end: int) -> Iterator[Footprint]:
    """The picked entries that do not lie wholly before `start` or after `end`."""
    first, pitch = picked.first, picked.picks.pitch
    within = range(max((start - first.end) // pitch + 1, 0), (end - 1 - first.start) // pitch + 1)
    fewer, more = sorted((within, picked.picks.positions), key=len)
    for position in fewer:
        if position in more:
            yield Footprint.spread(first.start + position * pitch, first.width, first.repeats)


def joined(a: Region, b: Region) -> Region | None:
    """One region for exactly the bytes of both, if `b` continues `a` as a loop's slices do."""
    return a.joined(b) if isinstance(a, Footprint) and isinstance(b, Footprint) else None


def is_one_run(region: Region, least: int = 0) -> bool:
    """Whether the bytes are contiguous, and at least this many."""
    return isinstance(region, Footprint) and not region.repeats and region.width >= least
