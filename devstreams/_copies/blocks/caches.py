"""What shapes and strides say of a copy between two paged caches."""

from __future__ import annotations

import dataclasses
import functools

import torch

from devstreams._copies.blocks import indices
from devstreams._copies.geometry import Geometry, content_for, geometry
from devstreams._copies.layout import span
from devstreams._core.strides import Footprint, repeats
from devstreams.backends.base.copies import Integers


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


def of_caches(dst: torch.Tensor, src: torch.Tensor, dim: int) -> Caches:
    shape, strides, src_strides = dst.shape, dst.stride(), src.stride()
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"dim is {dim}, but dst has {len(shape)} dimensions")
    dim %= len(shape)
    block = _without(shape, dim)
    if len(shape) != src.ndim or block != _without(src.shape, dim):
        raise ValueError(
            f"dst has shape {tuple(shape)} and src {tuple(src.shape)}, but they may differ only "
            f"in dimension {dim}"
        )
    if 0 not in shape and repeats(shape, strides):
        raise ValueError(f"dst overlaps itself: it has shape {tuple(shape)} and strides {strides}")
    one = geometry(
        block, _without(strides, dim), dst.dtype, dst.device,
        block, _without(src_strides, dim), src.dtype, src.device,
    )  # fmt: skip
    steps = strides[dim] * dst.itemsize, src_strides[dim] * src.itemsize
    one.content, one.offsets = content_for(dst, src, one.content), steps[0] | steps[1]
    one.dst_span = span(shape, strides) * dst.itemsize
    one.src_span = span(src.shape, src_strides) * src.itemsize
    fields = {field.name: getattr(one, field.name) for field in dataclasses.fields(one)}
    return Caches(**fields, dim=dim, lengths=(shape[dim], src.shape[dim]), steps=steps)


def check_apart(
    dst: torch.Tensor, src: torch.Tensor, to: Integers, source: Integers, dim: int
) -> None:
    """Within one cache, no block may be both read and written."""
    shift = _shift(Footprint.of(dst), Footprint.of(src), dim)
    if shift is not None and (both := indices.common(to, source + shift)):
        raise ValueError(f"dst and src overlap: block {min(both)} of dst is also read")


@functools.lru_cache(maxsize=1024)
def _shift(written: Footprint, read: Footprint, dim: int) -> int | None:
    """The index in `written` of the first block of `read`. None if the two share no byte."""
    if not written.meets(read):
        return None
    step = written.strides[dim]
    if written.strides == read.strides and step and (read.address - written.address) % step == 0:
        shift = (read.address - written.address) // step
        length = max(written.shape[dim], read.shape[dim] + shift) - min(0, shift)
        if not repeats((*written.shape[:dim], length, *written.shape[dim + 1 :]), written.strides):
            return shift
    raise ValueError("dst and src overlap, and their blocks do not line up")
