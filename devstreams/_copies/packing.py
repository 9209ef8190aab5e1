"""How a strided host view is packed into a dense buffer, to cross the link in long rows."""

from __future__ import annotations

from typing import NamedTuple

from devstreams._core.strides import Axis, Layout, merged


class Packing(NamedTuple):
    """A host view, packed into a buffer of `size` elements, in which it has these `strides`."""

    size: int
    strides: tuple[int, ...]
    #: What moves from the view to the buffer, in elements.
    layout: Layout


def packing(shape: tuple[int, ...], strides: tuple[int, ...], cover: int = 1) -> Packing:
    """Keeps the view's order, and stores a broadcast element once.

    Axes with a stride of at most `cover` keep it, so that their gaps move too, in longer rows.
    """
    packed = [0] * len(shape)
    size = width = 1
    axes = []
    for position in sorted(range(len(shape)), key=strides.__getitem__):
        length, stride = shape[position], strides[position]
        if length == 1 or stride == 0:
            continue
        if stride <= cover:
            packed[position] = stride
            size = width = width + (length - 1) * stride
        else:
            packed[position] = size
            axes.append(Axis(length, size, stride))
            size *= length
    return Packing(size, tuple(packed), merged(width, axes))


def link_layout(packed: Packing, itemsize: int, *, upload: bool) -> Layout:
    """What crosses the link between a host view and its buffer, in bytes."""
    axes = []
    for length, buffer, host in packed.layout.axes:
        dst, src = (buffer, host) if upload else (host, buffer)
        axes.append(Axis(length, dst * itemsize, src * itemsize))
    return Layout(packed.layout.width * itemsize, tuple(axes))
