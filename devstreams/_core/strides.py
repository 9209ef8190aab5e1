"""The geometry of strided views, as arithmetic on integers.

A `Footprint` is the set of bytes that one view covers. A `Layout` pairs the bytes of two views.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

#: The widest load or store of a GPU's thread, in bytes.
WIDEST_WORD = 16
# Deciding whether two views meet is NP-hard. Slices take a few steps, and this many take some
# milliseconds.
_MOST_WORK = 1 << 16
_MOST_JOINED_REPEATS = 4
# Up to this many are compared two by two.
_FEW_FOOTPRINTS = 64

#: How a run of bytes repeats: a count and a pitch for each axis, the innermost first.
Repeats: TypeAlias = tuple[tuple[int, int], ...]


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a view's first to its last, both included."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


class Footprint(NamedTuple):
    """`width` bytes from `start`, and their `repeats`. All of them lie before `end`."""

    start: int
    end: int
    width: int
    repeats: Repeats = ()

    @classmethod
    def spread(cls, start: int, width: int, repeats: Repeats = ()) -> Footprint:
        end = start + width
        for count, pitch in repeats:
            end += (count - 1) * pitch
        return cls(start, end, width, repeats)

    @classmethod
    def of_view(
        cls, start: int, shape: Sequence[int], strides: Sequence[int], itemsize: int = 1
    ) -> Footprint:
        """Of a view that is not empty, with as few repeats as possible. `start` is in bytes."""
        width = itemsize
        repeats: list[tuple[int, int]] = []
        for stride, count in sorted(zip(strides, shape, strict=True)):
            pitch = stride * itemsize
            if count == 1 or not pitch:
                continue
            if not repeats and pitch <= width:
                width += (count - 1) * pitch
            elif repeats and pitch == math.prod(repeats[-1]):
                inner_count, inner_pitch = repeats.pop()
                repeats.append((inner_count * count, inner_pitch))
            else:
                repeats.append((count, pitch))
        return cls.spread(start, width, tuple(repeats))

    @classmethod
    def in_memory(cls, tensor: torch.Tensor) -> Footprint:
        """Of a tensor that is not empty, by its addresses."""
        return cls.of_view(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize)

    def meets(self, other: Footprint, most_work: int = _MOST_WORK) -> bool:
        """Whether a byte is in both. Views that are too tangled to tell are said to meet."""
        if self.end <= other.start or other.end <= self.start:
            return False
        if not (self.repeats or other.repeats):
            return True
        # Columns of one matrix never meet, and this tells so far faster than the general test.
        period = math.gcd(*[pitch for _, pitch in self.repeats + other.repeats])
        if self.width <= (other.start - self.start) % period <= period - other.width:
            return False
        try:
            return np.shares_memory(self._array(), other._array(), most_work)
        except (RuntimeError, OverflowError):
            return True

    def joined(self, other: Footprint) -> Footprint | None:
        """Exactly the bytes of both, if `other` continues this one as a loop's slices do."""
        start, distance = min(self.start, other.start), other.start - self.start
        width, repeats = self.width, self.repeats
        if repeats == other.repeats and -other.width <= distance <= width:
            end = max(self.start + width, other.start + other.width)
            return self.spread(start, end - start, repeats)
        if width != other.width:
            return None
        if repeats == other.repeats and len(repeats) < _MOST_JOINED_REPEATS:
            return self.spread(start, width, (*repeats, (2, abs(distance))))
        if repeats and repeats[:-1] == other.repeats:
            count, pitch = repeats[-1]
            if distance in (count * pitch, -pitch):
                return self.spread(start, width, (*other.repeats, (count + 1, pitch)))
        return None

    def _array(self) -> np.ndarray:
        """An array for numpy's solver, which never reads it, but allocates for a null address."""
        shape, strides = zip((self.width, 1), *self.repeats, strict=True)
        interface = {"version": 3, "typestr": "|u1", "data": (self.start + 1, True)}
        interface |= {"shape": shape, "strides": strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def first_clash(writes: Sequence[Footprint], reads: Sequence[Footprint]) -> tuple[int, int] | None:
    """A write, and another write or a read that it meets, by their places in `writes + reads`."""
    everything = [*writes, *reads]
    few = len(everything) <= _FEW_FOOTPRINTS
    for later in range(len(everything)) if few else _marked_twice(everything, len(writes)):
        for earlier in range(min(later, len(writes))):
            if everything[earlier].meets(everything[later]):
                return earlier, later
    return None


def _marked_twice(footprints: Sequence[Footprint], writes: int) -> Iterator[int]:
    """Those that meet one of the first `writes` before them, in time linear in their sizes."""
    origin = min(each.start for each in footprints)
    steps = (pitch for each in footprints for _, pitch in each.repeats)
    unit = math.gcd(*(n for each in footprints for n in (each.start - origin, each.width)), *steps)
    marks = np.zeros((max(each.end for each in footprints) - origin) // unit, np.bool_)
    for position, (start, _, width, repeats) in enumerate(footprints):
        axes = ((width // unit, 1), *((count, pitch // unit) for count, pitch in repeats))
        shape, strides = zip(*axes, strict=True)
        view = np.ndarray(shape, np.bool_, marks.data, (start - origin) // unit, strides)
        if view.any():
            yield position
        if position < writes:
            view[...] = True


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two positions of a view are one element, as they are in an expanded tensor."""
    inner = Footprint.spread(0, 1)
    for stride, length in () if 0 in shape else sorted(zip(strides, shape, strict=True)):
        if length == 1:
            continue
        if stride < inner.end:
            later = Footprint.spread(stride, 1, (*inner.repeats, (length - 1, stride)))
            if not stride or later.meets(inner):
                return True
        inner = Footprint.spread(0, 1, (*inner.repeats, (length, stride)))
    return False


class Axis(NamedTuple):
    """A length, and the strides of the destination and of the source in bytes."""

    length: int
    dst: int
    src: int


class Layout(NamedTuple):
    """Rows of `width` bytes that are contiguous on both sides. The outermost axis is first."""

    width: int
    axes: tuple[Axis, ...] = ()

    @property
    def rows(self) -> int:
        """How many rows there are."""
        rows = 1
        for axis in self.axes:  # Several times quicker than `math.prod` of a generator.
            rows *= axis.length
        return rows

    @property
    def nbytes(self) -> int:
        """The bytes of all rows."""
        return self.width * self.rows

    @property
    def shape(self) -> tuple[int, ...]:
        """The lengths of the axes, then the width."""
        return (*(axis.length for axis in self.axes), self.width)

    def strides(self, *, of_src: bool) -> tuple[int, ...]:
        """One side's strides for `shape`, in bytes."""
        return (*(axis.src if of_src else axis.dst for axis in self.axes), 1)

    def word(self, alignment: int) -> int:
        """The widest unit that the rows divide into, given that of the two first addresses."""
        strides = (stride for axis in self.axes for stride in axis[1:])
        return math.gcd(WIDEST_WORD, alignment, self.width, *strides)


def merged(width: int, axes: Iterable[Axis], *, by_src: bool = False) -> Layout:
    """The same bytes in the fewest axes, ordered as they lie in the destination or the source."""
    inner_first: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: (axis.src or math.inf) if by_src else axis.dst):
        if axis.length == 0:
            return Layout(0)
        if axis.length == 1:
            continue
        if axis.dst == axis.src == width:
            width *= axis.length
            continue
        if inner_first:
            length, dst, src = inner_first[-1]
            if (axis.dst, axis.src) == (length * dst, length * src):
                inner_first[-1] = Axis(length * axis.length, dst, src)
                continue
        inner_first.append(axis)
    return Layout(width, tuple(reversed(inner_first)))


def addresses(axes: Sequence[Axis], dst: int, src: int) -> Iterator[tuple[int, int]]:
    """The two addresses at every position along `axes`."""
    if not axes:
        yield dst, src
        return
    length, dst_stride, src_stride = axes[0]
    for step in range(length):
        yield from addresses(axes[1:], dst + step * dst_stride, src + step * src_stride)
