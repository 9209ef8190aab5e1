"""The bytes of a storage that a view covers, and whether two views share any."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import torch

from devstreams._core import strides as _overlap

#: Repetitions of a run of bytes, each as a count and a pitch.
Axes: TypeAlias = tuple[tuple[int, int], ...]

# Exact overlap is NP-complete. Views that are still undecided after this are taken to overlap.
_MAX_WORK = 1_000_000
_MAX_JOINED_AXES = 4


class Picks:
    """Some positions along one axis. They are read only if a verdict depends on them."""

    def __init__(self, length: int, pitch: int, read: Callable[[], Iterable[int]]) -> None:
        self.length = length
        self.pitch = pitch
        self._read = read

    @functools.cached_property
    def positions(self) -> frozenset[int]:
        return frozenset(position % self.length for position in self._read())


class Footprint(NamedTuple):
    """`width` bytes from `start`, repeated along `axes` and at `picks`. All lie before `end`."""

    start: int
    end: int
    width: int
    axes: Axes = ()
    picks: Picks | None = None


def _layout(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, Axes]:
    """The width and the axes of a view, with as few axes as possible."""
    width = itemsize
    axes: list[tuple[int, int]] = []
    for stride, count in sorted(zip(strides, shape, strict=True)):
        pitch = stride * itemsize
        if count == 1 or not pitch:
            continue
        if not axes and pitch <= width:
            width += (count - 1) * pitch
        elif axes and pitch == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0] * count, axes[-1][1]
        else:
            axes.append((count, pitch))
    return width, tuple(axes)


def _spread(start: int, width: int, axes: Axes) -> Footprint:
    end = start + width
    for count, pitch in axes:
        end += (count - 1) * pitch
    return Footprint(start, end, width, axes)


@functools.lru_cache(maxsize=256)
def _of_geometry(
    offset: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> Footprint:
    return _spread(offset * itemsize, *_layout(shape, strides, itemsize))


@functools.lru_cache(maxsize=256)
def of_bytes(start: int, width: int) -> Footprint:
    return Footprint(start, start + width, width)


def of_view(tensor: torch.Tensor) -> Footprint:
    """The footprint of a strided tensor that is not empty. A nested one covers its storage."""
    if tensor.is_nested:
        return of_bytes(0, tensor.untyped_storage().nbytes())
    if tensor.is_contiguous():
        return of_bytes(tensor.storage_offset() * tensor.itemsize, tensor.nbytes)
    return _of_geometry(tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.itemsize)


def of_selection(tensor: torch.Tensor, dim: int, read: Callable[[], Iterable[int]]) -> Footprint:
    """The footprint of the entries along `dim` whose positions `read` will return."""
    whole, shape = of_view(tensor), list(tensor.shape)
    pitch = tensor.stride(dim) * tensor.itemsize
    if not pitch:
        return whole
    picks, shape[dim] = Picks(shape[dim], pitch, read), 1
    width, axes = _layout(tuple(shape), tensor.stride(), tensor.itemsize)
    return Footprint(whole.start, whole.end, width, axes, picks)


def overlap(a: Footprint, b: Footprint) -> bool:
    if a.end <= b.start or b.end <= a.start:
        return False
    if a.picks is not None:
        if b.picks is not None and a[:4] == b[:4] and a.picks.pitch == b.picks.pitch:
            return not a.picks.positions.isdisjoint(b.picks.positions)
        return any(overlap(b, piece) for piece in _pieces(a, a.picks, b))
    if b.picks is not None:
        return overlap(b, a)
    if not (a.axes or b.axes):
        return True
    # Columns of one matrix never meet, and this tells so far faster than the general test.
    period = math.gcd(*[pitch for _, pitch in a.axes + b.axes])
    if a.width <= (b.start - a.start) % period <= period - b.width:
        return False
    return _placed(a).meets(_placed(b), _MAX_WORK)


def _pieces(footprint: Footprint, picks: Picks, near: Footprint) -> Iterator[Footprint]:
    """The picked entries that do not lie wholly before or after `near`."""
    start, width, axes = footprint.start, footprint.width, footprint.axes
    first = (near.start - _spread(start, width, axes).end) // picks.pitch + 1
    within = range(max(first, 0), (near.end - 1 - start) // picks.pitch + 1)
    fewer, more = sorted((within, picks.positions), key=len)
    for position in fewer:
        if position in more:
            yield _spread(start + position * picks.pitch, width, axes)


def _placed(footprint: Footprint) -> _overlap.Footprint:
    counts, pitches = zip((footprint.width, 1), *footprint.axes, strict=True)
    # NumPy allocates for a null address.
    return _overlap.Footprint(footprint.start + 1, counts, pitches)


def joined(a: Footprint, b: Footprint) -> Footprint | None:
    """One footprint for exactly the bytes of both, if `b` continues `a` as a loop's slices do."""
    if a.picks or b.picks:
        return None
    distance = b.start - a.start
    if a.axes == b.axes and -b.width <= distance <= a.width:
        start = min(a.start, b.start)
        return _spread(start, max(a.start + a.width, b.start + b.width) - start, a.axes)
    if a.width != b.width:
        return None
    if a.axes == b.axes and len(a.axes) < _MAX_JOINED_AXES:
        return _spread(min(a.start, b.start), a.width, (*a.axes, (2, abs(distance))))
    if a.axes and a.axes[:-1] == b.axes:
        count, pitch = a.axes[-1]
        if distance in (count * pitch, -pitch):
            return _spread(min(a.start, b.start), a.width, (*b.axes, (count + 1, pitch)))
    return None
