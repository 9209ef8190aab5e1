"""What shapes and strides say of a copy between two paged caches."""

from __future__ import annotations

import dataclasses

import torch

from devstreams._copies import checks
from devstreams._copies.blocks import indices
from devstreams._copies.geometry import Geometry, Side, check_writable, of_views
from devstreams._core.strides import Footprint, overlaps_itself, span
from devstreams.backends.base import Integers


@dataclasses.dataclass(slots=True, eq=False, kw_only=True)
class Caches(Geometry):
    """The layout is that of one block, and the spans are those of the whole caches."""

    #: Counted from the front.
    dim: int
    #: The lengths of `dim`, and its strides in bytes: dst's, then src's.
    lengths: tuple[int, int]
    steps: tuple[int, int]


def _without(values: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return (*values[:dim], *values[dim + 1 :])


def of_caches(dst: Side, src: Side, dim: int) -> Caches:
    if not -len(dst.shape) <= dim < len(dst.shape):
        raise IndexError(f"dim is {dim}, but dst has {len(dst.shape)} dimensions")
    dim %= len(dst.shape)
    written, read = (
        side._replace(shape=_without(side.shape, dim), strides=_without(side.strides, dim))
        for side in (dst, src)
    )
    if len(dst.shape) != len(src.shape) or written.shape != read.shape:
        raise ValueError(
            f"dst has shape {tuple(dst.shape)} and src {tuple(src.shape)}, but they may differ "
            f"only in dimension {dim}"
        )
    check_writable(dst)
    one = of_views(written, read)
    dst_step, src_step = dst.strides[dim] * one.dst_size, src.strides[dim] * one.src_size
    one.offsets = dst_step | src_step
    one.dst_span = span(dst.shape, dst.strides) * one.dst_size
    one.src_span = span(src.shape, src.strides) * one.src_size
    fields = {field.name: getattr(one, field.name) for field in dataclasses.fields(one)}
    lengths = dst.shape[dim], src.shape[dim]
    return Caches(**fields, dim=dim, lengths=lengths, steps=(dst_step, src_step))


def check_apart(
    caches: Caches, dst: torch.Tensor, src: torch.Tensor, to: Integers, source: Integers
) -> None:
    """Within one cache, no block may be both read and written."""
    shift = shift_between(caches, dst, src)
    if shift is not None and (both := indices.common(to, source + shift)):
        raise ValueError(f"dst and src overlap: block {min(both)} of dst is also read")


def shift_between(caches: Caches, dst: torch.Tensor, src: torch.Tensor) -> int | None:
    """The index in `dst` of the first block of `src`. None if the two share no byte."""
    if not checks.spans_meet(caches, dst, src):
        return None
    distance, (step, _), dim = src.data_ptr() - dst.data_ptr(), caches.steps, caches.dim
    alike = dst.stride() == src.stride() and dst.itemsize == src.itemsize
    if alike and not distance and dst.shape == src.shape:
        return 0
    if not Footprint.in_memory(dst).meets(Footprint.in_memory(src)):
        return None
    if alike and step and distance % step == 0:
        shift, (dst_length, src_length) = distance // step, caches.lengths
        length = max(dst_length, src_length + shift) - min(0, shift)
        if not overlaps_itself((*dst.shape[:dim], length, *dst.shape[dim + 1 :]), dst.stride()):
            return shift
    raise ValueError("dst and src overlap, and their blocks do not line up")
